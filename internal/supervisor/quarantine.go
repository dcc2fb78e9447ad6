package supervisor

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
)

// cooperationTimeout is how long a guest gets to freeze its workload and flush its files,
// before the host stops it anyway.
const cooperationTimeout = 3 * time.Second

var (
	errQuarantined = wire.Denied.Errorf("an operator has quarantined the sandbox, and only `paddock release` lets it go on")
	errWouldRun    = wire.Denied.Errorf("its workload is privileged, and could destroy evidence if its VM ran: the files can be read from its kept disk once it is stopped")
)

// A quarantine keeps a paused sandbox from being resumed. The state stays paused or suspended
// throughout, even while the agent of a VM runs for an operator who reads its files.
type quarantine struct {
	mu sync.Mutex
	on bool
	// untilNext is cancelled when a quarantine begins, which ends the operations in progress.
	untilNext context.Context
	begin     context.CancelCauseFunc

	// The machine lock guards the rest.

	// isApplied says that the machine has been stopped for it, and the next two how it was before.
	isApplied, wasRunning, clockWasStopped bool
	// isFrozen says that a paused VM's guest has frozen its workload too.
	isFrozen bool
	// agentRuns says that a VM whose state is paused runs for some operators' reads, which readers counts.
	agentRuns bool
	readers   int
}

func newQuarantine() *quarantine {
	q := new(quarantine)
	q.untilNext, q.begin = context.WithCancelCause(context.Background())
	return q
}

// set takes effect at once for all that would resume the sandbox. It does not stop the machine.
func (q *quarantine) set(on bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if on && !q.on {
		q.begin(errQuarantined)
		q.untilNext, q.begin = context.WithCancelCause(context.Background())
	}
	q.on = on
}

func (q *quarantine) isOn() bool {
	on, _ := q.watch()
	return on
}

func (q *quarantine) watch() (on bool, untilNext context.Context) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.on, q.untilNext
}

// applyQuarantine stops the machine or lets it go on, to match the quarantine. Keep is called once
// the workload has stopped, to keep its disk.
func (l *lifecycle) applyQuarantine(keep func() error) error {
	return l.withMachineLock(l.state.untilOutcome, func(ctx context.Context, m *instance) error {
		q := l.quarantine
		switch on := q.isOn(); {
		case on == q.isApplied:
			return nil
		case !on:
			return l.liftQuarantineLocked(ctx, m)
		}
		_, q.clockWasStopped = l.clock.stoppedFor()
		q.isApplied, q.wasRunning = true, l.state.current() == running
		l.clock.setStopped(true)
		var err error
		if q.wasRunning {
			err = l.stopWorkloadLocked(ctx, m)
		}
		return errors.Join(err, keep())
	})
}

// stopWorkloadLocked ends a sandbox that it cannot stop.
func (l *lifecycle) stopWorkloadLocked(ctx context.Context, m *instance) error {
	asking, cancel := context.WithTimeout(ctx, cooperationTimeout)
	defer cancel()
	if _, isVM := m.Machine.(machine.Saver); isVM {
		l.quarantine.isFrozen = true // the guest may yet do it, so it must be undone
		if err := m.Freeze(asking); err == nil {
			l.guest.flushFiles(asking, m)
		}
	}
	if err := m.Pause(ctx); err != nil {
		l.state.end(killed("the quarantined sandbox could not be paused, and was killed: %v", sanitize(err)))
		return fmt.Errorf("pause the sandbox: %w", err)
	}
	l.state.enter(paused)
	return nil
}

func (l *lifecycle) liftQuarantineLocked(ctx context.Context, m *instance) error {
	q := l.quarantine
	q.isApplied = false
	l.clock.setStopped(false)
	l.clock.setStopped(q.clockWasStopped) // a pause's limit counts from now
	if !q.wasRunning {
		return nil
	}
	return l.resumeLocked(withCause(ctx, "its release"), m)
}

// withAgent is withRunningMachine for an operation that only reads files. In a quarantined sandbox
// it lets the agent run, and leaves the workload frozen.
func (l *lifecycle) withAgent(ctx context.Context, do func(*instance) error) error {
	if !l.quarantine.isOn() {
		return l.withRunningMachine(ctx, do)
	}
	var current *instance
	err := l.withMachineLock(ctx, func(ctx context.Context, m *instance) error {
		current = m
		return l.startAgentLocked(ctx, m)
	})
	if err != nil {
		return err
	}
	defer l.withMachineLock(l.state.untilOutcome, l.stopAgentLocked) //nolint:errcheck // a VM that cannot be paused has exited
	return do(current)
}

// startAgentLocked counts a reader, unless it fails. The agent of namespaces is never paused.
func (l *lifecycle) startAgentLocked(ctx context.Context, m *instance) error {
	q := l.quarantine
	vm, isVM := m.Machine.(machine.Saver)
	if !isVM || q.agentRuns || l.state.current() == running {
		q.readers++
		return nil
	}
	if l.config.Plan.Privileged { // only the guest's kernel would keep it frozen
		return errWouldRun
	}
	start := vm.Resume
	if l.state.current() == suspended {
		start = vm.Restore
	}
	if err := start(ctx); err != nil {
		return err
	}
	if l.state.current() == suspended {
		l.state.enter(paused)
	}
	// Only a VM that was paused in memory before its quarantine has yet to freeze its workload.
	q.isFrozen = true
	if err := m.Freeze(ctx); err != nil {
		pauseErr := m.Pause(ctx)
		return errors.Join(fmt.Errorf("the guest does not keep its workload frozen, so its files cannot be read: %w", err), pauseErr)
	}
	q.agentRuns = true
	q.readers++
	return nil
}

func (l *lifecycle) stopAgentLocked(ctx context.Context, m *instance) error {
	q := l.quarantine
	q.readers--
	if q.readers > 0 || !q.agentRuns {
		return nil
	}
	q.agentRuns = false
	return m.Pause(ctx)
}
