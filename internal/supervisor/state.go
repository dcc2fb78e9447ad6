package supervisor

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A state is a step in a sandbox's life. The package comment draws them.
type state string

const (
	starting  state = "starting"
	held      state = "held"
	released  state = "released"
	running   state = "running"
	paused    state = "paused"
	suspended state = "suspended"
	resetting state = "resetting"
	ended     state = "ended"
)

// transitions lists the states that may follow each state.
var transitions = map[state][]state{
	starting:  {held, running, ended},
	held:      {released, ended},
	released:  {running, ended},
	running:   {paused, suspended, resetting, ended},
	paused:    {running, ended},
	suspended: {running, paused, ended},
	resetting: {running, ended},
}

var (
	errNotStarted = wire.Ended.Errorf("the command did not start")
	errEnding     = wire.Ended.Errorf("the sandbox is ending")
)

// A stateMachine holds a sandbox's state and its outcome. It is safe for concurrent use.
type stateMachine struct {
	// untilOutcome is cancelled when the outcome is decided. Its cause is an *ending.
	untilOutcome context.Context
	setOutcome   context.CancelCauseFunc
	// verifierCtx is the context of the final verifier. It is cancelled when the sandbox is
	// stopped or killed, even after the outcome is decided.
	verifierCtx    context.Context
	cancelVerifier context.CancelFunc

	ready    chan struct{} // closed when the command runs or is held, or the start waits for Vault
	setReady func()
	released chan struct{} // closed when the command may start
	started  chan struct{} // closed when the command first runs

	mu            sync.Mutex
	state         state
	isPaused      bool // as it was when the outcome was decided, if it has been
	startedAt     time.Time
	firstTripwire *ending
}

// newStateMachine returns the state of a sandbox that is starting. If hold is set, its
// command waits for release.
func newStateMachine(hold bool) *stateMachine {
	s := &stateMachine{state: starting, ready: make(chan struct{}), released: make(chan struct{}), started: make(chan struct{})}
	s.untilOutcome, s.setOutcome = context.WithCancelCause(context.Background())
	s.verifierCtx, s.cancelVerifier = context.WithCancel(context.Background())
	s.setReady = sync.OnceFunc(func() { close(s.ready) })
	if !hold {
		s.release()
	}
	return s
}

func (s *stateMachine) current() state {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// enter makes a transition. The caller holds the machine lock.
func (s *stateMachine) enter(next state) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.enterLocked(next)
}

func (s *stateMachine) enterLocked(next state) {
	if !slices.Contains(transitions[s.state], next) {
		panic(fmt.Sprintf("a sandbox cannot go from %s to %s", s.state, next))
	}
	s.state = next
	if !s.hasOutcome() {
		s.isPaused = next == paused || next == suspended
	}
	if next == running && s.startedAt.IsZero() {
		s.startedAt = time.Now().UTC()
		close(s.started)
		s.setReady()
	}
}

// status is the state as callers see it. A paused sandbox that wakes only to end stays paused to them.
func (s *stateMachine) status() control.Status {
	if !s.hasStarted() {
		return control.Starting
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isPaused {
		return control.Paused
	}
	return control.Running
}

// startTime returns when the command first ran, or zero.
func (s *stateMachine) startTime() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.startedAt
}

func (s *stateMachine) hasStarted() bool { return isClosed(s.started) }

func (s *stateMachine) isReleased() bool { return isClosed(s.released) }

// release lets the command start, now or when the sandbox is ready. It can be repeated.
func (s *stateMachine) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isReleased() {
		return
	}
	close(s.released)
	if s.state == held {
		s.enterLocked(released)
	}
}

// hold waits for release. Until then the starter may die, and the start be reported as
// failed or be made again, which must never happen to a command that has run.
func (s *stateMachine) hold(ctx context.Context) error {
	s.mu.Lock()
	if !s.isReleased() {
		s.enterLocked(held)
		s.setReady()
	}
	s.mu.Unlock()

	select {
	case <-s.released:
	case <-ctx.Done():
	case <-time.After(sandbox.ReleaseWindow):
		return fmt.Errorf("nobody asked for the command within %s of the sandbox being ready", sandbox.ReleaseWindow)
	}
	return context.Cause(ctx)
}

// cancelStart ends a sandbox whose command has yet to start, and reports whether it did.
// A released command counts as started, because its starter believes that it runs.
func (s *stateMachine) cancelStart() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state != starting && s.state != held {
		return false
	}
	s.end(killed("stopped before the command started"))
	return true
}

// awaitReady returns once the command has started or is held, or the start is waiting for Vault.
func (s *stateMachine) awaitReady(ctx context.Context) error {
	s.await(ctx, s.ready)
	if s.hasStarted() || isClosed(s.ready) && !s.hasOutcome() {
		return nil
	}
	return errNotStarted
}

// awaitStart waits until the command has started. It may have ended since.
func (s *stateMachine) awaitStart(ctx context.Context) error {
	s.await(ctx, s.started)
	if !s.hasStarted() {
		return errNotStarted
	}
	return nil
}

func (s *stateMachine) await(ctx context.Context, event <-chan struct{}) {
	select {
	case <-event:
	case <-s.untilOutcome.Done():
	case <-ctx.Done():
	}
}

// sleep waits for d and reports true, unless the outcome is decided first.
func (s *stateMachine) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.untilOutcome.Done():
		return false
	}
}

// end decides the outcome, unless that has been done.
func (s *stateMachine) end(e *ending) {
	if e.outcome == record.Killed {
		s.cancelVerifier()
	}
	s.setOutcome(e)
}

func (s *stateMachine) hasOutcome() bool { return s.untilOutcome.Err() != nil }

// awaitEnding waits until the outcome is decided, and returns it.
func (s *stateMachine) awaitEnding() *ending {
	<-s.untilOutcome.Done()
	return endingOf(context.Cause(s.untilOutcome), record.Lost)
}

// endByTripwire is end for a tripwire. The first such ending replaces any other in the result,
// because the offender's death can be noticed before its cause is.
func (s *stateMachine) endByTripwire(e *ending) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.firstTripwire == nil {
		s.firstTripwire = e
	}
	s.end(e)
}

// tripwireEnding returns the first ending that was given to endByTripwire, or nil.
func (s *stateMachine) tripwireEnding() *ending {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.firstTripwire
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
