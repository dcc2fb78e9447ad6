package sandbox

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/tartree"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
)

const maxCopyDepth = 128

// ErrTooLarge is the error for a source that does not fit in its room.
var ErrTooLarge = errors.New("the files do not fit in the disk limit")

// A Source is a file or directory of the host that is open to be copied into a sandbox.
type Source struct {
	*os.File
	mayBeFile bool
	// forDigest leaves out times and history.
	forDigest bool
	// workspace is set if the source is one.
	workspace *workspace.Copy
	// copy is set if the source is one.
	copy Copy
}

// Close closes the source.
func (s Source) Close() error {
	if s.workspace != nil {
		s.workspace.Close()
	}
	return s.File.Close()
}

// Open opens From. The error is fs.ErrNotExist if there is nothing to copy.
func (c Copy) Open() (s Source, err error) {
	s.copy = c
	if c.Within != "" {
		s.File, err = c.OpenWithin()
	} else {
		s.File, err = pin(c.From)
	}
	return s, err
}

// OpenSource opens a file or directory that the plan names.
func (c Config) OpenSource(name string) (s Source, err error) {
	const flags = os.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY
	s.mayBeFile = true
	if c.FilesDir == "" {
		s.File, err = os.OpenFile(name, flags, 0)
		return s, err
	}
	// The policy has judged the path's first element, so no link may lead out of that
	// directory: a task's secrets are next to it.
	first, rest, _ := strings.Cut(name, "/")
	top, err := pin(filepath.Join(c.FilesDir, first))
	if err != nil {
		return s, err
	}
	info, err := top.Stat()
	if err != nil {
		_ = top.Close()
		return s, err
	}
	if info.Mode()&fs.ModeSymlink != 0 {
		_ = top.Close()
		return s, fmt.Errorf("%s is a link: name the file or directory itself", first)
	}
	if rest == "" {
		s.File = top
		return s, nil
	}
	defer top.Close()
	root, err := os.OpenRoot(tartree.Path(top))
	if err == nil {
		defer root.Close()
		s.File, err = root.OpenFile(rest, flags, 0)
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		failure.Op, failure.Path = "open", name
	}
	return s, err
}

// Archive writes the source as a tar archive whose first entry is ".". It fails if the
// files come to more than room.
func (s Source) Archive(w io.Writer, room int64) error {
	archive := tar.NewWriter(w)
	if err := s.AddTo(archive, room); err != nil {
		return err
	}
	return archive.Close()
}

// AddTo gives an archive the entries that [Source.Archive] would write.
func (s Source) AddTo(archive tarfile.Writer, room int64) error {
	a := archiver{Writer: archive, source: s, room: room}
	if err := a.add(s.File, "."); err != nil || s.workspace == nil || s.forDigest {
		return err
	}
	return s.workspace.ArchiveRepositories(archive, ".", a.reserve)
}

// ArchiveOne writes an archive of one file, link or directory, without what is in that.
func ArchiveOne(w io.Writer, pinned *os.File, name string, room int64) error {
	archive := tar.NewWriter(w)
	a := archiver{Writer: archive, room: room, shallow: true}
	if err := a.add(pinned, name); err != nil {
		return err
	}
	return archive.Close()
}

// DigestFiles writes to a hash the names, modes and content of the copies, host volumes,
// local workspace and inputs, as they would be sent now. History and times are left out,
// since they differ in every allocation.
func (c Config) DigestFiles(hash io.Writer) error {
	digest := func(s Source, err error) error {
		if err != nil {
			return err
		}
		defer s.Close()
		s.forDigest = true
		if s.workspace != nil { // the task's patch is made against the commits that the set-up had
			fmt.Fprintln(hash, s.workspace.Commits())
		}
		return s.Archive(hash, int64(c.Plan.Limits.Disk))
	}
	copies := slices.Clone(c.Copies)
	for _, v := range c.Plan.HostVolumes {
		copies = append(copies, VolumeCopy(v))
	}
	for _, dir := range copies {
		fmt.Fprintf(hash, "copy %q\n", dir.To)
		source, err := dir.Open()
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := digest(source, err); err != nil {
			return fmt.Errorf("read the files for %s: %w", dir.To, err)
		}
	}
	if w := c.Plan.Workspace; w != nil && w.Local != "" {
		if err := digest(c.OpenWorkspace()); err != nil {
			return err
		}
	}
	for _, input := range c.Plan.Inputs {
		if err := digest(c.OpenSource(input.Source)); err != nil {
			return err
		}
	}
	return nil
}

// An archiver writes a tree that others can change as it reads. It goes by
// descriptors, so that nothing can be swapped for a link out of the tree.
type archiver struct {
	tarfile.Writer
	source Source
	room   int64
	buffer []byte
	// shallow leaves directories empty.
	shallow bool
}

// pin returns a descriptor of a file, or of a link, without opening it.
func pin(name string) (*os.File, error) { return os.OpenFile(name, unix.O_PATH|unix.O_NOFOLLOW, 0) }

// add archives what pinned refers to. Sockets, pipes and devices are left out.
func (a *archiver) add(pinned *os.File, name string) error {
	info, err := pinned.Stat()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime(), Format: tarfile.ExactTimes}
	if a.source.forDigest {
		header.ModTime, header.Format = time.Time{}, tar.FormatUnknown
	}
	switch {
	case name != "." && a.source.workspace != nil && a.source.workspace.Skips(name, info.IsDir()):
		return nil
	case name != "." && a.source.copy.Withholds(name):
		return nil
	case info.IsDir():
		header.Typeflag = tar.TypeDir
	case name == "." && (!a.source.mayBeFile || !info.Mode().IsRegular()):
		return fmt.Errorf("%s is not a directory", pinned.Name())
	case info.Mode().IsRegular():
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	case info.Mode()&fs.ModeSymlink != 0:
		target, err := tartree.Readlink(pinned)
		if err != nil {
			return &fs.PathError{Op: "readlink", Path: name, Err: err}
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, target
		return a.WriteHeader(header)
	default:
		return nil
	}
	if err := a.reserve(header.Size); err != nil {
		return err
	}
	if err := a.WriteHeader(header); err != nil {
		return err
	}
	if info.IsDir() {
		return a.addEntries(pinned, name)
	}
	if err := a.addContent(pinned, header.Size); err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	return nil
}

func (a *archiver) addContent(pinned *os.File, size int64) error {
	if size == 0 {
		return nil
	}
	// With os.Open, a file would take five more system calls, to find that it cannot be polled.
	fd, err := unix.Open(tartree.Path(pinned), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: pinned.Name(), Err: err}
	}
	file := os.NewFile(uintptr(fd), pinned.Name())
	defer file.Close()
	if a.buffer == nil {
		a.buffer = make([]byte, 64<<10)
	}
	n, err := io.CopyBuffer(a.Writer, io.LimitReader(file, size), a.buffer)
	if err == nil && n < size {
		return io.EOF
	}
	return err
}

func (a *archiver) reserve(size int64) error {
	a.room -= size
	if a.room < 0 {
		return ErrTooLarge
	}
	return nil
}

func (a *archiver) addEntries(dir *os.File, name string) error {
	if a.shallow {
		return nil
	}
	if strings.Count(name, "/") >= maxCopyDepth {
		return fmt.Errorf("directories are nested more than %d deep", maxCopyDepth)
	}
	entries, err := tartree.Names(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		pinned, err := tartree.Pin(dir, entry)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		err = a.add(pinned, path.Join(name, entry))
		_ = pinned.Close() // it was never read
		if err != nil {
			return err
		}
	}
	return nil
}
