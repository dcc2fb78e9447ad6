package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A mover saves a sandbox for another node, and keeps it frozen from then on. It is safe for concurrent use.
type mover struct {
	*snapshotter
	orders *orders
	stdio  *stdio

	mu      sync.Mutex
	current *departure // nil unless one is under way
}

// A departure holds the machine lock until the sandbox ends or stays. Callers that need the guest
// wait for that, and then find it here or where it has gone.
type departure struct {
	stay  func()
	saved chan struct{}
	// over is closed when the lock has been given up. Err is then why.
	over chan struct{}
	err  error
}

func (v *mover) handle(mux wire.Mux) {
	control.CheckMove.Handle(mux, func(context.Context, wire.None) (string, error) {
		return v.config.MoveName, checkMovable(v.config.Config)
	})
	handleAction(mux, control.Depart, v.depart)
	handleAction(mux, control.Stay, v.stay)
}

// checkMovable refuses a sandbox that has work outside what a snapshot holds.
func checkMovable(c sandbox.Config) error {
	storage := c.Plan.Storage
	switch {
	case c.MoveName == "":
		return wire.Conflict.Errorf("it has yet to start its command")
	case len(storage.NamedVolumes) > 0:
		return wire.Invalid.Errorf("it has the volume %s, which stays on its node", storage.NamedVolumes[0].Name)
	case slices.ContainsFunc(c.Plan.HostVolumes, func(v plan.Volume) bool { return v.Writable }):
		return wire.Invalid.Errorf("it writes to a host volume, which stays on its node")
	case storage.Quota.Snapshots == 0 || storage.KeptDisk != "":
		return wire.Invalid.Errorf("it cannot be saved: %w", errNoSnapshots)
	}
	return nil
}

func (v *mover) depart(ctx context.Context, _ wire.None) error {
	if err := checkMovable(v.config.Config); err != nil {
		return err
	}
	d := v.begin(causeOf(ctx))
	select {
	case <-d.saved:
		return nil
	case <-d.over:
		return d.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// begin returns the departure that is under way, or else starts one.
func (v *mover) begin(cause string) *departure {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.current != nil && !isClosed(v.current.over) {
		return v.current
	}
	staying := make(chan struct{})
	d := &departure{stay: sync.OnceFunc(func() { close(staying) }), saved: make(chan struct{}), over: make(chan struct{})}
	v.current = d
	go func() {
		defer close(d.over)
		l := v.lifecycle
		defer l.activity.begin()()
		d.err = l.withMachineLock(withCause(l.state.untilOutcome, cause), func(ctx context.Context, m *instance) error {
			return v.departLocked(ctx, m, d.saved, staying)
		})
	}()
	return d
}

func (v *mover) stay(ctx context.Context, _ wire.None) error {
	v.mu.Lock()
	d := v.current
	v.mu.Unlock()
	if d == nil {
		return nil
	}
	d.stay()
	select {
	case <-d.over:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (v *mover) departLocked(ctx context.Context, m *instance, saved chan<- struct{}, staying <-chan struct{}) error {
	l, ref := v.lifecycle, v.config.SnapshotRef(v.config.MoveName)
	_, untilQuarantine := l.quarantine.watch()
	var pause *control.PauseRequest
	if _, isStopped := l.clock.stoppedFor(); isStopped {
		pause = &control.PauseRequest{ToDisk: l.isSaved}
	}
	if err := l.freezeLocked(ctx, m); err != nil {
		return err
	}
	l.clock.setStopped(true)

	err := v.saveMove(ctx, m, ref, pause)
	if err == nil && !l.state.hasOutcome() && untilQuarantine.Err() == nil {
		l.logStateBy(ctx, "frozen and saved as the snapshot "+ref.Name+", to move to another node")
		l.hasDeparted.Store(true)
		close(saved)
		select {
		case <-staying:
		case <-untilQuarantine.Done():
		case <-l.state.untilOutcome.Done():
		}
		l.hasDeparted.Store(false)
		if l.state.hasOutcome() {
			if e := l.state.awaitEnding(); e.interrupted || e.outcome == record.Lost {
				l.discardSavedLocked()
				return errEnding
			}
		}
	}

	// The wait may have outlasted ctx.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	if removeErr := v.remove(ref); !errors.Is(removeErr, snapshot.ErrNotFound) {
		err = errors.Join(err, removeErr)
	}
	err = errors.Join(err, v.egress.ReclaimShares(ctx))
	if l.state.hasOutcome() {
		return errEnding
	}
	l.logStateBy(ctx, "stays on this node")
	err = errors.Join(err, l.thawLocked(ctx, m))
	if pause != nil {
		l.discardSavedLocked()
		err = errors.Join(err, l.pauseLocked(ctx, m, pause.ToDisk, ""))
	}
	if err == nil {
		return wire.Conflict.Errorf("the move was called off")
	}
	return err
}

func (v *mover) saveMove(ctx context.Context, m *instance, ref snapshot.Ref, pause *control.PauseRequest) error {
	if from := v.config.From; v.config.Move != nil { // which the node has usually removed by now
		_ = v.config.Host.Snapshots().RemoveOrigin(ctx, ref.Namespace, *from)
	}
	return v.saveTask(ctx, m, ref, v.canAdopt(ctx, m), func(draft *snapshot.Draft) error {
		l, c := v.lifecycle, v.config
		stats, err := l.resources.Stats()
		if err != nil {
			return fmt.Errorf("measure CPU time: %w", err)
		}
		standing := v.orders.standing()
		contents, _ := v.transfer.Contents()
		move := &snapshot.Move{
			Sandbox: c.ID, Alloc: c.Labels[record.LabelAlloc], Baseline: contents.Baseline, OutputAt: v.stdio.commandOutput.Load(), Pause: pause,
			Holds: standing.Holds, Grants: standing.Grants, Network: v.egress.Access().Network, Used: c.Used(),
		}
		if isFork(c.Config) {
			move.Env = c.Plan.OwnEnv()
		}
		v.lease.save(move)
		move.Used.Time = c.Plan.Limits.Timeout - draft.Pause.TimeLeft
		move.Used.CPU += stats.CPU - l.cpuAtStart
		move.Used.Output += plan.Size(v.stdio.outputSize())
		draft.Move = move
		return v.egress.AddUsage(ctx, &move.Used)
	})
}

// isFork reports whether a sandbox started as a fork, here or before it moved.
func isFork(c sandbox.Config) bool {
	return strings.HasPrefix(c.Plan.Storage.Snapshot, plan.ForkPrefix) || c.Move != nil && c.Move.Env != nil
}

// canAdopt reports whether a clone could follow the main command, which an agent of the first release cannot.
func (v *mover) canAdopt(ctx context.Context, m *instance) bool {
	if _, isVM := m.Machine.(machine.Saver); !isVM {
		return false
	}
	argv, _ := commandLine(v.config.Plan, v.config.Image.Config) // it has started
	_, err := agent.Adopt.Call(ctx, m.Agent(), agent.AdoptRequest{DryRun: true})
	return err == nil || isIdle(argv)
}

// isIdle reports whether a command is no process, so that a clone can start it anew.
func isIdle(argv []string) bool { return argv[0] == interact.Idle }

// arrive completes the start of a sandbox that has moved here.
func (v *mover) arrive() {
	move, l := v.config.Move, v.lifecycle
	what := "with its files alone, so its command has started again"
	if v.config.Restore != "" {
		what = "with its memory, so its command goes on"
	}
	line := fmt.Sprintf("moved from sandbox %s of allocation %.8s %s", move.Sandbox, move.Alloc, what)
	l.logState(line)
	v.orders.notify(line)
	v.lease.resumeExpiry(move)
	if move.Pause == nil {
		return
	}
	if err := l.pause(withCause(l.state.untilOutcome, "its move"), move.Pause.ToDisk); err != nil {
		l.logState("could not pause: " + sanitize(err).Error())
	}
}

// forgoShares leaves the node none of the budgets of a sandbox that has moved here and failed to
// start, since its next start brings them again.
func (s *supervisor) forgoShares() {
	c := s.config
	if err := egress.ForgoShares(context.Background(), c.Host, c.Payer.Namespace, c.Used().Accounts); err != nil {
		s.result.Note(err.Error())
	}
}
