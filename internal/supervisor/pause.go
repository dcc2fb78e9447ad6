package supervisor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A pauseSaver keeps a copy of a sandbox that is paused to disk, which outlasts the supervisor
// and its host's boot.
type pauseSaver interface {
	// savePause is called while the workload is frozen. The error is errNoSnapshots if the
	// sandbox may have no copy.
	savePause(ctx context.Context, m *instance, withMemory bool) error
	discardPause() error
	// discardOrigin removes the copy of an earlier sandbox, which this one started from.
	discardOrigin() error
}

var errNoSnapshots = errors.New("its profile's storage.max_snapshots is 0, or it runs on a kept disk")

// pause pauses the sandbox on request, unless it is paused as deeply already, and stops its
// clock. A machine whose memory cannot be saved keeps that even if toDisk is set.
func (l *lifecycle) pause(ctx context.Context, toDisk bool) error {
	return l.withMachineLock(ctx, func(ctx context.Context, m *instance) error {
		l.clock.setStopped(true)
		return l.pauseLocked(ctx, m, toDisk, "")
	})
}

// pauseLocked adds why to the audit log's event.
func (l *lifecycle) pauseLocked(ctx context.Context, m *instance, toDisk bool, why string) error {
	if l.quarantine.isOn() {
		return nil
	}
	if toDisk {
		return l.pauseToDiskLocked(ctx, m, why)
	}
	if l.state.current() != running {
		return nil
	}
	if err := m.Pause(ctx); err != nil {
		return fmt.Errorf("pause the sandbox: %w", err)
	}
	l.state.enter(paused)
	l.logStateBy(ctx, "paused"+why)
	return nil
}

func (l *lifecycle) pauseToDiskLocked(ctx context.Context, m *instance, why string) error {
	if l.isSaved || l.state.current() == suspended {
		return nil
	}
	if err := l.freezeLocked(ctx, m); err != nil {
		return err
	}
	stop, next, what := m.Pause, paused, "paused"
	if vm, ok := m.Machine.(machine.Saver); ok {
		stop, next, what = vm.Suspend, suspended, "paused to disk"
	}
	err := l.saver.savePause(ctx, m, true)
	l.isSaved = err == nil
	if err == nil || errors.Is(err, errNoSnapshots) {
		err = stop(ctx)
	}
	if err != nil {
		thawErr := l.thawLocked(ctx, m)
		return errors.Join(fmt.Errorf("pause the sandbox to disk: %w", err), thawErr)
	}
	l.state.enter(next)
	l.logStateBy(ctx, what+why)
	return nil
}

// saveAndEnd leaves only a copy of the sandbox's files, or the copy of its pause if it has one.
// If that cannot be made, the sandbox goes on.
func (l *lifecycle) saveAndEnd(ctx context.Context) error {
	return l.withMachineLock(ctx, func(ctx context.Context, m *instance) error {
		if l.quarantine.isOn() {
			return errQuarantined
		}
		e := interrupted("the sandbox was paused without its memory")
		if l.isSaved {
			l.state.end(e)
			return nil
		}
		if err := l.freezeLocked(ctx, m); err != nil {
			return err
		}
		err := l.saver.savePause(ctx, m, false)
		l.isSaved = err == nil
		if l.quarantine.isOn() { // which began during the save
			err = errQuarantined
		}
		if err != nil {
			thawErr := l.thawLocked(ctx, m)
			return errors.Join(fmt.Errorf("save the sandbox's files: %w", err), thawErr)
		}
		l.logStateBy(ctx, "paused without its memory")
		l.state.end(e)
		return l.thawLocked(ctx, m)
	})
}

// discardSavedLocked removes the copy of a sandbox that has moved on from it, or is meant to end.
func (l *lifecycle) discardSavedLocked() {
	if !l.isSaved {
		return
	}
	l.isSaved = false
	if err := l.saver.discardPause(); err != nil {
		l.logState("the snapshot of the pause could not be removed: " + err.Error())
	}
}

// endLongPause saves and ends the sandbox, if its clock has been stopped for limit.
func (l *lifecycle) endLongPause(limit time.Duration) {
	// The only error is that the sandbox is ending already.
	_ = l.withMachineLock(l.state.untilOutcome, func(ctx context.Context, m *instance) error {
		if length, isStopped := l.clock.stoppedFor(); !isStopped || length < limit || l.quarantine.isOn() {
			return nil // it was resumed or quarantined during the wait for the lock
		}
		e := atLimit("paused", record.Timeout, exitTimeLimit, "the sandbox was paused for its whole limits.paused of "+plan.FormatDuration(limit))
		e.interrupted, e.unsaved = true, l.pauseToDiskLocked(ctx, m, "")
		if e.unsaved == nil && !l.isSaved {
			e.unsaved = errNoSnapshots
		}
		l.state.end(e)
		return nil
	})
}

// resume resumes the sandbox if it is paused. One that cannot be resumed ends.
func (l *lifecycle) resume(ctx context.Context) error {
	defer l.activity.begin()()
	return l.withMachineLock(ctx, l.resumeLocked)
}

func (l *lifecycle) resumeLocked(ctx context.Context, m *instance) error {
	if l.quarantine.isOn() {
		return errQuarantined
	}
	var err error
	switch l.state.current() {
	case paused:
		err = l.resumeFromMemory(ctx, m)
	case suspended:
		err = l.resumeFromDisk(ctx, m)
	default:
		return nil
	}
	if err != nil {
		l.state.end(lost("the sandbox could not be resumed: %v", err)) // first, so that its status stays paused
	}
	l.state.enter(running)
	l.activity.touch()
	return err
}

func (l *lifecycle) resumeFromMemory(ctx context.Context, m *instance) error {
	l.logStateBy(ctx, "resumed")
	q := l.quarantine
	isResumed, isFrozen := q.agentRuns, q.isFrozen
	q.agentRuns, q.isFrozen = false, false
	if !isResumed {
		if err := m.Resume(ctx); err != nil {
			return err
		}
	}
	if isFrozen {
		return m.Thaw(ctx)
	}
	// A guest that is too busy to answer is no reason to end its work.
	ctx, cancel := context.WithTimeout(ctx, machine.FreezeTimeout)
	defer cancel()
	if err := m.Refresh(ctx); err != nil {
		l.logState("the guest's clock may be behind, because setting it failed: " + sanitize(err).Error())
	}
	return nil
}

func (l *lifecycle) resumeFromDisk(ctx context.Context, m *instance) error {
	l.logStateBy(ctx, "resumed from disk")
	if err := m.Machine.(machine.Saver).Restore(ctx); err != nil {
		return err
	}
	return m.Thaw(ctx)
}

// whileFrozen runs do with the machine lock, while the workload is frozen and the agent
// is not. It leaves the sandbox running, even if it was paused.
func (l *lifecycle) whileFrozen(ctx context.Context, do func(context.Context, *instance) error) error {
	defer l.activity.begin()()
	return l.withMachineLock(ctx, func(ctx context.Context, m *instance) error {
		if err := l.freezeLocked(ctx, m); err != nil {
			return err
		}
		err := do(ctx, m)
		thawErr := l.thawLocked(ctx, m)
		return errors.Join(err, thawErr)
	})
}

// freezeLocked resumes a paused machine first, because freezing may need its agent.
func (l *lifecycle) freezeLocked(ctx context.Context, m *instance) error {
	if err := l.resumeLocked(ctx, m); err != nil {
		return err
	}
	if err := m.Freeze(ctx); err != nil {
		thawErr := m.Thaw(ctx)
		return errors.Join(fmt.Errorf("stop the workload's processes: %w", err), thawErr)
	}
	return nil
}

// thawLocked ends a sandbox that it cannot thaw, which would otherwise seem to run and
// stay frozen for good.
func (l *lifecycle) thawLocked(ctx context.Context, m *instance) error {
	err := m.Thaw(ctx)
	if err != nil {
		l.state.end(lost("the workload could not be thawed: %v", sanitize(err)))
	}
	return err
}

// whileHalted runs work, in which a VMM pauses, saves or restores its guest.
func (l *lifecycle) whileHalted(work func() error) error {
	if !l.state.hasStarted() {
		return work() // for the boot cache, before there is a CPU limit or an audit
	}
	l.halted.Store(true)
	defer l.halted.Store(false)
	if err := l.limitCPUForVMM(); err != nil {
		return err
	}
	err := work()
	if limitErr := l.limitCPU(); limitErr != nil {
		l.state.end(lost("%v", limitErr))
	}
	return err
}

// limitCPUForVMM allows at least a core, since saving or restoring a VM is not the
// workload's doing.
func (l *lifecycle) limitCPUForVMM() error { return l.limitCPUToAtLeast(1) }
