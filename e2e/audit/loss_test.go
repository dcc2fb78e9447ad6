//go:build e2e

package audit

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// accountFor checks that some events of a type were lost, and that with those recorded
// they make the total.
func accountFor(t *testing.T, events []record.Event, kind record.Type, total uint64) {
	t.Helper()
	var recorded, lost uint64
	for _, e := range events {
		if e.Type == kind {
			recorded++
		} else if e.Type == record.TypeLost && e.Of == kind {
			lost += e.Count
		}
	}
	if recorded == 0 || lost == 0 || recorded+lost != total {
		t.Errorf("%d %s events recorded and %d lost, want some of each and %d in all", recorded, kind, lost, total)
	}
}

// awaitProcess waits for a process of the host that has this command line.
func awaitProcess(t *testing.T, command string) (pid int) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 3*time.Minute, func() error {
		all, err := testbed.Processes()
		for _, p := range all {
			if p.Command == command {
				pid = p.PID
				return nil
			}
		}
		return errors.Join(err, errors.New("no process is "+command))
	}))
	return pid
}

func TestPausedReader(t *testing.T) {
	// These durations are names by which to find the processes.
	before, after := "sleep 1"+strconv.Itoa(os.Getpid()), "sleep 2"+strconv.Itoa(os.Getpid())
	run := sh(t, needNamespace(t), "echo ready; "+before+
		"; i=0; while [ $i -lt 10000 ]; do /bin/probe short $i; i=$((i+1)); done; exec "+after).Start().Await("ready")

	supervisor, gate := run.PID("supervisor"), awaitProcess(t, before)
	must(t, syscall.Kill(supervisor, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(supervisor, syscall.SIGCONT) })
	must(t, syscall.Kill(gate, syscall.SIGTERM))
	last := awaitProcess(t, after)
	must(t, errors.Join(syscall.Kill(supervisor, syscall.SIGCONT), syscall.Kill(last, syscall.SIGTERM)))
	run.Expect(record.Exited, 143)

	events := allEvents(t, run)
	accountFor(t, events, record.TypeExec, 10000+3) // the shell and the two sleeps
	accountFor(t, events, record.TypeExit, 10000+2)
	for i, e := range run.Events(record.TypeExec)[2:1000] {
		same(t, "arguments", e.Argv, []string{"/bin/probe", "short", strconv.Itoa(i)})
	}
}

func TestFloodIsAccountedFor(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		// That is more than the log takes, even if the reader keeps up.
		run := sh(t, isolation, "probe flood 20000; probe after; true")
		run.Expect(record.Exited, 0)
		events := allEvents(t, run)
		accountFor(t, events, record.TypeFile, 20000)
		deeds(t, events, "probe", "after")
	})
}

func TestFullLogKeepsOtherEvents(t *testing.T) {
	run := sleeper(t, needNamespace(t))
	var total uint64
	for size := int64(0); size < 48<<20; total += 15000 {
		run.Shell(t, "for i in $(seq 100); do probe flood 150; usleep 10000; done")
		info, err := os.Stat(filepath.Join(run.RecordDir, record.AuditFile))
		must(t, err)
		size = info.Size()
	}
	run.Shell(t, "probe flood 100; probe after; wget -q -O - http://denied.test")
	must(t, run.Process.Signal(syscall.SIGTERM))
	run.Expect(record.Exited, 143)

	events := allEvents(t, run)
	accountFor(t, events, record.TypeFile, total+100)
	full := slices.IndexFunc(events, func(e record.Event) bool { return e.Limit == "audit" })
	if full < 0 {
		t.Fatal("the log does not say that it was full")
	}
	var later strings.Builder
	for _, e := range events[full:] {
		later.WriteString(e.Summary() + "\n")
		if e.Type == record.TypeFile {
			t.Fatal("the log grew past its limit")
		}
	}
	contains(t, later.String(), "probe after", "deny denied.test:80")
}

func TestOverflowStopsTheTask(t *testing.T) {
	isolation := needNamespace(t)
	rules := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(rules, []byte(`profile "strict" {
		namespaces = ["*"]
		isolation  = ["namespace"]
		audit {
			overflow = "stop"
		}
	}`), 0o600))
	sh(t, isolation, "probe flood 10", "--policy", rules).Expect(record.Exited, 0)
	sh(t, isolation, "probe flood 20000; sleep 1d", "--policy", rules).Expect(record.Killed, 137, "audit.overflow")
}
