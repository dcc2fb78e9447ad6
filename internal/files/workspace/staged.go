package workspace

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// writeStaged writes, as a commit on HEAD with that ref, what only the index of a work tree has.
// The work tree is the directory dir of root.
func (c *commitWriter) writeStaged(ref string, repo *gitrepo.Repo, root Tree, dir string) error {
	head, _, headErr := repo.Head()
	committed, err := repo.Files(head)
	if headErr != nil || err != nil {
		return nil // there is nothing to compare the index with, and a HEAD that is new has been reported
	}
	index := repo.Index()
	if index.IsSplit {
		return errors.New("git has split it, so what was only staged cannot be read: turn core.splitIndex off")
	}
	staged := c.findStaged(repo, index, committed, root, dir)
	if len(staged) == 0 {
		return nil
	}
	if head != "" {
		if err := c.writeAncestors(head); err != nil {
			return err
		}
	}
	id, err := c.noteOwnCommit(head, "Staged changes in "+path.Join("/", dir))
	if err != nil {
		return err
	}
	for _, change := range append(makeWay(committed, staged), staged...) {
		if err := c.writeChange(change); err != nil {
			c.Omit("the staged version of "+c.dir+change.Path, err.Error())
		}
	}
	return c.noteRef(ref, id, nil)
}

// findStaged returns the entries of the index that neither HEAD nor the files have, and that the user had not staged.
func (c *commitWriter) findStaged(repo *gitrepo.Repo, index gitrepo.Index, committed map[string]gitrepo.Entry, root Tree, dir string) (staged []gitrepo.Change) {
	empty, _ := repo.Hash(patch.Version{Content: strings.NewReader("")}) // which cannot fail
	known := sync.OnceValue(func() map[string]bool {                     // most often nothing is staged
		ids := map[string]bool{empty: true}
		for _, e := range committed {
			ids[e.ID] = true
		}
		return ids
	})
	for _, e := range index.Entries {
		old := committed[e.Path]
		if e.Entry == old || e.IsConflict() || e.ID == c.origin.Staged[e.Path] {
			continue
		}
		switch name := path.Join(dir, e.Path); {
		case e.Mode == patch.Submodule && old.Mode == patch.Submodule && root.headOf(name) == e.ID:
		case e.Mode != patch.Submodule && (known()[e.ID] || root.hasStaged(repo, index, e, name)):
		default:
			staged = append(staged, gitrepo.Change{Path: e.Path, Old: old, New: e.Entry})
		}
	}
	return staged
}

// headOf returns the commit that is checked out in a directory, if any is.
func (t Tree) headOf(dir string) string {
	repo, err := gitrepo.Open(t.Root, dir)
	if err != nil {
		return ""
	}
	defer repo.Close()
	head, _, _ := repo.Head() // one that cannot be read has no commit
	return head
}

// hasStaged reports whether a file has the content of an entry of the index.
func (t Tree) hasStaged(repo *gitrepo.Repo, index gitrepo.Index, e gitrepo.IndexEntry, name string) bool {
	if info, err := t.Lstat(name); err == nil && index.IsClean(e, info) {
		return true
	}
	id := ""
	_ = t.Use(name, func(v patch.Version) (err error) { // one that cannot be read does not
		if v.Mode != patch.Absent {
			id, err = repo.Hash(v)
		}
		return err
	})
	return id == e.ID
}

// makeWay returns the deletions of the files that are above or below the paths of some changes.
func makeWay(files map[string]gitrepo.Entry, changes []gitrepo.Change) (deletions []gitrepo.Change) {
	changed, dirs := map[string]bool{}, Set{}
	for _, change := range changes {
		changed[change.Path] = true
		dirs.Add(path.Dir(change.Path))
	}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		isInWay := dirs[name]
		for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
			isInWay = isInWay || changed[dir]
		}
		if isInWay {
			deletions = append(deletions, gitrepo.Change{Path: name, Old: files[name]})
		}
	}
	return deletions
}

// noteOwnCommit starts a commit that the repository does not have, and returns an ID for it.
// Whoever applies it makes its tree from the changes that follow.
func (c *commitWriter) noteOwnCommit(parent, subject string) (string, error) {
	text, when := "tree 0\n", int64(0)
	if parent != "" {
		commit, err := c.repo.Commit(parent)
		if err != nil {
			return "", err
		}
		text, when = text+"parent "+parent+"\n", commit.Time
	}
	text += fmt.Sprintf("author Paddock <paddock@localhost> %d +0000\ncommitter Paddock <paddock@localhost> %[1]d +0000\n\n%s\n", when, subject)
	id, _ := c.repo.Hash(patch.Version{Content: strings.NewReader(text), Size: int64(len(text))}) // any unused ID will do
	return id, c.noteCommit(id, text)
}
