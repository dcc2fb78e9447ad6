package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// ErrEnded is the error of operations that need a running sandbox.
var ErrEnded = wire.Ended.Errorf("the sandbox has ended")

// A Sandbox is a handle on one sandbox. It is safe for concurrent use, and any
// number of processes may have handles on the same one.
type Sandbox struct {
	dir      Dir
	manifest Manifest
	// result is kept so that Wait can return it after a concurrent Destroy.
	result atomic.Pointer[record.Result]

	// These are set only in the process that started the sandbox.
	starterLock *os.File      // on the manifest of an attached sandbox
	reaped      chan struct{} // closed when the supervisor's process has been waited for
}

// ID returns the sandbox's ID.
func (s *Sandbox) ID() string { return s.manifest.ID }

// Labels returns the labels it was started with.
func (s *Sandbox) Labels() map[string]string { return s.manifest.Labels }

// Manifest returns what it was started with, which must not be modified.
func (s *Sandbox) Manifest() Manifest { return s.manifest }

// Alive reports whether it is starting or running, or still being cleaned up.
func (s *Sandbox) Alive() bool { return s.dir.isOwned() }

// RecordDir returns the directory of its record.
func (s *Sandbox) RecordDir() string { return s.manifest.RecordDir }

// call makes one request of the supervisor. The error is ErrEnded if that has gone.
func call[Request, Response any](ctx context.Context, s *Sandbox, op wire.Op[Request, Response], req Request) (resp Response, err error) {
	err = s.Connect(func(client *wire.Client) error {
		resp, err = op.Call(ctx, client, req)
		if err != nil && !wire.IsRemote(err) && ctx.Err() == nil {
			return ErrEnded // nothing else breaks a local connection
		}
		return err
	})
	return resp, err
}

// Started waits until the command has started, though it may have ended since. If
// it never will, the error is a *StartError.
func (s *Sandbox) Started(ctx context.Context) error { return s.await(ctx, control.Started) }

// Ready is like Started, but also returns once the command waits only for [Sandbox.Release],
// or the start is waiting for Vault.
func (s *Sandbox) Ready(ctx context.Context) error { return s.await(ctx, control.Ready) }

func (s *Sandbox) await(ctx context.Context, stage wire.Op[wire.None, wire.None]) error {
	_, err := call(ctx, s, stage, wire.None{})
	if !wire.IsRemote(err) && !errors.Is(err, ErrEnded) {
		return err
	}
	result, err := s.Wait(ctx)
	if err == nil && result.StartedAt.IsZero() {
		return &StartError{result}
	}
	return err
}

// Release lets the held command of a detached sandbox start. It can be repeated, and does
// nothing to a sandbox that has ended.
func (s *Sandbox) Release(ctx context.Context) error {
	if _, err := call(ctx, s, control.Release, wire.None{}); err != nil && !errors.Is(err, ErrEnded) {
		return fmt.Errorf("release the command of sandbox %s: %w", s.ID(), err)
	}
	return nil
}

// Wait returns the sandbox's result, once nothing of it is left running. It does not
// release a held command.
func (s *Sandbox) Wait(ctx context.Context) (record.Result, error) {
	err := s.Connect(func(client *wire.Client) error {
		select {
		case <-client.Done():
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
	if err != nil && !errors.Is(err, ErrEnded) {
		return record.Result{}, err
	}
	result, err := s.finalResult(ctx)
	if known := s.result.Load(); known != nil {
		return *known, nil
	}
	if s.manifest.Lifetime == Unattended && errors.Is(err, fs.ErrNotExist) {
		return record.ReadResult(s.manifest.RecordDir) // the supervisor removed all but the record
	}
	return result, err
}

// Stop sends the command a signal, kills the sandbox if it is still there after
// the grace period, and waits for it to end. Signal zero is the image's stop
// signal, or else SIGTERM.
func (s *Sandbox) Stop(ctx context.Context, signal syscall.Signal, grace time.Duration) error {
	if s.result.Load() != nil {
		return nil
	}
	_, err := call(ctx, s, control.Stop, control.StopRequest{Signal: signal, Grace: grace})
	if err == nil || errors.Is(err, ErrEnded) {
		_, err = s.Wait(ctx)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil // its owner has already destroyed it
	}
	return err
}

// Signal sends the command a signal.
func (s *Sandbox) Signal(ctx context.Context, signal syscall.Signal) error {
	_, err := call(ctx, s, control.Signal, signal)
	return err
}

// Resize changes the size of the command's terminal.
func (s *Sandbox) Resize(ctx context.Context, size process.Size) error {
	_, err := call(ctx, s, control.Resize, size)
	return err
}

// AwaitOutcome returns once the command has ended, or a limit or a stop has decided its end.
func (s *Sandbox) AwaitOutcome(ctx context.Context) error {
	_, err := call(ctx, s, control.AwaitOutcome, wire.None{})
	return err
}

// Usage returns what the sandbox has consumed so far.
func (s *Sandbox) Usage(ctx context.Context) (summary.Usage, error) {
	return call(ctx, s, control.Usage, wire.None{})
}

// Exec runs a command beside the task's own, with its user, environment and limits.
// The command is killed if ctx ends.
func (s *Sandbox) Exec(ctx context.Context, argv []string, tty bool, stdio process.IO) (exit process.Exit, err error) {
	err = s.Connect(func(client *wire.Client) error {
		_, stream, err := control.Exec.Open(ctx, client, control.ExecRequest{Argv: argv, TTY: tty})
		if err != nil {
			return err
		}
		exit, err = process.Attach(ctx, stream, stdio)
		return err
	})
	return exit, err
}

// WaitAndDestroy returns the sandbox's result, and destroys the sandbox even if ctx ends first.
func (s *Sandbox) WaitAndDestroy(ctx context.Context) (record.Result, error) {
	result, waitErr := s.Wait(ctx)
	destroyErr := s.Destroy(context.WithoutCancel(ctx))
	return result, errors.Join(waitErr, destroyErr)
}

// Destroy kills the sandbox if it is running, and removes all of it but a record
// that has a directory of its own. It can be repeated.
func (s *Sandbox) Destroy(ctx context.Context) error {
	if err := s.Stop(ctx, syscall.SIGKILL, 0); err != nil {
		return fmt.Errorf("destroy sandbox %s: %w", s.ID(), err)
	}
	if err := s.dir.CleanUp(ctx, s.manifest); err != nil {
		return fmt.Errorf("destroy sandbox %s: %w", s.ID(), err)
	}
	_ = s.starterLock.Close() // nil unless we started it
	return s.dir.Remove()
}

// Dial returns a new connection to the supervisor, which speaks package control.
func (s *Sandbox) Dial() (*wire.Client, error) {
	conn, err := unixsock.Dial(s.dir.controlPath())
	if errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, fs.ErrNotExist) {
		return nil, ErrEnded
	} else if err != nil {
		return nil, err
	}
	return wire.NewClient(conn), nil
}

// Connect runs use on a connection from Dial, and closes that.
func (s *Sandbox) Connect(use func(*wire.Client) error) error {
	client, err := s.Dial()
	if err != nil {
		return err
	}
	defer client.Close()
	return use(client)
}

// Notices delivers the lines that a task's owner should see, such as the first
// denial of each host, and returns after the last. A later call, from any process,
// goes on where this one stopped.
func (s *Sandbox) Notices(ctx context.Context, deliver func(string)) error {
	bookmark := s.dir.NoticesPath() + ".read"
	saved, _ := os.ReadFile(bookmark)
	offset, _ := strconv.Atoi(string(saved))

	for {
		_, awaitErr := call(ctx, s, control.AwaitNotice, int64(offset))
		notices, err := os.ReadFile(s.dir.NoticesPath())
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		for line := range strings.Lines(string(notices[min(offset, len(notices)):])) {
			if notice, whole := strings.CutSuffix(line, "\n"); whole {
				deliver(notice)
				offset += len(line)
				_ = os.WriteFile(bookmark, []byte(strconv.Itoa(offset)), 0o600) // at worst a notice is repeated
			}
		}
		if errors.Is(awaitErr, ErrEnded) {
			return nil
		} else if awaitErr != nil {
			return awaitErr
		}
	}
}
