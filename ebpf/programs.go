package ebpf

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// programs are one sandbox's hold on a [family]. Its entries in their maps are under its keys,
// which are IDs of its cgroups.
type programs struct {
	family
	dir   *os.File // in the store; nil in a guest, which shares nothing
	keys  []uint64
	maps  map[string]*ebpf.Map
	links []link.Link
}

// open returns a family's programs, with its tracepoints attached and no entry under the keys.
func (s store) open(f family, keys ...uint64) (*programs, error) {
	dir, err := s.lockLoaded(f)
	if err != nil {
		return nil, fmt.Errorf("load the eBPF %s: %w", f.name, err)
	}
	p := &programs{family: f, dir: dir}
	if err := p.join(keys); err != nil {
		return nil, errors.Join(fmt.Errorf("open the eBPF %s: %w", f.name, err), p.close())
	}
	p.unlock()
	return p, nil
}

// join is called with the directory locked.
func (p *programs) join(keys []uint64) error {
	if err := p.openMaps(); err != nil {
		return err
	}
	if !isClaimed(p.dir, anyKey) { // so there is next to nothing to look through
		if err := p.sweep(); err != nil {
			return err
		}
	}
	for _, key := range keys {
		if err := claim(p.dir, key); err != nil {
			return err
		}
		p.keys = append(p.keys, key)
		if err := p.remove(key); err != nil {
			return err
		}
	}
	for i, t := range p.tracepoints {
		if err := p.shareLink(uint32(i), t); err != nil {
			return fmt.Errorf("attach to %s: %w", t.name, err)
		}
	}
	return nil
}

func (p *programs) lock() error {
	for {
		err := unix.Flock(int(p.dir.Fd()), unix.LOCK_EX)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (p *programs) unlock() { _ = unix.Flock(int(p.dir.Fd()), unix.LOCK_UN) }

func (p *programs) openMaps() error {
	p.maps = map[string]*ebpf.Map{}
	for _, name := range p.mapNames() {
		m, err := ebpf.LoadPinnedMap(filepath.Join(p.dir.Name(), name), nil)
		if err != nil {
			return fmt.Errorf("open %s: %w", name, err)
		}
		p.maps[name] = m
	}
	return nil
}

func (p *programs) openProgram(name string) (*ebpf.Program, error) {
	return ebpf.LoadPinnedProgram(filepath.Join(p.dir.Name(), name), nil)
}

// put sets a key's entry in a map. A key's tally must come first, since that is how a sweep
// finds the rest.
func (p *programs) put(name string, key uint64, value any) error {
	err := update(p.maps[name], key, value)
	if !errors.Is(err, unix.E2BIG) || p.dir == nil {
		return err
	}
	if err := p.lock(); err != nil {
		return err
	}
	defer p.unlock()
	if err := p.sweep(); err != nil {
		return err
	}
	if err := update(p.maps[name], key, value); err != nil {
		return fmt.Errorf("%s has no room for another sandbox: %w", name, err)
	}
	return nil
}

// remove deletes a key's entries.
func (p *programs) remove(key uint64) error {
	for _, name := range slices.Concat(p.keyed, []string{ringsMap, talliesMap}) {
		if err := update(p.maps[name], key, nil); err != nil {
			return fmt.Errorf("remove an entry of %s: %w", name, err)
		}
	}
	return nil
}

// sweep removes the keys that nobody has claimed. The directory must be locked.
func (p *programs) sweep() error {
	var (
		abandoned []uint64
		key       uint64
	)
	tallies := p.maps[talliesMap]
	err := tallies.NextKey(nil, &key)
	for ; err == nil; err = tallies.NextKey(key, &key) {
		if !slices.Contains(p.keys, key) && !isClaimed(p.dir, key) {
			abandoned = append(abandoned, key)
		}
	}
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		err = nil
	}
	for _, key := range abandoned {
		err = errors.Join(err, p.remove(key))
	}
	return err
}

// update sets an entry, or deletes it if value is nil. It returns once programs see the change.
func update(m *ebpf.Map, key uint64, value any) error {
	exists := func() bool {
		entry, err := m.LookupBytes(key)
		return entry != nil || err != nil
	}
	existed := exists()
	if value == nil && !existed {
		return nil
	}
	change := func(m *ebpf.Map) error {
		if value == nil {
			return m.Delete(key)
		}
		return m.Put(key, value)
	}
	if m.Type() != ebpf.HashOfMaps || (value != nil && existed) {
		return change(m)
	}

	// Having changed a map of maps, the kernel waits for an RCU grace period, which takes
	// tens of milliseconds on most kernels. Nothing here needs that wait.
	own, err := m.Clone()
	if err != nil {
		return err
	}
	if inner, ok := value.(*ebpf.Map); ok {
		value = uint32(inner.FD())
	}
	done := make(chan error, 1)
	go func() {
		defer own.Close()
		done <- change(own)
	}()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(time.Millisecond):
			if entry, err := m.LookupBytes(key); err == nil && (entry != nil) != existed {
				return nil
			}
		}
	}
}

func (p *programs) closeMaps() (err error) {
	for _, m := range p.maps {
		err = errors.Join(err, m.Close())
	}
	return err
}

// close removes the sandbox's entries. If it was the last user, the tracepoints are detached.
func (p *programs) close() (err error) {
	for _, key := range p.keys {
		err = errors.Join(err, p.remove(key))
	}
	if p.dir != nil {
		// With the lock, nobody attaches a program that is still being detached.
		err = errors.Join(err, p.lock())
		defer p.dir.Close()
		defer p.unlock()
	}
	for _, l := range slices.Backward(p.links) {
		err = errors.Join(err, l.Close())
	}
	return errors.Join(err, p.closeMaps())
}
