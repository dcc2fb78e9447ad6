package transfer

import (
	"archive/tar"
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/files/tarfile"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// send copies what open returns to a path in the guest.
func (t *Transfer) send(ctx context.Context, guest *wire.Client, to string, open func() (sandbox.Source, error)) error {
	source, err := open()
	if err != nil {
		return err
	}
	defer source.Close()
	t.workspaceWarning = cmp.Or(source.Warning(), t.workspaceWarning)
	return unpack(ctx, guest, to, func(w io.Writer) error {
		return source.Archive(io.MultiWriter(t.config.Vault.Identity.Screen(), w), int64(t.config.Plan.Limits.Disk))
	})
}

// A visitor reads one entry of an archive.
type visitor func(name string, header *tar.Header, content io.Reader) error

// sendAndRead is like send, and shows visit all that is below the top.
func sendAndRead(ctx context.Context, guest *wire.Client, config *sandbox.Config, source sandbox.Source, to string, visit visitor) error {
	archive := func(w io.Writer) error { return source.Archive(w, int64(config.Plan.Limits.Disk)) }
	return unpack(ctx, guest, to, func(w io.Writer) error { return screenAndRead(w, config, archive, visit) })
}

// screenAndRead passes what archive writes to w, unless it holds a secret, and to visit.
func screenAndRead(w io.Writer, config *sandbox.Config, archive func(io.Writer) error, visit visitor) error {
	entries, feed := io.Pipe()
	var feeding sync.WaitGroup
	var archiveErr error
	feeding.Go(func() {
		archiveErr = archive(io.MultiWriter(config.Vault.Identity.Screen(), w, feed))
		feed.CloseWithError(archiveErr)
	})
	err := tarfile.Each(entries, tarfile.NoLimit, func(header *tar.Header, content io.Reader) error {
		if name := path.Clean(header.Name); name != "." {
			return visit(name, header, content)
		}
		return nil
	})
	_ = entries.CloseWithError(err)
	feeding.Wait()
	return cmp.Or(archiveErr, err)
}

// sendSource copies a file or directory that the plan names.
func (t *Transfer) sendSource(ctx context.Context, guest *wire.Client, from, to string) error {
	if err := t.send(ctx, guest, to, func() (sandbox.Source, error) { return t.config.OpenSource(from) }); err != nil {
		return fmt.Errorf("copy %s: %w", from, err)
	}
	return nil
}

// sendProgram makes a file in the guest that the workload's user owns and can execute.
func sendProgram(ctx context.Context, guest *wire.Client, to string, content []byte) error {
	return sendEntry(ctx, guest, to, tar.TypeReg, content)
}

func sendEntry(ctx context.Context, guest *wire.Client, to string, kind byte, content []byte) error {
	return unpack(ctx, guest, to, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		if err := archive.WriteHeader(&tar.Header{Typeflag: kind, Name: ".", Mode: 0o755, Size: int64(len(content)), ModTime: time.Now()}); err != nil {
			return err
		}
		if _, err := archive.Write(content); err != nil {
			return err
		}
		return archive.Close()
	})
}

// unpack has the guest unpack the tar archive that fill writes.
func unpack(ctx context.Context, guest *wire.Client, to string, fill func(io.Writer) error) error {
	_, stream, err := agent.Unpack.Open(ctx, guest, agent.UnpackRequest{Dir: to})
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
	if err := buffer.Flush(); err != nil {
		return err
	}
	if err := frames.Close(); err != nil {
		return err
	}
	return stream.Receive(&wire.None{})
}

// sendReadOnly is sendSource for files that the workload must not change. A snapshot may
// have left the destination read-only, so it is made writable first.
func (t *Transfer) sendReadOnly(ctx context.Context, guest *wire.Client, from, to string) error {
	if _, err := agent.Protect.Call(ctx, guest, agent.ProtectRequest{Path: to}); err != nil {
		return err
	}
	if err := t.sendSource(ctx, guest, from, to); err != nil {
		return err
	}
	_, err := agent.Protect.Call(ctx, guest, agent.ProtectRequest{Path: to, ReadOnly: true})
	return err
}

// discardPaths removes another task's files that came with a named snapshot's memory. All are
// made writable first, since one may be mounted inside another.
func (t *Transfer) discardPaths(ctx context.Context, guest *wire.Client) error {
	for _, discard := range []bool{false, true} {
		for _, path := range t.config.DiscardedPaths() {
			if _, err := agent.Protect.Call(ctx, guest, agent.ProtectRequest{Path: path, Discard: discard}); err != nil {
				return fmt.Errorf("remove the snapshot's %s: %w", path, err)
			}
		}
	}
	return nil
}
