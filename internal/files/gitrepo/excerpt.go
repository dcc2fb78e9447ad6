package gitrepo

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// A Scope says what of a repository a sandbox may have.
type Scope struct {
	// Prefix is the directory that the sandbox gets, with a final slash, or empty for the top.
	Prefix string
	// Withheld says which paths, from the top, it must not find in any commit.
	Withheld func(name string, isDir bool) bool
	// Secret has blobs that it must not find in an earlier commit, under any name.
	Secret map[string]bool
	// NamesOnly leaves out all content and history.
	NamesOnly bool
}

// An Excerpt is a new repository with what HEAD and the index of another reach, within a scope.
// History ends, as in a shallow clone, before any commit that has something withheld. If HEAD
// itself does, or the scope is a directory, the only commit is a stand-in for HEAD.
type Excerpt struct {
	from  *Repo
	scope Scope
	// Index has paths from the scope's directory.
	Index Index
	// Files are more files to put in the new .git.
	Files map[string][]byte

	head, branch string
	copied       map[string]location
	made         map[string]object
	// checked has the trees that hold nothing withheld, each as its ID and path.
	checked  map[string]bool
	shallow  []string
	deadline time.Time
}

// An Original is what a stand-in commit stands for.
type Original struct {
	Commit string `json:"commit"`
	Prefix string `json:"prefix,omitempty"`
}

const standInTrailer = "\nPaddock-Original: "

// Original returns what a commit stands in for, if it is a stand-in.
func (c Commit) Original() (o Original, ok bool) {
	_, trailer, found := bytes.Cut(c.Text, []byte(standInTrailer))
	ok = found && len(c.Parents) == 0 && json.Unmarshal(trailer, &o) == nil && IsID(o.Commit)
	return o, ok
}

// Past either of these an excerpt takes no more history.
const (
	maxObjects = 500_000
	maxWalk    = time.Minute
)

var errWithheld = errors.New("the commit has something that is withheld")

// Excerpt chooses the objects of an excerpt. The repository must stay open until that is written.
func (r *Repo) Excerpt(scope Scope) (*Excerpt, error) {
	head, branch, err := r.Head()
	if err != nil {
		return nil, err
	}
	x := &Excerpt{
		from: r, scope: scope, head: head, branch: branch, Index: r.Index(), deadline: time.Now().Add(maxWalk),
		Files: map[string][]byte{}, copied: map[string]location{}, made: map[string]object{}, checked: map[string]bool{},
	}
	var entries []IndexEntry
	for _, e := range x.Index.Entries {
		if name, inside := strings.CutPrefix(e.Path, scope.Prefix); inside && !scope.Withheld(e.Path, e.Mode == patch.Submodule) {
			e.Path = name
			entries = append(entries, e)
			x.addBlob(e.Entry)
		}
	}
	x.Index.Entries = entries
	if head == "" {
		return x, nil
	}
	return x, x.addHead()
}

// addBlob adds what the repository has of a file. A partial clone may have nothing.
func (x *Excerpt) addBlob(e Entry) {
	if e.Mode == patch.Submodule || x.scope.NamesOnly || x.has(e.ID) {
		return
	}
	if at, err := x.from.locate(e.ID); err == nil {
		x.copied[e.ID] = at
	}
}

func (x *Excerpt) addHead() error {
	commit, err := x.from.Commit(x.head)
	if err != nil {
		return err
	}
	isWhole := x.scope.Prefix == "" && !x.scope.NamesOnly
	if isWhole && x.addCommits([]string{x.head}) == nil { // as is usual, and then its trees are read only once
		return x.addHistory()
	}
	all, err := x.from.Diff("", commit.Tree)
	if err != nil {
		return err
	}
	var visible []Change
	for _, c := range all {
		if name, inside := strings.CutPrefix(c.Path, x.scope.Prefix); inside && !x.scope.Withheld(c.Path, c.New.Mode == patch.Submodule) {
			visible = append(visible, Change{Path: name, New: c.New})
			x.addBlob(c.New)
		}
	}
	if isWhole && len(visible) == len(all) { // a secret blob does not count now that HEAD's are added
		if x.addCommits([]string{x.head}) == nil { // which a partial clone may not manage
			return x.addHistory()
		}
	}
	original, ok := commit.Original()
	if !ok {
		original.Commit = x.head
	}
	original.Prefix += x.scope.Prefix
	trailer, _ := json.Marshal(original) // which cannot fail
	who := fmt.Sprintf("Paddock <paddock@localhost> %d +0000", commit.Time)
	x.head = x.make("commit", fmt.Appendf(nil, "tree %s\nauthor %s\ncommitter %[2]s\n\nThe files that the sandbox started from\n%s%s\n",
		x.makeTree(visible), who, standInTrailer, trailer))
	return nil
}

func (x *Excerpt) make(kind string, content []byte) string {
	id := x.from.objectID(kind, content)
	x.made[id] = inMemory(kind, content)
	return id
}

// makeTree makes the tree with these files. They are in the order of their paths, which is git's.
func (x *Excerpt) makeTree(files []Change) string {
	var content []byte
	for len(files) > 0 {
		name, _, isDir := strings.Cut(files[0].Path, "/")
		entry := files[0].New
		if isDir {
			var below []Change
			for ; len(files) > 0 && strings.HasPrefix(files[0].Path, name+"/"); files = files[1:] {
				below = append(below, Change{Path: files[0].Path[len(name)+1:], New: files[0].New})
			}
			entry = Entry{dirMode, x.makeTree(below)}
		} else {
			files = files[1:]
		}
		content, _ = hex.AppendDecode(fmt.Appendf(content, "%o %s\x00", entry.Mode, name), []byte(entry.ID)) // it was encoded here
	}
	return x.make("tree", content)
}

// addHistory adds as many of HEAD's ancestors as it may, and names those that have tags.
func (x *Excerpt) addHistory() error {
	shallow := x.from.Shallow()
	for queue := []string{x.head}; len(queue) > 0; queue = queue[1:] {
		commit, err := x.from.Commit(queue[0])
		if err != nil {
			return err
		}
		parents := slices.DeleteFunc(commit.Parents, x.has)
		if shallow[queue[0]] || len(parents) > 0 && (len(x.copied) > maxObjects || x.addCommits(parents) != nil) {
			x.shallow = append(x.shallow, queue[0])
		} else {
			queue = append(queue, parents...)
		}
	}
	var tags []byte
	refs := x.from.Refs()
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		if strings.HasPrefix(name, "refs/tags/") && !strings.ContainsAny(name, " \n") && time.Now().Before(x.deadline) {
			if commit, _, err := x.from.Peel(refs[name]); err == nil && x.has(commit) {
				tags = fmt.Appendf(tags, "%s %s\n", commit, name)
			}
		}
	}
	if tags != nil {
		x.Files["packed-refs"] = tags
	}
	return nil
}

func (x *Excerpt) has(id string) bool {
	_, ok := x.copied[id]
	return ok
}

// addCommits adds all of the commits with their files, or else nothing.
func (x *Excerpt) addCommits(ids []string) error {
	found, checked := map[string]location{}, map[string]bool{}
	add := func(id string) (err error) {
		if !x.has(id) {
			found[id], err = x.from.locate(id)
		}
		return err
	}
	var addTree func(id, dir string) error
	addTree = func(id, dir string) error {
		if x.checked[id+dir] {
			return nil
		}
		if len(dir) > patch.MaxPath || len(checked)+len(x.checked) > maxObjects || time.Now().After(x.deadline) {
			return errTreeSize
		}
		checked[id+dir] = true
		entries, err := x.from.tree(id)
		if err != nil {
			return err
		}
		if len(entries) == 0 {
			x.make("tree", nil)
			return nil
		}
		for name, e := range entries {
			switch {
			case x.scope.Withheld(dir+name, e.Mode == dirMode || e.Mode == patch.Submodule) || x.scope.Secret[e.ID] && !x.has(e.ID):
				err = errWithheld
			case e.Mode == dirMode:
				err = addTree(e.ID, dir+name+"/")
			case e.Mode != patch.Submodule:
				err = add(e.ID)
			}
			if err != nil {
				return err
			}
		}
		return add(id)
	}
	for _, id := range ids {
		commit, err := x.from.Commit(id)
		if err != nil {
			return err
		}
		if err := errors.Join(add(id), addTree(commit.Tree, "")); err != nil {
			return err
		}
	}
	maps.Copy(x.copied, found)
	maps.Copy(x.checked, checked)
	return nil
}
