//go:build e2e

package nomad_test

import (
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestForcedStopIsAlways137(t *testing.T) {
	for name, stubborn := range map[string]job{"twenty times": {count: 20}, "in a VM": {count: 1}} {
		t.Run(name, func(t *testing.T) {
			begin(t)
			if stubborn.count == 1 {
				stubborn.isolation = vm(t)
			}
			stubborn.script, stubborn.task = "trap '' TERM; echo ready; exec sleep 86400", `kill_timeout = "2s"`
			tasks := tasksOf(t, stubborn.submit(t), stubborn.count)
			for _, k := range tasks {
				k.awaitOutput("ready")
			}
			must(t, tasks[0].Job.Stop())
			for _, k := range tasks {
				e := k.wait()
				exit := e.Exit()
				if exit.ExitCode != 137 || exit.Signal != 9 || exit.Details["oom_killed"] != "false" || e.Result.Outcome != record.Killed {
					t.Errorf("the outcome is %s and the task is %s", e.Result.Outcome, e.State)
				}
			}
		})
	}
}

func TestStopSignalReachesTheGuest(t *testing.T) {
	begin(t)
	polite := job{
		isolation: vm(t),
		script:    "trap 'echo saved >/tmp/state; cat /tmp/state; exit 0' USR1; " + idle,
		task:      "kill_signal = \"SIGUSR1\"\nkill_timeout = \"30s\"",
	}.start(t)
	polite.awaitOutput("ready")
	must(t, polite.Job.Stop())

	e := polite.wait()
	wantSuccess(t, e) // waiting out the timeout would have made the outcome "killed"
	wantText(t, e.Stdout, "saved\n")
}

func TestSandboxThatEndsFirstIsAFailure(t *testing.T) {
	wantLost := func(t *testing.T, k task, phrases ...string) {
		t.Helper()
		e := k.wait()
		wantFailure(t, e, record.Lost)
		wantText(t, e.Exit().Message, phrases...)
		if e.Stdout != "ready\n" {
			t.Errorf("the command printed %q", e.Stdout)
		}
	}
	t.Run("VMM killed", func(t *testing.T) {
		begin(t)
		k := job{isolation: vm(t), script: idle}.start(t)
		k.awaitOutput("ready")
		must(t, syscall.Kill(k.vmm(), syscall.SIGKILL))
		wantLost(t, k, "ended before the command did")
	})
	t.Run("guest rebooted", func(t *testing.T) {
		begin(t)
		k := job{isolation: vm(t), script: "trap 'reboot -f' USR1; " + idle}.start(t)
		k.awaitOutput("ready")
		must(t, shared.Nomad.Allocations().Signal(k.Alloc, nil, k.Name, "SIGUSR1"))
		wantLost(t, k, "ended before the command did")
	})
	t.Run("supervisor killed", func(t *testing.T) {
		begin(t)
		k := job{isolation: plan.Namespace, script: idle}.start(t)
		k.awaitOutput("ready")
		must(t, syscall.Kill(k.supervisor(), syscall.SIGKILL))
		wantLost(t, k, "supervisor")
	})
}
