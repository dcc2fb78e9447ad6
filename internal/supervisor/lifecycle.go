package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

const (
	// bootTimeout allows for emulation on a busy host. No workload runs meanwhile.
	bootTimeout = 5 * time.Minute
	// changeTimeout bounds a pause, a snapshot or a reset. They may copy a whole disk.
	changeTimeout = 30 * time.Minute
	// finishTimeout is how long a guest has to hand over its last output and events.
	finishTimeout = 10 * time.Second
	// finishCPUs is the least that it gets for that, since even dying takes CPU time.
	finishCPUs = 0.5
)

// A guestDriver does a lifecycle's work inside each machine. The first five methods are the
// steps of a start, in order. Only a clone is renamed. The command is checked only if it is
// about to be held, which a clone's never is: a clone waits for release before it is renamed.
type guestDriver interface {
	// configureGuest gives the guest its user, environment and mounts, and starts its audit.
	configureGuest(context.Context, *instance) error
	// rename gives a clone a new host name, and returns it.
	rename(context.Context, *instance) (string, error)
	copyFiles(context.Context, *instance) error
	// checkCommand fails if the command could not be started.
	checkCommand(context.Context, *instance) error
	// startCommand returns a function that relays the command's streams until it ends.
	startCommand(context.Context, *instance) (wait func() *ending, err error)

	// refreshFiles comes before a caller's signal or command, which may be about a file that has changed.
	refreshFiles(*instance) error
	signal(context.Context, *instance, syscall.Signal) error
	// flushFiles has the guest write its files to its disk, as far as it will.
	flushFiles(context.Context, *instance)
	// logMissingEvents is called when a guest did not hand over its last output and events.
	logMissingEvents()
}

// resources limits and measures a whole sandbox.
type resources interface {
	ShareCPU(cores float64) error
	LimitCPU(cores float64) error
	Stats() (cgroup.Stats, error)
	// componentWasOOMKilled reports whether the host has killed the gateway, the VMM or the
	// agent for lack of memory.
	componentWasOOMKilled() bool
}

// A lifecycle takes a sandbox's machine through the states.
type lifecycle struct {
	config    sandbox.Config
	state     *stateMachine
	log       func(record.Event)
	resources resources
	launcher  *machineLauncher
	guest     guestDriver // set by start

	activity activity
	// halted is set while a VM is being paused, saved or restored. Its VMM uses CPU time
	// then, and its guest cannot be heard.
	halted atomic.Bool
	// clock is stopped from a request for a pause until the sandbox runs again.
	clock      *clock
	saver      pauseSaver
	quarantine *quarantine
	// hasDeparted is set while the sandbox is frozen, and its snapshot is on its way to another node.
	hasDeparted atomic.Bool

	// machineLock is a channel so that a wait for it can be cancelled.
	machineLock chan struct{}
	// isSaved says that the saver has the current pause. The machine lock guards it.
	isSaved bool

	// These are set by start, for the main goroutine.
	cpuAtStart time.Duration
	// maybeStartedAt is when the guest was asked to start the command, if it never answered.
	maybeStartedAt time.Time
}

func newLifecycle(config sandbox.Config, log func(record.Event), r resources) *lifecycle {
	l := &lifecycle{config: config, log: log, resources: r, clock: newClock(), quarantine: newQuarantine(), machineLock: make(chan struct{}, 1)}
	l.state = newStateMachine(config.Lifetime != sandbox.Attached)
	l.launcher = &machineLauncher{state: l.state, exited: l.machineExited}
	return l
}

func (l *lifecycle) logState(what string) {
	l.log(record.Event{Type: record.TypeState, Source: record.Host, Reason: what})
}

// logStateBy is logState with whoever is behind ctx.
func (l *lifecycle) logStateBy(ctx context.Context, what string) {
	l.log(record.Event{Type: record.TypeState, Source: record.Host, Reason: what, By: causeOf(ctx)})
}

func withBootTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, bootTimeout, fmt.Errorf("the sandbox did not start within %s", bootTimeout))
}

// start starts the first machine and the command. Cache may be nil.
func (l *lifecycle) start(ctx context.Context, newMachine machineStarter, cache *bootCache, guest guestDriver) error {
	l.machineLock <- struct{}{}
	defer func() { <-l.machineLock }()
	l.launcher.newMachine, l.launcher.cache, l.guest = newMachine, cache, guest
	return l.startMachine(ctx)
}

// isRunning reports whether the guest can answer without being resumed.
func (l *lifecycle) isRunning() bool { return l.state.current() == running && !l.halted.Load() }

// possibleStartTime returns when the command started or may have, or zero if it surely did not.
func (l *lifecycle) possibleStartTime() time.Time {
	return cmp.Or(l.state.startTime(), l.maybeStartedAt)
}

// deadline returns when the timeout of a command that has started ends, as things stand.
func (l *lifecycle) deadline() time.Time {
	return l.clock.postpone(l.state.startTime().Add(l.config.PlanLeft().Limits.Timeout))
}

// startMachine starts a machine and the command in it, and enters the running state.
func (l *lifecycle) startMachine(ctx context.Context) error {
	// A clone, unlike a boot, has a CPU limit from the start. Its guest has run a workload,
	// which may have subverted the agent and kept running when it was told to freeze.
	if l.config.Restore != "" {
		if err := l.limitCPUForVMM(); err != nil {
			return err
		}
	}
	if err := l.launcher.start(ctx, l.config.Restore); err != nil {
		return err
	}
	m := l.launcher.current()
	go func() {
		e := m.awaitExit()
		m.end(e)
	}()

	steps := []func(context.Context, *instance) error{l.guest.configureGuest, l.thawClone, l.guest.copyFiles, l.awaitRelease, l.startCommand}
	for _, step := range steps {
		if err := step(ctx, m); err != nil {
			return m.exitOrError(err)
		}
	}
	return nil
}

// thawClone lets the processes of a snapshot go on, once the new task's name, audit and
// limits are in place. They are workload too, so they wait for release.
func (l *lifecycle) thawClone(ctx context.Context, m *instance) error {
	if l.config.Restore == "" {
		return nil
	}
	if err := l.state.hold(ctx); err != nil {
		return err
	}
	name, err := l.guest.rename(ctx, m)
	if err != nil {
		return err
	}
	if err := l.limitCPU(); err != nil {
		return err
	}
	what := "a snapshot"
	if l.config.From != nil {
		what = "snapshot " + l.config.From.Name
	}
	l.logState(fmt.Sprintf("restored the memory and processes of %s, with the host name %s", what, name))
	return m.Thaw(ctx)
}

// awaitRelease holds a command that has not been released. It checks the command first, so
// that the starter hears of a missing one as it does of any other failed start. A clone has
// been released by now, in thawClone, so its command is not checked.
func (l *lifecycle) awaitRelease(ctx context.Context, m *instance) error {
	if !l.state.isReleased() {
		if err := l.guest.checkCommand(ctx, m); err != nil {
			return err
		}
	}
	return l.state.hold(ctx)
}

func (l *lifecycle) startCommand(ctx context.Context, m *instance) error {
	// The limit starts only now: booting is not the workload's doing, and would take
	// minutes on a small share.
	if err := l.limitCPU(); err != nil {
		return err
	}
	first := !l.state.hasStarted()
	if first {
		stats, err := l.resources.Stats()
		if err != nil {
			return fmt.Errorf("measure CPU time: %w", err)
		}
		l.cpuAtStart = stats.CPU
		l.log(record.Event{Type: record.TypeStart, Source: record.Host, Reason: m.Description()})
	}
	askedAt := time.Now().UTC()
	wait, err := l.guest.startCommand(ctx, m)
	if err != nil {
		if first && !l.isRefusal(err) {
			l.maybeStartedAt = askedAt
		}
		return err
	}
	l.activity.touch()
	l.state.enter(running)
	m.draining.Go(func() {
		e := wait()
		m.end(e)
	})
	return nil
}

// isRefusal reports whether err is the agent's answer that it started nothing. Any other
// error means that the sandbox or the connection ended before the answer came.
func (l *lifecycle) isRefusal(err error) bool {
	_, failed := errors.AsType[*ending](err)
	return wire.IsRemote(err) || failed && !errors.Is(err, context.Cause(l.state.untilOutcome))
}

func (l *lifecycle) limitCPU() error { return l.limitCPUToAtLeast(0) }

// limitCPUToAtLeast applies the plan's share and cap, each raised to a number of cores.
func (l *lifecycle) limitCPUToAtLeast(cores float64) error {
	limits := l.config.Plan.Limits
	if err := l.resources.ShareCPU(max(limits.CPUs, cores)); err != nil {
		return fmt.Errorf("set the share of CPU: %w", err)
	}
	if err := l.resources.LimitCPU(max(limits.MaxCPUs(), cores)); err != nil {
		return fmt.Errorf("limit CPU: %w", err)
	}
	return nil
}

// machineExited returns what it means that the machine has exited. A workload without
// privileges can end its VM only by a panic, so any other orderly exit was asked for on the host.
func (l *lifecycle) machineExited(name string, exit machine.Exit) *ending {
	e := l.componentExited(name, exit.Reason)
	byGuest := l.config.Plan.Privileged || strings.Contains(exit.Reason, "Kernel panic")
	e.crashed = e.outcome == record.Lost && exit.Orderly && byGuest
	return e
}

// componentExited returns what it means that the machine or the gateway has exited.
func (l *lifecycle) componentExited(name, reason string) *ending {
	switch {
	case l.resources.componentWasOOMKilled():
		e := outOfMemory(l.config.Plan.Limits.Memory)
		e.message += ", and the host killed the " + name
		return e
	case !l.state.hasStarted():
		return endingOf(fmt.Errorf("the %s ended during the start (%s)", name, reason), record.StartFailed)
	}
	return lost("the %s ended before the command did (%s)", name, reason)
}

// withMachineLock waits for the command to start, and runs do with the machine lock.
// Interrupting do could leave the machine unusable. So once it has begun, it goes on even if
// ctx ends, and for finishTimeout after the outcome is decided.
func (l *lifecycle) withMachineLock(ctx context.Context, do func(context.Context, *instance) error) error {
	if err := l.state.awaitStart(ctx); err != nil {
		return err
	}
	select {
	case l.machineLock <- struct{}{}:
		defer func() { <-l.machineLock }()
	case <-l.state.untilOutcome.Done():
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if l.state.hasOutcome() {
		return errEnding
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	defer context.AfterFunc(l.state.untilOutcome, func() { time.AfterFunc(finishTimeout, cancel) })()

	err := do(ctx, l.launcher.current())
	// A pause ends only here, since a sandbox also runs briefly as it moves from memory to disk.
	if l.state.current() == running && !l.state.hasOutcome() {
		l.clock.setStopped(false)
		l.discardSavedLocked()
	}
	return err
}

// withRunningMachine resumes the sandbox if it is paused, and then calls do without the
// machine lock. The sandbox is not idle meanwhile. A stream that do opens waits through a
// pause, and breaks at a reset.
func (l *lifecycle) withRunningMachine(ctx context.Context, do func(*instance) error) error {
	defer l.activity.begin()()
	var current *instance
	err := l.withMachineLock(ctx, func(ctx context.Context, m *instance) error {
		if l.state.status() == control.Paused && !mayWake(ctx) {
			return control.ErrPaused
		}
		current = m
		return l.resumeLocked(ctx, m)
	})
	if err != nil {
		return err
	}
	return do(current)
}

// stop returns at once. A sandbox that is starting or held ends without running its command.
// Any other command, even one that is only just released, gets the signal and the grace period.
func (l *lifecycle) stop(req control.StopRequest) {
	l.state.cancelVerifier()
	cancelled := l.state.cancelStart()
	if cancelled {
		return
	}
	if l.quarantine.isOn() {
		l.state.end(killed("stopped in quarantine, without being woken"))
		return
	}
	if l.hasDeparted.Load() {
		l.state.end(interrupted("moved to another node, where the sandbox with the label %s=%s goes on", control.LabelMovedFrom, l.config.ID))
		return
	}
	imageSignal, _ := process.ParseSignal(l.config.Image.Config.StopSignal)
	signal := cmp.Or(req.Signal, imageSignal, syscall.SIGTERM)
	go func() { _ = l.signal(withCause(l.state.untilOutcome, "a stop"), signal) }() // the grace period runs even if this fails
	go func() {
		graceExpired := l.state.sleep(req.Grace)
		if graceExpired && signal != syscall.SIGKILL {
			l.state.end(killed("the command did not stop within %s of its stop signal, and was killed", req.Grace))
		}
	}()
}

// signal signals the command. SIGKILL needs no help from the guest.
func (l *lifecycle) signal(ctx context.Context, signal syscall.Signal) error {
	if signal == syscall.SIGKILL {
		l.state.end(killed("killed on request"))
		return nil
	}
	return l.withRunningMachine(ctx, func(m *instance) error { return l.guest.signal(ctx, m, signal) })
}

// refreshAndSignal is signal for a caller. It sends none that would have the task reload an old
// file. A stop does not wait for files.
func (l *lifecycle) refreshAndSignal(ctx context.Context, signal syscall.Signal) error {
	if signal == syscall.SIGKILL {
		return l.signal(ctx, signal)
	}
	return l.withRunningMachine(ctx, func(m *instance) error {
		if err := l.guest.refreshFiles(m); err != nil {
			return fmt.Errorf("the signal was not sent: %w", err)
		}
		return l.guest.signal(ctx, m, signal)
	})
}

// reset replaces the machine with a new one. The gateway, the record and every budget
// stay as they are. A sandbox that cannot be started again ends.
func (l *lifecycle) reset(ctx context.Context) error {
	return l.withMachineLock(ctx, func(ctx context.Context, old *instance) error {
		if l.config.SaveAs != nil {
			return wire.Conflict.Errorf("a sandbox that is making a snapshot cannot be reset")
		}
		ctx, cancel := withBootTimeout(ctx)
		defer cancel()

		// The old guest still has events to hand over, and volumes to flush.
		if err := l.resumeLocked(ctx, old); err != nil {
			return err
		}
		l.state.enter(resetting)
		old.retire()
		l.finishGuest(old)
		old.Close()
		l.logStateBy(ctx, "reset")

		err := l.resources.LimitCPU(0)
		if err == nil {
			err = l.startMachine(ctx)
		}
		if err != nil {
			l.state.end(lost("the sandbox could not be reset: %v", err))
		}
		return err
	})
}

// finish is called once the outcome is decided, and keeps the machine lock for good. It
// resumes a paused guest, and ends its workload. It returns the machine if files can be
// collected from it, and otherwise nil.
func (l *lifecycle) finish() (*instance, agent.Report, error) {
	l.machineLock <- struct{}{}
	defer l.state.enter(ended)
	if e := l.state.awaitEnding(); !e.interrupted && e.outcome != record.Lost {
		l.discardSavedLocked()
	}

	switch l.state.current() {
	case running, paused:
	case suspended:
		if l.state.tripwireEnding() != nil {
			return nil, agent.Report{}, nil // a tripwire has fired, so no new VMM may start
		}
	default:
		return nil, agent.Report{}, nil // no command has run in this machine
	}
	ctx, cancel := context.WithTimeout(context.Background(), bootTimeout)
	defer cancel()
	m := l.launcher.current()
	wake := l.resumeLocked
	if l.quarantine.isOn() { // its workload dies without running again
		wake = l.startAgentLocked
	}
	if err := wake(withCause(ctx, "its end"), m); err != nil {
		l.guest.logMissingEvents()
		return nil, agent.Report{}, fmt.Errorf("the paused sandbox could not be resumed to hand over its files: %w", err)
	}
	return m, l.finishGuest(m), nil
}

// finishGuest has the agent kill the workload, and waits a while for its last output and
// audit events. The caller kills the machine afterwards, whether or not they came.
func (l *lifecycle) finishGuest(m *instance) agent.Report {
	_ = l.limitCPUToAtLeast(finishCPUs) // without it, the guest is only slower
	ctx, cancel := context.WithTimeout(context.Background(), finishTimeout)
	defer cancel()
	report, err := m.Finish(ctx)
	drainErr := m.awaitDrained(ctx)
	if err != nil || drainErr != nil {
		l.guest.logMissingEvents()
	}
	return report
}
