// Package filecopy copies files and directories into and out of a running sandbox, by
// the rules of cp -R: a destination that is a directory gets the source under its own
// name, or only what is in the source if that ends in "/.".
package filecopy

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxLinks is how many links a source in the sandbox may go through.
const maxLinks = 8

// A Copier copies to and from one sandbox. A source that is a link is followed, and
// links below it are not.
type Copier struct {
	Guest interact.Client
	// User reads and owns the files in the sandbox, if it is not the task's.
	User string
	// MaxBytes bounds what one copy takes out.
	MaxBytes plan.Size
	// LeftOut is told of each file that is not copied.
	LeftOut func(name, why string)
}

func (c Copier) path(name string) interact.Path { return interact.Path{Path: name, User: c.User} }

// target returns the path that a copy of source gets. It depends on what the caller
// typed, and not on any name that the sandbox reports.
func target(source, dest string, destIsDir bool) string {
	name := filepath.Base(source)
	if !destIsDir && !strings.HasSuffix(dest, "/") || source == "~" || slices.Contains([]string{".", "..", "/"}, name) {
		return filepath.Clean(dest)
	}
	return filepath.Join(dest, name)
}

// In copies from this machine to the sandbox.
func (c Copier) In(ctx context.Context, source, dest string) error {
	there, err := c.Guest.Stat(ctx, c.path(dest))
	if err != nil && !errors.Is(err, wire.NotFound) {
		return err
	}
	dest = target(source, dest, there.IsDir())
	info, err := os.Stat(source)
	if err == nil {
		source, err = filepath.EvalSymlinks(source)
	}
	if err != nil {
		return err
	}
	name := "."
	if info.Mode().IsRegular() {
		dest, name = filepath.Dir(dest), filepath.Base(dest)
	} else if !info.IsDir() {
		return fmt.Errorf("%s is neither a regular file nor a directory", source)
	}

	archive, w := io.Pipe()
	defer archive.Close()
	go func() { w.CloseWithError(c.pack(w, source, name)) }()
	_, err = c.Guest.Unpack(ctx, c.path(dest), archive)
	return err
}

// pack archives the tree at source under a name.
func (c Copier) pack(w io.Writer, source, name string) error {
	buffer := bufio.NewWriterSize(w, 64<<10)
	archive := tar.NewWriter(buffer)
	packer := tarfile.Packer{Skip: func(path string, info fs.FileInfo) bool {
		special := info.Mode().Type()&^(fs.ModeDir|fs.ModeSymlink) != 0
		if special {
			c.LeftOut(path, "it is a device, a pipe or a socket")
		}
		return special
	}}
	if err := packer.Pack(archive, source, name); err != nil {
		return err
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return buffer.Flush()
}

// Out copies from the sandbox to this machine. Whatever the sandbox sends, nothing is
// written outside the copy, and no link in the copy leads out of it.
func (c Copier) Out(ctx context.Context, source, dest string) error {
	here, err := os.Stat(dest)
	dest = target(source, dest, err == nil && here.IsDir())
	for range maxLinks {
		archive, info, err := c.Guest.Pack(ctx, c.path(source))
		if err != nil {
			return err
		}
		if info.Mode.IsRegular() || info.Mode.IsDir() {
			defer archive.Close()
			return c.extract(archive, dest)
		}
		_ = archive.Close()
		if info.Mode.Type() != fs.ModeSymlink {
			return fmt.Errorf("%.200s is neither a regular file nor a directory", source)
		}
		source = info.Target
		if !filepath.IsAbs(source) {
			source = filepath.Join(filepath.Dir(info.Path), source)
		}
	}
	return fmt.Errorf("%.200s is reached through more than %d links", source, maxLinks)
}
