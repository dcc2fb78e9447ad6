package filecopy

import (
	"archive/tar"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const maxEntries = 1_000_000

// An extraction writes out a hostile archive, whose entries must come depth first.
type extraction struct {
	Copier
	archive *tar.Reader
	root    *os.Root
	// dir is the latest directory. It and those above it are known not to be links.
	dir     string
	written int64
}

// extract makes dest a copy of the archive's first entry, with all that is below that.
func (c Copier) extract(r io.Reader, dest string) error {
	e := extraction{Copier: c, archive: tar.NewReader(r), dir: "."}
	top, err := e.archive.Next()
	if err != nil {
		return fmt.Errorf("read from the sandbox: %w", err)
	}
	dir := dest
	if top.Typeflag == tar.TypeReg {
		dir = filepath.Dir(dest)
	} else if top.Typeflag != tar.TypeDir {
		return errors.New("the sandbox sent neither a regular file nor a directory")
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	if e.root, err = os.OpenRoot(dir); err != nil {
		return err
	}
	defer e.root.Close()
	if top.Typeflag == tar.TypeReg {
		return e.writeFile(filepath.Base(dest), top)
	}

	for range maxEntries {
		header, err := e.archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read from the sandbox: %w", err)
		}
		name, err := filepath.Rel(top.Name, header.Name)
		if err != nil || !e.follows(name) {
			return fmt.Errorf("the sandbox sent %.200q, which is not part of what was asked for", header.Name)
		}
		if err := e.add(name, header); err != nil {
			return err
		}
	}
	return fmt.Errorf("the source has %d files or more, which is the limit", maxEntries)
}

// follows reports whether name is directly in dir, or in a directory above that.
func (e *extraction) follows(name string) bool {
	parent := filepath.Dir(name)
	return filepath.IsLocal(name) && name != "." && len(name) < unix.PathMax &&
		(parent == "." || strings.HasPrefix(e.dir+"/", parent+"/"))
}

func (e *extraction) add(name string, header *tar.Header) error {
	switch header.Typeflag {
	case tar.TypeReg:
		return e.writeFile(name, header)
	case tar.TypeDir:
		e.dir = name
		err := e.root.Mkdir(name, permissions(header)|0o700)
		if old, statErr := e.root.Lstat(name); errors.Is(err, fs.ErrExist) && statErr == nil && old.IsDir() {
			return nil
		}
		return err
	case tar.TypeSymlink:
		if staysInside(name, header.Linkname) {
			return e.replace(name, func(draft string) error { return e.root.Symlink(header.Linkname, draft) })
		}
		e.LeftOut(name, fmt.Sprintf("it is a link to %.200s, which may be outside the copy", header.Linkname))
		return nil
	}
	return fmt.Errorf("the sandbox sent %.200q, which is not a file, a directory or a symbolic link", name)
}

// staysInside allows a link to climb only at its start, since ".." after a name that is
// itself a link could lead anywhere.
func staysInside(name, target string) bool {
	steps := strings.Split(target, "/")
	for len(steps) > 0 && (steps[0] == ".." || steps[0] == ".") {
		steps = steps[1:]
	}
	return !filepath.IsAbs(target) && !slices.Contains(steps, "..") && filepath.IsLocal(filepath.Join(filepath.Dir(name), target))
}

// permissions are without the set-ID bits, and let nobody else write.
func permissions(header *tar.Header) fs.FileMode { return fs.FileMode(header.Mode) & 0o755 }

func (e *extraction) writeFile(name string, header *tar.Header) error {
	if header.Size > int64(e.MaxBytes)-e.written {
		return fmt.Errorf("%s would take the copy over its limit of %s; raise --max-size", name, e.MaxBytes)
	}
	e.written += header.Size
	return e.replace(name, func(draft string) error {
		file, err := e.root.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, permissions(header))
		if err != nil {
			return err
		}
		_, err = io.Copy(file, e.archive)
		return errors.Join(err, file.Close(), e.root.Chtimes(draft, header.ModTime, header.ModTime))
	})
}

// replace has create make a draft, and renames that. So an old file is neither lost to
// a copy that fails, nor written through if it is a link.
func (e *extraction) replace(name string, create func(draft string) error) error {
	if old, err := e.root.Lstat(name); err == nil && old.Mode().Type()&^fs.ModeSymlink != 0 {
		return fmt.Errorf("%s is not a regular file, and is not replaced", filepath.Join(e.root.Name(), name))
	}
	draft := filepath.Join(filepath.Dir(name), ".paddock-"+rand.Text())
	err := create(draft)
	if err == nil {
		err = e.root.Rename(draft, name)
	}
	if err != nil {
		_ = e.root.Remove(draft)
		return fmt.Errorf("copy %s: %w", name, err)
	}
	return nil
}
