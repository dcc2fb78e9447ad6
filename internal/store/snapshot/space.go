package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// forkGrace is how long a fork point is safe without a lease, for its forks to be placed.
const forkGrace = 5 * time.Minute

// An Entry is a snapshot as the store lists it.
type Entry struct {
	Manifest
	// Size is the space that it takes. A file that several snapshots share is divided
	// among them, and one that the cache of images also holds is free.
	Size   plan.Size `json:"size"`
	UsedAt time.Time `json:"used_at"`
	// Problem says why it cannot be used, if it cannot.
	Problem string `json:"problem,omitempty"`

	named bool
	newer bool // written by a later release, so this one never removes it
}

// List returns the snapshots of all namespaces, the least recently used first.
func (s *Store) List() ([]*Entry, error) {
	entries, err := s.scan()
	return slices.DeleteFunc(entries, func(e *Entry) bool { return !e.named }), err
}

// scan is like List, but includes drafts and what has lost its name.
func (s *Store) scan() ([]*Entry, error) {
	dirs, err := os.ReadDir(s.path(dataDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	names, err := s.names()
	if err != nil {
		return nil, err
	}
	var entries []*Entry
	for _, dir := range dirs {
		info, err := dir.Info()
		if err != nil {
			continue // it has just gone
		}
		e := &Entry{UsedAt: info.ModTime().UTC()}
		e.Manifest, err = readManifest(s.path(dataDir, dir.Name()))
		e.ID, e.newer = dir.Name(), errors.Is(err, versioned.ErrNewer)
		if ref, ok := names[e.ID]; ok && !errors.Is(err, fs.ErrNotExist) {
			e.Ref, e.named = ref, true
		}
		if err != nil {
			e.Problem = err.Error()
		}
		entries = append(entries, e)
	}
	s.measure(entries)
	slices.SortFunc(entries, func(a, b *Entry) int { return a.UsedAt.Compare(b.UsedAt) })
	return entries, nil
}

// names returns the name of each ID that has one. A name that cannot be read is an error,
// or its snapshot would be taken for garbage.
func (s *Store) names() (map[string]Ref, error) {
	names := map[string]Ref{}
	err := fs.WalkDir(os.DirFS(s.path(namesDir)), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type() == fs.ModeSymlink {
			ref := Ref{filepath.Dir(name), entry.Name()}
			var id string
			id, err = os.Readlink(s.namePath(ref))
			if err == nil {
				names[id] = ref
			}
		}
		if errors.Is(err, fs.ErrNotExist) { // there is none yet, or it has just gone
			return nil
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", s.path(namesDir), err)
	}
	return names, nil
}

// measure sets the entries' sizes.
func (s *Store) measure(entries []*Entry) {
	type file struct {
		stat   *syscall.Stat_t
		layer  bool
		owners []*Entry
	}
	files := map[uint64]*file{}
	for _, e := range entries {
		_ = filepath.Walk(s.path(dataDir, e.ID), func(path string, info fs.FileInfo, err error) error {
			if err == nil && !info.IsDir() { // what vanishes takes no space
				stat := info.Sys().(*syscall.Stat_t)
				if files[stat.Ino] == nil {
					files[stat.Ino] = &file{stat: stat, layer: filepath.Base(filepath.Dir(path)) == layersDir}
				}
				files[stat.Ino].owners = append(files[stat.Ino].owners, e)
			}
			return nil
		})
	}
	for _, f := range files {
		if f.layer && int(f.stat.Nlink) > len(f.owners) {
			continue
		}
		// A draft has no namespace yet, so its share would be in no quota.
		charged := slices.DeleteFunc(slices.Clone(f.owners), func(e *Entry) bool { return e.Namespace == "" })
		if len(charged) == 0 {
			charged = f.owners
		}
		for _, e := range charged {
			e.Size += plan.Size(f.stat.Blocks * 512 / int64(len(charged)))
		}
	}
}

// discard removes a snapshot unless it is leased. The caller holds the store's lock.
func (s *Store) discard(e *Entry) bool {
	dir := s.path(dataDir, e.ID)
	lock, err := flock.TryOpen(dir, flock.Exclusive)
	if err != nil {
		return false
	}
	defer flock.Release(lock)
	if e.named {
		if err := os.Remove(s.namePath(e.Ref)); err != nil {
			return false
		}
	}
	// The manifest goes first, so that what a crash leaves does not look whole.
	if err := os.RemoveAll(filepath.Join(dir, manifestFile)); err != nil {
		return false
	}
	return os.RemoveAll(dir) == nil
}

func (e *Entry) cached() bool { return e.named && e.Kind() != Named }

// evictable reports whether the entry may go to make room.
func (e *Entry) evictable() bool {
	return e.cached() && !e.newer && (e.Kind() != Fork || time.Since(e.CreatedAt) > forkGrace)
}

// An inventory tracks the store's entries while the holder of its lock removes some.
type inventory struct {
	store   *Store
	entries []*Entry
	removed Collected
}

// takeInventory removes the garbage, and returns what is left.
func (s *Store) takeInventory() (*inventory, error) {
	entries, err := s.scan()
	if err != nil {
		return nil, err
	}
	c := &inventory{store: s, entries: entries}
	c.evict(func(e *Entry) bool { return !e.named })
	names, err := s.names()
	for id, ref := range names {
		if !slices.ContainsFunc(c.entries, func(e *Entry) bool { return e.ID == id && e.named }) {
			err = errors.Join(err, os.Remove(s.namePath(ref)))
		}
	}
	return c, err
}

// evict removes the entries that are not leased and should go, asking about the least
// recently used first.
func (c *inventory) evict(should func(*Entry) bool) {
	for _, e := range slices.Clone(c.entries) {
		if e.newer || !should(e) {
			continue
		}
		if removed := c.store.discard(e); removed {
			c.entries = slices.DeleteFunc(c.entries, func(other *Entry) bool { return other == e })
			c.removed.Snapshots++
			c.removed.Size += e.Size
		}
	}
}

func (c *inventory) total(counts func(*Entry) bool) (n int, size plan.Size) {
	for _, e := range c.entries {
		if counts(e) {
			n, size = n+1, size+e.Size
		}
	}
	return n, size
}

// trim brings the cache entries within the store's limit, with room for extra.
func (c *inventory) trim(extra plan.Size) {
	c.evict(func(e *Entry) bool {
		_, size := c.total((*Entry).cached)
		return e.evictable() && c.store.CacheLimit > 0 && size+extra > c.store.CacheLimit
	})
}

// makeRoom makes room for a draft as it now is, or says why there is none. The caller
// holds the store's lock.
func (s *Store) makeRoom(d *Draft) error {
	c, err := s.takeInventory()
	if err != nil {
		return err
	}
	if _, err := os.Lstat(s.namePath(d.Ref)); err == nil && !plan.IsBuildResult(d.Name) {
		return fmt.Errorf("%s %w", d.Ref, ErrExists)
	}
	_, own := c.total(func(e *Entry) bool { return e.ID == d.ID })
	if d.Kind() != Named {
		c.trim(own)
	}
	if d.Namespace != Node {
		if err := c.fitQuota(d, own); err != nil {
			return err
		}
	}
	c.evict(func(e *Entry) bool { return e.evictable() && s.free() < headroom })
	if free := s.free(); free < headroom {
		return wire.NoSpace.Errorf("no space for %s: the state directory has %s free, and %s must stay so; run `paddock gc`", d.Ref, free, headroom)
	}
	return nil
}

// fitQuota evicts the namespace's own cache entries, if that lets the draft in.
func (c *inventory) fitQuota(d *Draft, own plan.Size) error {
	quota := d.Plan.Storage.Quota
	sameNamespace := func(e *Entry) bool { return e.Namespace == d.Namespace && e.ID != d.ID && e.Name != d.Name }
	check := func(counts func(*Entry) bool) error {
		// Paused sandboxes count for their space, but must not keep one another from pausing.
		n, _ := c.total(func(e *Entry) bool { return counts(e) && !e.IsPaused() })
		switch _, size := c.total(counts); {
		case n >= quota.Snapshots && !d.IsPaused():
			return wire.Limit.Errorf("no room for %s: the namespace has %d on this node, and its profile's storage.max_snapshots is %d; remove some",
				d.Ref, n, quota.Snapshots)
		case size+own > quota.SnapshotSpace:
			return wire.Limit.Errorf("no room for %s: the namespace's would take %s on this node, and its profile's storage.max_snapshot_space is %s; remove some",
				d.Ref, size+own, quota.SnapshotSpace)
		}
		return nil
	}
	if err := check(func(e *Entry) bool { return sameNamespace(e) && !e.evictable() }); err != nil {
		return err
	}
	c.evict(func(e *Entry) bool { return sameNamespace(e) && e.evictable() && check(sameNamespace) != nil })
	return check(sameNamespace)
}

func (s *Store) free() plan.Size {
	var stat syscall.Statfs_t
	if syscall.Statfs(s.dir, &stat) != nil {
		return headroom // assume that there is space; a write will fail if not
	}
	return plan.Size(stat.Bavail) * plan.Size(stat.Bsize)
}

// Collected says what Collect removed.
type Collected struct {
	Snapshots int
	Size      plan.Size
}

// Collect removes what crashes left, the cache entries that have not been used for the
// given time, and then the least recently used until the rest are within CacheLimit.
// It never removes a named snapshot, one that is leased, or a later release's.
func (s *Store) Collect(ctx context.Context, unusedFor time.Duration) (Collected, error) {
	if _, err := os.Stat(s.dir); errors.Is(err, fs.ErrNotExist) {
		return Collected{}, nil
	}
	lock, err := s.lockStore(ctx)
	if err != nil {
		return Collected{}, err
	}
	defer flock.Release(lock)
	c, err := s.takeInventory()
	if err != nil {
		return Collected{}, fmt.Errorf("collect snapshots: %w", err)
	}
	c.evict(func(e *Entry) bool { return e.cached() && time.Since(e.UsedAt) > unusedFor })
	c.trim(0)
	return c.removed, nil
}
