package sandbox

import (
	"errors"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
)

// OpenWorkspace opens the plan's local workspace, less what git ignores, what
// .paddockignore names, the verifier's files, the record, and all of .git but history.
func (c Config) OpenWorkspace() (Source, error) { return c.openWorkspace(true) }

func (c Config) openWorkspace(history bool) (Source, error) {
	source, err := c.OpenSource(c.Plan.Workspace.Local)
	if err != nil {
		return source, err
	}
	source.mayBeFile = false
	dir, err := os.Readlink(tartree.Path(source.File))
	if err == nil {
		top := dir
		if c.FilesDir == "" {
			top = workTree(dir)
		}
		source.skip, err = c.exclusions(top, dir, history)
	}
	if err != nil {
		_ = source.Close()
	}
	return source, err
}

// exclusions returns a function that reports whether a name in dir is left out, by the
// ignore files in top and below. The garbage collector closes what it opens.
func (c Config) exclusions(top, dir string, history bool) (func(name string, isDir bool) bool, error) {
	root, err := os.OpenRoot(top)
	if err != nil {
		return nil, err
	}
	tree := workspace.Tree{Root: root}
	prefix, _ := filepath.Rel(top, dir) // both are absolute
	tracked, complete := tree.Tracked()
	byGit, byPaddock := tree.GitIgnore(), tree.Ignore(".paddockignore", nil)
	if byGit.Ignores(prefix, true) && !tracked[prefix] { // so it is no part of that repository
		return c.exclusions(dir, dir, history)
	}

	if info, err := root.Lstat(".paddockignore"); err == nil && (!info.Mode().IsRegular() || slices.Contains(tree.ReadSmall(".paddockignore"), 0)) {
		return nil, errors.New(".paddockignore must be a regular file in UTF-8, and not a link") // or it would withhold nothing
	}

	hidden := c.hiddenIn(top)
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

// workTree returns the top of the repository that dir is in, or else dir.
func workTree(dir string) string {
	for top := dir; top != "/"; top = filepath.Dir(top) {
		if _, err := os.Lstat(filepath.Join(top, ".git")); err == nil {
			return top
		}
	}
	return dir
}

// Hidden returns the paths that the workload must not find in its workspace: the record,
// the verifier's files, and those that are withheld.
func (c Config) Hidden() []string {
	names := append([]string{c.RecordDir}, c.Withheld...)
	if c.Plan.Verifier != nil {
		for _, file := range c.Plan.Verifier.Files {
			names = append(names, filepath.Join(c.FilesDir, file.Source))
		}
	}
	return names
}

// hiddenIn is like Hidden, relative to top.
func (c Config) hiddenIn(top string) (hidden []string) {
	for _, name := range c.Hidden() {
		name, _ = filepath.Abs(name)
		name, _ = filepath.EvalSymlinks(name)
		if below, err := filepath.Rel(top, name); err == nil {
			hidden = append(hidden, below)
		}
	}
	return hidden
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
