package tarfile

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// ExactTimes is the format that does not round a header's time to a second.
const ExactTimes = tar.FormatPAX

// A Writer takes entries as a [tar.Writer] does.
type Writer interface {
	io.Writer
	WriteHeader(*tar.Header) error
}

// WriteEntry adds an entry, with as much of content as the header's size says.
func WriteEntry(archive Writer, header *tar.Header, content io.Reader) error {
	if err := archive.WriteHeader(header); err != nil || header.Size == 0 {
		return err
	}
	_, err := io.CopyN(archive, content, header.Size)
	if errors.Is(err, io.EOF) {
		return invalidf("%s became shorter while it was read", header.Name)
	}
	return err
}

// A Packer adds trees of files to an archive. Any of its functions may be nil.
type Packer struct {
	// Skip reports whether to leave out a file, with all that is below it.
	Skip func(path string, info fs.FileInfo) bool
	// List replaces the usual way to read the names in a directory.
	List func(dir string) ([]string, error)
	// Open replaces the usual way to open a regular file.
	Open func(path string) (*os.File, error)
}

// Pack adds the file or directory at path under the given name, depth first and in order.
// Links stay links. Sockets, pipes, devices and files that vanish meanwhile are left out.
func (p Packer) Pack(archive *tar.Writer, path, name string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if p.Skip != nil && p.Skip(path, info) {
		return nil
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: ExactTimes}
	switch info.Mode().Type() {
	case 0:
		return p.packFile(archive, path, header)
	case fs.ModeDir:
		return p.packDir(archive, path, header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		header.Linkname, err = os.Readlink(path)
		if err != nil {
			return err
		}
		return archive.WriteHeader(header)
	}
	return nil
}

func (p Packer) packFile(archive *tar.Writer, path string, header *tar.Header) error {
	if p.Open == nil {
		p.Open = os.Open
	}
	file, err := p.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	return WriteEntry(archive, header, file)
}

func (p Packer) packDir(archive *tar.Writer, path string, header *tar.Header) error {
	if p.List == nil {
		p.List = listDir
	}
	header.Typeflag = tar.TypeDir
	header.Name += "/"
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	names, err := p.List(path)
	if err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		if err := p.Pack(archive, filepath.Join(path, name), filepath.Join(header.Name, name)); err != nil {
			return err
		}
	}
	return nil
}

func listDir(path string) ([]string, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(0)
}
