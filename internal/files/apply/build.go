package apply

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/files/history"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// A builder makes the commits for one repository: the user's, or a submodule of it. It moves no ref.
type builder struct {
	*application
	repo repo
	work *repository
	// dir is the repository's place in the workspace, and prefix the workspace's in the repository.
	dir, prefix string
	// base is where the branch starts, or empty in a repository with no commit.
	base string
	// exact says that the base and the uncommitted changes are just what the sandbox started with.
	exact bool
	// ignoresModes says that the user's git does not believe the modes of files.
	ignoresModes bool

	store   store
	convert *converter
	// commits maps the sandbox's commits to the user's, and failed has the reason if there is none.
	commits    map[string]string
	failed     map[string]error
	submodules map[string]*builder

	// tip is the branch's commit, and files what it has.
	tip   string
	files tree
}

// build makes the branch's commits, whose last has the files as the task left them.
func (b *builder) build(changes []change) (err error) {
	b.commits, b.failed, b.submodules = map[string]string{}, map[string]error{}, map[string]*builder{}
	if b.work.head != "" && b.base != "" {
		b.commits[b.work.head] = b.base
	}
	committed, err := b.repo.readTree(b.base)
	if err != nil {
		return err
	}
	if err := b.prepare(committed); err != nil {
		return err
	}
	start, links := maps.Clone(committed), tree{}
	changes, err = b.buildSubmodules(start, links, changes)
	if err != nil {
		return err
	}
	if err := b.addUncommitted(start, changes); err != nil {
		return err
	}
	b.files = maps.Clone(start)
	for name, e := range links {
		b.files.set(name, e)
	}
	if err := b.applyChanges(b.files, changes, false); err != nil {
		return err
	}

	b.buildCommits()
	b.tip = b.findHead()
	current, err := b.repo.readTree(b.tip)
	if err != nil {
		return err
	}
	b.keepLinks(current)
	if err := b.linkMoved(current); err != nil {
		return err
	}
	// The user's own changes get a commit of their own, but for those that the task has committed over.
	withStart := maps.Clone(current)
	for _, name := range start.differences(committed) {
		if current[name] == committed[name] && (b.tip == b.base || b.files[name] != committed[name]) {
			withStart.set(name, start[name])
		}
	}
	if withStart.check() != nil {
		withStart = current
	}
	b.noteUncommitted(committed, start, withStart)
	if err := b.commit(current, withStart, "Uncommitted changes that the sandbox started from\n"); err != nil {
		return err
	}
	return b.commit(withStart, b.files, b.Message)
}

// noteUncommitted names the user's uncommitted files that the branch commits, given the files of
// the base, of the sandbox's start, and of the commit before the last.
func (b *builder) noteUncommitted(committed, start, previous tree) {
	for _, name := range sortedKeys(start) {
		if e := start[name]; e != committed[name] && e.Mode != patch.Submodule && (previous[name] == e || b.files[name] != committed[name]) {
			b.applied.Uncommitted = append(b.applied.Uncommitted, b.label(name))
		}
	}
}

// prepare makes the store and the converter. That goes by the base's attributes, and by any
// that the user had not committed yet and still has.
func (b *builder) prepare(committed tree) (err error) {
	b.store = store{give: b.repo.give}
	b.store.dir, err = os.MkdirTemp(b.scratch, "")
	if err != nil {
		return err
	}
	if err := b.repo.give(b.store.dir); err != nil {
		return err
	}
	modes, _ := b.repo.git(nil, "config", "--type=bool", "core.fileMode") // it fails if that is not set
	b.ignoresModes = modes == "false"

	own := maps.Clone(committed)
	for _, c := range b.work.uncommitted {
		name := b.prefix + c.Path
		if controlsConversion(name) && c.New == patch.Regular && b.repo.hasFile(name, c.New, c.NewID) {
			id, err := b.repo.git(nil, "hash-object", "-w", "--no-filters", "--", name)
			if err != nil {
				return err
			}
			own[name] = gitrepo.Entry{Mode: c.New, ID: id}
		}
	}
	b.convert, err = newConverter(b.repo, b.store, b.store.dir, b.base, own)
	return err
}

// addUncommitted adds to a tree what the sandbox had that the base does not.
func (b *builder) addUncommitted(t tree, changes []change) error {
	if b.exact {
		return b.applyChanges(t, b.work.uncommitted, false)
	}
	// On another base, only new files are sure to fit.
	added := slices.DeleteFunc(slices.Clone(b.work.uncommitted), func(c change) bool { return c.text == nil || t[b.prefix+c.Path].Mode != patch.Absent })
	if err := b.applyChanges(t, added, false); err != nil {
		return err
	}
	// The rest is in the user's work tree, if anywhere. The patch must name the content by its hash.
	// Otherwise it could get any file committed, such as one that was withheld from the sandbox.
	var files []file
	seen := map[string]bool{}
	for _, c := range changes {
		f := file{placed: placed{b.prefix + c.Path, c.OldID}, mode: c.Old, old: t[b.prefix+c.Path]}
		isFirst := !seen[f.path] // a change of type has two halves
		seen[f.path] = true
		switch {
		case !isFirst || b.skipped[b.dir+c.Path] || f.old == gitrepo.Entry{Mode: c.Old, ID: c.OldID} || !b.repo.hasFile(f.path, c.Old, c.OldID):
		case c.Old == patch.Absent:
			if b.Base == "" {
				delete(t, f.path)
			}
		case b.Base != "" && f.old.Mode != patch.Absent && !b.wasUncommitted(c.Path): // the user has an older version checked out
		case b.storeUserFile(f.path) == c.OldID:
			files = append(files, f)
		}
	}
	return b.convert.add(t, files, false)
}

func (b *builder) wasUncommitted(name string) bool {
	return !b.work.hasStart || slices.ContainsFunc(b.work.uncommitted, func(c change) bool { return c.Path == name })
}

// findHead returns the commit that the task left checked out, if the branch can go on from it, or else the base.
func (b *builder) findHead() string {
	for _, ref := range b.work.refs {
		if ref.Name != "HEAD" {
			continue
		}
		if id, err := b.userCommit(ref.ID); err == nil && (b.base == "" || b.repo.succeeds("merge-base", b.base, id)) {
			return id
		}
	}
	return b.base
}

// commit adds a commit to the branch, if the files differ.
func (b *builder) commit(before, after tree, message string) error {
	if maps.Equal(before, after) && b.tip != "" {
		return nil
	}
	id, err := b.repo.writeTree(b.store.dir, after)
	if err != nil {
		return err
	}
	b.tip, err = b.repo.commit(id, b.tip, message)
	return err
}

// buildSubmodules builds a branch in each submodule that needs one. It puts their commits in
// start or in links, as they are the user's or the task's, and returns the other changes.
func (b *builder) buildSubmodules(start, links tree, changes []change) ([]change, error) {
	for _, name := range b.findSubmodules(start, b.prefix, b.dir) {
		var inside []change
		inside, changes = splitOff(changes, name+"/")
		dir, link := b.dir+name+"/", start[b.prefix+name]
		work := b.repositoryAt(dir)
		base := cmp.Or(work.original.Commit, link.ID)
		isTouched := b.touches(dir, inside)
		if !isTouched && !b.hasUncommitted(dir) {
			if b.exact {
				start[b.prefix+name] = gitrepo.Entry{Mode: patch.Submodule, ID: base}
			}
			continue
		}
		sub, err := b.buildSubmodule(name, work, base, inside)
		if err != nil {
			return nil, fmt.Errorf("submodule %q: %w", b.prefix+name, err)
		}
		switch entry := (gitrepo.Entry{Mode: patch.Submodule, ID: sub.tip}); {
		case len(sub.files) == 0 && len(inside) > 0: // it was removed, or only emptied
			if slices.ContainsFunc(changes, func(c change) bool { return c.Path == ".gitmodules" || c.Path == name }) {
				links[b.prefix+name] = gitrepo.Entry{}
			} else if to := findMove(inside, changes); to != "" {
				b.applied.Failed = append(b.applied.Failed, fmt.Errorf("%s a submodule: the task moved %s there without `git mv`, so the branch has plain files there and keeps the old submodule",
					b.label(b.prefix+to), b.label(b.prefix+name)))
			}
			sub.tip = base
		case isTouched:
			links[b.prefix+name] = entry
		default:
			start[b.prefix+name] = entry
		}
	}
	return changes, nil
}

// findMove returns a directory to which changes add most of the removed files, by name, or else "".
func findMove(removed, changes []change) string {
	names, counts := map[string]bool{}, map[string]int{}
	for _, c := range removed {
		names[c.Path] = true
	}
	for _, c := range changes {
		for i, r := range c.Path {
			if r == '/' && c.Old == patch.Absent && names[c.Path[i+1:]] {
				counts[c.Path[:i]]++
			}
		}
	}
	for _, dir := range sortedKeys(counts) {
		if 2*counts[dir] > len(names) {
			return dir
		}
	}
	return ""
}

// keepLinks takes from the task's last commit the submodules that were never checked out. Their
// files say nothing, so only that commit can have added, moved or removed them.
func (b *builder) keepLinks(last tree) {
	if b.tip == b.base {
		return
	}
	dirs := b.files.dirs()
	for _, name := range last.differences(b.files) {
		below, inside := strings.CutPrefix(name, b.prefix)
		work := b.repositoryAt(b.dir + below + "/")
		isLink := func(t tree) bool { return t[name].Mode == patch.Submodule || t[name].Mode == patch.Absent }
		if inside && isLink(last) && isLink(b.files) && !dirs[name] && !b.files.hasFileAbove(name) && !work.hasStart && b.submodules[below] == nil {
			b.files.set(name, last[name])
		}
	}
}

// linkMoved looks at the submodules that the task committed or staged, and that have come back as
// plain files. One whose files are just those of a commit of the user's submodules becomes a
// submodule again. Any other keeps its files, as nothing shows that its commit has them.
func (b *builder) linkMoved(last tree) (err error) {
	for _, ref := range b.work.refs {
		if id := b.commits[ref.ID]; ref.Name == history.IndexRef && id != "" {
			last, err = b.repo.readTree(id)
		}
	}
	dirs := b.files.dirs()
	for _, name := range sortedKeys(last) {
		if last[name].Mode != patch.Submodule || !dirs[name] {
			continue
		}
		if !b.isSubmoduleCommit(last[name].ID, b.files.below(name)) {
			b.applied.Failed = append(b.applied.Failed, fmt.Errorf("%s a submodule, as the task did at commit %.12s: the branch's last commit has its files in place of that",
				b.label(name), last[name].ID))
			continue
		}
		maps.DeleteFunc(b.files, func(file string, _ gitrepo.Entry) bool { return strings.HasPrefix(file, name+"/") })
		b.files[name] = last[name]
	}
	return err
}

// isSubmoduleCommit reports whether a submodule that the task changed started at that commit, with those files.
func (b *builder) isSubmoduleCommit(id string, files tree) bool {
	for _, sub := range b.submodules {
		if sub.base == id {
			committed, err := sub.repo.readTree(id)
			return err == nil && maps.Equal(committed, files)
		}
	}
	return false
}

// findSubmodules returns the paths of a tree's submodules, and of those that the user had only
// staged. They start at prefix in the tree, which is dir in the workspace.
func (w Work) findSubmodules(t tree, prefix, dir string) (names []string) {
	for name, e := range t {
		if below, inside := strings.CutPrefix(name, prefix); inside && e.Mode == patch.Submodule {
			names = append(names, below)
		}
	}
	for _, other := range sortedKeys(w.repositories) {
		below, inside := strings.CutPrefix(other, dir)
		isListed := slices.ContainsFunc(names, func(name string) bool { return strings.HasPrefix(below, name+"/") })
		if inside && below != "" && !isListed && w.repositories[other].original.Commit != "" {
			names = append(names, strings.TrimSuffix(below, "/"))
		}
	}
	slices.Sort(names)
	return names
}

func (b *builder) hasUncommitted(dir string) bool {
	for other, r := range b.repositories {
		if strings.HasPrefix(other, dir) && len(r.uncommitted) > 0 {
			return true
		}
	}
	return false
}

func (b *builder) buildSubmodule(name string, work *repository, base string, changes []change) (*builder, error) {
	r, err := b.repo.openSubmodule(b.prefix+name, base)
	if err != nil {
		return nil, err
	}
	sub := &builder{application: b.application, repo: r, work: work, dir: b.dir + name + "/", base: base, exact: work.hasStart}
	b.submodules[name], b.builders = sub, append(b.builders, sub)
	return sub, sub.build(changes)
}

// submoduleCommit returns what a commit of the sandbox's submodule is in the user's.
func (b *builder) submoduleCommit(name, id string) string {
	if sub := b.submodules[name]; sub != nil {
		return cmp.Or(sub.commits[id], id)
	}
	if work := b.repositories[b.dir+name+"/"]; work != nil && work.head == id {
		return work.original.Commit
	}
	return id
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }
