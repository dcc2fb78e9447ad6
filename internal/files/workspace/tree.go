// Package workspace moves work into and out of a directory without git: it chooses what to copy,
// saves a baseline, makes a patch against it, replays one, and gathers commits and artifacts. A tree's
// content is hostile and may change meanwhile. Nothing here leaves the tree, follows a
// link on purpose or blocks on a pipe.
package workspace

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/patch"
)

const (
	// MaxFiles bounds the files of a workspace that are not ignored.
	MaxFiles = 200_000
	maxDepth = 128
)

// A Tree is a directory. With a nil Root it is one that has gone, and so is empty.
type Tree struct{ *os.Root }

// Walk calls visit for all that is below the top, in order. It enters a directory if
// visit returns true.
func (t Tree) Walk(visit func(name string, entry fs.DirEntry) (enter bool, err error)) error {
	if t.Root == nil {
		return nil
	}
	return t.walk(".", visit)
}

func (t Tree) walk(dir string, visit func(string, fs.DirEntry) (bool, error)) error {
	if strings.Count(dir, "/") >= maxDepth {
		return fmt.Errorf("directories are nested more than %d deep", maxDepth)
	}
	entries, err := t.readDir(dir)
	if err != nil {
		return err
	}
	slices.SortFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		enter, err := visit(name, entry)
		if err == nil && enter && entry.IsDir() {
			err = t.walk(name, visit)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// readDir returns the names and types in a directory, and none for one that has gone. The entries' Info must not be used.
func (t Tree) readDir(dir string) ([]fs.DirEntry, error) {
	if t.Root == nil {
		return nil, nil
	}
	file, err := t.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if isGone(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	// A file that knows that it is of a root looks up every entry, which takes far longer than the listing.
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "dup", Path: dir, Err: err}
	}
	plain := os.NewFile(uintptr(fd), dir)
	defer plain.Close()
	return plain.ReadDir(0)
}

// A statter describes files that come in order, and opens each directory once for all that follow one another in it.
type statter struct {
	tree Tree
	dir  string
	root *os.Root
}

func (s *statter) lstat(name string) (fs.FileInfo, error) {
	if dir := path.Dir(name); dir != s.dir {
		root, err := s.tree.OpenRoot(dir + "/.") // which does not open a pipe
		if err != nil {
			return nil, err
		}
		s.close()
		s.dir, s.root = dir, root
	}
	return s.root.Lstat(path.Base(name))
}

func (s *statter) close() {
	if s.root != nil {
		_ = s.root.Close() // it was only read
	}
}

// isInside reports whether a walk could give that name.
func isInside(name string) bool {
	return filepath.IsLocal(name) && path.Clean(name) == name && name != "." && strings.Count(name, "/") <= maxDepth
}

func isGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) }

// Use calls f with a file or link as it is now. Anything else is absent.
func (t Tree) Use(name string, f func(patch.Version) error) error {
	if t.Root == nil {
		return f(patch.Version{})
	}
	info, err := t.Lstat(name)
	switch {
	case err != nil && !isGone(err):
		return err
	case err == nil && info.Mode()&fs.ModeSymlink != 0:
		target, err := t.Readlink(name)
		if err != nil {
			return err
		}
		return f(patch.Version{Mode: patch.Link, Content: strings.NewReader(target), Size: int64(len(target)), Modified: info.ModTime()})
	case err != nil || !info.Mode().IsRegular():
		return f(patch.Version{})
	}
	file, err := t.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	mode := patch.Regular
	if info.Mode()&0o100 != 0 {
		mode = patch.Executable
	}
	return f(patch.Version{Mode: mode, Content: file, Size: info.Size(), Modified: info.ModTime()})
}

// ReadSmall returns the content of a regular file of modest size, or else nothing.
func (t Tree) ReadSmall(name string) (content []byte) {
	const maxSize = 16 << 20
	_ = t.Use(name, func(v patch.Version) (err error) {
		if v.Mode != patch.Link && v.Size <= maxSize {
			content, err = io.ReadAll(v.Reader())
		}
		return err
	})
	return content
}

// A Set holds names, and the directories above them.
type Set map[string]bool

// Add adds a name.
func (s Set) Add(name string) {
	for ; name != "." && !s[name]; name = path.Dir(name) {
		s[name] = true
	}
}
