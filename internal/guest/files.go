package guest

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The functions in this file run inside the workload's namespaces, on files that
// may be anything at all.

// readFile reads a regular file of modest size.
func readFile(path string) ([]byte, error) {
	const maxSize = 4 << 20
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() || info.Size() > maxSize {
		return nil, fmt.Errorf("%s is not a regular file of at most %d bytes", path, maxSize)
	}
	return io.ReadAll(io.LimitReader(f, maxSize))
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
	_, err = f.Write(content)
	if err = errors.Join(err, f.Chmod(0o644), f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		_ = os.Remove(f.Name())
	}
	return err
}

// unpack fills dir from the archive on s.
func (w *workload) unpack(dir string, s *wire.Stream) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	input := s.Reader(wire.Stdin)
	err := w.inside(func() error {
		archive := tar.NewReader(input)
		for {
			header, err := archive.Next()
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			if err := w.extract(filepath.Join(dir, header.Name), header, archive); err != nil {
				return err
			}
		}
	})
	// The supervisor listens only once it has sent everything.
	_, _ = io.Copy(io.Discard, input)
	if errors.Is(err, unix.ENOSPC) {
		return errors.New("the files do not fit in the disk limit")
	} else if err != nil {
		return err
	}
	return s.Send(wire.None{})
}

func (w *workload) extract(path string, header *tar.Header, content io.Reader) (err error) {
	if header.Typeflag != tar.TypeDir {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.RemoveAll(path)); err != nil {
			return err
		}
	}
	switch header.Typeflag {
	case tar.TypeSymlink:
		return errors.Join(os.Symlink(header.Linkname, path), os.Lchown(path, w.user.UID, w.user.GID))
	case tar.TypeDir:
		err = os.MkdirAll(path, 0o755)
	default:
		err = writeNew(path, content)
	}
	if err != nil {
		return err
	}
	return errors.Join(
		os.Chown(path, w.user.UID, w.user.GID),
		os.Chmod(path, header.FileInfo().Mode().Perm()),
		os.Chtimes(path, header.ModTime, header.ModTime),
	)
}

func writeNew(path string, content io.Reader) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
