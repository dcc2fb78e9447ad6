// Package tartree reads a tree of files that others may change meanwhile, and writes it
// as a tar archive with owners, hard links and extended attributes.
package tartree

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The limits of a tree.
const (
	MaxEntries = 1 << 20
	MaxDepth   = 256
)

// A Visitor is given each file of a tree as an O_PATH descriptor, so that nothing that
// happens to the tree can lead it elsewhere. It returns fs.SkipDir to go no deeper.
type Visitor func(name string, f *os.File, info fs.FileInfo) error

// Walk visits root, as ".", and all below it in the order of their names. It follows no
// link, and leaves the directories on which something is mounted empty.
func Walk(ctx context.Context, root *os.File, visit Visitor) error {
	var entries int
	var rootMount uint64
	var walk func(name string, f *os.File) error
	walk = func(name string, f *os.File) error {
		entries++
		if entries > MaxEntries || strings.Count(name, "/") > MaxDepth {
			return fmt.Errorf("the directory exceeds the limit of %d entries or %d levels", MaxEntries, MaxDepth)
		}
		info, err := f.Stat()
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		if err := visit(name, f, info); errors.Is(err, fs.SkipDir) {
			return nil
		} else if err != nil || !info.IsDir() {
			return err
		}
		var st unix.Statx_t
		if err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &st); err != nil {
			return &fs.PathError{Op: "statx", Path: name, Err: err}
		}
		if f == root {
			rootMount = st.Mnt_id
		} else if st.Mnt_id != rootMount {
			return nil
		}
		children, err := Names(f)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		for _, child := range children {
			pinned, err := Pin(f, child)
			if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			err = walk(name+"/"+child, pinned)
			pinned.Close()
			if err != nil {
				return err
			}
		}
		return nil
	}
	return walk(".", root)
}

// Names returns the names in a directory, sorted.
func Names(dir *os.File) ([]string, error) {
	opened, err := os.Open(Path(dir))
	if err != nil {
		return nil, err
	}
	defer opened.Close()
	names, err := opened.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// Pin returns an O_PATH descriptor of a file below dir, reached through no link.
func Pin(dir *os.File, name string) (*os.File, error) {
	fd, err := unix.Openat2(int(dir.Fd()), name, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Path returns a path to the very file that f is, even if that is a symbolic link.
func Path(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

// Readlink returns the target of the symbolic link that f is.
func Readlink(f *os.File) (string, error) {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(int(f.Fd()), "", target[:])
	return string(target[:max(n, 0)]), err
}

// Archive writes the tree at root as a tar archive.
func Archive(ctx context.Context, w io.Writer, root *os.File) error {
	archive := NewWriter(w)
	if err := Walk(ctx, root, archive.Add); err != nil {
		return err
	}
	return archive.Close()
}

// A Writer adds the files that Walk visits to an archive.
type Writer struct {
	*tar.Writer
	first map[[2]uint64]string // the first name of each device and inode, for hard links
	buf   []byte               // as large as any extended attribute
}

// NewWriter returns a Writer to w, which must be closed.
func NewWriter(w io.Writer) *Writer {
	return &Writer{Writer: tar.NewWriter(w), first: map[[2]uint64]string{}, buf: make([]byte, 64<<10)}
}

// Add is a Visitor.
func (w *Writer) Add(name string, f *os.File, info fs.FileInfo) error {
	if err := w.add(name, f, info); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

func (w *Writer) add(name string, f *os.File, info fs.FileInfo) error {
	if info.Mode()&fs.ModeSocket != 0 {
		return nil // tar has no such type, and no listener would come with it
	}
	st := info.Sys().(*syscall.Stat_t)
	if id := [2]uint64{st.Dev, st.Ino}; st.Nlink > 1 && !info.IsDir() {
		if first, ok := w.first[id]; ok {
			return w.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
		}
		w.first[id] = name
	}
	h, err := w.Header(name, f, info)
	if err != nil {
		return err
	}
	if err := w.WriteHeader(h); err != nil || h.Size == 0 {
		return err
	}
	contents, err := os.Open(Path(f))
	if err != nil {
		return err
	}
	defer contents.Close()
	n, err := io.CopyBuffer(w, io.LimitReader(contents, h.Size), w.buf)
	if err == nil && n < h.Size {
		err = errors.New("the file shrank while it was read")
	}
	return err
}

// Header describes a file as Add would.
func (w *Writer) Header(name string, f *os.File, info fs.FileInfo) (*tar.Header, error) {
	h, err := tar.FileInfoHeader(numericOwner{info}, "")
	if err != nil {
		return nil, err
	}
	h.Name, h.Format, h.AccessTime, h.ChangeTime = name, tar.FormatPAX, time.Time{}, time.Time{}
	if h.Typeflag == tar.TypeSymlink {
		h.Linkname, err = Readlink(f)
		if err != nil {
			return nil, err
		}
	}
	h.PAXRecords, err = w.xattrs(Path(f))
	if err != nil {
		return nil, fmt.Errorf("read extended attributes: %w", err)
	}
	return h, nil
}

func (w *Writer) xattrs(path string) (map[string]string, error) {
	n, err := unix.Listxattr(path, w.buf)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	records := map[string]string{}
	for name := range strings.FieldsFuncSeq(string(w.buf[:n]), func(r rune) bool { return r == 0 }) {
		size, err := unix.Getxattr(path, name, w.buf)
		if err != nil {
			return nil, err
		}
		records["SCHILY.xattr."+name] = string(w.buf[:size])
	}
	return records, nil
}

// numericOwner keeps the host's user and group names out of a header.
type numericOwner struct{ fs.FileInfo }

func (numericOwner) Uname() (string, error) { return "", nil }
func (numericOwner) Gname() (string, error) { return "", nil }
