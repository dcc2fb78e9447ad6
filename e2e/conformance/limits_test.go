//go:build e2e

package conformance

import (
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func expectLimitEvent(t *testing.T, run *local.Run, limit string) {
	t.Helper()
	events := run.Events(record.TypeLimit)
	if !slices.ContainsFunc(events, func(e record.Event) bool { return e.Limit == limit }) {
		t.Errorf("no event names the %s limit: %+v", limit, events)
	}
}

func TestSleeperMeetsTheTimeout(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, "trap '' TERM; sleep 1d", "--timeout", "2s")
		result := run.Expect(record.Timeout, 124, "timeout of 2s")
		if ran := result.EndedAt.Sub(result.StartedAt); ran < 2*time.Second {
			t.Errorf("it was ended after %s", ran)
		}
		expectLimitEvent(t, run, "timeout")
	})
}

func TestSpinnerIsThrottledAndMeetsItsCPUTime(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, "while :; do :; done & while :; do :; done", "--cpus", "0.25", "--cpu-time", "1s")
		result := run.Expect(record.CPUTime, 124, "cpu_time of 1s")
		// A quarter of a core takes four seconds to give one. A busy host only adds to that.
		ran := result.EndedAt.Sub(run.Events(record.TypeStart)[0].Time)
		if ran < 3500*time.Millisecond || result.Usage.CPU < time.Second {
			t.Errorf("it used %s of CPU in %s", result.Usage.CPU, ran)
		}
		expectLimitEvent(t, run, "cpu_time")
	})
}

func TestMemoryHogIsKilledButFilesAreNotMemory(t *testing.T) {
	const script = `set -e
		dd if=/dev/zero of=/tmp/large bs=1M count=300 2>/dev/null
		dd if=/tmp/large of=/dev/null bs=1M 2>/dev/null
		dd if=/dev/zero of=/dev/null bs=24M count=1 2>/dev/null
		echo within
		dd if=/dev/zero of=/dev/null bs=300M count=1
		echo beyond`
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		least := isolation.MinMemory()
		run := sh(t, isolation, script, "--memory", least.String())
		result := run.Expect(record.OOM, 137, "memory limit is "+least.String())
		if got := run.Out.String(); got != "within\n" || strings.Contains(result.Message, "the host killed") {
			t.Errorf("want only the last step to be killed, inside the sandbox\n%s", run)
		}
		if result.Usage.PeakMemory > uint64(least+plan.MiB) {
			t.Errorf("its peak was %s", plan.Size(result.Usage.PeakMemory))
		}
		expectLimitEvent(t, run, "memory")
	})
}

func TestForkBombAndFullDiskGiveOrdinaryErrors(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sleeper(t, isolation, "--pids", "20", "--disk", "32MiB")

		output, _ := run.Shell(t, `dd if=/dev/zero of=/tmp/fits bs=1M count=20 2>/dev/null && echo fits
			for dir in /etc /run /dev; do cat /dev/zero >$dir/fill; done`)
		if !strings.HasPrefix(output, "fits\n") || strings.Count(output, "No space left on device") != 3 {
			t.Errorf("filling the disk gave:\n%s", output)
		}

		output, _ = run.Shell(t, `i=0; while :; do sleep 1d >/dev/null 2>&1 & echo $((i += 1)); done`)
		lines := strings.Split(strings.TrimSpace(output), "\n")
		forks := 0
		for _, line := range lines {
			if n, err := strconv.Atoi(line); err == nil {
				forks = n
			}
		}
		if forks != 18 || !strings.Contains(output, "can't fork") { // beside the sleeper and the shell
			t.Errorf("forking without end gave:\n%s", output)
		}

		// Even now an operator can get in, and end it.
		expectOutput(t, run, "echo in", "in")
		must(t, run.Sandbox().Stop(t.Context(), 0, time.Minute))
		run.Expect(record.Exited, 143, "pids limit of 20", "disk limit is 32MiB")
		expectLimitEvent(t, run, "pids")
		expectLimitEvent(t, run, "disk")
	})
}

func TestOutputFloodIsCutAtTheLimit(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, "yes out & yes err >&2", "--output", "1MiB")
		result := run.Expect(record.OutputLimit, 137, "output limit of 1MiB")
		stderr, _, _ := strings.Cut(run.Err.String(), "paddock: ")
		if got := len(run.Out.String()) + len(stderr); got != 1<<20 || result.Usage.Output != 1<<20 {
			t.Errorf("%d bytes were passed on and %d counted", got, result.Usage.Output)
		}
	})
}

func TestOutputMayReachItsLimit(t *testing.T) {
	sh(t, needNamespace(t), "head -c 1048576 /dev/zero", "--output", "1MiB").Expect(record.Exited, 0)
}
