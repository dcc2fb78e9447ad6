package ebpf

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newStore(t testing.TB) store {
	testenv.NeedRoot(t)
	s := store(filepath.Join(t.TempDir(), "bpf"))
	must(t, s.mount())
	t.Cleanup(func() { must(t, unix.Unmount(string(s), unix.MNT_DETACH)) })
	return s
}

// A build is the tripwire of some version of Paddock, with room for two sandboxes.
type build struct {
	family
	loads int
}

func newBuild(version string) *build {
	b := &build{family: tripwireFamily()}
	b.version = [][]byte{[]byte(version)}
	b.load = func() (*ebpf.Collection, error) {
		b.loads++
		spec, err := loadTripwire()
		if err != nil {
			return nil, err
		}
		spec.Maps[talliesMap].MaxEntries = 2
		return ebpf.NewCollection(spec)
	}
	return b
}

// noCgroup and the numbers after it are keys that no cgroup has.
const noCgroup = 1 << 60

func (b *build) start(t *testing.T, s store, key uint64) *feed[tripwireTrip] {
	t.Helper()
	f, err := openFeed[tripwireTrip](s, b.family, noCgroup+key)
	must(t, err)
	return f
}

// kill does to a feed what the death of its process would.
func kill[T any](t *testing.T, f *feed[T]) {
	f.keys = nil
	must(t, f.close())
}

func keysOf(t *testing.T, p *programs, name string) (keys []uint64) {
	var key uint64
	err := p.maps[name].NextKey(nil, &key)
	for ; err == nil; err = p.maps[name].NextKey(key, &key) {
		keys = append(keys, key-noCgroup)
	}
	if !errors.Is(err, ebpf.ErrKeyNotExist) {
		t.Fatal(err)
	}
	slices.Sort(keys)
	return keys
}

func expectKeys(t *testing.T, p *programs, want ...uint64) {
	t.Helper()
	for _, name := range []string{talliesMap, ringsMap} {
		if got := keysOf(t, p, name); !slices.Equal(got, want) {
			t.Errorf("%s has the keys %v, want %v", name, got, want)
		}
	}
}

func expectKept(t *testing.T, s store, want ...*build) {
	t.Helper()
	got, err := filepath.Glob(filepath.Join(string(s), "tripwire_*"))
	must(t, err)
	missing := func(b *build) bool { return !slices.Contains(got, filepath.Join(string(s), b.dirName())) }
	if len(got) != len(want) || slices.ContainsFunc(want, missing) {
		t.Errorf("the store has %v, want %d builds", got, len(want))
	}
}

func linkOf(t *testing.T, p *programs) linkIDs {
	info, err := p.links[0].Info()
	must(t, err)
	return linkIDs{info.ID, info.Program}
}

func TestProgramsAreLoadedOnceAndAttachedOnlyWhileUsed(t *testing.T) {
	s, b := newStore(t), newBuild("1")
	first, second := b.start(t, s, 1), b.start(t, s, 2)
	shared := linkOf(t, first.programs)
	if got := linkOf(t, second.programs); got != shared {
		t.Errorf("two sandboxes have the links %v and %v", shared, got)
	}
	must(t, first.close())
	expectKeys(t, second.programs, 2)
	must(t, second.close())

	// The entry of the link must not be believed, even if its ID now belongs to another.
	other := newBuild("2").start(t, newStore(t), 1)
	defer other.close()
	links, err := ebpf.LoadPinnedMap(filepath.Join(string(s), b.dirName(), linksMap), nil)
	must(t, err)
	defer links.Close()
	must(t, links.Put(uint32(0), linkIDs{linkOf(t, other.programs).Link, shared.Program}))

	later := b.start(t, s, 3)
	defer later.close()
	if got := linkOf(t, later.programs); got.Link == shared.Link || got.Program != shared.Program || b.loads != 1 {
		t.Errorf("after %v came %v, with %d loads; want a new link to the same program", shared, got, b.loads)
	}
}

func TestBuildsRunSideBySideAndUnusedOnesGo(t *testing.T) {
	s, old, current, next := newStore(t), newBuild("1"), newBuild("2"), newBuild("3")
	running := old.start(t, s, 1)
	ended := current.start(t, s, 2)
	expectKeys(t, running.programs, 1)
	expectKeys(t, ended.programs, 2)
	must(t, ended.close())
	expectKept(t, s, old, current)

	must(t, next.start(t, s, 3).close())
	expectKept(t, s, old, next)
	must(t, s.removeUnused(""))
	expectKept(t, s, old)
	kill(t, running)
	must(t, s.removeUnused(""))
	expectKept(t, s)
}

func TestAnInterruptedLoadIsRepeated(t *testing.T) {
	s, b := newStore(t), newBuild("1")
	must(t, b.start(t, s, 1).close())
	must(t, os.Remove(filepath.Join(string(s), b.dirName(), linksMap)))
	must(t, b.start(t, s, 1).close())
	if b.loads != 2 {
		t.Errorf("got %d loads, want 2", b.loads)
	}
}

func TestOnlyTheEntriesOfKilledSandboxesAreSwept(t *testing.T) {
	s, b := newStore(t), newBuild("1")
	kill(t, b.start(t, s, 1))
	living := b.start(t, s, 2) // the first user sweeps
	defer living.close()
	expectKeys(t, living.programs, 2)

	kill(t, b.start(t, s, 3))
	expectKeys(t, living.programs, 2, 3)
	must(t, s.sweep(b.family))
	expectKeys(t, living.programs, 2)

	kill(t, b.start(t, s, 4))
	last := b.start(t, s, 5) // and so does one that finds no room
	defer last.close()
	expectKeys(t, living.programs, 2, 5)

	for key, want := range map[uint64]string{6: "no room for another sandbox", 2: "belongs to another sandbox"} {
		if _, err := openFeed[tripwireTrip](s, b.family, noCgroup+key); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the error %v, want one that says %q", err, want)
		}
		expectKeys(t, living.programs, 2, 5)
	}
}

func TestAStoreThatOthersCanWriteIsRefused(t *testing.T) {
	for name, spoil := range map[string]func(string) error{
		"mode":  func(dir string) error { return os.Chmod(dir, 0o777) },
		"owner": func(dir string) error { return os.Chown(dir, 1000, 0) },
	} {
		s := newStore(t)
		must(t, spoil(string(s)))
		if _, err := s.open(tripwireFamily(), noCgroup); err == nil || !strings.Contains(err.Error(), "only root can write") {
			t.Errorf("with the wrong %s, got the error %v", name, err)
		}
	}
}
