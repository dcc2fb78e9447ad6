package supervisor

import (
	"errors"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestASandboxIsNotIdleWhileItIsUsed(t *testing.T) {
	whileRunning(t, func(t *testing.T, f *fakeSandbox) {
		watcher := idleWatcher{f.lifecycle, f.Stats, func() bool { return false }}
		go watcher.watch(plan.Idle{Timeout: time.Minute, Action: plan.IdlePauseToDisk}, 1)
		f.must(f.withRunningMachine(t.Context(), func(*instance) error {
			time.Sleep(10 * time.Minute)
			return nil
		}))
		time.Sleep(time.Minute - time.Second)
		f.wantState(running)
		time.Sleep(10 * time.Minute)
		f.wantState(suspended)
		f.wantCalls("freeze suspend")
	})
}

func TestACallerCanLeaveASandboxPaused(t *testing.T) {
	whileRunning(t, func(t *testing.T, f *fakeSandbox) {
		looker, nothing := withNewCaller(t.Context()), func(*instance) error { return nil }
		callerOf(looker).leavesPaused.Store(true)
		f.must(f.withRunningMachine(looker, nothing))
		f.must(f.pause(t.Context(), false))
		if err := f.withRunningMachine(looker, nothing); !errors.Is(err, control.ErrPaused) {
			t.Errorf("looking gave %v", err)
		}
		f.wantState(paused)
		f.must(f.withRunningMachine(withNewCaller(t.Context()), nothing))
		f.wantState(running)
	})
}
