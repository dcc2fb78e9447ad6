package guest

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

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

func (h *interactServer) write(ctx context.Context, p interact.Path, s *wire.Stream) error {
	return h.withPath(ctx, p, func(c *actingUser, path string) error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		f, _, err := openRegular(path, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, 0o644)
		if err != nil {
			return err
		}
		defer f.Close()
		return c.receive(s, path, func(content io.Reader) error {
			if _, err := io.Copy(f, content); err != nil {
				return err
			}
			return f.Close() // a program cannot be run while it is open
		})
	})
}
