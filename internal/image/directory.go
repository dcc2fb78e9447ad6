package image

import (
	"archive/tar"
	"context"
	"crypto/sha256"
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

	"github.com/paddock-sandbox/paddock/internal/image/layer"
)

// directoryConfig stands in for the configuration that a directory does not have.
func directoryConfig() Config {
	return Config{
		Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
		Cmd: []string{"/bin/sh"},
	}
}

// fromDirectory pulls a root filesystem as an image of one layer.
func (p *pull) fromDirectory(ctx context.Context, path string) (Image, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &unix.OpenHow{
		Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS,
	})
	if errors.Is(err, unix.ELOOP) { // the policy judged the path by its spelling
		return Image{}, errors.New("the path goes through a symbolic link; give the directory's real path")
	} else if err != nil {
		return Image{}, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	root := os.NewFile(uintptr(fd), path)
	defer root.Close()

	whole, fingerprint := &blob{}, sha256.New()
	err = walkTree(ctx, root, func(name string, _ *os.File, info fs.FileInfo) error {
		whole.size += info.Size()
		_, err := fmt.Fprintf(fingerprint, "%q %s\n", name, stamp(info))
		return err
	})
	if err != nil {
		return Image{}, err
	}
	k := key("dir", string(fingerprint.Sum(nil)))
	if img, ok := p.recall(k); ok {
		return img, nil
	}
	p.meter.start([]*blob{whole})
	j, err := p.begin(ctx, k, nil)
	if err != nil {
		return Image{}, err
	}
	defer j.end()
	defer p.meter.done(whole)
	return p.cached(ctx, k, func() (Image, error) {
		img := Image{Config: directoryConfig()}
		path, err := p.convert(ctx, j, func(builder *layer.Builder) (string, error) {
			r, w := io.Pipe()
			defer r.Close()
			go func() { w.CloseWithError(archiveTree(ctx, w, root)) }()
			archive := newTally(ctx, r, func(n int64) { p.meter.reach(whole, n) })
			err := builder.Add(archive)
			img.Digest = archive.sum().String()
			return key(img.Digest), err
		})
		img.Layers = []string{path}
		return img, err
	})
}

// A visitor is given each file of a tree as an O_PATH descriptor, so that nothing
// renamed meanwhile can lead it elsewhere.
type visitor func(name string, f *os.File, info fs.FileInfo) error

// walkTree visits root and all below it in the order of their names. It follows no
// link, and leaves the directories on which something is mounted empty.
func walkTree(ctx context.Context, root *os.File, visit visitor) error {
	var entries int
	var home uint64
	var walk func(name string, f *os.File) error
	walk = func(name string, f *os.File) error {
		if entries++; entries > layer.MaxEntries || strings.Count(name, "/") > layer.MaxDepth {
			return fmt.Errorf("the directory exceeds the limit of %d entries or %d levels", layer.MaxEntries, layer.MaxDepth)
		}
		info, err := f.Stat()
		if err = errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		if err := visit(name, f, info); err != nil || !info.IsDir() {
			return err
		}
		var st unix.Statx_t
		if err := unix.Statx(int(f.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &st); err != nil {
			return &fs.PathError{Op: "statx", Path: name, Err: err}
		}
		if f == root {
			home = st.Mnt_id
		} else if st.Mnt_id != home {
			return nil
		}
		dir, err := os.Open(procPath(f))
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		children, err := dir.Readdirnames(0)
		dir.Close()
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		slices.Sort(children)
		for _, child := range children {
			fd, err := unix.Openat(int(f.Fd()), child, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
			if err != nil {
				return &fs.PathError{Op: "open", Path: name + "/" + child, Err: err}
			}
			opened := os.NewFile(uintptr(fd), child)
			err = walk(name+"/"+child, opened)
			opened.Close()
			if err != nil {
				return err
			}
		}
		return nil
	}
	return walk(".", root)
}

// procPath returns a path to the very file that f is, even if that is a symbolic link.
func procPath(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }

// archiveTree writes the tree at root as a tar archive.
func archiveTree(ctx context.Context, w io.Writer, root *os.File) error {
	a := archiver{tar: tar.NewWriter(w), first: map[[2]uint64]string{}, buf: make([]byte, 64<<10)}
	err := walkTree(ctx, root, func(name string, f *os.File, info fs.FileInfo) error {
		if err := a.add(name, f, info); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return a.tar.Close()
}

type archiver struct {
	tar   *tar.Writer
	first map[[2]uint64]string // the first name of each device and inode, for hard links
	buf   []byte               // as large as any extended attribute or link target
}

func (a *archiver) add(name string, f *os.File, info fs.FileInfo) error {
	if info.Mode()&fs.ModeSocket != 0 {
		return nil // tar has no such type, and no listener would come with it
	}
	st := info.Sys().(*syscall.Stat_t)
	if id := [2]uint64{st.Dev, st.Ino}; st.Nlink > 1 && !info.IsDir() {
		if first, ok := a.first[id]; ok {
			return a.tar.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: first})
		}
		a.first[id] = name
	}
	h, err := tar.FileInfoHeader(numericOwner{info}, "")
	if err != nil {
		return err
	}
	h.Name, h.Format, h.AccessTime, h.ChangeTime = name, tar.FormatPAX, time.Time{}, time.Time{}
	if h.Typeflag == tar.TypeSymlink {
		n, err := unix.Readlinkat(int(f.Fd()), "", a.buf)
		if err != nil {
			return err
		}
		h.Linkname = string(a.buf[:n])
	}
	if h.PAXRecords, err = a.xattrs(procPath(f)); err != nil {
		return fmt.Errorf("read extended attributes: %w", err)
	}
	if err := a.tar.WriteHeader(h); err != nil || h.Size == 0 {
		return err
	}
	contents, err := os.Open(procPath(f))
	if err != nil {
		return err
	}
	defer contents.Close()
	n, err := io.CopyBuffer(a.tar, io.LimitReader(contents, h.Size), a.buf)
	if err == nil && n < h.Size {
		err = errors.New("the file shrank while it was read")
	}
	return err
}

func (a *archiver) xattrs(path string) (map[string]string, error) {
	n, err := unix.Listxattr(path, a.buf)
	if errors.Is(err, unix.ENOTSUP) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	records := map[string]string{}
	for name := range strings.FieldsFuncSeq(string(a.buf[:n]), func(r rune) bool { return r == 0 }) {
		size, err := unix.Getxattr(path, name, a.buf)
		if err != nil {
			return nil, err
		}
		records["SCHILY.xattr."+name] = string(a.buf[:size])
	}
	return records, nil
}

// numericOwner keeps the host's user and group names out of a header.
type numericOwner struct{ fs.FileInfo }

func (numericOwner) Uname() (string, error) { return "", nil }
func (numericOwner) Gname() (string, error) { return "", nil }
