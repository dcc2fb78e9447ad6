package snapshot

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("got %v, want an error with %q", err, phrase)
	}
}

func source(quota plan.Quota) Source {
	return Source{Plan: plan.Plan{Limits: plan.Limits{Disk: plan.MiB}, Storage: plan.Storage{Quota: quota}}}
}

var roomy = source(plan.Quota{Snapshots: 100, SnapshotSpace: plan.GiB})

func layerOf(t *testing.T, size int64) io.Reader {
	t.Helper()
	var layer bytes.Buffer
	w := tar.NewWriter(&layer)
	must(t, w.WriteHeader(&tar.Header{Name: "file", Size: size}))
	_, err := io.CopyN(w, rand.Reader, size)
	must(t, errors.Join(err, w.Close()))
	return &layer
}

// draft begins a snapshot with a small disk and a MiB of memory.
func draft(t *testing.T, s *Store, name string, from Source) (*Draft, error) {
	t.Helper()
	d, err := s.Begin(t.Context(), Ref{"team", name}, from)
	if err != nil {
		return nil, err
	}
	t.Cleanup(d.Close)
	d.Shape = "test"
	must(t, d.AddDisk(t.Context(), layerOf(t, 1)))
	must(t, os.WriteFile(filepath.Join(d.MachineDir(), "memory"), make([]byte, plan.MiB), 0o600))
	return d, nil
}

func save(t *testing.T, s *Store, name string, from Source) error {
	t.Helper()
	d, err := draft(t, s, name, from)
	if err != nil {
		return err
	}
	defer d.Close()
	return d.Commit(t.Context())
}

// use leases a snapshot, and makes it the most recently used whatever the clock's grain.
func use(t *testing.T, s *Store, name string) *Snapshot {
	t.Helper()
	snap, err := s.Open(t.Context(), Ref{"team", name})
	must(t, err)
	must(t, os.Chtimes(snap.dir, time.Time{}, time.Now().Add(time.Minute)))
	return snap
}

func wantNames(t *testing.T, s *Store, want ...string) {
	t.Helper()
	entries, err := s.List()
	must(t, err)
	var got []string
	for _, e := range entries {
		got = append(got, e.Name)
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Errorf("the store has %q, want %q", got, want)
	}
}

func wantCollected(t *testing.T, s *Store, want int) {
	t.Helper()
	if c, err := s.Collect(t.Context(), time.Hour); err != nil || c.Snapshots != want {
		t.Errorf("collected %d (%v), want %d", c.Snapshots, err, want)
	}
}

func TestOneOfTwoDraftsGetsTheName(t *testing.T) {
	s := NewStore(t.TempDir())
	first, err1 := draft(t, s, "a", roomy)
	second, err2 := draft(t, s, "a", roomy)
	must(t, errors.Join(err1, err2))
	wantNames(t, s)
	wantCollected(t, s, 0)
	must(t, second.Commit(t.Context()))
	if err := first.Commit(t.Context()); !errors.Is(err, ErrExists) {
		t.Errorf("got %v", err)
	}
	if got := use(t, s, "a"); got.Digest != second.Digest {
		t.Errorf("the name is that of %s", got.ID)
	}
}

func TestKilledWriterLeavesNothing(t *testing.T) {
	const dirVariable, stepVariable = "SNAPSHOT_TEST_DIR", "SNAPSHOT_TEST_STEP"
	if dir := os.Getenv(dirVariable); dir != "" {
		d, err := draft(t, NewStore(dir), "a", roomy)
		must(t, err)
		d.Digest = d.digest()
		if os.Getenv(stepVariable) == "manifest" {
			must(t, d.writeManifest())
		}
		must(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
	for _, step := range []string{"files", "manifest"} {
		s := NewStore(t.TempDir())
		writer := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		writer.Env = append(os.Environ(), dirVariable+"="+s.dir, stepVariable+"="+step)
		wantError(t, writer.Run(), "killed")
		if _, err := s.Open(t.Context(), Ref{"team", "a"}); !errors.Is(err, ErrNotFound) {
			t.Errorf("after the %s: got %v", step, err)
		}
		wantNames(t, s)
		wantCollected(t, s, 1)
		must(t, save(t, s, "a", roomy))
	}
}

func TestLeaseKeepsFilesAndLayers(t *testing.T) {
	s, from := NewStore(t.TempDir()), roomy
	from.Image = image.Image{Layers: []string{filepath.Join(t.TempDir(), "base.ext4")}}
	must(t, os.WriteFile(from.Image.Layers[0], []byte("base"), 0o600))
	must(t, save(t, s, "a", from))
	snap := use(t, s, "a")
	must(t, errors.Join(os.Remove(from.Image.Layers[0]), s.Remove(t.Context(), snap.Ref)))
	wantCollected(t, s, 0)
	again, err := s.Use(t.Context(), *snap.Origin(true))
	must(t, err)
	for _, path := range append(again.Disk.Files(), again.MachineDir()) {
		_, err := os.Stat(path)
		must(t, err)
	}
	snap.Close()
	again.Close()
	wantCollected(t, s, 1)
}

func TestCacheEvictsTheLeastRecentlyUsed(t *testing.T) {
	s := NewStore(t.TempDir())
	s.CacheLimit = 4 * plan.MiB // which holds three
	for _, name := range []string{"named", "setup:leased", "setup:used", "setup:idle"} {
		must(t, save(t, s, name, roomy))
	}
	leased := use(t, s, "setup:leased")
	must(t, os.Chtimes(leased.dir, time.Time{}, time.Now().Add(-2*time.Hour)))
	use(t, s, "setup:used").Close()
	must(t, save(t, s, "setup:new", roomy))
	wantNames(t, s, "named", "setup:leased", "setup:new", "setup:used")
	leased.Close()
	wantCollected(t, s, 1)
	s.CacheLimit = 1
	wantCollected(t, s, 2)
	wantNames(t, s, "named")
}

func TestQuotaEvictsOnlyTheCache(t *testing.T) {
	for setting, quota := range map[string]plan.Quota{
		"max_snapshots":      {Snapshots: 2, SnapshotSpace: plan.GiB},
		"max_snapshot_space": {Snapshots: 100, SnapshotSpace: 3 * plan.MiB},
	} {
		s := NewStore(t.TempDir())
		for _, name := range []string{"a", "setup:x", "b"} {
			must(t, save(t, s, name, source(quota)))
		}
		wantError(t, save(t, s, "c", source(quota)), setting)
		wantNames(t, s, "a", "b")

		// Removing what is in use frees nothing.
		snap := use(t, s, "a")
		must(t, s.Remove(t.Context(), snap.Ref))
		wantError(t, save(t, s, "c", source(quota)), setting)
		snap.Close()
		must(t, save(t, s, "c", source(quota)))
	}
}

func TestDraftsDoNotShrinkTheirParent(t *testing.T) {
	s := NewStore(t.TempDir())
	must(t, save(t, s, "parent", roomy))
	size := func() plan.Size {
		entries, err := s.List()
		must(t, err)
		return entries[0].Size
	}
	alone, child := size(), roomy
	parent := use(t, s, "parent")
	defer parent.Close()
	child.Image = *parent.Disk
	_, err := draft(t, s, "child", child)
	must(t, err)
	if got := size(); got != alone {
		t.Errorf("the parent counts for %d bytes beside a draft, and %d alone", got, alone)
	}
}

func TestUnreadableSnapshotsAreRefusedAndRemovable(t *testing.T) {
	for reason, edit := range map[string][2]string{
		"format version 2": {`"version": 1`, `"version": 2`},
		"damaged":          {`"shape": "test"`, `"shape": "other"`},
	} {
		s := NewStore(t.TempDir())
		must(t, save(t, s, "a", roomy))
		rewrite(t, s, "a", edit[0], edit[1])
		_, err := s.Open(t.Context(), Ref{"team", "a"})
		wantError(t, err, reason)
		wantCollected(t, s, 0)
		wantNames(t, s, "a")
		must(t, s.Remove(t.Context(), Ref{"team", "a"}))
		must(t, save(t, s, "a", roomy))
	}
}

func rewrite(t *testing.T, s *Store, name, old, replacement string) {
	t.Helper()
	snap := use(t, s, name)
	defer snap.Close()
	path := filepath.Join(snap.dir, manifestFile)
	text, err := os.ReadFile(path)
	must(t, errors.Join(err, os.Remove(path), os.WriteFile(path, bytes.Replace(text, []byte(old), []byte(replacement), 1), 0o600)))
}

func TestWhatWasNotSyncedGoesWithARestart(t *testing.T) {
	s := NewStore(t.TempDir())
	must(t, save(t, s, "boot:a", roomy))
	rewrite(t, s, "boot:a", hostBoot(), "an earlier boot")
	wantNames(t, s)
	must(t, save(t, s, "boot:a", roomy))
}

func TestNamesStayInTheStore(t *testing.T) {
	for _, ref := range []Ref{{"team", ".."}, {"..", "a"}, {"team", "a/b"}, {"", "a"}, {"team", "fork:"}, {"team", "setup:../a"}, {"team", "odd:a"}} {
		_, err := NewStore(t.TempDir()).Begin(t.Context(), ref, roomy)
		wantError(t, err, "is not a name")
	}
}

func TestEndlessLayerIsRefused(t *testing.T) {
	d, err := NewStore(t.TempDir()).Begin(t.Context(), Ref{"team", "a"}, roomy)
	must(t, err)
	defer d.Close()
	wantError(t, d.AddDisk(t.Context(), layerOf(t, 2<<20)), "exceed the disk limit")
	wantError(t, d.AddDisk(t.Context(), io.MultiReader(layerOf(t, 1), rand.Reader)), "exceed the disk limit")
	wantError(t, d.Commit(t.Context()), "has no disk")
}

func TestOneHasTheTurn(t *testing.T) {
	s, ref := NewStore(t.TempDir()), Ref{"team", "setup:a"}
	end, err := s.Lock(t.Context(), ref, nil)
	must(t, err)
	if _, err := s.TryLock(t.Context(), ref); !errors.Is(err, flock.ErrBusy) {
		t.Errorf("got %v", err)
	}
	next, err := s.Lock(t.Context(), ref, end)
	must(t, err)
	next()
}
