package supervisor

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// serveControl answers callers for as long as this process lives. They take the
// end of their connection to mean that it has ended.
func (s *supervisor) serveControl(socket *os.File) error {
	defer socket.Close()
	listener, err := net.FileListener(socket)
	if err != nil {
		return fmt.Errorf("listen on the control socket: %w", err)
	}
	mux := wire.Mux{}
	s.handleLifecycle(mux)
	s.handleHostOperations(mux)
	s.handleWorkspace(mux)
	s.snapshots.handle(mux)
	s.orders.handle(mux)
	s.mover.handle(mux)
	guestProxy{s.lifecycle}.handle(mux)
	guardOperations(mux, s.lifecycle.quarantine)

	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				time.Sleep(100 * time.Millisecond) // out of descriptors, for now
				continue
			}
			go mux.Serve(withNewCaller(context.Background()), conn)
		}
	}()
	return nil
}

// handleAction serves an operation that has no response.
func handleAction[Request any](mux wire.Mux, op wire.Op[Request, wire.None], do func(context.Context, Request) error) {
	op.Handle(mux, func(ctx context.Context, req Request) (wire.None, error) { return wire.None{}, sanitize(do(ctx, req)) })
}

func (s *supervisor) handleLifecycle(mux wire.Mux) {
	l := s.lifecycle
	handleAction(mux, control.Ready, func(ctx context.Context, _ wire.None) error { return s.state.awaitReady(ctx) })
	handleAction(mux, control.Started, func(ctx context.Context, _ wire.None) error { return s.state.awaitStart(ctx) })
	handleAction(mux, control.Release, func(context.Context, wire.None) error {
		s.state.release()
		return nil
	})
	handleAction(mux, control.Stop, func(_ context.Context, req control.StopRequest) error {
		l.stop(req)
		return nil
	})
	handleAction(mux, control.Signal, l.refreshAndSignal)
	handleAction(mux, control.Resize, func(_ context.Context, size process.Size) error {
		s.stdio.resize(size)
		return nil
	})
	handleAction(mux, control.AwaitOutcome, func(ctx context.Context, _ wire.None) error {
		select {
		case <-s.state.untilOutcome.Done():
		case <-ctx.Done():
		}
		return ctx.Err()
	})
	handleAction(mux, control.Pause, func(ctx context.Context, req control.PauseRequest) error { return l.pause(ctx, req.ToDisk) })
	handleAction(mux, control.SaveAndEnd, func(ctx context.Context, _ wire.None) error { return l.saveAndEnd(ctx) })
	handleAction(mux, control.Resume, func(ctx context.Context, _ wire.None) error { return l.resume(ctx) })
	handleAction(mux, control.LeavePaused, func(ctx context.Context, _ wire.None) error {
		callerOf(ctx).leavesPaused.Store(true)
		return nil
	})
	handleAction(mux, control.Reset, func(ctx context.Context, _ wire.None) error { return l.reset(ctx) })
}

// handleHostOperations serves the operations that need no guest, and so leave a sandbox paused.
func (s *supervisor) handleHostOperations(mux wire.Mux) {
	control.Describe.Handle(mux, func(context.Context, wire.None) (control.Description, error) { return s.describe(), nil })
	control.Amend.Handle(mux, func(ctx context.Context, a control.Amendment) (control.Description, error) {
		if err := s.state.awaitStart(ctx); err != nil {
			return control.Description{}, err
		}
		err := s.lease.amend(a)
		return s.describe(), err
	})
	handleAction(mux, control.SetHeaders, func(_ context.Context, rules []control.HeaderRule) error {
		return s.egress.Headers.Set(s.config.Plan, rules)
	})
	control.Usage.Handle(mux, func(context.Context, wire.None) (summary.Usage, error) { return s.usage() })
	handleAction(mux, control.AwaitNotice, s.notices.await)
	control.Denials.Handle(mux, func(ctx context.Context, from control.LogPosition) (control.DenialReport, error) {
		return readDenials(ctx, record.Dir(s.config.RecordDir), from)
	})
	control.Approvals.Handle(mux, func(context.Context, wire.None) ([]control.ApprovalRequest, error) {
		return s.egress.Approvals.Waiting(), nil
	})
	handleAction(mux, control.Decide, func(_ context.Context, d control.ApprovalDecision) error { return s.egress.Approvals.Decide(d) })
}

func (s *supervisor) describe() control.Description {
	c := &s.config
	d := control.Description{ID: c.ID, Status: s.state.status(), Plan: c.Plan, ImageDigest: c.Image.Digest, CreatedAt: c.CreatedAt}
	d.Plan = record.NewRedactor(c.Plan).Commands(c.Plan)
	d.Plan.Env = nil
	d.ImageLabels, d.Restored = c.Image.Config.Labels, c.From != nil && c.From.Memory
	d.StartedAt = s.state.startTime()
	if !d.StartedAt.IsZero() {
		d.Deadline = s.lifecycle.deadline()
	}
	s.lease.describe(&d)
	d.Standing = s.orders.standing()
	if s.lifecycle.quarantine.isOn() {
		d.Status = control.Quarantined
	}
	return d
}

// readDenials summarises the denials and limits in an audit log, from a position on.
func readDenials(ctx context.Context, dir record.Dir, from control.LogPosition) (control.DenialReport, error) {
	const maxLines = 8
	var r control.DenialReport
	cursor := record.Cursor{Offset: from.Offset, Seq: from.Seq, Head: from.Head}
	err := cursor.Advance(dir, func(e record.Event, _ []byte) error {
		if e.Verdict != record.Deny && e.Type != record.TypeLimit {
			return nil
		}
		if e.Code == plan.DenyBatchBudget {
			r.CutOff = e.Reason
		}
		switch line := fmt.Sprintf("%.600s", e.Summary()); {
		case slices.Contains(r.Lines, line):
		case len(r.Lines) < maxLines:
			r.Lines = append(r.Lines, line)
		default:
			r.More++
		}
		return ctx.Err()
	})
	r.Next = control.LogPosition{Offset: cursor.Offset, Seq: cursor.Seq, Head: cursor.Head}
	return r, err
}

func (s *supervisor) handleWorkspace(mux wire.Mux) {
	control.Diff.Handle(mux, func(ctx context.Context, _ wire.None, w *bufio.Writer) (changes summary.Changes, err error) {
		err = s.withWorkspace(ctx, func(ctx context.Context) error {
			return s.lifecycle.withAgent(ctx, func(m *instance) error {
				changes, err = s.transfer.ReadPatch(ctx, m.Agent(), w)
				return err
			})
		})
		return changes, err
	})
	control.Verify.Handle(mux, func(ctx context.Context, req control.VerifyRequest, w *bufio.Writer) (verdict summary.Verdict, err error) {
		chosen, err := s.verifier.choose(req)
		if err != nil {
			return verdict, err
		}
		err = s.withWorkspace(ctx, func(ctx context.Context) error {
			verdict, err = s.verifier.runNow(ctx, chosen, flushingWriter{w})
			return err
		})
		return verdict, err
	})
}

// withWorkspace runs use for one caller at a time, and only until the outcome is decided.
func (s *supervisor) withWorkspace(ctx context.Context, use func(context.Context) error) error {
	if err := s.state.awaitStart(ctx); err != nil {
		return err
	}
	unlock, err := s.transfer.LockWorkspace()
	if err != nil {
		return err
	}
	defer unlock()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.state.untilOutcome, func() { cancel(wire.Ended.Errorf("the sandbox has ended")) })()
	return sanitize(use(ctx))
}

type flushingWriter struct{ w *bufio.Writer }

func (f flushingWriter) Write(p []byte) (int, error) {
	n, err := f.w.Write(p)
	if err != nil {
		return n, err
	}
	return n, f.w.Flush()
}

// sanitize makes an error whose text the guest may have chosen fit to pass on. It keeps
// the error's code, unless the guest claims one that only the host can give.
func sanitize(err error) error {
	if err == nil {
		return nil
	}
	code := wire.CodeOf(err)
	if wire.IsRemote(err) && (code == wire.Denied || code == wire.Ended) {
		code = ""
	}
	return code.Wrap(errors.New(printable.String(err.Error())))
}
