//go:build e2e

package interact

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A sandbox that cannot be dialled is taken to have ended, so none may be listed before it can be.
func TestASandboxAnswersAsSoonAsItIsListed(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	for range 5 {
		run := catchStarting(t, "echo ready; exec sleep 999").Await("ready")
		must(t, run.Sandbox().Stop(t.Context(), syscall.SIGTERM, testbed.Scale(time.Minute)))
		run.Expect(record.Exited, 143)
	}
}

func TestASignalReachesACommandThatRunHasYetToHearOf(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	for range 10 {
		run := catchStarting(t, "trap 'exit 7' TERM; sleep 999 & echo ready; wait")
		must(t, run.Process.Signal(syscall.SIGSTOP))
		run.Await("ready")
		must(t, run.Process.Signal(syscall.SIGTERM))
		must(t, run.Process.Signal(syscall.SIGCONT))
		run.Expect(record.Exited, 7)
	}
}

// catchStarting runs a script, calls its sandbox the moment that is listed, and returns on the answer.
func catchStarting(t *testing.T, script string) *local.Run {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Scale(time.Minute))
	defer cancel()
	run := local.Command(t, plan.Namespace, busybox(t), "--", "sh", "-c", script).Start()
	for { // with no pause, or the moment would be missed
		listed, err := local.Host().List()
		must(t, err)
		must(t, ctx.Err())
		if len(listed) > 0 {
			must(t, listed[0].Connect(func(supervisor *wire.Client) error {
				return errorOf(control.Describe.Call(ctx, supervisor, wire.None{}))
			}))
			return run
		}
	}
}
