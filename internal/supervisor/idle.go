package supervisor

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// idleTick is how often idleness is judged.
	idleTick = time.Second
	// idleCPUs is the most that an idle workload uses, and its guest kernel with it.
	idleCPUs = 0.1
)

// activity is what can be known of the machine without the turn.
type activity struct {
	agent atomic.Pointer[wire.Client]
	depth atomic.Int32
	// users counts operations in progress, and stirred says that something has happened.
	users   atomic.Int64
	stirred atomic.Bool
}

func (a *activity) touch() { a.stirred.Store(true) }

// begin keeps the sandbox from being idle until end is called.
func (a *activity) begin() (end func()) {
	a.users.Add(1)
	return func() {
		a.touch()
		a.users.Add(-1)
	}
}

func (s *supervisor) inUse() bool {
	return s.activity.users.Load() > 0 || s.activity.stirred.Load() || s.ledger.Busy()
}

func (s *supervisor) watchIdleness() {
	idle := s.Plan.Idle
	if idle.Timeout == 0 {
		return
	}
	threshold := time.Duration(min(idleCPUs, s.Plan.Limits.CPUs/2) * float64(idleTick))
	var cpu time.Duration
	for since := time.Now(); s.sleep(idleTick); {
		stats, err := s.computer().Stats()
		busy := s.activity.stirred.Swap(false) || s.inUse() || err != nil || stats.CPU-cpu > threshold
		if cpu = stats.CPU; busy {
			since = time.Now()
		} else if time.Since(since) >= idle.Timeout {
			s.actOnIdleness(idle)
			since = time.Now()
		}
	}
}

func (s *supervisor) actOnIdleness(idle plan.Idle) {
	why := fmt.Sprintf(" after %s with nothing to do", idle.Timeout)
	if idle.Action == plan.IdleStop {
		s.end(&ending{record.Killed, byForce, "stopped" + why, "idle"})
		return
	}
	err := s.change(s.running, func(ctx context.Context) error {
		if s.inUse() {
			return nil
		}
		return s.doze(ctx, idle.Action == plan.IdlePauseToDisk, why)
	})
	if err != nil && s.running.Err() == nil {
		s.recordState("could not pause: " + fromGuest(err).Error())
	}
}
