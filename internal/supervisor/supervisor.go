// Package supervisor is the process that owns one sandbox: its machine, gateway,
// limits, credentials and record. It is the first process of a pid namespace that
// holds all the others, and it has a mount namespace of its own, so that the kernel
// cleans up even if it cannot.
//
// Its life is linear: start, watch, tear down, seal. While it watches, the machine may
// be paused, saved or reset, one thing at a time. Anything may call end, from
// any goroutine, and the first to do so decides the outcome.
package supervisor

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/approval"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// bootTimeout allows for emulation on a busy host. No workload runs meanwhile.
	bootTimeout = 5 * time.Minute
	// finishTimeout is how long a guest has to hand over its last output and events.
	finishTimeout = 10 * time.Second
	// finishCPUs is the least that it gets for that, since even dying takes CPU time.
	finishCPUs = 0.5
	// cutOffTimeout is how long the gateway of a sandbox that is being killed has to
	// report its connections.
	cutOffTimeout = 250 * time.Millisecond
	// cleanUpTimeout bounds each wait for the kernel or for Vault at the end.
	cleanUpTimeout = 30 * time.Second
)

type supervisor struct {
	sandbox.State
	dir sandbox.Dir

	// running is cancelled, with an *ending as its cause, when the outcome is decided.
	running context.Context
	decide  context.CancelCauseFunc
	// started is closed when the command runs. Until then the fields below belong
	// to the main goroutine; afterwards they do not change.
	started chan struct{}
	// ready is closed when the command waits only for claimed to be.
	ready chan struct{}
	// delayed is closed if the start has to wait for Vault.
	delayed chan struct{}
	claimed chan struct{}
	claim   func()
	tripped atomic.Pointer[ending] // by the first tripwire to fire

	log     *record.Log
	notices *notices
	denials denials
	desk    approval.Desk
	ledger  *egress.Traffic
	output  *output
	groups  groups
	gateway *jail.Process
	estate  *egress.GatewayState
	site

	// turn is held by whoever starts, pauses, wakes, saves, resets or ends the machine.
	// Only they may use the machine of the moment; others go through withGuest.
	turn chan struct{}
	*life
	activity activity

	parts

	// These stay with the main goroutine.
	result record.Result
	// undo runs backwards, once nothing is left in the sandbox.
	undo []func()
}

// Main supervises the sandbox in dir, given the descriptors that package sandbox
// lists, and returns when its result is stored.
func Main(dir sandbox.Dir) error {
	if os.Getpid() != 1 {
		return errors.New("only paddock itself starts supervisors")
	}
	for fd := sandbox.LockFD; fd <= sandbox.StderrFD; fd++ {
		syscall.CloseOnExec(fd)
	}
	state, err := dir.ReadState()
	if err != nil {
		return err
	}
	group, err := state.Cgroup()
	if err != nil {
		return err
	}
	s := &supervisor{
		State: state, dir: dir, result: state.NewResult(), groups: newGroups(group), ledger: egress.NewTraffic(),
		started: make(chan struct{}), claimed: make(chan struct{}), notices: newNotices(dir.NoticesPath()),
		turn: make(chan struct{}, 1), ready: make(chan struct{}), delayed: make(chan struct{}),
	}
	s.running, s.decide = context.WithCancelCause(context.Background())
	s.claim = sync.OnceFunc(func() { close(s.claimed) })
	s.output = &output{supervisor: s}
	if s.log, err = record.OpenLog(s.RecordDir); err != nil {
		return err
	}
	if err := s.serveControl(); err != nil {
		return err
	}
	orphaned := s.heedOutsiders()

	// What serves the workload must outlast the decision, for the guest to finish.
	services, stopServices := context.WithCancel(context.Background())
	defer stopServices()
	s.turn <- struct{}{}
	if err := s.start(services); err != nil {
		s.end(startFailure(err))
	}
	<-s.turn
	<-s.running.Done()
	s.tearDown(stopServices)
	s.verify()

	err = dir.Seal(s.State, s.log, &s.result)
	select {
	case <-orphaned:
		return dir.Remove()
	default:
		return err
	}
}

// heedOutsiders ends the sandbox if we are told to go, or if our starter has gone
// and did not detach us. The channel is closed in that last case.
func (s *supervisor) heedOutsiders() (orphaned <-chan struct{}) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	go func() { s.end(killed("the supervisor got the signal %q", <-signals)) }()

	gone := make(chan struct{})
	if s.Lifetime == sandbox.Attached {
		go func() {
			_ = s.dir.AwaitOrphaning()
			close(gone)
			s.end(killed("the program that started the sandbox has gone"))
		}()
	}
	return gone
}

// tearDown leaves nothing of the sandbox, and completes the result.
func (s *supervisor) tearDown(stopServices func()) {
	decided, _ := errors.AsType[*ending](context.Cause(s.running)) // end gives no other cause
	if s.gateway != nil && decided.outcome != record.Exited {
		s.settleTraffic(cutOffTimeout)
		s.gateway.Kill()
	}
	s.turn <- struct{}{} // for good
	var report agent.Report
	answers := s.wakeToEnd()
	if answers {
		report = s.finishGuest()
	}
	if decided.outcome == record.Exited {
		s.settleTraffic(finishTimeout)
	}
	s.conclude(*decided, report)
	if answers {
		s.collect(s.agent)
	}

	ctx, cancel := context.WithTimeout(context.Background(), cleanUpTimeout)
	defer cancel()
	if err := s.dir.CleanUp(ctx, s.State); err != nil {
		s.result.Note(err.Error())
	} else if s.life != nil {
		s.machine.Close()
	}
	stopServices()
	for _, undo := range slices.Backward(s.undo) {
		undo()
	}
	s.concludeTripwire(decided)
}

// finishGuest has the agent kill the workload, and waits for its last output and
// audit events. A guest that does not oblige is killed by the caller regardless.
func (s *supervisor) finishGuest() agent.Report {
	_ = s.groups.sandbox.LimitCPU(max(s.Plan.Limits.CPUs, finishCPUs))
	ctx, cancel := context.WithTimeout(context.Background(), finishTimeout)
	defer cancel()
	report, err := agent.Finish.Call(ctx, s.agent, wire.None{})
	drained, draining := make(chan struct{}), &s.draining
	go func() {
		draining.Wait()
		close(drained)
	}()
	select {
	case <-drained:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil && s.isVM() {
		s.log.Add(record.Event{Type: record.TypeLost, Source: record.Host, Reason: "the guest did not finish, so its last events may be missing"})
	}
	if !s.isVM() {
		report.Hits = hits(s.groups.workload).Since(s.earlierHits)
	}
	return report
}

func (s *supervisor) isVM() bool { return s.Plan.Isolation != plan.Namespace }

// hits is for explaining an end, which a failure to read them must not hold up.
func hits(group cgroup.Group) cgroup.Hits {
	hits, _ := group.Hits()
	return hits
}
