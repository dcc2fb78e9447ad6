// Package overlay writes what has changed in an overlay filesystem as an OCI layer.
//
// The upper directory says which names changed. Their contents come from the merged
// view, where the kernel has resolved its own attributes. Nothing may write meanwhile.
package overlay

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/tartree"
)

// See "Whiteouts" in the OCI image specification.
const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// Replaced returns the topmost directories that hide the same path in lower layers,
// because they were made afresh or renamed. It needs the host's or the guest's real root:
// in a user namespace the attributes are invisible, and it finds none.
func Replaced(ctx context.Context, upper string) (dirs []string, err error) {
	root, err := os.Open(upper)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	err = tartree.Walk(ctx, root, func(name string, f *os.File, info fs.FileInfo) error {
		if !info.IsDir() {
			return nil
		}
		for _, mark := range []string{"trusted.overlay.opaque", "trusted.overlay.redirect"} {
			if _, err := unix.Getxattr(tartree.Path(f), mark, nil); err == nil {
				dirs = append(dirs, path.Join("/", name))
				return fs.SkipDir
			} else if !errors.Is(err, unix.ENODATA) {
				return fmt.Errorf("read the attributes of %s: %w", name, err)
			}
		}
		return nil
	})
	return dirs, err
}

// A Diff describes the layer to write. Its paths are absolute in the merged view.
type Diff struct {
	Upper, Merged string
	// Replaced is the result of the function of that name.
	Replaced []string
	// Omit reports whether a file, with all below it, is to be left out.
	Omit func(path string) bool
	// Contents stand in for those of some regular files.
	Contents map[string][]byte
}

// WriteLayer writes the changes as an uncompressed tar archive.
func (d Diff) WriteLayer(ctx context.Context, w io.Writer) error {
	upper, err := os.Open(d.Upper)
	if err != nil {
		return err
	}
	defer upper.Close()
	merged, err := os.Open(d.Merged)
	if err != nil {
		return err
	}
	defer merged.Close()
	replaced := map[string]bool{}
	for _, dir := range d.Replaced {
		replaced[dir] = true
	}

	l := layer{d, upper, tartree.NewWriter(w)}
	err = tartree.Walk(ctx, upper, func(name string, _ *os.File, info fs.FileInfo) error {
		if isWhiteout(info) {
			return l.mark(path.Dir(name), whiteoutPrefix+path.Base(name))
		}
		f, err := tartree.Pin(merged, name)
		if err != nil {
			return err
		}
		defer f.Close()
		if replaced[path.Join("/", name)] {
			return l.replace(ctx, name, f)
		}
		return l.add(name, f, info)
	})
	if err != nil {
		return err
	}
	return l.archive.Close()
}

func isWhiteout(info fs.FileInfo) bool {
	return info.Mode()&fs.ModeCharDevice != 0 && info.Sys().(*syscall.Stat_t).Rdev == 0
}

type layer struct {
	Diff
	upper   *os.File
	archive *tartree.Writer
}

func (l layer) mark(dir, marker string) error {
	return l.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: path.Join(dir, marker)})
}

// replace adds the whole of a directory, hiding what was there. It ends in fs.SkipDir.
func (l layer) replace(ctx context.Context, name string, dir *os.File) error {
	err := tartree.Walk(ctx, dir, func(below string, f *os.File, info fs.FileInfo) error {
		if err := l.add(path.Join(name, below), f, l.inUpper(path.Join(name, below), info)); err != nil || f != dir {
			return err
		}
		return l.mark(name, opaqueMarker)
	})
	if err != nil {
		return err
	}
	return fs.SkipDir
}

// inUpper describes a file as the upper directory does, if that has it. The merged view
// may give the names of one file different inode numbers.
func (l layer) inUpper(name string, merged fs.FileInfo) fs.FileInfo {
	f, err := tartree.Pin(l.upper, name)
	if err != nil {
		return merged
	}
	defer f.Close()
	if info, err := f.Stat(); err == nil {
		return info
	}
	return merged
}

func (l layer) add(name string, f *os.File, info fs.FileInfo) error {
	name, absolute := path.Clean(name), path.Join("/", name)
	if l.Omit(absolute) {
		return fs.SkipDir
	}
	if strings.HasPrefix(path.Base(name), whiteoutPrefix) {
		return fmt.Errorf("%s cannot be saved: in an image, a name that starts with %s deletes a file", absolute, whiteoutPrefix)
	}
	contents, ok := l.Contents[absolute]
	if !ok || !info.Mode().IsRegular() {
		return l.archive.Add(name, f, info)
	}
	header, err := l.archive.Header(name, f, info)
	if err != nil {
		return err
	}
	header.Size = int64(len(contents))
	if err := l.archive.WriteHeader(header); err != nil {
		return err
	}
	_, err = l.archive.Write(contents)
	return err
}
