package workspace

import (
	"cmp"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

// A checkout is the top of a tree, or a submodule in it, with git's rules for its files.
type checkout struct {
	// dir has a final slash, and is empty for the top.
	dir string
	// repo is nil if there is none, and then err says why.
	repo    *gitrepo.Repo
	err     error
	index   gitrepo.Index
	tracked Set
	ignore  *Ignore
	// isForeign says that the repository is outside the tree, and may be that of another.
	isForeign bool
	// exclude has the patterns that are in no .gitignore.
	exclude []byte
	// workTrees has the directories of the repository's linked work trees, by their names.
	workTrees map[string]string
}

// checkouts has the top first, and each submodule after the one that it is in.
type checkouts []*checkout

const maxCheckouts = 500

// openCheckouts reads the repositories of a tree, which is the directory at in root.
// The top has more patterns in topExclude, and all of them in exclude.
func (t Tree) openCheckouts(root *os.Root, at string, topExclude, exclude []byte) checkouts {
	all := checkouts{{exclude: topExclude}}
	for i := 0; i < len(all); i++ {
		c := all[i]
		c.exclude, c.workTrees = slices.Concat(exclude, c.exclude), map[string]string{}
		if i == 0 && root != nil {
			c.repo, c.err = gitrepo.Open(root, at) // without one, only .gitignore has a say
		}
		var private []byte // patterns that hold here, but whose text no sandbox may get
		if c.repo != nil {
			c.index, c.isForeign = c.repo.Index(), !c.repo.BelongsTo(at)
			if patterns, isLinked := c.repo.Exclude(); isLinked {
				private = patterns
			} else {
				c.exclude = slices.Concat(c.exclude, []byte("\n"), patterns)
			}
			for _, linked := range c.repo.WorkTrees() {
				c.workTrees[linked.Name] = linked.Dir
			}
		}
		c.ignore = t.ignoreIn(path.Clean(c.dir), ".gitignore", slices.Concat(c.exclude, []byte("\n"), private))
		c.ignore.anyCase = c.repo != nil && c.repo.IgnoresCase()
		c.tracked = make(Set, len(c.index.Entries))
		for _, e := range c.index.Entries {
			isNew := e.Mode == patch.Submodule && !c.tracked[e.Path] // a conflict has several entries
			c.tracked.Add(e.Path)
			if !isNew || len(all) == maxCheckouts || patch.CheckPath(c.dir+e.Path) != nil || !t.isRealDir(c.dir+e.Path) {
				continue
			}
			if repo, err := gitrepo.Open(root, path.Join(at, c.dir, e.Path)); err == nil {
				all = append(all, &checkout{dir: c.dir + e.Path + "/", repo: repo})
			}
		}
	}
	return all
}

// isRealDir reports whether a name is a directory that no link leads to.
func (t Tree) isRealDir(name string) bool {
	info, err := t.Lstat(name)
	return err == nil && info.IsDir() && (path.Dir(name) == "." || t.isRealDir(path.Dir(name)))
}

func (all checkouts) close() {
	for _, c := range all {
		if c.repo != nil {
			c.repo.Close()
		}
	}
}

// find returns the checkout that has a name, and what that calls it.
func (all checkouts) find(name string) (*checkout, string) {
	for _, c := range slices.Backward(all[1:]) {
		if below, ok := strings.CutPrefix(name, c.dir); ok {
			return c, below
		}
	}
	return all[0], name
}

func (all checkouts) tracks(name string) bool {
	c, below := all.find(name)
	return c.tracked[below]
}

func (all checkouts) ignores(name string, isDir bool) bool {
	c, below := all.find(name)
	return !c.tracked[below] && c.ignore.Ignores(below, isDir)
}

// workTreeDir returns where git takes a directory to be, if `git worktree add` made it, or else
// nothing. Its files belong to another branch.
func (all checkouts) workTreeDir(t Tree, dir string) string {
	c, below := all.find(dir)
	if len(c.workTrees) == 0 || c.tracked[below] {
		return ""
	}
	_, name, _ := strings.Cut(strings.TrimSpace(string(t.ReadSmall(dir+"/.git"))), ".git/worktrees/")
	return c.workTrees[name]
}

// A listing is the files of a tree that belong in a patch.
type listing struct {
	names []string
	// ignored has the outermost names that git ignores, those of directories with a final slash.
	ignored []string
	// repositories has the directories below the top that have a .git, with a final slash.
	repositories []string
	Report
}

// list returns what `git add --all` would leave tracked, given that those of known are, and
// with more patterns to ignore. Submodules and nested repositories count as directories.
func (t Tree) list(known []string, exclude []byte) (listing, error) {
	all := t.openCheckouts(t.Root, ".", exclude, nil)
	defer all.close()
	return t.listWith(all, known)
}

// listWith is list for a caller that has the checkouts open.
func (t Tree) listWith(all checkouts, known []string) (l listing, err error) {
	old := make(Set, len(known))
	for _, name := range known {
		old.Add(name)
	}
	added := map[string]int{} // how many new files there are, by group
	err = t.Walk(func(name string, entry fs.DirEntry) (bool, error) {
		isFile := entry.Type().IsRegular() || entry.Type() == fs.ModeSymlink
		switch {
		case name == ".git" || !isFile && !entry.IsDir():
		case entry.Name() == ".git":
			l.repositories = append(l.repositories, strings.TrimSuffix(name, ".git"))
		case !old[name] && all.ignores(name, entry.IsDir()):
			if entry.IsDir() {
				name += "/"
			}
			l.ignored = append(l.ignored, name)
		case patch.IsGitDir(entry.Name()):
			l.Omit(name, "git takes that name for .git on some systems")
		case len(name) > patch.MaxPath:
			l.Omit(name, fmt.Sprintf("its path is longer than %d bytes", patch.MaxPath))
		case entry.IsDir() && strings.Count(name, "/") >= maxDepth:
			l.Omit(name, fmt.Sprintf("directories are nested more than %d deep", maxDepth))
		case entry.IsDir():
			// A linked work tree comes back with the commits, unless it was moved or copied without git.
			return old[name] || !strings.HasSuffix("/"+all.workTreeDir(t, name), "/"+name), nil
		case old[name]:
			l.names = append(l.names, name)
		default:
			group := old.group(name)
			added[group]++
			if added[group] <= MaxFiles+1 {
				l.names = append(l.names, name)
			}
		}
		return false, nil
	})
	l.dropLargestGroups(added, old)
	return l, err
}

// group returns the outermost directory of a file that is not in the set, or else the file's own.
func (s Set) group(name string) string {
	dir := path.Dir(name)
	for parent := path.Dir(dir); parent != "." && !s[parent]; parent = path.Dir(dir) {
		dir = parent
	}
	return dir
}

// dropLargestGroups leaves new files out, a directory at a time, until the rest are within the limit.
func (l *listing) dropLargestGroups(added map[string]int, old Set) {
	excess, dropped := len(l.names)-MaxFiles, map[string]bool{}
	if excess <= 0 {
		return
	}
	for _, group := range largestFirst(added) {
		if excess > 0 {
			excess, dropped[group] = excess-min(added[group], MaxFiles+1), true
			l.Omit(group+"/", fmt.Sprintf("with its %d new files the workspace has more than %d that .gitignore does not cover", added[group], MaxFiles))
		}
	}
	l.names = slices.DeleteFunc(l.names, func(name string) bool { return !old[name] && dropped[old.group(name)] })
}

func largestFirst(counts map[string]int) []string {
	return slices.SortedFunc(maps.Keys(counts), func(a, b string) int { return cmp.Or(counts[b]-counts[a], strings.Compare(a, b)) })
}

// countIgnored counts the files of a listing's ignored names, by directory.
func (t Tree) countIgnored(names []string) map[string]int {
	counts := map[string]int{}
	for _, name := range names {
		dir, isDir := strings.CutSuffix(name, "/")
		if !isDir {
			counts[path.Dir(name)]++
			continue
		}
		_ = t.walk(dir, func(name string, entry fs.DirEntry) (bool, error) { // a count that is cut short will do
			if !entry.IsDir() {
				counts[dir]++
			}
			return strings.Count(name, "/") < maxDepth && counts[dir] < MaxFiles, nil
		})
	}
	return counts
}
