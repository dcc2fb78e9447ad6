package guest

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// send answers with info, and then with what produce writes.
func send(s *wire.Stream, info interact.FileInfo, produce func(io.Writer) error) error {
	if err := s.Send(info); err != nil {
		return err
	}
	frames := s.Writer(wire.Stdout)
	buffer := bufio.NewWriterSize(frames, 32<<10)
	if err := errors.Join(produce(buffer), buffer.Flush()); err != nil {
		return err
	}
	return frames.Close()
}

// receive has consume read what the caller sends, and then describes path.
func (v *visitor) receive(s *wire.Stream, path string, consume func(io.Reader) error) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	content := s.Reader(wire.Stdin)
	if err := consume(content); errors.Is(err, unix.ENOSPC) {
		return wire.NoSpace.Errorf("%s does not fit in the sandbox's disk limit", path)
	} else if err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, content); err != nil { // an archive may be padded
		return err
	}
	info, err := v.lstat(path)
	if err != nil {
		return err
	}
	return s.Send(info)
}

func (h *host) read(ctx context.Context, req interact.ReadRequest, s *wire.Stream) error {
	return h.visit(whileListening(ctx, s), req.Path, func(v *visitor, path string) error {
		f, stat, err := openRegular(path, unix.O_RDONLY, 0)
		if err != nil {
			return err
		}
		defer f.Close()
		if req.Offset != 0 {
			if _, err := f.Seek(req.Offset, io.SeekStart); err != nil {
				return err
			}
		}
		return send(s, v.describe(path, stat), func(w io.Writer) error {
			_, err := io.Copy(w, f)
			return err
		})
	})
}

func (h *host) write(ctx context.Context, p interact.Path, s *wire.Stream) error {
	return h.visit(ctx, p, func(v *visitor, path string) error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		f, _, err := openRegular(path, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, 0o644)
		if err != nil {
			return err
		}
		defer f.Close()
		return v.receive(s, path, func(content io.Reader) error {
			_, err := io.Copy(f, content)
			return errors.Join(err, f.Close()) // a program cannot be run while it is open
		})
	})
}

func (h *host) pack(ctx context.Context, p interact.Path, s *wire.Stream) error {
	return h.visit(whileListening(ctx, s), p, func(v *visitor, path string) error {
		info, err := v.lstat(path)
		if err != nil {
			return err
		}
		return send(s, info, func(w io.Writer) error {
			archive := tar.NewWriter(w)
			if err := packTree(archive, path, filepath.Join(".", filepath.Base(path))); err != nil {
				return err
			}
			return archive.Close()
		})
	})
}

func packTree(archive *tar.Writer, path, name string) error {
	const maxNames = 200_000 // in one directory, since they are sorted in memory
	stat, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: int64(stat.Mode().Perm()), ModTime: stat.ModTime()}
	switch stat.Mode().Type() {
	case 0:
		return packFile(archive, path, header)
	case fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(path); err != nil {
			return err
		}
		return archive.WriteHeader(header)
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, name+"/"
		if err := archive.WriteHeader(header); err != nil || path == "/proc" || path == "/sys" {
			return err
		}
		entries, err := readDir(path, maxNames)
		for i := 0; err == nil && i < len(entries); i++ {
			err = packTree(archive, filepath.Join(path, entries[i]), filepath.Join(name, entries[i]))
		}
		return err
	}
	return nil
}

func packFile(archive *tar.Writer, path string, header *tar.Header) error {
	f, stat, err := openRegular(path, unix.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	header.Typeflag, header.Size = tar.TypeReg, stat.Size()
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err = io.CopyN(archive, f, header.Size); errors.Is(err, io.EOF) {
		return wire.Invalid.Errorf("%s became shorter while it was read", path)
	}
	return err
}

func (h *host) unpack(ctx context.Context, p interact.Path, s *wire.Stream) error {
	return h.visit(ctx, p, func(v *visitor, dir string) error {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
		root, err := os.OpenRoot(dir)
		if err != nil {
			return err
		}
		defer root.Close()
		return v.receive(s, dir, func(content io.Reader) error {
			for archive := tar.NewReader(content); ; {
				header, err := archive.Next()
				if errors.Is(err, io.EOF) {
					return nil
				} else if err != nil {
					return wire.Invalid.Errorf("read the archive: %v", err)
				}
				if err := unpackEntry(root, header, archive); err != nil {
					return err
				}
			}
		})
	})
}

func unpackEntry(root *os.Root, header *tar.Header, content io.Reader) error {
	name, mode := filepath.Clean(strings.TrimLeft(header.Name, "/")), header.FileInfo().Mode().Perm()
	switch {
	case !filepath.IsLocal(name):
		return wire.Invalid.Errorf("the archive's %q is outside its directory", header.Name)
	case header.Typeflag == tar.TypeXGlobalHeader:
		return nil
	}
	if err := root.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	if header.Typeflag == tar.TypeDir {
		return root.MkdirAll(name, mode|0o700) // or it could not be filled
	}
	if old, err := root.Lstat(name); err == nil && old.IsDir() {
		return wire.Exists.Errorf("%s is a directory, and the archive's is not", filepath.Join(root.Name(), name))
	} else if err == nil {
		if err := root.Remove(name); err != nil {
			return err
		}
	}
	switch header.Typeflag {
	case tar.TypeSymlink:
		return root.Symlink(header.Linkname, name)
	case tar.TypeLink:
		return root.Link(strings.TrimLeft(header.Linkname, "/"), name)
	case tar.TypeReg, tar.TypeGNUSparse:
		f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(f, content)
		return errors.Join(err, f.Chmod(mode), f.Close(), root.Chtimes(name, header.ModTime, header.ModTime))
	}
	return wire.Invalid.Errorf("the archive's %q is a device or a pipe, which cannot be copied", header.Name)
}
