package workspace

import (
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// A Filter reports whether a name in a directory stays behind when the directory is copied.
type Filter func(name string, isDir bool) bool

// Exclusions returns the filter for copying dir into a sandbox. It leaves out what git
// ignores, what .paddockignore names, the hidden paths of the host, and all of .git but
// history, or with history false that too. The ignore files are those in top and below.
// Both directories must be absolute, and have no links.
//
// The filter holds top open until it is garbage collected.
func Exclusions(top, dir string, hiddenPaths []string, history bool) (Filter, error) {
	root, err := os.OpenRoot(top)
	if err != nil {
		return nil, err
	}
	tree := Tree{Root: root}
	prefix, _ := filepath.Rel(top, dir) // both are absolute
	tracked, complete := tree.Tracked()
	byGit, byPaddock := tree.GitIgnore(), tree.Ignore(".paddockignore", nil)
	if byGit.Ignores(prefix, true) && !tracked[prefix] { // so dir is no part of that repository
		return Exclusions(dir, dir, hiddenPaths, history)
	}

	if info, err := root.Lstat(".paddockignore"); err == nil && (!info.Mode().IsRegular() || slices.Contains(tree.ReadSmall(".paddockignore"), 0)) {
		return nil, errors.New(".paddockignore must be a regular file in UTF-8, and not a link") // or it would withhold nothing
	}

	hidden := relativeTo(top, hiddenPaths)
	withheld := func(name string, isDir bool) bool {
		return slices.Contains(hidden, name) || path.Base(name) == ".git-credentials" || byPaddock.Ignores(name, isDir)
	}
	// History would give away a withheld file that is tracked, and is of no use with
	// objects or refs that are kept in some other way.
	history = history && complete && prefix == "." && !withheld(".git", true) && tree.Commit() != "" && len(tree.ReadSmall(".git/objects/info/alternates")) == 0
	for name := range tracked {
		history = history && !withheld(name, false)
	}

	return func(name string, isDir bool) bool {
		if inGit, ok := strings.CutPrefix(name+"/", ".git/"); ok {
			return !history || !isHistory(inGit, isDir)
		}
		name = path.Join(prefix, name)
		return patch.IsGitDir(path.Base(name)) || withheld(name, isDir) || !tracked[name] && byGit.Ignores(name, isDir)
	}, nil
}

// WorkTree returns the top of the repository that dir is in, or else dir.
func WorkTree(dir string) string {
	for top := dir; top != "/"; top = filepath.Dir(top) {
		if _, err := os.Lstat(filepath.Join(top, ".git")); err == nil {
			return top
		}
	}
	return dir
}

// relativeTo resolves paths of the host, and returns them relative to top.
func relativeTo(top string, paths []string) (relative []string) {
	for _, name := range paths {
		name, _ = filepath.Abs(name)
		name, _ = filepath.EvalSymlinks(name)
		if below, err := filepath.Rel(top, name); err == nil {
			relative = append(relative, below)
		}
	}
	return relative
}

// isHistory reports whether a name in .git, with a final slash, is one of the few that
// hold no credential, remote, hook or setting.
func isHistory(name string, isDir bool) bool {
	first, _, _ := strings.Cut(name, "/")
	switch name {
	case "", "info/":
		return isDir
	case "objects/info/", "refs/stash/":
		return false
	}
	return slices.Contains([]string{"HEAD", "index", "objects", "refs", "packed-refs", "shallow"}, first) ||
		name == "info/exclude/" || strings.HasPrefix(first, "sharedindex.")
}
