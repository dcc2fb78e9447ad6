package workspace

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/files/gitrepo"
	"github.com/paddock-sandbox/paddock/internal/files/patch"
	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
)

// CopyOptions say whose directory is copied, and what must stay behind.
type CopyOptions struct {
	// Within, if set, is a directory whose content is not trusted. Nothing outside it is read, and no
	// repository outside the copied directory. Otherwise that is the user's, and its repository may be anywhere.
	Within string
	// Hidden are paths of the host that the sandbox must not find, in history either.
	Hidden []string
	// Ignore has the user's global patterns.
	Ignore []byte
}

// A Copy is what a sandbox gets of a directory: the files that are neither ignored nor withheld,
// and an excerpt of each repository in place of its .git.
type Copy struct {
	// tree is the repository's whole work tree, and prefix the directory in it, with a final slash.
	tree   Tree
	prefix string
	// host is CopyOptions.Within, or else the root directory.
	host      Tree
	checkouts checkouts
	hidden    []string
	// secret has the files of host at or below the hidden paths.
	secret    []string
	byPaddock *Ignore
	// overlooked has the files with changes that git was told to overlook, which is how people
	// keep their own passwords in a tracked file. The sandbox gets the index's version.
	overlooked map[string]bool
}

// discardMark is a file in the .git of an excerpt that the workload is not to have. Such an
// excerpt has no content, and only tells [Tree.Begin] what was committed.
const discardMark = "paddock-discard"

// OpenCopy prepares to copy a directory, whose path must be absolute and have no links.
func OpenCopy(dir string, o CopyOptions) (*Copy, error) {
	if o.Within == "" {
		c, err := openCopy(findTop(dir), dir, o)
		if err != nil || c.prefix == "" || !c.checkouts.ignores(path.Clean(c.prefix), true) {
			return c, err
		}
		c.Close() // dir is no part of that repository
	}
	return openCopy(dir, dir, o)
}

// findTop returns the top of the repository that dir is in, or else dir.
func findTop(dir string) string {
	for top := dir; top != "/"; top = filepath.Dir(top) {
		if _, err := os.Lstat(filepath.Join(top, ".git")); err == nil {
			return top
		}
	}
	return dir
}

func openCopy(top, dir string, o CopyOptions) (*Copy, error) {
	root, err := os.OpenRoot(top)
	if err != nil {
		return nil, err
	}
	hostDir, _ := filepath.EvalSymlinks(cmp.Or(o.Within, "/")) // if that fails, so does opening it
	host, err := os.OpenRoot(hostDir)
	if err != nil {
		return nil, errors.Join(err, root.Close())
	}
	c := &Copy{tree: Tree{root}, host: Tree{host}, prefix: strings.TrimPrefix(dir+"/", top+"/")}
	reach, at := root, "."
	if o.Within == "" {
		reach, at = host, path.Join(".", top)
	}
	c.checkouts, c.byPaddock = c.tree.openCheckouts(reach, at, nil, o.Ignore), c.tree.Ignore(".paddockignore", nil)
	if err := c.checkouts[0].err; err != nil && !isGone(err) { // its rules on what to leave out are unknown
		c.Close()
		return nil, fmt.Errorf("read .git: %w", err)
	}
	for _, checkout := range c.checkouts {
		if checkout.repo != nil && checkout.repo.BorrowsFromOutside(at) && (o.Within != "" || !c.isUsers(checkout.dir+".git")) {
			c.Close()
			return nil, fmt.Errorf("%s.git borrows objects from outside the workspace, which only your own repository on your machine may: "+
				"run `git repack -a -d` there, and delete its objects/info/alternates", checkout.dir)
		}
	}
	for _, name := range []string{".paddockignore", c.prefix + ".paddockignore"} {
		if info, err := root.Lstat(name); err == nil && (!info.Mode().IsRegular() || slices.Contains(c.tree.ReadSmall(name), 0)) {
			c.Close()
			return nil, errors.New(".paddockignore must be a regular file in UTF-8, and not a link") // or it would withhold nothing
		}
	}
	for _, name := range o.Hidden {
		c.hide(top, name)
	}
	c.findOverlooked()
	return c, nil
}

// isUsers reports whether a file belongs to the invoking user, or to root.
func (c *Copy) isUsers(name string) bool {
	info, err := c.tree.Lstat(name)
	if err != nil {
		return false
	}
	owner := int(info.Sys().(*syscall.Stat_t).Uid)
	return owner == 0 || owner == invokingUser()
}

func (c *Copy) findOverlooked() {
	c.overlooked = map[string]bool{}
	for _, checkout := range c.checkouts {
		for _, e := range checkout.index.Entries {
			name := checkout.dir + e.Path
			if e.IsOverlooked() && (e.Mode == patch.Regular || e.Mode == patch.Executable) &&
				strings.HasPrefix(name, c.prefix) && !c.withholds(name, false) && c.hasChanged(checkout, e) {
				c.overlooked[name] = true
			}
		}
	}
}

// hasChanged reports whether a file was edited or deleted, other than by a sparse checkout.
func (c *Copy) hasChanged(in *checkout, e gitrepo.IndexEntry) bool {
	name := in.dir + e.Path
	info, err := c.tree.Lstat(name)
	if !c.tree.isRealDir(path.Dir(name)) || err == nil && (info.IsDir() || in.index.IsClean(e, info)) {
		return false
	}
	if err != nil {
		return !e.IsSparse()
	}
	id := ""
	_ = c.tree.Use(name, func(v patch.Version) (err error) { // one that cannot be read counts as changed
		id, err = in.repo.Hash(v)
		return err
	})
	return id != e.ID
}

func (c *Copy) hide(top, name string) {
	if name == "" {
		return
	}
	name, _ = filepath.Abs(name)
	parent, _ := filepath.EvalSymlinks(filepath.Dir(name))
	target, _ := filepath.EvalSymlinks(name)
	for _, name := range []string{filepath.Join(parent, filepath.Base(name)), target} {
		if below, err := filepath.Rel(top, name); err == nil && filepath.IsLocal(below) {
			c.hidden = append(c.hidden, below)
		}
	}
	below, err := filepath.Rel(c.host.Name(), target)
	if err != nil || !filepath.IsLocal(below) {
		return
	}
	const maxSecret = 10_000
	c.secret = append(c.secret, below)
	_ = c.host.walk(below, func(name string, _ fs.DirEntry) (bool, error) { // what cannot be read, the verifier does not get either
		c.secret = append(c.secret, name)
		return len(c.secret) < maxSecret, nil
	})
}

// Close closes the directory and its repositories.
func (c *Copy) Close() {
	c.checkouts.close()
	_, _ = c.tree.Close(), c.host.Close() // they were only read
}

// Skips reports whether a name in the directory stays behind.
func (c *Copy) Skips(name string, isDir bool) bool {
	name = c.prefix + name
	return patch.IsGitDir(path.Base(name)) || c.withholds(name, isDir) || c.checkouts.ignores(name, isDir) || c.overlooked[name] ||
		isDir && (c.checkouts.workTreeDir(c.tree, name) != "" || c.isOutput(name))
}

// HasAtLeast reports whether the copy has that many files, or files of that size in all. It reads none.
func (c *Copy) HasAtLeast(files int, size int64) bool {
	_ = c.tree.walk(path.Clean(c.prefix), func(name string, entry fs.DirEntry) (bool, error) { // whoever copies it gets any error
		if files <= 0 || size <= 0 {
			return false, fs.SkipAll
		}
		if c.Skips(name[len(c.prefix):], entry.IsDir()) {
			return false, nil
		}
		if info, err := c.tree.Lstat(name); err == nil && !info.IsDir() {
			files, size = files-1, size-info.Size()
		}
		return true, nil
	})
	return files <= 0 || size <= 0
}

// withholds reports whether a path from the top must be kept from the sandbox, even if it is tracked.
func (c *Copy) withholds(name string, isDir bool) bool {
	return path.Base(name) == ".git-credentials" || c.byPaddock.Ignores(name, isDir) ||
		slices.ContainsFunc(c.hidden, func(hidden string) bool { return name == hidden || strings.HasPrefix(name, hidden+"/") })
}

// outputMarks are the pairs of files by which to know a record, and a batch's directory.
var outputMarks = [][2]string{{"audit.jsonl", "result.json"}, {"audit.jsonl", "seal.json"}, {"batch.json", "results.jsonl"}}

// isOutput reports whether an earlier run wrote a directory. One that is tracked is the project's own.
func (c *Copy) isOutput(dir string) bool {
	has := func(name string) bool {
		_, err := c.tree.Lstat(dir + "/" + name)
		return err == nil && !c.checkouts.tracks(dir+"/"+name)
	}
	return slices.ContainsFunc(outputMarks, func(pair [2]string) bool { return has(pair[0]) && has(pair[1]) })
}

// Warning names the repositories that the sandbox does not get, though nothing withholds them.
func (c *Copy) Warning() string {
	var names []string
	for _, checkout := range c.checkouts {
		if checkout.isForeign {
			names = append(names, checkout.dir+".git")
		}
	}
	if names == nil {
		return ""
	}
	return fmt.Sprintf("the sandbox got no %.200s, which leads to a repository that does not name this work tree as its own", strings.Join(names, " or "))
}

// Commits returns the commits that the repository and its submodules have checked out.
func (c *Copy) Commits() (commits []string) {
	for _, checkout := range c.checkouts {
		if checkout.repo != nil {
			commit, _, _ := checkout.repo.Head() // one that cannot be read is not copied
			commits = append(commits, commit)
		}
	}
	return commits
}

// ArchiveRepositories adds each repository's excerpt, and its version of any file whose changes
// git overlooks, to an archive that has the other files below the name top. It stops at a file that reserve has no room for.
func (c *Copy) ArchiveRepositories(archive tarfile.Writer, top string, reserve func(size int64) error) error {
	for i, checkout := range c.checkouts {
		dir, inside := strings.CutPrefix(checkout.dir, c.prefix)
		if i == 0 {
			dir, inside = "", true
		}
		if checkout.repo == nil || !inside || i > 0 && c.withholds(path.Clean(checkout.dir), true) {
			continue
		}
		excerpt, err := c.excerpt(checkout)
		if err == nil {
			err = excerpt.Archive(archive, path.Join(top, dir, ".git"), reserve)
		}
		if err == nil {
			err = c.archiveOverlooked(archive, top, checkout, reserve)
		}
		if err != nil {
			return fmt.Errorf("copy %s.git: %w", dir, err)
		}
	}
	return nil
}

func (c *Copy) archiveOverlooked(archive tarfile.Writer, top string, from *checkout, reserve func(size int64) error) error {
	for _, e := range from.index.Entries {
		name := from.dir + e.Path
		if !c.overlooked[name] {
			continue
		}
		if from.isForeign {
			return fmt.Errorf("git overlooks the changes to %s, and the repository is elsewhere: name the file in .paddockignore", name)
		}
		err := from.repo.Use(e.Entry, func(v patch.Version) error {
			if err := reserve(v.Size); err != nil {
				return err
			}
			return writeEntry(archive, path.Join(top, name[len(c.prefix):]), int64(v.Mode&0o777), v)
		})
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

func (c *Copy) excerpt(from *checkout) (*gitrepo.Excerpt, error) {
	scope := gitrepo.Scope{
		Withheld:  func(name string, isDir bool) bool { return c.withholds(from.dir+name, isDir) },
		Secret:    c.secretBlobs(from.repo),
		NamesOnly: from.isForeign || c.withholds(c.prefix+".git", true) || c.withholds(from.dir+".git", true) || len(from.repo.Shared(discardMark)) > 0,
	}
	if from.dir == "" {
		scope.Prefix = c.prefix
	}
	excerpt, err := from.repo.Excerpt(scope)
	if err != nil {
		return nil, err
	}
	excerpt.Files["info/exclude"] = from.ignore.Inherited(path.Clean(scope.Prefix), from.exclude)
	if scope.NamesOnly {
		excerpt.Files[discardMark] = []byte("\n")
	}
	// The new index marks the same files as clean, by their sizes and times alone.
	files := statter{tree: c.tree}
	defer files.close()
	for i, e := range excerpt.Index.Entries {
		var stat gitrepo.Stat
		if info, err := files.lstat(from.dir + scope.Prefix + e.Path); err == nil && excerpt.Index.IsClean(e, info) {
			stat = gitrepo.Stat{Size: e.Size, Modified: gitrepo.TimestampOf(info.ModTime())}
		}
		excerpt.Index.Entries[i].Stat = stat
	}
	return excerpt, nil
}

// secretBlobs returns the names that a repository would have for the hidden files.
func (c *Copy) secretBlobs(repo *gitrepo.Repo) map[string]bool {
	const maxSize = 16 << 20
	blobs := map[string]bool{}
	for _, name := range c.secret {
		_ = c.host.Use(name, func(v patch.Version) error { // as in hide
			if v.Size == 0 || v.Size > maxSize {
				return nil
			}
			id, err := repo.Hash(v)
			blobs[id] = true
			return err
		})
	}
	return blobs
}
