package service

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/policy"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestSweepKeepsWhatIsNotNomadsOrStillIs(t *testing.T) {
	s, err := New(Config{StateDir: t.TempDir()}, hclog.NewNullLogger())
	must(t, err)
	for alloc, dir := range map[string]string{"collected": filepath.Join(t.TempDir(), "gone"), "live": t.TempDir()} {
		_, err := s.Records.Reserve(RecordEntry(alloc, map[string]string{LabelAlloc: alloc, LabelAllocDir: dir}))
		must(t, err)
	}
	must(t, os.Mkdir(filepath.Join(s.Host.StateDir, "records", "other"), 0o700))

	must(t, s.sweep(t.Context()))
	for name, want := range map[string]bool{"collected": true, "live": false, "other": false} {
		_, err := os.Stat(filepath.Join(s.Host.StateDir, "records", name))
		if gone := errors.Is(err, fs.ErrNotExist); gone != want {
			t.Errorf("the records in %s are gone: %t", name, gone)
		}
	}
}

func TestRefusalsHaveCodes(t *testing.T) {
	file := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(file, []byte("profile \"p\" {\nnamespaces = [\"default\"]\nexec = false\n}"), 0o600))
	s, err := New(Config{StateDir: t.TempDir(), Policy: file}, hclog.NewNullLogger())
	must(t, err)
	task := map[string]string{LabelNamespace: "default"}
	must(t, s.Permit(task, policy.Control))
	if err := s.Permit(task, policy.Control, policy.Exec); !errors.Is(err, wire.Denied) {
		t.Errorf("exec gives %v", err)
	}
	if err := s.Permit(map[string]string{LabelNamespace: "other"}, policy.Control); !errors.Is(err, wire.Denied) {
		t.Errorf("a namespace without a profile gives %v", err)
	}
	if _, err := s.Decide(t.Context(), policy.Request{Namespace: "default", Spec: policy.Spec{Snapshot: "absent"}}); !errors.Is(err, wire.NotFound) {
		t.Errorf("a missing snapshot gives %v", err)
	}
}

func TestSweepGoesOnPastASandboxThatCannotBeDestroyed(t *testing.T) {
	s, err := New(Config{StateDir: t.TempDir()}, hclog.NewNullLogger())
	must(t, err)
	labels := map[string]string{LabelAlloc: "collected", LabelAllocDir: filepath.Join(t.TempDir(), "gone")}
	recordDir, err := s.Records.Reserve(RecordEntry("other", labels))
	must(t, err)
	must(t, os.Mkdir(recordDir, 0o700))

	dir := filepath.Join(s.Host.StateDir, "sandboxes", "damaged")
	must(t, os.MkdirAll(dir, 0o700))
	manifest := sandbox.Manifest{Version: 1, Config: sandbox.Config{ID: "damaged", Lifetime: sandbox.Detached, Labels: labels}}
	must(t, atomicfile.WriteJSON(filepath.Join(dir, "sandbox.json"), manifest))
	must(t, os.WriteFile(filepath.Join(dir, record.ResultFile), []byte("not JSON"), 0o600))

	if err := s.sweep(t.Context()); err == nil {
		t.Error("the damaged sandbox was not reported")
	}
	if _, err := os.Stat(recordDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("another sandbox's expired record was left: %v", err)
	}
}

func TestATaskGetsItsRecordWithoutBeforeSpawn(t *testing.T) {
	s, err := New(Config{StateDir: t.TempDir()}, hclog.NewNullLogger())
	must(t, err)
	config := sandbox.Config{ID: "task", Labels: map[string]string{LabelAlloc: "alloc"}}
	_, err = s.withTaskRecord(node.Options{}).BeforeSpawn(&config)
	must(t, err)
	if entry, ok := s.Records.Find("task"); !ok || entry.Dir != config.RecordDir {
		t.Errorf("the record is at %q, and its entry is %+v", config.RecordDir, entry)
	}
}
