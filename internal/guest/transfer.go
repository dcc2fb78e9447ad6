package guest

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// receive has consume read what the caller sends, and then describes path.
func (c *actingUser) receive(s *wire.Stream, path string, consume func(io.Reader) error) error {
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
	info, err := c.lstat(path)
	if err != nil {
		return err
	}
	return s.Send(info)
}

func (h *interactServer) read(ctx context.Context, req interact.ReadRequest, s *wire.Stream) error {
	return h.withPath(s.UntilHangUp(ctx), req.Path, func(c *actingUser, path string) error {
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
		if err := s.Send(c.describe(path, stat)); err != nil {
			return err
		}
		return s.SendOutput(func(w *bufio.Writer) error { return wire.CopyTo(w)(f) })
	})
}

// write serves interact.Write. A write that fails leaves the file as it was. One that succeeds
// writes in place, so that the file keeps its owner, mode and links, and watchers see a write.
func (h *interactServer) write(ctx context.Context, p interact.Path, s *wire.Stream) error {
	// The workload cannot see this file, and its user need not be able to create one.
	spool, spoolErr := os.OpenFile(agent.UpperDir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	if spoolErr == nil {
		defer spool.Close()
	}
	return h.withPath(ctx, p, func(c *actingUser, path string) error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		_, statErr := os.Lstat(path)
		f, old, err := openRegular(path, unix.O_WRONLY|unix.O_CREAT, 0o644)
		if err != nil {
			return err
		}
		defer f.Close()
		if errors.Is(statErr, fs.ErrNotExist) { // whatever the umask. Watchers see the change, as they do at E2B.
			if err := f.Chmod(0o644); err != nil {
				return err
			}
		}
		return c.receive(s, path, func(content io.Reader) (err error) {
			switch {
			case old.Size() == 0:
				err = fill(f, content)
			case spoolErr != nil:
				err = spoolErr
			default:
				err = overwrite(f, content, spool)
			}
			if err == nil {
				return f.Close() // a program cannot be run while it is open
			}
			if errors.Is(statErr, fs.ErrNotExist) {
				_ = os.Remove(path)
			}
			return err
		})
	})
}

// fill writes content to an empty file, which is empty again if that fails.
func fill(f *os.File, content io.Reader) error {
	_, err := io.Copy(f, content)
	if err != nil {
		_ = f.Truncate(0)
	}
	return err
}

// overwrite touches f only once all of content is in spool, and f has room for it.
func overwrite(f *os.File, content io.Reader, spool *os.File) error {
	size, err := io.Copy(spool, content)
	if err != nil {
		return err
	}
	if size > 0 {
		if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size); err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
			return os.NewSyscallError("fallocate", err)
		}
	}
	if _, err := io.Copy(f, io.NewSectionReader(spool, 0, size)); err != nil {
		return err
	}
	return f.Truncate(size)
}
