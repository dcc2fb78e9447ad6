// Package formats_test checks that what earlier releases stored still opens. See docs/formats.md.
package formats_test

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/policysource"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// What is in testdata/1.
const (
	sandboxID = "8290d170963bba98"
	recordID  = "run-wjvsr7m7q32s"
	recordDir = "state/records/3f2a91c0/" + recordID
	nodeKey   = "ed25519:1e6bb53a71cc7dc9879d6708597151488ad9c481394eb4b712f305fa4cf1c703"
)

var deps = snapshot.Ref{Namespace: "default", Name: "deps"}

// A fixture is a copy of what a release stored.
type fixture struct {
	sandbox.Host
	dir string
}

func version1(t *testing.T) fixture {
	f := fixture{dir: t.TempDir()}
	must(t, os.CopyFS(f.dir, os.DirFS("testdata/1")))
	f.StateDir = f.path("state")
	return f
}

func (f fixture) path(name string) string { return filepath.Join(f.dir, name) }

// records takes every record for one that is no longer wanted.
func (f fixture) records() *retention.Store {
	return retention.New(retention.Config{Dir: f.path("state/records"), HasSandbox: func(string) bool { return false }, Log: hclog.NewNullLogger()})
}

func TestARecordOpens(t *testing.T) {
	dir := filepath.Join("testdata/1", recordDir)
	var key record.PublicKey
	must(t, key.UnmarshalText([]byte(nodeKey)))
	var events []record.Event
	found, err := record.Inspect(record.Dir(dir), record.OnlyKeys(key), func(e record.Event) { events = append(events, e) })
	if err != nil || found.Condition != record.Intact {
		t.Fatal(found, err)
	}
	r := found.Result
	if r.Outcome != record.Exited || r.ExitCode != 7 || r.Workspace.Changed != 2 || len(r.Artifacts) != 1 || *r.Verifier.Score != 0.5 {
		t.Errorf("the result is %+v", r)
	}
	if !slices.ContainsFunc(events, func(e record.Event) bool { return e.Host == "denied.test" && e.Verdict == record.Deny }) {
		t.Errorf("no denial is among %+v", events)
	}
	wantWhole(t, read(t, dir, record.ResultFile), r)
	for i, line := range lines(t, dir, record.AuditFile) {
		wantWhole(t, line, events[i])
	}
}

func TestARecordsEntryOpens(t *testing.T) {
	f := version1(t)
	entry, ok := f.records().Find(recordID)
	if !ok || entry.Job != "agent" || entry.Attempt != 1 || entry.Dir != f.path(recordDir) {
		t.Errorf("the entry is %+v", entry)
	}
	wantWhole(t, read(t, f.path(recordDir)+".json"), entry)
	if served := f.records().Select(func(e retention.Entry) bool { return e.Namespace != "" }); len(served) != 1 {
		t.Errorf("a record server would find %+v", served)
	}
}

func TestASandboxOpens(t *testing.T) {
	f := version1(t)
	box, err := f.Open(sandboxID)
	must(t, err)
	if s := box.Manifest(); box.Alive() || s.Labels["paddock.name"] != "dev" || s.Plan.Limits.Timeout != 30*time.Minute || s.Lifetime != sandbox.Unattended || s.Role != sandbox.Task {
		t.Errorf("the state is %+v", s)
	}
	wantWhole(t, read(t, f.StateDir, "sandboxes", sandboxID, "sandbox.json"), box.Manifest())
}

func TestASnapshotOpens(t *testing.T) {
	snap, err := version1(t).Snapshots().Open(t.Context(), deps)
	must(t, err)
	defer snap.Close()
	if snap.Sandbox != sandboxID || snap.Plan.Limits.Disk != 32*plan.MiB || len(snap.Disk.Layers) != 2 || len(snap.Disk.Changes) != 1 {
		t.Fatalf("the manifest is %+v", snap.Manifest)
	}
	for i, want := range []string{"from the image\n", "from the sandbox\n"} {
		if !bytes.Contains(read(t, snap.Disk.Layers[i]), []byte(want)) {
			t.Errorf("layer %d lacks %q", i, want)
		}
	}
	if shape, err := machine.ReadShape(snap.MachineDir()); err != nil || shape["isolation"] != "qemu" || shape.Key() != snap.Shape {
		t.Errorf("the shape is %v: %v", shape, err)
	}

	// A deep enough child merges the archives of its ancestors' changes.
	child := *snap.Disk
	child.Layers = append(child.Layers, slices.Repeat(child.Layers[:1], 16)...)
	child, err = child.Extend(t.Context(), t.TempDir(), bytes.NewReader(fuzztest.Archive("")), 1<<20)
	if err != nil || len(child.Layers) != 2 || !bytes.Contains(read(t, child.Layers[1]), []byte("from the sandbox\n")) {
		t.Errorf("merged, it has the layers %q: %v", child.Layers, err)
	}
}

func TestAMachineWithABalloonOpens(t *testing.T) {
	if shape, err := machine.ReadShape("testdata/2/machine"); err != nil || shape["memory limit"] != "512MiB" {
		t.Errorf("the shape is %v: %v", shape, err)
	}
}

func TestAVolumeOpens(t *testing.T) {
	f := version1(t)
	volumes, err := f.Volumes().List(t.Context())
	if err != nil || len(volumes) != 1 || volumes[0].Name != "cache" || volumes[0].Size != 16*plan.MiB || volumes[0].WrittenByVM {
		t.Fatal(volumes, err)
	}
	wantWhole(t, read(t, f.StateDir, "volumes/default/cache/volume.json"), volumes[0])
}

func TestTheLastGoodPolicyOpens(t *testing.T) {
	p, _ := policysource.NewDurable("/nonexistent/policy.hcl", version1(t).path("state/policy.json")).Current()
	want, err := policy.Parse("", []byte(`profile "agents" { namespaces = ["default"] }`))
	if err != nil || p == nil || p.Hash() != want.Hash() {
		t.Errorf("the policy is %+v: %v", p, err)
	}
}

func TestABatchOpens(t *testing.T) {
	const dir = "testdata/1/batch"
	manifest, err := batch.ReadManifest(dir)
	must(t, err)
	wantWhole(t, read(t, dir, "batch.json"), manifest)
	stored, statuses := lines(t, dir, batch.ResultsFile), map[string]batch.Status{}
	_, err = batch.ReadResults(dir, func(r batch.Result) error {
		wantWhole(t, stored[len(statuses)], r)
		statuses[r.ID] = r.Status
		_, err := record.Verify(filepath.Join(dir, r.Record))
		return err
	})
	if err != nil || !maps.Equal(statuses, map[string]batch.Status{"yes": batch.Passed, "no": batch.Failed}) {
		t.Error(statuses, err)
	}
}

func TestWhatALaterReleaseWroteIsRefusedAndKept(t *testing.T) {
	for name, c := range map[string]struct {
		file string // a pattern
		open func(fixture) error
	}{
		"record": {recordDir + "/result.json", func(f fixture) error { return second(record.ReadResult(f.path(recordDir))) }},
		"snapshot": {"state/snapshots/data/*/manifest.json", func(f fixture) error {
			defer os.RemoveAll(f.path("state/snapshots/names")) // a later release may keep them elsewhere
			return second(f.Snapshots().Open(t.Context(), deps))
		}},
		"machine": {"state/snapshots/data/*/machine/shape.json", func(f fixture) error {
			snap, err := f.Snapshots().Open(t.Context(), deps)
			must(t, err)
			defer snap.Close()
			return second(machine.ReadShape(snap.MachineDir()))
		}},
		"sandbox": {"state/sandboxes/*/sandbox.json", func(f fixture) error { return second(f.Sweep(t.Context())) }},
		"volume": {"state/volumes/*/*/volume.json", func(f fixture) error {
			p := plan.Plan{Storage: plan.Storage{Namespace: "default"}}
			return second(f.Volumes().Acquire(t.Context(), p, plan.NamedVolume{Name: "cache"}, "new", nil))
		}},
		"batch":   {"batch/batch.json", func(f fixture) error { return second(batch.OpenDir(f.path("batch"), nil, 1)) }},
		"results": {"batch/results.jsonl", func(f fixture) error { return second(batch.ReadResults(f.path("batch"), nil)) }},
	} {
		t.Run(name, func(t *testing.T) {
			f := version1(t)
			dir := filepath.Dir(f.supersede(t, c.file))
			before := fuzztest.Files(t, dir)
			if err := c.open(f); !errors.Is(err, versioned.ErrNewer) || !strings.Contains(err.Error(), "format version 99") || strings.Contains(err.Error(), "remove the line") {
				t.Errorf("the error is %v", err)
			}
			f.collect(t)
			if !maps.EqualFunc(before, fuzztest.Files(t, dir), os.SameFile) {
				t.Errorf("%s has changed", dir)
			}
		})
	}
}

func TestCollectionSparesWhatALaterReleaseMayNeed(t *testing.T) {
	const layer = "state/images/layers/unused.ext4"
	for _, c := range []struct{ later, needed string }{
		{"state/sandboxes/*/sandbox.json", layer},
		{recordDir + ".json", recordDir},
		{recordDir + "/result.json", recordDir},
	} {
		for _, superseded := range []bool{true, false} {
			f := version1(t)
			must(t, errors.Join(os.MkdirAll(filepath.Dir(f.path(layer)), 0o700), os.WriteFile(f.path(layer), nil, 0o600)))
			must(t, os.Chtimes(f.path(layer), time.Time{}, time.Unix(1, 0)))
			if superseded {
				f.supersede(t, c.later)
			}
			f.collect(t)
			if _, err := os.Stat(f.path(c.needed)); errors.Is(err, fs.ErrNotExist) == superseded {
				t.Errorf("with %s superseded (%t), %s gives %v", c.later, superseded, c.needed, err)
			}
		}
	}
}

func TestASnapshotWhoseNameCannotBeReadIsKept(t *testing.T) {
	f := version1(t)
	names := f.path("state/snapshots/names")
	must(t, errors.Join(os.Rename(names, names+".away"), os.Symlink("names", names))) // a loop fails even for root
	if _, err := f.Snapshots().Collect(t.Context(), 0); err == nil {
		t.Error("the collection reports nothing")
	}
	must(t, errors.Join(os.Remove(names), os.Rename(names+".away", names)))
	snap, err := f.Snapshots().Open(t.Context(), deps)
	must(t, err)
	snap.Close()
}

// supersede gives the file that matches a pattern a later format, in which fields have other types.
func (f fixture) supersede(t *testing.T, pattern string) string {
	t.Helper()
	paths, err := filepath.Glob(f.path(pattern))
	if err != nil || len(paths) != 1 {
		t.Fatal(pattern, paths, err)
	}
	must(t, os.WriteFile(paths[0], []byte(`{"id": [], "size": "big", "shape": 1, "version": 99}`+"\n"), 0o600))
	return paths[0]
}

// collect removes all that a node would, however young.
func (f fixture) collect(t *testing.T) {
	t.Helper()
	f.Caches.UnusedFor = time.Nanosecond
	if _, err := node.PruneCaches(t.Context(), f.Host); !errors.Is(err, versioned.ErrNewer) {
		must(t, err)
	}
	must(t, f.records().Sweep(time.Now()))
}

func second[T any](_ T, err error) error { return err }

func read(t *testing.T, path ...string) []byte {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return data
}

func lines(t *testing.T, path ...string) [][]byte {
	t.Helper()
	return slices.Collect(bytes.Lines(read(t, path...)))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
