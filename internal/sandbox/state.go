package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// stateVersion is the format of a sandbox's directory, and of what its control socket speaks.
const stateVersion = 1

// State is what is stored of a sandbox before its supervisor starts. It never changes.
type State struct {
	Version   int       `json:"version"`
	Host      Host      `json:"host"`
	CreatedAt time.Time `json:"created_at"`
	Config
}

// storedState is a State as sandbox.json has it.
type storedState struct {
	stateFields
	Detach     bool `json:"detach,omitempty"`
	Unattended bool `json:"unattended,omitempty"`
}

// stateFields is State without its JSON methods.
type stateFields State

// MarshalJSON writes the lifetime as the flags "detach" and "unattended", which every
// release reads.
func (s State) MarshalJSON() ([]byte, error) {
	return json.Marshal(storedState{stateFields(s), s.Lifetime != Attached, s.Lifetime == Unattended})
}

// UnmarshalJSON also works out the role, for a file that does not state it.
func (s *State) UnmarshalJSON(data []byte) error {
	var stored storedState
	if err := json.Unmarshal(data, &stored); err != nil {
		return err
	}
	*s = State(stored.stateFields)
	switch {
	case stored.Unattended:
		s.Lifetime = Unattended
	case stored.Detach:
		s.Lifetime = Detached
	default:
		s.Lifetime = Attached
	}
	s.Role = cmp.Or(s.Role, s.impliedRole())
	return nil
}

func (s State) impliedRole() Role {
	switch {
	case s.Evidence != "":
		return Verifier
	case s.Labels[labelSetupFor] != "":
		return Setup
	case strings.HasPrefix(s.ID, "doctor-"):
		return Probe
	}
	return Task
}

// Cgroup names the sandbox's cgroup.
func (s State) Cgroup() (cgroup.Group, error) { return cgroup.At("paddock/" + s.ID) }

// NewResult returns as much of the sandbox's result as is known from the start.
func (s State) NewResult() record.Result {
	return record.Result{
		Version: record.Version, ID: s.ID, Labels: s.Labels,
		Plan: s.Plan, ImageDigest: s.Image.Digest, CreatedAt: s.CreatedAt, Snapshot: (*record.Snapshot)(s.From),
	}
}

// The names, in a sandbox's directory, of what its machine keeps there.
const (
	// DiskFile is the disk that takes the workload's writes.
	DiskFile = "disk"
	// SuspendedDir is the VM that is paused to disk.
	SuspendedDir = "suspended"
)

// A Dir is a sandbox's directory. Its supervisor holds a lock on it for as long as
// it lives, and a starter that did not detach holds one on its state file.
type Dir string

func (d Dir) join(name string) string { return filepath.Join(string(d), name) }

func (d Dir) statePath() string   { return d.join("sandbox.json") }
func (d Dir) controlPath() string { return d.join("control.sock") }
func (d Dir) logPath() string     { return d.join("supervisor.log") }

// NoticesPath returns the file of lines that are worth a task event each.
func (d Dir) NoticesPath() string { return d.join("notices") }

// ReadState returns the sandbox's state.
func (d Dir) ReadState() (State, error) {
	data, err := os.ReadFile(d.statePath())
	if err != nil {
		return State{}, err
	}
	var s State
	if err := versioned.Decode(data, stateVersion, &s); err != nil {
		return State{}, fmt.Errorf("read %s: %w", d.statePath(), err)
	}
	return s, nil
}

// AwaitOrphaning blocks until the starter of a sandbox that is not detached has gone.
func (d Dir) AwaitOrphaning() error {
	f, err := awaitLock(d.statePath(), unix.LOCK_EX)
	if err != nil {
		return err
	}
	return f.Close()
}

// CleanUp kills what is left of a sandbox, and frees its cgroup and its disk.
func (d Dir) CleanUp(ctx context.Context, s State) error {
	group, err := s.Cgroup()
	if err == nil {
		err = group.Remove(ctx)
	}
	return errors.Join(err, os.RemoveAll(d.join(DiskFile)), os.RemoveAll(d.join(SuspendedDir)))
}

// Seal ends the log, if there is one, and stores the result: in the record, signed,
// and then in d, where it is the sign that the sandbox ended in good order.
func (d Dir) Seal(s State, log *record.Log, r *record.Result) (err error) {
	r.EndedAt = time.Now().UTC()
	if log != nil {
		err = log.End(r)
	}
	key, sealErr := s.Host.Key()
	if sealErr == nil {
		sealErr = record.Seal(s.RecordDir, *r, key)
	}
	if err = errors.Join(err, sealErr); err != nil {
		r.Note("the record is incomplete: " + err.Error())
	} else if s.RecordDir == string(d) {
		return nil
	}
	if s.Lifetime == Unattended && sealErr == nil {
		return d.Remove()
	}
	if err = record.WriteResult(string(d), *r); err != nil {
		err = errors.Join(err, d.writeEpitaph(*r))
	}
	return err
}

// Remove deletes the directory. The state goes first, so that nobody takes what
// remains for a sandbox that was lost.
func (d Dir) Remove() error { return errors.Join(os.RemoveAll(d.statePath()), os.RemoveAll(string(d))) }

// tryLock locks a file or directory until the result is closed.
func tryLock(path string) (*os.File, error) { return awaitLock(path, unix.LOCK_EX|unix.LOCK_NB) }

// awaitLock locks as flock(2) does, and so cannot be interrupted.
func awaitLock(path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// lock is like tryLock, but waits. It is for locks that are about to be released.
func lock(ctx context.Context, path string) (*os.File, error) {
	for delay := time.Millisecond; ; delay = min(2*delay, 200*time.Millisecond) {
		if f, err := tryLock(path); !errors.Is(err, unix.EWOULDBLOCK) {
			return f, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
