package guest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The functions in this file run in the workload's root.

// readFile reads a regular file of modest size.
func readFile(path string) ([]byte, error) {
	const maxSize = 4 << 20
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() || info.Size() > maxSize {
		return nil, fmt.Errorf("%s is not a regular file of at most %d bytes", path, maxSize)
	}
	// In a restored VM each new page is a fault on the host, so the buffer should not have to grow.
	content := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	_, err = content.ReadFrom(io.LimitReader(f, maxSize))
	return content.Bytes(), err
}

// replaceFile puts a new file at path, whatever was there, in one step.
func replaceFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".paddock-*")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name()) // unless it has been renamed
	defer f.Close()
	if _, err := f.Write(content); err != nil {
		return err
	}
	if err := f.Chmod(0o644); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}

// readDir returns the sorted names in a directory that has no more than limit.
func readDir(path string, limit int) ([]string, error) {
	dir, err := openFile(path, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(limit + 1)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	} else if len(names) > limit {
		return nil, wire.Limit.Errorf("%s has more than %d files", path, limit)
	}
	slices.Sort(names)
	return names, nil
}

// openFile never blocks. It refuses the links in /proc to what a process has open, since
// that may be a file from outside the workload.
func openFile(path string, flags int, mode fs.FileMode) (*os.File, error) {
	how := &unix.OpenHow{
		Flags: uint64(flags | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOCTTY), Mode: uint64(mode), Resolve: unix.RESOLVE_NO_MAGICLINKS,
	}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, how)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// openRegular refuses pipes and devices, whose content might never end.
func openRegular(path string, flags int, mode fs.FileMode) (*os.File, fs.FileInfo, error) {
	f, err := openFile(path, flags, mode)
	if err != nil {
		return nil, nil, err
	}
	stat, err := f.Stat()
	switch {
	case err != nil:
	case stat.IsDir():
		err = &fs.PathError{Op: "open", Path: path, Err: unix.EISDIR}
	case !stat.Mode().IsRegular():
		err = wire.Invalid.Errorf("%s is not a regular file", path)
	default:
		return f, stat, nil
	}
	_ = f.Close()
	return nil, nil, err
}
