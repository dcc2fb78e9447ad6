package ebpf

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// A store is a BPF file system in which programs stay loaded between sandboxes, so that the
// kernel verifies them once. No link is pinned, so they run only while a sandbox needs them.
//
// Each version of each [family] has a directory. Whoever changes a directory, or the set of
// its users, holds its flock. A user also locks the byte at each of its keys for as long as
// it lives, which tells a sweep what to leave alone.
type store string

const hostStore store = "/run/paddock.bpf"

// storeLayout must change when two builds with the same objects could not share a directory.
const storeLayout = 1

// A family is a set of programs that are loaded together.
type family struct {
	name string
	// version is all that load depends on.
	version [][]byte
	load    func() (*ebpf.Collection, error)
	// keyed names the maps, besides the tallies and the rings, that have an entry for a key.
	keyed []string
	// others names the other maps that a user opens.
	others []string
	// tracepoints are attached in this order while the family has a user.
	tracepoints []tracepoint
}

// The maps that every family has.
const (
	talliesMap = "paddock_tallies"
	ringsMap   = "paddock_rings"
	// linksMap has a linkIDs for each tracepoint. It is pinned last.
	linksMap = "paddock_links"
)

func (f family) dirName() string {
	hash := sha256.New()
	for _, part := range f.version {
		hash.Write(part)
	}
	return fmt.Sprintf("%s_%d-%.12x", f.name, storeLayout, hash.Sum(nil))
}

func (f family) mapNames() []string {
	return append(append([]string{talliesMap, ringsMap, linksMap}, f.keyed...), f.others...)
}

// MountStore mounts the file system that keeps the host's programs, unless that is there. It
// must be called before a supervisor gets its own mount namespace, or it would share nothing.
func MountStore() error { return hostStore.mount() }

// Sweep frees what killed supervisors have left in the shared programs' maps.
func Sweep() error {
	return hostStore.sweep(firewallFamily(), tripwireFamily(), auditFamily(false), auditFamily(true))
}

// Unload removes the kept programs, of any build, that no sandbox is using.
func Unload() error {
	if os.Geteuid() != 0 {
		return nil // they are root's, whichever state directory is being cleaned
	}
	if mounted, err := hostStore.isMounted(); !mounted {
		return err
	}
	return errors.Join(hostStore.removeUnused(""), Sweep())
}

func (s store) mount() error {
	if mounted, err := s.isMounted(); mounted || err != nil {
		return err
	}
	if err := os.MkdirAll(string(s), 0o700); err != nil {
		return fmt.Errorf("make a place for eBPF programs: %w", err)
	}
	lock, err := flock.BlockOpen(string(s), flock.Exclusive)
	if err != nil {
		return err
	}
	defer flock.Release(lock)
	if mounted, err := s.isMounted(); mounted || err != nil {
		return err
	}
	return mount.New("bpf", "paddock", string(s), mount.DataOnly, "mode=700")
}

// isMounted returns an error if another user than root could have put programs there.
func (s store) isMounted() (bool, error) {
	var (
		dir    unix.Stat_t
		system unix.Statfs_t
	)
	err := errors.Join(unix.Lstat(string(s), &dir), unix.Statfs(string(s), &system))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("inspect %s: %w", s, err)
	}
	if dir.Mode&unix.S_IFMT != unix.S_IFDIR || dir.Uid != 0 || dir.Mode&0o022 != 0 {
		return false, fmt.Errorf("%s must be a directory that only root can write, since it holds eBPF programs: unmount and remove it", s)
	}
	return system.Type == unix.BPF_FS_MAGIC, nil
}

// lockLoaded returns a family's directory, locked, with the programs loaded.
func (s store) lockLoaded(f family) (*os.File, error) {
	if err := s.mount(); err != nil {
		return nil, err
	}
	dir, err := lockNewOrOld(filepath.Join(string(s), f.dirName()))
	if err != nil {
		return nil, err
	}
	if isLoaded(dir) {
		return dir, nil
	}
	err = errors.Join(f.pin(dir.Name()), s.removeUnused(f.name+"_"))
	if err != nil {
		flock.Release(dir)
		return nil, err
	}
	return dir, nil
}

// lockNewOrOld makes a directory if need be, and waits for its lock.
func lockNewOrOld(path string) (*os.File, error) {
	for {
		if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, err
		}
		dir, err := lockExisting(path)
		if !errors.Is(err, fs.ErrNotExist) {
			return dir, err
		}
	}
}

func lockExisting(path string) (*os.File, error) {
	dir, err := flock.BlockOpen(path, flock.Exclusive)
	if err == nil && !flock.StillAt(dir, path) {
		flock.Release(dir)
		return nil, fs.ErrNotExist
	}
	return dir, err
}

func isLoaded(dir *os.File) bool {
	_, err := os.Stat(filepath.Join(dir.Name(), linksMap))
	return err == nil
}

// pin loads the family into a directory, in place of what an interrupted attempt left there.
func (f family) pin(dir string) error {
	objects, err := f.load()
	if err != nil {
		return err
	}
	defer objects.Close()
	links, err := ebpf.NewMap(&ebpf.MapSpec{Name: linksMap, Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: uint32(1 + len(f.tracepoints))})
	if err != nil {
		return err
	}
	defer links.Close()

	pin := func(name string, object interface{ Pin(string) error }) error {
		path := filepath.Join(dir, name)
		_ = os.Remove(path) // if this matters, Pin fails
		return object.Pin(path)
	}
	for name, program := range objects.Programs {
		err = errors.Join(err, pin(name, program))
	}
	for _, name := range f.mapNames() {
		if name != linksMap {
			err = errors.Join(err, pin(name, objects.Maps[name]))
		}
	}
	if err != nil {
		return err
	}
	return pin(linksMap, links)
}

// removeUnused removes the directories whose names have the prefix, and that have no user.
func (s store) removeUnused(prefix string) error {
	entries, err := os.ReadDir(string(s))
	for _, entry := range entries {
		// The kernel may put files of its own here.
		if entry.IsDir() && strings.HasPrefix(entry.Name(), prefix) {
			err = errors.Join(err, removeIfUnused(filepath.Join(string(s), entry.Name())))
		}
	}
	return err
}

func removeIfUnused(path string) error {
	dir, err := flock.TryOpen(path, flock.Exclusive)
	if errors.Is(err, flock.ErrBusy) || errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer flock.Release(dir)
	if !flock.StillAt(dir, path) || isClaimed(dir, anyKey) {
		return nil
	}
	// This goes first, so that an interrupted removal leaves nothing that looks whole.
	if err := os.Remove(filepath.Join(path, linksMap)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.RemoveAll(path)
}

func (s store) sweep(families ...family) error {
	mounted, err := s.isMounted()
	if !mounted {
		return err
	}
	for _, f := range families {
		err = errors.Join(err, s.sweepFamily(f))
	}
	return err
}

func (s store) sweepFamily(f family) error {
	dir, err := lockExisting(filepath.Join(string(s), f.dirName()))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer flock.Release(dir)
	if !isLoaded(dir) {
		return nil
	}
	p := &programs{family: f, dir: dir}
	err = p.openMaps()
	if err == nil {
		err = p.sweep()
	}
	return errors.Join(err, p.closeMaps())
}

// anyKey stands for all keys. No cgroup has this ID.
const anyKey = 0

// claim marks a key as in use until dir is closed.
func claim(dir *os.File, key uint64) error {
	if isClaimed(dir, key) {
		return fmt.Errorf("the cgroup %d belongs to another sandbox", key)
	}
	// A directory is open only for reading, and so takes only shared locks.
	return unix.FcntlFlock(dir.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK, Start: int64(key), Len: 1})
}

// isClaimed reports whether another descriptor than dir has claimed a key. In doubt, one has.
func isClaimed(dir *os.File, key uint64) bool {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(key), Len: 1}
	if key == anyKey {
		lock.Len = 0
	}
	return unix.FcntlFlock(dir.Fd(), unix.F_OFD_GETLK, &lock) != nil || lock.Type != unix.F_UNLCK
}
