package trial

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// entryCost is what each file or directory counts for, so that empty ones are bounded too.
	entryCost = 4 << 10
	maxName   = 4 << 10
)

// A Parcel is files to send over a stream, by the names that they arrive under.
type Parcel map[string]Source

// A Source is a file or directory of this machine.
type Source struct {
	Path string
	// Skip, if set, says which names below Path stay behind.
	Skip func(name string, isDir bool) bool
}

// Send follows a link that the parcel names, and copies those below it as links.
// Sockets, pipes and devices are left out.
func (p Parcel) Send(s *wire.Stream) error {
	frames := s.Writer(wire.Stdin)
	buffer := bufio.NewWriterSize(frames, 64<<10)
	archive := tar.NewWriter(buffer)
	for name, from := range p {
		top, err := filepath.EvalSymlinks(from.Path)
		if err != nil {
			return err
		}
		err = filepath.WalkDir(top, func(file string, entry fs.DirEntry, err error) error {
			below, _ := filepath.Rel(top, file) // it is inside
			switch {
			case err != nil:
				return err
			case below == "." || from.Skip == nil || !from.Skip(below, entry.IsDir()):
				return pack(archive, path.Join(name, below), file)
			case entry.IsDir():
				return fs.SkipDir
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), buffer.Flush(), frames.Close())
}

func pack(archive *tar.Writer, name, file string) error {
	info, err := os.Lstat(file)
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag = tar.TypeDir
		return archive.WriteHeader(header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(file); err != nil {
			return err
		}
		return archive.WriteHeader(header)
	case 0:
		content, err := os.Open(file)
		if err != nil {
			return err
		}
		defer content.Close()
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err = io.CopyN(archive, content, header.Size)
		return err
	}
	return nil
}

// An Inbox is a directory for a parcel from a sender who is not trusted. Nothing is
// written outside it.
type Inbox struct {
	Dir   string
	Limit plan.Size
	// Links admits symbolic links. Whoever reads Dir must then take care with them.
	Links bool
}

// Receive fills the inbox from a stream.
func (in Inbox) Receive(s *wire.Stream) error {
	root, err := os.OpenRoot(in.Dir)
	if err != nil {
		return err
	}
	defer root.Close()
	frames := s.Reader(wire.Stdin)
	archive := tar.NewReader(frames)
	for room := int64(in.Limit); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, io.LimitReader(frames, entryCost))
			return err
		} else if err != nil {
			return err
		}
		if len(header.Name) > maxName {
			return fmt.Errorf("a file's path is longer than the limit of %d bytes", maxName)
		}
		// A directory or a link can claim any size, even one below zero.
		header.Name, header.Size = path.Clean(header.Name), max(header.Size, 0)
		names := entryCost * (1 + missingParents(root, header.Name))
		if header.Size > room-names {
			return fmt.Errorf("the files take more than the limit of %s", in.Limit)
		}
		room -= header.Size + names
		if err := in.unpack(root, header, archive); err != nil {
			return err
		}
	}
}

// missingParents counts the directories that must be made for a name.
func missingParents(root *os.Root, name string) (count int64) {
	for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
		if _, err := root.Stat(dir); err == nil {
			break
		}
		count++
	}
	return count
}

func (in Inbox) unpack(root *os.Root, header *tar.Header, content io.Reader) error {
	name, mode := header.Name, header.FileInfo().Mode().Perm()
	if err := root.MkdirAll(path.Dir(name), 0o755); err != nil {
		return err
	}
	switch {
	case header.Typeflag == tar.TypeDir:
		return root.MkdirAll(name, mode|0o700)
	case header.Typeflag == tar.TypeSymlink && in.Links:
		if err := root.Symlink(header.Linkname, name); !errors.Is(err, fs.ErrExist) { // one source may be inside another
			return err
		}
		return nil
	case header.Typeflag == tar.TypeReg:
		file, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return errors.Join(err, file.Close(), root.Chtimes(name, header.ModTime, header.ModTime)) // builds go by times
	}
	return fmt.Errorf("%q is not a file or a directory", name)
}
