package workspace

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/files/history"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// WriteCommits writes a history of the refs that were made or moved since the origin, in the
// workspace at dir and in its submodules. The tree is the whole file system, since a linked
// work tree may be anywhere.
func (t Tree) WriteCommits(w io.Writer, dir string, origin Origin) (Report, error) {
	out := &historyWriter{w: w}
	dirs := slices.Sorted(maps.Keys(origin.Repositories))
	if !slices.Contains(dirs, "") { // the workload may have made one
		dirs = slices.Insert(dirs, 0, "")
	}
	for _, sub := range dirs {
		repo, err := gitrepo.Open(t.Root, path.Join(".", dir, sub))
		if isGone(err) {
			continue
		} else if err != nil {
			out.Omit("the commits of "+sub+".git", err.Error())
			continue
		}
		c := commitWriter{
			historyWriter: out, repo: repo, dir: sub, origin: origin.Repositories[sub],
			shallow: repo.Shallow(), written: map[string]bool{}, lost: map[string]bool{},
		}
		c.writeRefs(t, origin.Exclude)
		c.report("the index", c.writeStaged(history.IndexRef, repo, t, path.Join(".", dir, sub)))
		repo.Close()
	}
	if err := out.omitNested(t, dir, origin); err != nil {
		out.Omit("the commits of any nested repository", err.Error())
	}
	return out.Report, out.err
}

// A historyWriter keeps a history within its limits. It keeps the first error of w.
type historyWriter struct {
	w      io.Writer
	err    error
	budget patch.Budget
	// notes is the size of those so far.
	notes, commits int
	// tips has the commit of each ref so far.
	tips []string
	Report
}

func (h *historyWriter) note(n history.Note) {
	line := n.String()
	h.notes += len(line)
	if h.err == nil {
		_, h.err = io.WriteString(h.w, line)
	}
}

// change returns an error if it writes nothing, because the change is too large or cannot be read.
func (h *historyWriter) change(name string, before, after patch.Version) error {
	if after.Mode == patch.Absent {
		h.note(history.Note{Kind: history.File, Name: name})
		return nil
	}
	if err := h.budget.Take(name, before, after); err != nil {
		return err
	}
	if h.err == nil {
		h.err = patch.Write(h.w, name, before, after)
	}
	return nil
}

// A commitWriter writes the part of a history that is about one repository.
type commitWriter struct {
	*historyWriter
	repo    *gitrepo.Repo
	dir     string
	origin  RepositoryOrigin
	started bool
	// old is what the repository started with, and fetched what its remotes have.
	old, fetched *ancestry
	// written has commits, and lost the blobs that were left out of them.
	shallow, written, lost map[string]bool
}

func (c *commitWriter) writeRefs(root Tree, exclude []byte) {
	head, _, err := c.repo.Head()
	if err != nil {
		c.Omit("the commits of "+c.dir+".git", err.Error())
		return
	}
	refs := c.repo.Refs()
	var own, incidental []string
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		switch {
		case strings.HasPrefix(name, "refs/remotes/") || refs[name] == c.origin.Refs[name]:
		case strings.HasPrefix(name, "refs/heads/") || strings.HasPrefix(name, "refs/tags/"):
			own = append(own, name)
		default:
			incidental = append(incidental, name)
		}
	}
	c.old = newAncestry(c.repo, append(slices.Collect(maps.Values(c.origin.Refs)), c.origin.Head))
	c.fetched = newAncestry(c.repo, c.repo.Fetched())

	if head != "" && head != c.origin.Head {
		c.report("HEAD", c.writeRef("HEAD", head))
	}
	for _, name := range own {
		c.report(name, c.writeRef(name, refs[name]))
	}
	for _, linked := range c.repo.WorkTrees() {
		c.report("the work tree /"+linked.Dir, c.writeWorkTree(root, linked, exclude))
	}
	for _, name := range incidental { // such as stashes, which count only if they hold something new
		if !c.isKnown(refs[name]) {
			c.report(name, c.writeRef(name, refs[name]))
		}
	}
}

func (c *commitWriter) report(what string, err error) {
	if err == nil {
		return
	}
	if c.dir != "" {
		what += " of " + path.Clean(c.dir)
	}
	c.Omit(what, err.Error())
}

// isKnown reports whether a commit need not be written.
func (c *commitWriter) isKnown(id string) bool {
	return c.written[id] || c.shallow[id] || c.old.has(id)
}

func (c *commitWriter) start() {
	if !c.started {
		c.started = true
		c.note(history.Note{Kind: history.Repository, Name: strings.TrimSuffix(c.dir, "/"), ID: c.origin.Head})
	}
}

func (c *commitWriter) writeRef(name, id string) error {
	commit, tag, err := c.repo.Peel(id)
	if err != nil {
		return err
	}
	if strings.HasPrefix(name, "refs/tags/") && !c.written[commit] && !c.old.has(commit) && c.fetched.has(commit) {
		return nil // it came with a fetch
	}
	if err := c.writeAncestors(commit); err != nil {
		return err
	}
	return c.noteRef(name, commit, tag)
}

func (c *commitWriter) noteRef(name, commit string, tag []byte) error {
	if err := history.CheckRef(name); err != nil {
		return err
	}
	if len(c.tips) == history.MaxRefs || len(tag) > history.MaxText || c.isFull() {
		return fmt.Errorf("it is over the limit of %d refs, or on their size", history.MaxRefs)
	}
	c.tips = append(c.tips, commit)
	c.start()
	c.note(history.Note{Kind: history.Ref, Name: name, ID: commit, Text: string(tag)})
	return nil
}

// isFull reports whether the notes have taken half of their room. The rest is for one large commit.
func (c *commitWriter) isFull() bool { return c.notes > (history.MaxSize-patch.MaxSize)/2 }

// writeAncestors writes a commit, after those of its ancestors that are new.
func (c *commitWriter) writeAncestors(tip string) error {
	for stack := []string{tip}; len(stack) > 0; {
		id := stack[len(stack)-1]
		if c.isKnown(id) {
			stack = stack[:len(stack)-1]
			continue
		}
		commit, err := c.repo.Commit(id)
		if err != nil {
			return err
		}
		if c.commits+len(stack) > history.MaxCommits {
			return fmt.Errorf("it has more than the limit of %d new commits", history.MaxCommits)
		}
		if i := slices.IndexFunc(commit.Parents, func(parent string) bool { return !c.isKnown(parent) }); i >= 0 {
			stack = append(stack, commit.Parents[i])
		} else if err := c.writeCommit(id, commit); err != nil {
			return fmt.Errorf("commit %.12s: %w", id, err)
		}
	}
	return nil
}

func (c *commitWriter) writeCommit(id string, commit gitrepo.Commit) (err error) {
	var parent gitrepo.Commit
	if len(commit.Parents) > 0 {
		parent, err = c.repo.Commit(commit.Parents[0])
		if err != nil {
			return err
		}
	} else if head, err := c.repo.Commit(c.origin.Head); err == nil {
		// A commit that replaces a stand-in must not drop all that the stand-in left out.
		if _, isStandIn := head.Original(); isStandIn {
			parent, commit.Text = head, bytes.Replace(commit.Text, []byte("\n"), []byte("\nparent "+c.origin.Head+"\n"), 1)
		}
	}
	changes, err := c.repo.Diff(parent.Tree, commit.Tree)
	if err != nil {
		return err
	}
	if len(changes) > 2*MaxFiles {
		return errors.New("it changes more files than a workspace can have")
	}
	if err := c.noteCommit(id, string(commit.Text)); err != nil {
		return err
	}
	for _, change := range changes {
		if err := c.writeChange(change); err != nil {
			c.lost[change.New.ID] = true
			c.Omit(fmt.Sprintf("%s%s in commit %.12s", c.dir, change.Path, id), err.Error())
		}
	}
	return nil
}

func (c *commitWriter) noteCommit(id, text string) error {
	if len(text) > history.MaxText || c.isFull() || c.commits == history.MaxCommits {
		return errors.New("it is over the limits on commits and their messages")
	}
	c.commits++
	c.written[id] = true
	c.start()
	c.note(history.Note{Kind: history.Commit, ID: id, Text: text})
	return nil
}

func (c *commitWriter) writeChange(change gitrepo.Change) error {
	if err := patch.CheckPath(change.Path); err != nil {
		return err
	}
	if conversion, ok := c.origin.Converted[change.Path]; ok {
		for _, e := range []*gitrepo.Entry{&change.Old, &change.New} {
			if e.ID == conversion.Content {
				e.ID = conversion.Blob
			}
		}
	}
	switch {
	case change.Old == change.New:
		return nil
	case change.New.Mode == patch.Submodule:
		c.note(history.Note{Kind: history.File, Name: change.Path, Mode: patch.Submodule, ID: change.New.ID})
		return nil
	}
	return c.repo.UseContent(change.New, func(after patch.Version) error {
		if !c.isGoodBase(change) {
			return c.change(change.Path, patch.Version{}, after)
		}
		return c.repo.Use(change.Old, func(before patch.Version) error { return c.change(change.Path, before, after) })
	})
}

// isGoodBase reports whether a change can be written against its old version, which whoever
// applies it must have too. If not, the new one is written whole.
func (c *commitWriter) isGoodBase(change gitrepo.Change) (good bool) {
	_ = c.repo.Use(change.Old, func(v patch.Version) error { // one that cannot be read is not
		_, isPointer := gitrepo.ReadPointer(v)
		good = !isPointer && !c.lost[change.Old.ID] && (v.Mode == patch.Link) == (change.New.Mode == patch.Link)
		return nil
	})
	return good
}

// writeWorkTree writes what a linked work tree has that no branch does: a detached HEAD, and
// its uncommitted changes as one more commit.
func (c *commitWriter) writeWorkTree(root Tree, linked gitrepo.WorkTree, exclude []byte) error {
	if err := c.writeAncestors(linked.Commit); err != nil {
		return err
	}
	tip, err := c.writeUncommitted(root, linked, exclude)
	if err != nil || tip == linked.Commit && (linked.Branch != "" || !c.written[tip]) {
		return err
	}
	return c.noteRef("refs/worktrees/"+linked.Name, tip, nil)
}

func (c *commitWriter) writeUncommitted(root Tree, linked gitrepo.WorkTree, exclude []byte) (tip string, err error) {
	tip = linked.Commit
	repo, err := gitrepo.Open(root.Root, linked.Dir)
	if isGone(err) {
		return tip, nil
	} else if err != nil {
		return "", err
	}
	defer repo.Close()
	c.report("the index of /"+linked.Dir, c.writeStaged("refs/worktrees/"+linked.Name+"-index", repo, root, linked.Dir))
	dir, err := root.OpenRoot(linked.Dir)
	if err != nil {
		return "", err
	}
	defer dir.Close()
	committed, err := repo.Files(tip)
	if err != nil {
		return "", err
	}
	files, err := Tree{dir}.list(slices.Collect(maps.Keys(committed)), exclude)
	if err != nil {
		return "", err
	}
	for _, omission := range files.Omitted {
		c.Omit(path.Join("/", linked.Dir, omission.What), omission.Reason)
	}
	_, err = Tree{dir}.status(&checkout{repo: repo, index: repo.Index()}, committed, files.names, NoFile, func(name string, v patch.Version) error {
		if tip == linked.Commit {
			id, err := c.noteOwnCommit(tip, "Uncommitted changes in /"+linked.Dir)
			if err != nil {
				return err
			}
			tip = id
		}
		if err := c.change(name, patch.Version{}, v); err != nil {
			c.Omit(path.Join("/", linked.Dir, name), err.Error())
		}
		return nil
	})
	return tip, err
}

// An ancestry is some commits and their ancestors, which it reads no further back than it must.
type ancestry struct {
	repo *gitrepo.Repo
	seen map[string]bool
	// edge has the commits whose parents have not been looked at.
	edge []gitrepo.Commit
}

func newAncestry(repo *gitrepo.Repo, tips []string) *ancestry {
	a := &ancestry{repo: repo, seen: map[string]bool{}}
	for _, id := range tips {
		if commit, _, err := repo.Peel(id); err == nil {
			id = commit
		}
		a.add(id)
	}
	return a
}

func (a *ancestry) add(id string) {
	if a.seen[id] {
		return
	}
	a.seen[id] = true
	if commit, err := a.repo.Commit(id); err == nil {
		a.edge = append(a.edge, gitrepo.Commit{Parents: commit.Parents, Time: commit.Time})
	}
}

// has may miss a commit whose clock was wrong. That is then written again, which does no harm.
func (a *ancestry) has(id string) bool {
	const skew = 30 * 24 * 60 * 60
	if a.seen[id] {
		return true
	}
	commit, err := a.repo.Commit(id)
	if err != nil {
		return false
	}
	var older []gitrepo.Commit
	for len(a.edge) > 0 && !a.seen[id] {
		next := a.edge[0]
		a.edge = a.edge[1:]
		if next.Time < commit.Time-skew {
			older = append(older, next)
			continue
		}
		for _, parent := range next.Parents {
			a.add(parent)
		}
	}
	a.edge = append(a.edge, older...)
	return a.seen[id]
}
