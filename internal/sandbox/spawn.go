package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// Stdio is the workload's standard input, output and error. Nil means /dev/null.
// The supervisor gets copies, so the caller may close these after Spawn. The output of an
// unattended sandbox goes into its record instead.
type Stdio struct{ Stdin, Stdout, Stderr *os.File }

// A StartError says why a sandbox's command never ran.
type StartError struct{ Result record.Result }

func (e *StartError) Error() string { return e.Result.Message }

// Unwrap returns a code if the fault is the command's, and not Paddock's.
func (e *StartError) Unwrap() error {
	switch e.Result.ExitCode {
	case record.ExitNotFound:
		return wire.NoCommand
	case record.ExitCannotExecute:
		return wire.CannotRun
	}
	return nil
}

// Spawn starts the supervisor of a config that is complete, and returns once the sandbox is
// [Sandbox.Ready]. If it fails, nothing is left but the record. The error is fs.ErrExist
// if the ID is taken.
//
// Sandboxes are started through package node, which completes the config. The one other
// caller is a supervisor, with the config from [Config.ForVerifier].
func (h Host) Spawn(ctx context.Context, config Config, stdio Stdio) (*Sandbox, error) {
	return h.SpawnFrom(ctx, nil, config, stdio)
}

// SpawnFrom is like [Host.Spawn], but takes one of the spares if any fits. Spares may be nil.
func (h Host) SpawnFrom(ctx context.Context, spares *Spares, config Config, stdio Stdio) (*Sandbox, error) {
	if err := config.validate(); err != nil {
		return nil, fmt.Errorf("sandbox %s: %w", config.ID, err)
	}
	if config.keepsOutput() || config.HashOutput {
		config.Plan.Limits.Output = config.Plan.Limits.FiniteOutput()
	}
	dir, err := h.dir(config.ID)
	if err != nil {
		return nil, err
	}
	// The supervisor inherits this lock, so the directory is never without an owner.
	owner, err := dir.create()
	if err != nil && !errors.Is(err, flock.ErrBusy) {
		return nil, fmt.Errorf("state directory: %w", err)
	}
	if err != nil || dir.hasManifest() {
		_ = owner.Close() // nil if another has the lock
		return nil, wire.Exists.Errorf("sandbox %s: %w", config.ID, fs.ErrExist)
	}

	s := &Sandbox{dir: dir, manifest: Manifest{Version: manifestVersion, Host: h, CreatedAt: time.Now().UTC(), Config: config}}
	outline := s.manifest.outline()
	spare := spares.take(outline)
	if err := s.create(spare, owner, stdio); err != nil {
		spare.dismiss()
		_ = os.RemoveAll(string(dir)) // while it is still locked
		_, _ = s.starterLock.Close(), owner.Close()
		return nil, err
	}
	_ = owner.Close()
	if spare != nil {
		spare.fate <- true
	}

	await := s.Ready
	if config.Lifetime == Unattended {
		_ = s.Release(ctx) // Started says what went wrong
		await = s.Started
	}
	if err := await(ctx); err != nil {
		return nil, errors.Join(err, s.Destroy(context.WithoutCancel(ctx)))
	}
	spares.replace(outline)
	return s, nil
}

// create fills the sandbox's directory, and assigns that to a spare, or to a new supervisor if spare is nil.
func (s *Sandbox) create(spare *spare, owner *os.File, stdio Stdio) error {
	if spare != nil {
		s.manifest.Spare = filepath.Base(string(spare.dir))
	}
	// The socket comes first: whoever finds a manifest and cannot dial takes the sandbox for ended.
	_ = os.Remove(s.dir.controlPath()) // an earlier starter may have died just after making it
	listener, err := unixsock.ListenFile(s.dir.controlPath())
	if err != nil {
		return fmt.Errorf("make the control socket: %w", err)
	}
	defer listener.Close()
	if err := s.store(); err != nil {
		return err
	}
	return s.assign(spare, owner, listener, stdio)
}

// store prepares the record and writes the manifest.
func (s *Sandbox) store() (err error) {
	s.manifest.RecordDir, err = filepath.Abs(cmp.Or(s.manifest.RecordDir, string(s.dir)))
	if err != nil {
		return err
	}
	if _, err := s.manifest.Host.Key(); err != nil {
		return err // what cannot be sealed does not start
	}
	if err := record.Create(s.manifest.RecordDir); err != nil {
		return err
	}
	// The manifest takes its name only once it is locked, or Sweep could find it free.
	draft := s.dir.manifestPath() + ".new"
	if err := atomicfile.WriteJSON(draft, s.manifest); err != nil {
		return fmt.Errorf("store the sandbox's state: %w", err)
	}
	if s.manifest.Lifetime == Attached {
		s.starterLock, err = tryLock(draft)
		if err != nil {
			return err
		}
	}
	return os.Rename(draft, s.dir.manifestPath())
}

func (s *Sandbox) assign(spare *spare, owner, listener *os.File, stdio Stdio) error {
	log, err := os.Create(s.dir.logPath())
	if err != nil {
		return err
	}
	defer log.Close()
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()

	if s.manifest.keepsOutput() {
		stdio.Stdout, err = s.manifest.createOutput(record.StdoutFile)
		if err != nil {
			return fmt.Errorf("keep the command's output: %w", err)
		}
		defer stdio.Stdout.Close()
		stdio.Stderr, err = s.manifest.createOutput(record.StderrFile)
		if err != nil {
			return fmt.Errorf("keep the command's errors: %w", err)
		}
		defer stdio.Stderr.Close()
	}

	var supervisor *launched
	if spare != nil {
		supervisor = spare.launched
	} else {
		supervisor, err = launch(Brief{s.manifest.outline(), s.dir}, log)
		if err != nil {
			return err
		}
	}
	s.reaped = supervisor.reaped
	return supervisor.assign(s.dir, owner, listener, log, Stdio{cmp.Or(stdio.Stdin, null), cmp.Or(stdio.Stdout, null), cmp.Or(stdio.Stderr, null)})
}
