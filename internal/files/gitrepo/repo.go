// Package gitrepo reads git repositories without git, and writes copies of parts of them.
// A repository may be hostile, which git and its libraries do not expect: nothing here
// leaves the given root, obeys a setting, blocks on a pipe or reads without bound.
package gitrepo

import (
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

// A Repo is the repository of one work tree. It is not safe for concurrent use.
type Repo struct {
	root *os.Root
	// dir has the work tree's HEAD and index, and common what all work trees share. No link leads to them.
	workTree, dir, common string
	isSHA256              bool
	objectDirs            []string
	// hasUnreachable says that an alternate is an absolute path, and the root is not that of the file system.
	hasUnreachable bool
	packs          []*pack
	bases          baseCache
	// reftables has those that have been read, by directory. It is nil if refs are files.
	reftables    map[string]*reftable
	reftableRoom int
}

var (
	sha256Setting       = lazy.Regexp(`(?im)^\s*objectformat\s*=\s*sha256`)
	reftableSetting     = lazy.Regexp(`(?im)^\s*refstorage\s*=\s*reftable`)
	ignoresModesSetting = lazy.Regexp(`(?im)^\s*filemode\s*=\s*false`)
	ignoresCaseSetting  = lazy.Regexp(`(?im)^\s*ignorecase\s*=\s*true`)
	workTreeSetting     = lazy.Regexp(`(?im)^\s*worktree\s*=\s*"?([^"\n]+)`)
)

// Open opens the repository whose work tree is a directory of root. Absolute paths in the
// repository start at root. The error is fs.ErrNotExist if there is none.
func Open(root *os.Root, workTree string) (*Repo, error) {
	r := &Repo{root: root}
	r.workTree, r.dir = r.follow(workTree), r.follow(path.Join(workTree, ".git"))
	if target, ok := strings.CutPrefix(r.line(r.dir), "gitdir: "); ok {
		r.dir = r.resolve(r.workTree, target)
	}
	r.common = r.resolve(r.dir, r.line(r.dir+"/commondir"))
	if r.line(r.dir+"/HEAD") == "" {
		return nil, fs.ErrNotExist
	}
	r.isSHA256 = sha256Setting().Match(r.Shared("config"))
	if reftableSetting().Match(r.Shared("config")) {
		r.reftables, r.reftableRoom = map[string]*reftable{}, 2*maxInMemory
	}
	if err := r.openObjects(r.follow(r.common + "/objects")); err != nil {
		r.Close()
		return nil, fmt.Errorf("open the repository's objects: %w", err)
	}
	return r, nil
}

// Close closes the repository's packs.
func (r *Repo) Close() {
	for _, p := range r.packs {
		_, _ = p.data.Close(), p.index.Close() // they were only read
	}
}

// resolve returns the name in the root of a path that a file in dir gives.
func (r *Repo) resolve(dir, target string) string {
	if path.IsAbs(target) {
		dir = "."
	}
	return r.follow(path.Join(dir, target))
}

// follow resolves the links in a name, if the root is the whole file system. Any other root keeps
// links within itself.
func (r *Repo) follow(name string) string {
	if r.root.Name() != "/" {
		return name
	}
	target, err := filepath.EvalSymlinks("/" + name)
	if err != nil {
		return name // and whoever opens it gets the error
	}
	return path.Join(".", target)
}

// open opens a regular file, and returns its size. It follows no link, which could pass any file
// of the host off as a part of the repository.
func (r *Repo) open(name string) (*os.File, int64, error) {
	if info, err := r.root.Lstat(name); err != nil || !info.Mode().IsRegular() || r.follow(name) != name {
		return nil, 0, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	file, err := r.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return nil, 0, err
	}
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	return file, size, nil
}

// read returns the content of a file that fits in memory, or else nothing.
func (r *Repo) read(name string) []byte {
	file, size, err := r.open(name)
	if err != nil {
		return nil
	}
	defer file.Close()
	if size > maxInMemory {
		return nil
	}
	content := make([]byte, size)
	n, _ := file.ReadAt(content, 0)
	return content[:n]
}

func (r *Repo) line(name string) string { return strings.TrimSpace(string(r.read(name))) }

func (r *Repo) list(dir string) []fs.DirEntry {
	file, err := r.root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	entries, _ := file.ReadDir(maxRefs)
	return entries
}

// Shared returns a file that all work trees share, such as "info/exclude", or nothing.
func (r *Repo) Shared(name string) []byte { return r.read(r.common + "/" + name) }

// Exclude returns the patterns of info/exclude. If a link leads to that, it may be any file.
func (r *Repo) Exclude() (patterns []byte, isLinked bool) {
	name := r.common + "/info/exclude"
	target := r.follow(name)
	return r.read(target), target != name
}

// IgnoresCase reports whether ignore patterns match names in any case.
func (r *Repo) IgnoresCase() bool { return ignoresCaseSetting().Match(r.Shared("config")) }

// BelongsTo reports whether the repository is below a directory of the root, or else names its
// work tree in turn. Otherwise a hostile .git could point at any repository of the host.
func (r *Repo) BelongsTo(top string) bool {
	switch {
	case isBelow(r.dir, top) && isBelow(r.common, top):
		return true
	case path.Dir(r.dir) == r.common+"/worktrees":
		return r.resolve(r.dir, r.line(r.dir+"/gitdir")) == path.Join(r.workTree, ".git")
	}
	setting := workTreeSetting().FindSubmatch(r.Shared("config")) // as a submodule has
	return setting != nil && r.dir == r.common && r.resolve(r.dir, string(setting[1])) == r.workTree
}

func isBelow(name, top string) bool {
	return top == "." && filepath.IsLocal(name) || strings.HasPrefix(name, top+"/")
}

// IsID reports whether text is an object's full name, under either hash function.
func IsID(text string) bool {
	return (len(text) == 2*sha1.Size || len(text) == 2*sha256.Size) && strings.Trim(text, "0123456789abcdef") == ""
}

func (r *Repo) newHash() hash.Hash {
	if r.isSHA256 {
		return sha256.New()
	}
	return sha1.New()
}

func (r *Repo) idSize() int {
	if r.isSHA256 {
		return sha256.Size
	}
	return sha1.Size
}

// Shallow returns the commits whose parents the repository lacks on purpose.
func (r *Repo) Shallow() map[string]bool {
	shallow := map[string]bool{}
	for id := range strings.FieldsSeq(string(r.Shared("shallow"))) {
		shallow[id] = true
	}
	return shallow
}

// A WorkTree is one that `git worktree add` made.
type WorkTree struct {
	// Dir is in the root, and may have gone.
	Name, Dir      string
	Commit, Branch string
}

// WorkTrees returns the repository's linked work trees.
func (r *Repo) WorkTrees() (trees []WorkTree) {
	for _, entry := range r.list(r.common + "/worktrees") {
		dir := r.common + "/worktrees/" + entry.Name()
		commit, branch := r.head(dir)
		if commit != "" && dir != r.dir {
			trees = append(trees, WorkTree{entry.Name(), path.Dir(r.resolve(dir, cmp.Or(r.line(dir+"/gitdir"), "gone/.git"))), commit, branch})
		}
	}
	return trees
}
