package guest

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/files/workspace"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// packer packs the workload's files, and leaves /proc and /sys empty. It runs in the workload's root.
var packer = tarfile.Packer{
	List: func(dir string) ([]string, error) {
		const maxNames = 200_000 // since they are sorted in memory
		if dir == "/proc" || dir == "/sys" {
			return nil, nil
		}
		return readDir(dir, maxNames)
	},
	Open: func(path string) (*os.File, error) {
		f, _, err := openRegular(path, unix.O_RDONLY|unix.O_NOFOLLOW, 0)
		return f, err
	},
}

// withArchiveCode marks the errors that an archive causes as invalid requests.
func withArchiveCode(err error) error {
	if _, ok := errors.AsType[tarfile.InvalidError](err); ok {
		return wire.Invalid.Wrap(err)
	}
	return err
}

// pack serves interact.Pack.
func (h *interactServer) pack(ctx context.Context, p interact.Path, s *wire.Stream) error {
	return h.withPath(s.UntilHangUp(ctx), p, func(c *actingUser, path string) error {
		info, err := c.lstat(path)
		if err != nil {
			return err
		}
		if err := s.Send(info); err != nil {
			return err
		}
		return s.SendOutput(func(w *bufio.Writer) error {
			archive := tar.NewWriter(w)
			if err := packer.Pack(archive, path, filepath.Join(".", filepath.Base(path))); err != nil {
				return withArchiveCode(err)
			}
			return archive.Close()
		})
	})
}

// listTree serves agent.ListTree.
func listTree(_ context.Context, dir string, w *bufio.Writer) (wire.None, error) {
	archive := tar.NewWriter(w)
	err := withDir(dir, func(t workspace.Tree) error {
		return t.Walk(func(name string, entry fs.DirEntry) (enter bool, err error) {
			header := &tar.Header{Name: name, Typeflag: tar.TypeFifo, Format: tar.FormatGNU}
			info, err := t.Lstat(name)
			if err != nil {
				return false, err
			}
			header.Mode = int64(info.Mode().Perm())
			switch entry.Type() {
			case 0:
				header.Typeflag = tar.TypeReg
			case fs.ModeDir:
				header.Typeflag = tar.TypeDir
			case fs.ModeSymlink:
				header.Typeflag = tar.TypeSymlink
				header.Linkname, err = t.Readlink(name)
				if err != nil {
					return false, err
				}
			}
			return true, archive.WriteHeader(header)
		})
	})
	if err != nil {
		return wire.None{}, err
	}
	return wire.None{}, archive.Close()
}

// unpack serves interact.Unpack. It has the rights of the caller's user, and stays in the
// directory.
func (h *interactServer) unpack(ctx context.Context, p interact.Path, s *wire.Stream) error {
	return h.withPath(ctx, p, func(c *actingUser, dir string) error {
		extractor, err := openExtractor(dir)
		if err != nil {
			return err
		}
		defer extractor.Root.Close()
		return c.receive(s, dir, func(archive io.Reader) error {
			return withArchiveCode(tarfile.Each(archive, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
				if header.Typeflag == tar.TypeXGlobalHeader {
					return nil
				}
				return extractor.Extract(strings.TrimLeft(header.Name, "/"), header, content)
			}))
		})
	})
}

// openExtractor makes dir if it is missing. The caller closes the extractor's root.
func openExtractor(dir string) (tarfile.Extractor, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return tarfile.Extractor{}, err
	}
	root, err := os.OpenRoot(dir)
	return tarfile.Extractor{Root: root, Symlinks: true, HardLinks: true, IgnoreUmask: true}, err
}

// unpack serves agent.Unpack, which puts a task's own files in place. Unlike a caller's, they
// are written as root, follow the image's links and replace whatever is in their way.
func (srv *server) unpack(_ context.Context, req agent.UnpackRequest, s *wire.Stream) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	w, archive := srv.current(), s.Reader(wire.Stdin)
	err := w.inWorkloadRoot(func() error {
		times := tarfile.DirTimes{}
		defer times.Apply(os.Chtimes)
		return tarfile.Each(archive, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
			path := filepath.Join(req.Dir, header.Name)
			if header.Typeflag == tar.TypeDir {
				times[path] = header.ModTime
				return w.installDir(path, header)
			}
			return w.installFile(path, header, content)
		})
	})
	// The supervisor reads our answer only once it has sent everything.
	_, _ = io.Copy(io.Discard, archive)
	if errors.Is(err, unix.ENOSPC) {
		return errors.New("the files do not fit in the disk limit")
	} else if err != nil {
		return err
	}
	return s.Send(wire.None{})
}

func (w *workload) installDir(path string, header *tar.Header) error {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	return errors.Join(os.Chown(path, w.user.UID, w.user.GID), os.Chmod(path, header.FileInfo().Mode().Perm()))
}

func (w *workload) installFile(path string, header *tar.Header, content io.Reader) error {
	extractor, err := openExtractor(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer extractor.Root.Close()
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	if err := extractor.Extract(filepath.Base(path), header, content); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return os.Lchown(path, w.user.UID, w.user.GID)
}
