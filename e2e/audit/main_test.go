//go:build e2e

// Package audit checks what the kernel's side of the audit records, refuses and stops.
package audit

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { local.Main(m) }

// probe is busybox with testdata/probe.c as /bin/probe.
var probe = local.Image(func() (v1.Image, error) {
	dir, err := os.MkdirTemp("", "paddock-probe-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "probe")
	if output, err := exec.Command("gcc", "-static", "-pthread", "-o", path, "testdata/probe.c").CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compile the probe: %w\n%s", err, output)
	}
	program, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return busyboxWith(nil, testimage.File{Name: "bin/probe", Body: string(program), Mode: 0o755})
})

// busyboxWith adds programs of the host, and files.
func busyboxWith(programs []string, files ...testimage.File) (v1.Image, error) {
	img, err := testimage.Busybox()
	if err == nil && programs != nil {
		img, err = testimage.WithPrograms(img, programs...)
	}
	if err != nil {
		return nil, err
	}
	layer, err := testimage.Layer(files...)
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(img, layer)
}

// sh prepares a run of a shell script beside the probe.
func sh(t *testing.T, isolation plan.Isolation, script string, flags ...string) *local.Run {
	t.Helper()
	return local.Command(t, isolation, probe(t), append(flags, "--", "sh", "-c", script)...)
}

// sleeper starts a run that does nothing for as long as the test lets it.
func sleeper(t *testing.T, isolation plan.Isolation, flags ...string) *local.Run {
	t.Helper()
	return sh(t, isolation, "echo ready; exec sleep 1d", flags...).Start().Await("ready")
}

// needNamespace is for what is the same under every isolation, or only of this one.
func needNamespace(t *testing.T) plan.Isolation {
	t.Helper()
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	return plan.Namespace
}

func eachVM(t *testing.T, test func(*testing.T, plan.Isolation)) {
	t.Helper()
	for _, isolation := range testbed.Isolations(t) {
		if isolation != plan.Namespace {
			t.Run(string(isolation), func(t *testing.T) {
				testbed.NeedIsolation(t, isolation, local.Probe)
				testbed.CheckLeaks(t, local.Host().StateDir)
				test(t, isolation)
			})
		}
	}
}

func allEvents(t *testing.T, run *local.Run) (events []record.Event) {
	t.Helper()
	_, err := record.Read(run.RecordDir, func(e record.Event) { events = append(events, e) })
	must(t, err)
	return events
}

// deeds returns the summaries of what the last process with these arguments did, each
// marked with a ~ if it rests on the caller's memory.
func deeds(t *testing.T, events []record.Event, argv ...string) (lines []string) {
	t.Helper()
	var pid uint32
	for _, e := range events {
		switch {
		case e.Type == record.TypeExec && slices.Equal(e.Argv, argv):
			pid, lines = e.PID, nil
		case pid != 0 && e.PID == pid:
			line := strings.Replace(e.Summary(), fmt.Sprintf("  (pid %d)", pid), "", 1)
			if e.FromCaller {
				line = "~" + line
			}
			lines = append(lines, line)
		}
	}
	if pid == 0 {
		t.Fatalf("%q was never started", argv)
	}
	return lines
}

// await waits until the run has recorded an event of a type whose summary has the text.
func await(t *testing.T, run *local.Run, kind record.Type, text string) {
	t.Helper()
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		if slices.ContainsFunc(run.Events(kind), func(e record.Event) bool { return strings.Contains(e.Summary(), text) }) {
			return nil
		}
		return fmt.Errorf("no %s event has %q", kind, text)
	}))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same(t *testing.T, what string, got, want []string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s:\n\t%s\nwant:\n\t%s", what, strings.Join(got, "\n\t"), strings.Join(want, "\n\t"))
	}
}

func contains(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("want %q in:\n%s", want, text)
		}
	}
}
