package supervisor

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/guest/api"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/wire"
)

const maxCopyDepth = 128

// copyIn sends a directory of the host to the guest.
func (s *supervisor) copyIn(ctx context.Context, c sandbox.Copy) error {
	root, err := openSource(c)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer root.Close()
	_, stream, err := api.Unpack.Open(ctx, s.agent, api.UnpackRequest{Dir: c.To})
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()

	frames := stream.Writer(wire.Stdin)
	buffer := bufio.NewWriterSize(frames, 64<<10)
	a := archiver{tar.NewWriter(io.MultiWriter(s.Vault.Identity.Screen(), buffer)), int64(s.Plan.Limits.Disk)}
	if err := a.add(root, "."); err != nil {
		return err
	}
	if err := errors.Join(a.Close(), buffer.Flush(), frames.Close()); err != nil {
		return err
	}
	return stream.Receive(&wire.None{})
}

func openSource(c sandbox.Copy) (*os.File, error) {
	if c.Within != "" {
		return c.OpenWithin()
	}
	return openBeneath(unix.AT_FDCWD, c.From)
}

// An archiver writes a tree that others can change as it reads. It goes by
// descriptors, so that nothing can be swapped for a link out of the tree.
type archiver struct {
	*tar.Writer
	room int64
}

// openBeneath pins a file, or a link, without opening it.
func openBeneath(dir int, name string) (*os.File, error) {
	fd, err := unix.Openat(dir, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// add archives what pinned refers to. Sockets, pipes and devices are left out.
func (a *archiver) add(pinned *os.File, name string) error {
	info, err := pinned.Stat()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime()}
	switch {
	case info.IsDir():
		header.Typeflag = tar.TypeDir
	case name == ".":
		return fmt.Errorf("%s is not a directory", pinned.Name())
	case info.Mode().IsRegular():
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	case info.Mode()&fs.ModeSymlink != 0:
		target := make([]byte, unix.PathMax)
		n, err := unix.Readlinkat(int(pinned.Fd()), "", target)
		if err != nil {
			return &fs.PathError{Op: "readlink", Path: name, Err: err}
		}
		header.Typeflag, header.Linkname = tar.TypeSymlink, string(target[:n])
		return a.WriteHeader(header)
	default:
		return nil
	}
	if a.room -= header.Size; a.room < 0 {
		return errors.New("the files do not fit in the disk limit")
	}
	if err := a.WriteHeader(header); err != nil {
		return err
	}

	file, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", pinned.Fd()))
	if err != nil {
		return err
	}
	defer file.Close()
	if info.IsDir() {
		return a.addEntries(file, name)
	}
	if _, err := io.CopyN(a, file, header.Size); err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	return nil
}

func (a *archiver) addEntries(dir *os.File, name string) error {
	if strings.Count(name, "/") >= maxCopyDepth {
		return fmt.Errorf("directories are nested more than %d deep", maxCopyDepth)
	}
	entries, err := dir.Readdirnames(0)
	if err != nil {
		return err
	}
	slices.Sort(entries)
	for _, entry := range entries {
		pinned, err := openBeneath(int(dir.Fd()), entry)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return err
		}
		if err := errors.Join(a.add(pinned, path.Join(name, entry)), pinned.Close()); err != nil {
			return err
		}
	}
	return nil
}
