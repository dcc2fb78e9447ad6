package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// The names, in a sandbox's directory, of what its machine keeps there.
const (
	// DiskFile is the disk that takes the workload's writes.
	DiskFile = "disk"
	// KeptCopyFile is the sandbox's copy of the kept disk that it reads.
	KeptCopyFile = "kept-disk"
	// SuspendedDir is the VM that is paused to disk.
	SuspendedDir = "suspended"
)

// A Dir is a sandbox's directory. Its supervisor holds a lock on it for as long as
// it lives, and the starter of an attached sandbox holds one on its manifest.
type Dir string

func (d Dir) join(name string) string { return filepath.Join(string(d), name) }

func (d Dir) manifestPath() string { return d.join("sandbox.json") }
func (d Dir) controlPath() string  { return d.join("control.sock") }
func (d Dir) logPath() string      { return d.join("supervisor.log") }

// NoticesPath returns the file of lines that are worth a task event each.
func (d Dir) NoticesPath() string { return d.join("notices") }

// ReadManifest returns the sandbox's manifest.
func (d Dir) ReadManifest() (Manifest, error) {
	data, err := os.ReadFile(d.manifestPath())
	if err != nil {
		return Manifest{}, err
	}
	var m Manifest
	if err := versioned.Decode(data, manifestVersion, &m); err != nil {
		return Manifest{}, fmt.Errorf("read %s: %w", d.manifestPath(), err)
	}
	return m, nil
}

// AwaitStarterExit blocks until the starter of an attached sandbox has gone.
func (d Dir) AwaitStarterExit() error {
	f, err := flock.BlockOpen(d.manifestPath(), flock.Exclusive)
	if err != nil {
		return err
	}
	return f.Close()
}

// CleanUp kills what is left of a sandbox, and frees its cgroup and its disk. Of a disk that
// is in the store of kept disks, it frees only what was never written.
func (d Dir) CleanUp(ctx context.Context, m Manifest) error {
	group, err := m.Cgroup()
	if err == nil {
		err = group.Remove(ctx)
	}
	if _, statErr := os.Stat(d.join(DiskFile)); err == nil && statErr == nil {
		_ = m.Host.KeptDisks().Trim(ctx, m.DiskName()) // at worst the disk takes more room
	}
	return errors.Join(err, os.RemoveAll(d.join(DiskFile)), os.RemoveAll(d.join(KeptCopyFile)), os.RemoveAll(d.join(SuspendedDir)))
}

// Finalize is the last step of a sandbox. It ends the log, if there is one, and seals the
// record with the result. Then it removes d if the sandbox is unattended and the seal was
// written. Otherwise it stores the result in d too, to show that the sandbox ended in good order.
//
// The sandbox's disk stays in the store of kept disks, unless all of its work is now sealed.
func (d Dir) Finalize(m Manifest, log *record.Log, r *record.Result) error {
	r.EndedAt = time.Now().UTC()
	quarantined := m.noteQuarantine(r)
	disks := m.Host.KeptDisks()
	hasDisk := disks.Has(m.DiskName())
	if hasDisk && len(r.Omitted) > 0 {
		r.KeptDisk = m.DiskName()
	}
	m.describeOutput(r)
	var logErr error
	if log != nil {
		logErr = log.End(r)
	}
	key, sealErr := m.Host.Key()
	if sealErr == nil {
		sealErr = record.Seal(m.RecordDir, *r, key)
	}
	if quarantined && sealErr == nil {
		logErr = errors.Join(logErr, m.keepEvidence())
	}
	switch {
	case !hasDisk || r.KeptDisk != "":
	case sealErr == nil:
		m.discardDisk(*r)
	case r.StartedAt.IsZero():
		_ = disks.Discard(m.DiskName()) // there is no work on it
	default:
		r.Omit("the task's work", "its record could not be sealed")
		r.KeptDisk = m.DiskName()
	}
	if err := errors.Join(logErr, sealErr); err != nil {
		r.Note("the record is incomplete: " + err.Error())
	} else if m.RecordDir == string(d) {
		return nil
	}
	if m.Lifetime == Unattended && sealErr == nil {
		return d.Remove()
	}
	if err := record.WriteResult(string(d), *r); err != nil {
		return errors.Join(err, d.writeOutcome(*r))
	}
	return nil
}

// discardDisk takes the sandbox's disk out of the store, once its sealed record would survive
// a power cut. If that fails, the disk stays and is listed.
func (m Manifest) discardDisk(sealed record.Result) {
	disks := m.Host.KeptDisks()
	if !disks.Has(m.DiskName()) {
		return
	}
	var paths []string
	for _, f := range sealed.Files() {
		paths = append(paths, filepath.Join(m.RecordDir, f.Path))
	}
	if err := atomicfile.Sync(append(paths, m.RecordDir)...); err == nil {
		_ = disks.Discard(m.DiskName())
	}
}

// Remove deletes the directory. The manifest goes first, so that nobody takes what
// remains for a sandbox that was lost.
func (d Dir) Remove() error {
	if err := os.RemoveAll(d.manifestPath()); err != nil {
		return err
	}
	return os.RemoveAll(string(d))
}

// create makes the directory if need be, and locks it. Between those two steps it
// would look abandoned, so it holds off sweeps with a shared lock on the parent.
func (d Dir) create() (owner *os.File, err error) {
	parent := filepath.Dir(string(d))
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	parentLock, err := flock.BlockOpen(parent, flock.Shared)
	if err != nil {
		return nil, err
	}
	defer parentLock.Close()
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, err
	}
	return tryLock(string(d))
}

func (d Dir) hasManifest() bool {
	_, err := os.Stat(d.manifestPath())
	return !errors.Is(err, fs.ErrNotExist)
}

// isOwned reports whether a starter or a supervisor holds the directory's lock.
func (d Dir) isOwned() bool {
	// Shared, so that two who ask do not take each other for the supervisor.
	lock, err := flock.TryOpen(string(d), flock.Shared)
	if err == nil {
		flock.Release(lock)
	}
	return errors.Is(err, flock.ErrBusy)
}

// tryLock locks a file or directory until the result is closed.
func tryLock(path string) (*os.File, error) { return flock.TryOpen(path, flock.Exclusive) }

// pollLock waits for a lock that is about to be freed, and so notices sooner than [flock.Open].
func pollLock(ctx context.Context, path string) (*os.File, error) {
	for delay := time.Millisecond; ; delay = min(2*delay, 200*time.Millisecond) {
		if f, err := tryLock(path); !errors.Is(err, flock.ErrBusy) {
			return f, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
