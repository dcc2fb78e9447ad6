package tarfile

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// MaxName is the length of the longest name that is extracted, as in Linux.
const MaxName = 4095

// CheckName refuses a name that is absolute, leads out of its directory or is too long.
func CheckName(name string) error {
	if len(name) > MaxName {
		return invalidf("a file's path is longer than the limit of %d bytes", MaxName)
	}
	if !filepath.IsLocal(name) {
		return invalidf("the archive's %.200q is outside its directory", name)
	}
	return nil
}

// An Extractor creates the entries of an archive below Root. Nothing outside Root is
// changed, whatever links there are. Devices, pipes and set-ID bits are never created.
type Extractor struct {
	Root *os.Root
	// Symlinks and HardLinks permit those kinds of entry. A symbolic link may point anywhere.
	Symlinks, HardLinks bool
	// IgnoreUmask gives regular files exactly the permissions that the archive has.
	IgnoreUmask bool
}

// Extract creates an entry under the given name, and its missing parents. It keeps an
// existing directory. It replaces an existing file or link, and never writes through one.
func (e Extractor) Extract(name string, header *tar.Header, content io.Reader) error {
	name = filepath.Clean(name)
	if err := CheckName(name); err != nil {
		return err
	}
	if err := e.Root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	kind, mode := header.Typeflag, header.FileInfo().Mode().Perm()
	if kind == tar.TypeDir {
		return e.Root.MkdirAll(name, mode|0o700) // or it could not be filled
	}
	regular := kind == tar.TypeReg || kind == tar.TypeGNUSparse
	permitted := regular || kind == tar.TypeSymlink && e.Symlinks || kind == tar.TypeLink && e.HardLinks
	if !permitted {
		return invalidf("the archive's %.200q is a device, a pipe or a kind of link that cannot be copied", header.Name)
	}
	if err := e.removeFile(name); err != nil {
		return err
	}
	switch kind {
	case tar.TypeSymlink:
		return e.Root.Symlink(header.Linkname, name)
	case tar.TypeLink:
		return e.Root.Link(strings.TrimLeft(header.Linkname, "/"), name)
	}
	if err := e.writeFile(name, mode, content); err != nil {
		return err
	}
	return e.Root.Chtimes(name, header.ModTime, header.ModTime)
}

// removeFile makes way for a new file. If a directory has the name, the error is fs.ErrExist.
func (e Extractor) removeFile(name string) error {
	old, err := e.Root.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case old.IsDir():
		return &fs.PathError{Op: "replace the directory", Path: filepath.Join(e.Root.Name(), name), Err: fs.ErrExist}
	}
	return e.Root.Remove(name)
}

func (e Extractor) writeFile(name string, mode fs.FileMode, content io.Reader) error {
	file, err := e.Root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := io.Copy(file, content); err != nil {
		return err
	}
	if e.IgnoreUmask {
		if err := file.Chmod(mode); err != nil {
			return err
		}
	}
	return file.Close()
}
