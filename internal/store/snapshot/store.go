package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	dataDir  = "data"
	namesDir = "names"
	locksDir = "turns"

	manifestFile = "manifest.json"
	layersDir    = "layers"
	machineDir   = "machine"
)

// A Store keeps snapshots. Any number of goroutines and processes may share its directory.
type Store struct {
	// CacheLimit bounds the space of all cache entries together, if it is positive.
	CacheLimit plan.Size

	dir string
}

// NewStore returns the store in dir, an absolute path, which is made when it is first needed.
func NewStore(dir string) *Store { return &Store{dir: dir} }

func (s *Store) path(elem ...string) string { return filepath.Join(s.dir, filepath.Join(elem...)) }

func (s *Store) namePath(ref Ref) string { return s.path(namesDir, ref.Namespace, ref.Name) }

// lockStore gives the caller the sole right to add and remove snapshots.
func (s *Store) lockStore(ctx context.Context) (*os.File, error) {
	if err := os.MkdirAll(s.path(dataDir), 0o700); err != nil {
		return nil, err
	}
	return flock.Open(ctx, s.dir, flock.Exclusive)
}

// Open leases the snapshot that has a name. The error is ErrNotFound if none has.
func (s *Store) Open(ctx context.Context, ref Ref) (*Snapshot, error) {
	if err := ref.check(); err != nil {
		return nil, err
	}
	var snap *Snapshot
	id, err := os.Readlink(s.namePath(ref))
	if err == nil {
		snap, err = s.lease(ctx, id)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s %w", ref, ErrNotFound)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", ref, err)
	}
	return snap, nil
}

// Use takes another lease on a snapshot, even one that has lost its name since.
func (s *Store) Use(ctx context.Context, from Origin) (*Snapshot, error) {
	snap, err := s.lease(ctx, from.ID)
	if err != nil {
		return nil, fmt.Errorf("snapshot %q: %w", from.Name, err)
	}
	return snap, nil
}

func (s *Store) lease(ctx context.Context, id string) (*Snapshot, error) {
	dir := s.path(dataDir, filepath.Base(id))
	lease, err := flock.Open(ctx, dir, flock.Shared)
	if err != nil {
		return nil, err
	}
	manifest, err := readManifest(dir)
	if err != nil {
		flock.Release(lease)
		return nil, err
	}
	_ = os.Chtimes(dir, time.Time{}, time.Now()) // at worst it is evicted early
	return &Snapshot{Manifest: manifest, dir: dir, lease: lease}, nil
}

// readManifest fails with fs.ErrNotExist for a snapshot that is not, or no longer, whole.
func readManifest(dir string) (m Manifest, err error) {
	data, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err != nil {
		return m, err
	}
	err = versioned.Decode(data, Version, &m)
	switch {
	case errors.Is(err, versioned.ErrNewer):
		return m, err
	case m.HostBoot != "" && m.HostBoot != hostBoot():
		return m, fs.ErrNotExist
	case err != nil || m.Digest != m.digest():
		return m, errors.New("its manifest is damaged; remove it and make it again")
	}
	m.Image, m.Pristine = relocate(m.Image, dir), m.Pristine.in(dir)
	if m.Disk != nil {
		m.Disk = new(relocate(*m.Disk, dir))
	}
	return m, nil
}

// relocate returns img as it is with its files in the snapshot at dir.
func relocate(img image.Image, dir string) image.Image {
	return img.Relocate(func(path string) string { return filepath.Join(dir, layersDir, filepath.Base(path)) })
}

func hostBoot() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without one, everything is synced
	return strings.TrimSpace(string(id))
}

// Remove takes a snapshot's name away. Its files go once nothing uses them. If it was shared,
// [Registry.Publish] then removes it for the other nodes too.
func (s *Store) Remove(ctx context.Context, ref Ref) error { return s.remove(ctx, ref, "", true) }

// RemoveOrigin is Remove, unless the name has since been given to another snapshot.
func (s *Store) RemoveOrigin(ctx context.Context, namespace string, from Origin) error {
	return s.remove(ctx, Ref{namespace, from.Name}, from.ID, true)
}

// remove removes only the snapshot with onlyID, unless that is empty.
func (s *Store) remove(ctx context.Context, ref Ref, onlyID string, everywhere bool) error {
	if err := ref.check(); err != nil {
		return err
	}
	lock, err := s.lockStore(ctx)
	if err != nil {
		return err
	}
	defer flock.Release(lock)
	id, err := os.Readlink(s.namePath(ref))
	if err != nil || onlyID != "" && id != onlyID {
		return fmt.Errorf("%s %w", ref, ErrNotFound)
	}
	if everywhere && s.isShared(id) {
		if err := s.noteRemoved(ref, id); err != nil {
			return err
		}
	}
	if err := os.Remove(s.namePath(ref)); err != nil {
		return err
	}
	s.discard(&Entry{Manifest: Manifest{ID: filepath.Base(id)}})
	return nil
}

// TryLock is like Lock, but fails at once if somebody holds the lock.
func (s *Store) TryLock(ctx context.Context, ref Ref) (unlock func(), err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	return s.Lock(ctx, ref, func() { cancel(flock.ErrBusy) })
}

// Lock takes the node's lock on a name, so that a snapshot that many want at once is made
// only once. It calls waiting, unless that is nil, while somebody else holds the lock.
func (s *Store) Lock(ctx context.Context, ref Ref, waiting func()) (unlock func(), err error) {
	if err := ref.check(); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(s.path(locksDir), 0o700); err != nil {
		return nil, err
	}
	path := s.path(locksDir, ref.Namespace+":"+ref.Name)
	for {
		f, err := os.Create(path)
		if err != nil {
			return nil, err
		}
		if err := flock.Wait(ctx, f, flock.Exclusive, waiting); err != nil {
			f.Close()
			return nil, err
		}
		if flock.StillAt(f, path) {
			return func() {
				_ = os.Remove(path) // if this fails, the next holder removes it
				flock.Release(f)
			}, nil
		}
		f.Close()
	}
}
