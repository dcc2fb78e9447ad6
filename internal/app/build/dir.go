package build

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/moby/patternmatcher"
)

// A Dir is a directory of this machine, less the files that some patterns ignore. Its files
// belong to root. Links are resolved as if it were the root, so none leads out of it.
type Dir struct {
	root   *os.Root
	ignore *patternmatcher.PatternMatcher
}

// OpenDir takes patterns as in a .dockerignore file. The caller closes the directory.
func OpenDir(name string, ignore []string) (*Dir, error) {
	matcher, err := patternmatcher.New(ignore)
	if err != nil {
		return nil, fmt.Errorf("read the patterns of files to ignore: %w", err)
	}
	name, err = filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(name)
	if err != nil {
		return nil, err
	}
	return &Dir{root, matcher}, nil
}

// Close closes the directory.
func (d *Dir) Close() error { return d.root.Close() }

func (d *Dir) String() string { return d.root.Name() + ", or .dockerignore leaves it out" }

func (d *Dir) each(ctx context.Context, pattern string, visit visitor) error {
	matches := []string{pattern}
	if hasWildcard(pattern) {
		var err error
		matches, err = fs.Glob(d.root.FS(), pattern)
		if err != nil {
			return fmt.Errorf("%.200q: %w", pattern, err)
		}
	}
	for _, match := range matches {
		if err := d.walk(ctx, match, visit); err != nil {
			return err
		}
	}
	return nil
}

// walk follows the match if it is a link, and no link below it.
func (d *Dir) walk(ctx context.Context, match string, visit visitor) error {
	joined, err := securejoin.SecureJoin(d.root.Name(), match)
	if err != nil {
		return err
	}
	top, s := clean(strings.TrimPrefix(joined, d.root.Name())), sieve{ignore: d.ignore}
	if ignored, err := s.ignores(match); err != nil || ignored && top != match {
		return err
	}
	return fs.WalkDir(d.root.FS(), top, func(name string, entry fs.DirEntry, err error) error {
		if name == top && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)) {
			return nil
		}
		if err := errors.Join(err, context.Cause(ctx)); err != nil || entry.Type() == fs.ModeSocket {
			return err
		}
		if ignored, _ := s.ignores(name); ignored && entry.IsDir() && !d.ignore.Exclusions() {
			return fs.SkipDir
		}
		h, err := d.header(name, entry)
		if err != nil {
			return err
		}
		return s.pass(h, func(h *tar.Header) error { return d.visitFile(match, top, h, visit) })
	})
}

func (d *Dir) header(name string, entry fs.DirEntry) (*tar.Header, error) {
	info, err := entry.Info()
	if err != nil {
		return nil, err
	}
	h, err := tar.FileInfoHeader(info, "")
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	h.Name, h.Uid, h.Gid = name, 0, 0
	if h.Typeflag == tar.TypeSymlink {
		h.Linkname, err = d.root.Readlink(name)
	}
	return h, err
}

func (d *Dir) visitFile(match, top string, h *tar.Header, visit visitor) error {
	name := h.Name
	h.Name = path.Join(match, below(top, name))
	if h.Typeflag != tar.TypeReg {
		return visit(match, h, nil)
	}
	f, err := d.root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0) // it may have become a pipe
	if err != nil {
		return err
	}
	defer f.Close()
	return visit(match, h, f)
}
