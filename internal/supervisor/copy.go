package supervisor

import (
	"archive/tar"
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// copyTo sends a directory of the host to the guest, if it exists.
func (s *supervisor) copyTo(ctx context.Context, conn *wire.Client, c sandbox.Copy) error {
	if err := s.send(ctx, conn, c.To, c.Open); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// send copies what open returns to a path in the guest.
func (s *supervisor) send(ctx context.Context, conn *wire.Client, to string, open func() (sandbox.Source, error)) error {
	source, err := open()
	if err != nil {
		return err
	}
	defer source.Close()
	return unpack(ctx, conn, to, func(w io.Writer) error {
		return source.Archive(io.MultiWriter(s.Vault.Identity.Screen(), w), int64(s.Plan.Limits.Disk))
	})
}

// sendSource copies a file or directory that the plan names.
func (s *supervisor) sendSource(ctx context.Context, conn *wire.Client, from, to string) error {
	if err := s.send(ctx, conn, to, func() (sandbox.Source, error) { return s.OpenSource(from) }); err != nil {
		return fmt.Errorf("copy %s: %w", from, err)
	}
	return nil
}

// sendProgram makes a file in the guest that the workload's user owns and can execute.
func sendProgram(ctx context.Context, conn *wire.Client, to string, content []byte) error {
	return sendEntry(ctx, conn, to, tar.TypeReg, content)
}

func sendEntry(ctx context.Context, conn *wire.Client, to string, kind byte, content []byte) error {
	return unpack(ctx, conn, to, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		err := archive.WriteHeader(&tar.Header{Typeflag: kind, Name: ".", Mode: 0o755, Size: int64(len(content)), ModTime: time.Now()})
		if err == nil && len(content) > 0 {
			_, err = archive.Write(content)
		}
		return errors.Join(err, archive.Close())
	})
}

// unpack has the guest unpack the tar archive that fill writes.
func unpack(ctx context.Context, conn *wire.Client, to string, fill func(io.Writer) error) error {
	_, stream, err := agent.Unpack.Open(ctx, conn, agent.UnpackRequest{Dir: to})
	if err != nil {
		return err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()

	frames := stream.Writer(wire.Stdin)
	buffer := bufio.NewWriterSize(frames, 64<<10)
	if err := fill(buffer); err != nil {
		return err
	}
	if err := errors.Join(buffer.Flush(), frames.Close()); err != nil {
		return err
	}
	return stream.Receive(&wire.None{})
}

// sendReadOnly runs send, which fills a path in the guest, and then protects that.
func sendReadOnly(ctx context.Context, conn *wire.Client, path string, send func() error) error {
	if _, err := agent.Protect.Call(ctx, conn, agent.ProtectRequest{Path: path}); err != nil {
		return err
	}
	if err := send(); err != nil {
		return err
	}
	_, err := agent.Protect.Call(ctx, conn, agent.ProtectRequest{Path: path, ReadOnly: true})
	return err
}
