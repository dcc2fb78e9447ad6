package health

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A fakeHost runs a sandbox in a second of synctest's time.
type fakeHost struct {
	stateDir, key string
	broken        plan.Isolation
	tried         []plan.Isolation
}

func (h *fakeHost) monitor() *Monitor {
	m := NewMonitor(sandbox.Host{StateDir: h.stateDir}, nil)
	m.inspect = func(plan.Isolation) (string, string, error) { return "1.0", h.key, nil }
	m.try = func(ctx context.Context, name plan.Isolation) error {
		h.tried = append(h.tried, name)
		time.Sleep(time.Second)
		if name == h.broken {
			return errors.New("no guest answered")
		}
		return ctx.Err()
	}
	return m
}

// watch checks twice a second for a while, and returns the last statuses.
func watch(t *testing.T, m *Monitor, d time.Duration, isolations ...plan.Isolation) (last []Status) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(501 * time.Millisecond) {
		last = m.Check(t.Context(), isolations)
	}
	return last
}

func TestSuccessIsRememberedUntilItsKeyChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := &fakeHost{stateDir: t.TempDir(), key: "first boot"}
		m, both := h.monitor(), []plan.Isolation{plan.QEMU, plan.Namespace}
		if got := watch(t, m, 600*time.Millisecond, both...); !got[0].Pending() || !got[1].Pending() {
			t.Errorf("before any sandbox has run: %v", got)
		}
		synctest.Wait()
		if len(h.tried) != 1 {
			t.Errorf("these were probed at once: %v", h.tried)
		}
		watch(t, m, time.Minute, both...)
		if got := h.monitor().Check(t.Context(), both); got[0].Version != "1.0" || got[1].Version != "1.0" || !slices.Equal(h.tried, both) {
			t.Errorf("a new monitor says %v, after probes of %v", got, h.tried)
		}
		h.key = "second boot"
		if got := m.Check(t.Context(), both); !got[0].Pending() {
			t.Errorf("with another key: %v", got)
		}
		time.Sleep(time.Minute) // for the probe that this began
	})
}

func TestFailureIsRetriedWithBackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := &fakeHost{stateDir: t.TempDir(), broken: plan.QEMU}
		m := h.monitor()
		// The waits are 20, 40, 80 and 160 seconds.
		if got := watch(t, m, 200*time.Second, plan.QEMU); got[0].Err == nil || got[0].Version != "" || len(h.tried) != 4 {
			t.Errorf("after %d probes: %v", len(h.tried), got)
		}
		h.broken = ""
		if got := watch(t, m, 200*time.Second, plan.QEMU); got[0].Err != nil || got[0].Version == "" || len(h.tried) != 5 {
			t.Errorf("once mended, after %d probes: %v", len(h.tried), got)
		}
	})
}

func TestCancelledProbeIsNoFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := (&fakeHost{stateDir: t.TempDir()}).monitor()
		ctx, cancel := context.WithCancel(t.Context())
		m.Check(ctx, []plan.Isolation{plan.QEMU})
		cancel()
		<-m.Ended()
		if got := m.Check(t.Context(), []plan.Isolation{plan.QEMU}); !got[0].Pending() {
			t.Errorf("got %v", got)
		}
		<-m.Ended()
	})
}
