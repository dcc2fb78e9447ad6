package supervisor

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// idleTick is how often idleness is judged.
	idleTick = time.Second
	// idleCPUs is the most that an idle workload uses, together with its guest kernel.
	idleCPUs = 0.1
)

// activity collects the signs that a sandbox is in use. It is safe for concurrent use.
type activity struct {
	operations atomic.Int64 // in progress
	touched    atomic.Bool  // since the last tick
}

func (a *activity) touch() { a.touched.Store(true) }

// begin keeps the sandbox from being idle until end is called.
func (a *activity) begin() (end func()) {
	a.operations.Add(1)
	return func() {
		a.touch()
		a.operations.Add(-1)
	}
}

// An idleWatcher pauses or stops a sandbox that has had nothing to do for a while.
type idleWatcher struct {
	lifecycle      *lifecycle
	workloadStats  func() (cgroup.Stats, error)
	hasConnections func() bool
}

// watch returns when the outcome is decided.
func (w idleWatcher) watch(idle plan.Idle, cpus float64) {
	if idle.Timeout == 0 {
		return
	}
	threshold := time.Duration(min(idleCPUs, cpus/2) * float64(idleTick))
	var lastCPU time.Duration
	idleSince := time.Now()
	for {
		elapsed := w.lifecycle.state.sleep(idleTick)
		if !elapsed {
			return
		}
		stats, err := w.workloadStats()
		touched := w.lifecycle.activity.touched.Swap(false)
		busy := touched || w.inUse() || err != nil || stats.CPU-lastCPU > threshold
		lastCPU = stats.CPU
		if busy {
			idleSince = time.Now()
		} else if time.Since(idleSince) >= idle.Timeout {
			w.act(idle)
			idleSince = time.Now()
		}
	}
}

func (w idleWatcher) inUse() bool {
	a := &w.lifecycle.activity
	return a.operations.Load() > 0 || a.touched.Load() || w.hasConnections() || w.lifecycle.quarantine.isOn()
}

func (w idleWatcher) act(idle plan.Idle) {
	l := w.lifecycle
	why := fmt.Sprintf(" after %s with nothing to do", idle.Timeout)
	if idle.Action == plan.IdleStop {
		l.state.end(atLimit("idle", record.Killed, exitKilled, "stopped"+why))
		return
	}
	err := l.withMachineLock(l.state.untilOutcome, func(ctx context.Context, m *instance) error {
		if w.inUse() { // it became so during the wait for the lock
			return nil
		}
		return l.pauseLocked(ctx, m, idle.Action == plan.IdlePauseToDisk, why)
	})
	if err != nil && !l.state.hasOutcome() {
		l.logState("could not pause: " + sanitize(err).Error())
	}
}
