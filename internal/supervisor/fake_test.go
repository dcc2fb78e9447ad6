package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

// stepTime is how long each call to a fake takes, so that a test can act during any of them.
const stepTime = time.Second

// A fakeSandbox is a real lifecycle over fake machines, which it also gives their workload
// and resources. It fails its test if two changes to a machine overlap.
type fakeSandbox struct {
	*lifecycle
	t *testing.T
	// These are set before the start.
	cannotSave     bool
	ignoresSignals bool

	originErr error       // what discardOrigin returns
	hasCopy   atomic.Bool // of its pause
	changing  atomic.Bool
	done      chan struct{} // closed when the lifecycle has finished
	// These are set by then.
	ending    *ending
	collected bool

	mu     sync.Mutex
	calls  []string
	faults map[string]error // by call
}

// errHang is a fault that lasts until the call's context ends.
var errHang = errors.New("hang")

// inBubble runs test with a fake clock, and a sandbox that it has yet to start.
func inBubble(t *testing.T, config sandbox.Config, test func(*testing.T, *fakeSandbox)) {
	synctest.Test(t, func(t *testing.T) {
		config.Plan.Limits.CPUs = 0.25
		f := &fakeSandbox{t: t, done: make(chan struct{}), faults: map[string]error{}}
		f.lifecycle = newLifecycle(config, func(record.Event) {}, f)
		f.saver = f
		test(t, f)
		f.state.end(killed("the test is over"))
		<-f.done
		time.Sleep(time.Hour) // for what the test left in progress
	})
}

// whileRunning is inBubble for an attached sandbox whose command has started.
func whileRunning(t *testing.T, test func(*testing.T, *fakeSandbox)) {
	inBubble(t, sandbox.Config{Lifetime: sandbox.Attached}, func(t *testing.T, f *fakeSandbox) {
		f.runUntilStarted()
		test(t, f)
	})
}

// run does in the background what Main does with a lifecycle.
func (f *fakeSandbox) run() {
	go func() {
		defer close(f.done)
		ctx, cancel := withBootTimeout(f.state.untilOutcome)
		defer cancel()
		if err := f.start(ctx, f.newMachine, nil, fakeGuestDriver{f}); err != nil {
			f.state.end(endingOf(err, record.StartFailed))
		}
		f.ending = f.state.awaitEnding()
		guest, _, _ := f.finish()
		f.collected = guest != nil
		f.launcher.discard()
	}()
}

// runUntilStarted forgets the calls of the start.
func (f *fakeSandbox) runUntilStarted() {
	f.run()
	f.must(f.state.awaitStart(f.t.Context()))
	synctest.Wait()
	f.takeCalls()
}

func (f *fakeSandbox) note(call string) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.calls = append(f.calls, call)
	return f.faults[call]
}

// step is a call that needs the machine lock. It happens only if ctx has not ended.
func (f *fakeSandbox) step(ctx context.Context, call string) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if !f.changing.CompareAndSwap(false, true) {
		f.t.Errorf("%s overlaps another change", call)
	}
	defer f.changing.Store(false)
	fault := f.note(call)
	finished := time.After(stepTime)
	if errors.Is(fault, errHang) {
		finished = nil
	}
	select {
	case <-finished:
		return fault
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (f *fakeSandbox) inject(call string, fault error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.faults[call] = fault
}

func (f *fakeSandbox) takeCalls() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	calls := f.calls
	f.calls = nil
	return calls
}

func (f *fakeSandbox) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// wantCalls checks the calls since the last check, apart from those that limit the CPU.
func (f *fakeSandbox) wantCalls(want string) {
	f.t.Helper()
	calls := slices.DeleteFunc(f.takeCalls(), func(call string) bool { return strings.HasPrefix(call, "cpus=") })
	if got := strings.Join(calls, " "); got != want {
		f.t.Errorf("the calls are %q, want %q", got, want)
	}
}

func (f *fakeSandbox) wantState(want state) {
	f.t.Helper()
	synctest.Wait()
	if got := f.state.current(); got != want || f.state.hasOutcome() {
		f.t.Errorf("the sandbox is %s with the ending %v, want %s with none", got, context.Cause(f.state.untilOutcome), want)
	}
}

// wantEnding waits until the lifecycle has finished.
func (f *fakeSandbox) wantEnding(outcome record.Outcome, phrase string) {
	f.t.Helper()
	<-f.done
	if f.ending.outcome != outcome || !strings.Contains(f.ending.message, phrase) {
		f.t.Errorf("the sandbox ended as %s (%s), want %s (%s)", f.ending.outcome, f.ending.message, outcome, phrase)
	}
}

// savePause is not among the calls, and takes no time. Its fault is that of "copy pause".
func (f *fakeSandbox) savePause(context.Context, *instance, bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hasCopy.Store(f.faults["copy pause"] == nil)
	return f.faults["copy pause"]
}

func (f *fakeSandbox) discardPause() error {
	f.hasCopy.Store(false)
	return nil
}

func (*fakeSandbox) ShareCPU(float64) error { return nil }

func (f *fakeSandbox) LimitCPU(cores float64) error { return f.note(fmt.Sprint("cpus=", cores)) }
func (f *fakeSandbox) Stats() (cgroup.Stats, error) { return cgroup.Stats{}, nil }
func (f *fakeSandbox) componentWasOOMKilled() bool  { return false }

func (f *fakeSandbox) newMachine(ctx context.Context, _ string) (machine.Machine, error) {
	if err := f.step(ctx, "launch"); err != nil {
		return nil, err
	}
	m := &fakeMachine{f: f, exits: make(chan process.Exit, 1)}
	m.alive, m.kill = context.WithCancel(context.Background())
	if f.cannotSave {
		return struct{ machine.Machine }{m}, nil
	}
	return m, nil
}

// A fakeMachine is a [machine.Saver].
type fakeMachine struct {
	f     *fakeSandbox
	exits chan process.Exit // of its command
	alive context.Context
	kill  context.CancelFunc
}

func fakeOf(m *instance) *fakeMachine {
	if hidden, ok := m.Machine.(struct{ machine.Machine }); ok {
		return hidden.Machine.(*fakeMachine)
	}
	return m.Machine.(*fakeMachine)
}

func (m *fakeMachine) step(ctx context.Context, call string) error {
	err := m.f.step(ctx, call)
	if m.Died() {
		return errors.New("the connection has closed")
	}
	return err
}

func (m *fakeMachine) halt(ctx context.Context, call string) error {
	return m.f.whileHalted(func() error { return m.step(ctx, call) })
}

func (m *fakeMachine) exit(e process.Exit) {
	select {
	case m.exits <- e:
	default:
	}
}

func (m *fakeMachine) Agent() *wire.Client                            { return nil }
func (m *fakeMachine) Name() string                                   { return "VM" }
func (m *fakeMachine) Description() string                            { return "a fake" }
func (m *fakeMachine) Ping(context.Context) error                     { return nil }
func (m *fakeMachine) Refresh(context.Context) error                  { return nil }
func (m *fakeMachine) ReplacedDirs(context.Context) ([]string, error) { return nil, nil }
func (m *fakeMachine) Prepare(ctx context.Context) error              { return m.step(ctx, "prepare") }
func (m *fakeMachine) Pause(ctx context.Context) error                { return m.halt(ctx, "pause") }
func (m *fakeMachine) Resume(ctx context.Context) error               { return m.step(ctx, "resume") }
func (m *fakeMachine) Freeze(ctx context.Context) error               { return m.step(ctx, "freeze") }
func (m *fakeMachine) Thaw(ctx context.Context) error                 { return m.step(ctx, "thaw") }
func (m *fakeMachine) Save(ctx context.Context, _ string) error       { return m.halt(ctx, "save") }
func (m *fakeMachine) Suspend(ctx context.Context) error              { return m.halt(ctx, "suspend") }
func (m *fakeMachine) Restore(ctx context.Context) error              { return m.halt(ctx, "restore") }
func (m *fakeMachine) Died() bool                                     { return m.alive.Err() != nil }

func (m *fakeMachine) Finish(ctx context.Context) (agent.Report, error) {
	m.exit(exitKilled)
	return agent.Report{}, m.step(ctx, "finish")
}

func (m *fakeMachine) AwaitExit() machine.Exit {
	<-m.alive.Done()
	return machine.Exit{Reason: "it crashed"}
}

func (m *fakeMachine) Close() {
	_ = m.f.note("close")
	m.kill()
}

type fakeGuestDriver struct{ f *fakeSandbox }

func (fakeGuestDriver) configureGuest(ctx context.Context, m *instance) error {
	return fakeOf(m).step(ctx, "setup")
}
func (fakeGuestDriver) copyFiles(ctx context.Context, m *instance) error {
	return fakeOf(m).step(ctx, "copy")
}
func (fakeGuestDriver) checkCommand(ctx context.Context, m *instance) error {
	return fakeOf(m).step(ctx, "check")
}

func (fakeGuestDriver) refreshFiles(*instance) error { return nil }

func (fakeGuestDriver) flushFiles(context.Context, *instance) {}

func (w fakeGuestDriver) logMissingEvents() { _ = w.f.note("missing-events") }

func (fakeGuestDriver) rename(ctx context.Context, m *instance) (string, error) {
	return "clone", fakeOf(m).step(ctx, "rename")
}

func (fakeGuestDriver) startCommand(ctx context.Context, i *instance) (func() *ending, error) {
	m := fakeOf(i)
	return func() *ending {
		select {
		case exit := <-m.exits:
			return &ending{outcome: record.Exited, exit: exit}
		case <-m.alive.Done():
			return i.awaitExit()
		}
	}, m.step(ctx, "run")
}

func (w fakeGuestDriver) signal(_ context.Context, m *instance, signal syscall.Signal) error {
	_ = w.f.note("signal")
	if !w.f.ignoresSignals {
		fakeOf(m).exit(process.Killed(int(signal)))
	}
	return nil
}

func (f *fakeSandbox) discardOrigin() error { return f.originErr }
