package service

import (
	"bufio"
	"context"
	"encoding/json"
	"slices"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

var errNotSignedIn = wire.Denied.Errorf("this takes an operator's key, or else alloc-exec in the task's namespace: add --key with an SSH key that the policy lists")

// verify checks an order against the last good policy, so that a broken edit does not lock operators out.
func (s *Service) verify(signed control.SignedOrder) (control.CheckedOrder, error) {
	rules := s.source.LastGood()
	if rules == nil {
		return control.CheckedOrder{}, ErrNoPolicy
	}
	return signed.Verify(rules.OperatorKeys())
}

// handleOrders serves the signed orders for one sandbox. Anybody may bring them: the signature is
// what counts. The result fails unless an operator whom the policy still lists has signed in.
func (s *Service) handleOrders(mux wire.Mux, supervisor *wire.Client) (signedIn func() error) {
	var signIn atomic.Pointer[control.SignedOrder]
	control.Give.Handle(mux, func(ctx context.Context, signed control.SignedOrder) (wire.None, error) {
		order, err := s.verify(signed)
		if err != nil {
			return wire.None{}, err
		}
		err = s.Host.Obey(ctx, supervisor, order)
		if err == nil && order.Kind == control.OrderSignIn {
			signIn.Store(&signed)
		}
		return wire.None{}, err
	})
	return func() error {
		signed := signIn.Load()
		if signed == nil {
			return errNotSignedIn
		}
		_, err := s.verify(*signed)
		return err
	}
}

// reach serves the operators' part of the control stream. Whoever may use the server may watch a
// sandbox, but it takes a key to change one or to read its files. Nothing runs a command in it.
func (s RecordServer) reach(ctx context.Context, task records.TaskRef, stream *wire.Stream) error {
	mayWatch := func() error {
		served, err := s.scopeUnder(s.source.LastGood())
		if err == nil && !served.all {
			err = wire.Denied.Errorf("only the record server of an operators' namespace reaches sandboxes")
		}
		return err
	}
	if err := mayWatch(); err != nil {
		return err
	}
	if task.Evidence != "" {
		box, err := s.startOnEvidence(ctx, task.Evidence)
		if err != nil {
			return err
		}
		defer box.Destroy(context.WithoutCancel(ctx)) //nolint:errcheck // what is left is swept later
		return s.serveOperator(ctx, box, stream, mayWatch)
	}
	boxes := s.SandboxesOf(task.Alloc, task.Task)
	i := slices.IndexFunc(boxes, (*sandbox.Sandbox).Alive)
	if i < 0 {
		return sandbox.ErrEnded
	}
	return s.serveOperator(ctx, boxes[i], stream, mayWatch)
}

func (s *Service) serveOperator(ctx context.Context, box *sandbox.Sandbox, stream *wire.Stream, mayWatch func() error) error {
	return box.Connect(func(supervisor *wire.Client) error {
		mux := wire.Mux{}
		signedIn := s.handleOrders(mux, supervisor)
		control.Describe.Forward(mux, supervisor, mayWatch)
		control.LeavePaused.Forward(mux, supervisor, mayWatch)
		control.Usage.Forward(mux, supervisor, mayWatch)
		control.Denials.Forward(mux, supervisor, mayWatch)
		control.AwaitNotice.Forward(mux, supervisor, mayWatch)
		control.HostRequests.Forward(mux, supervisor, mayWatch)
		control.Approvals.Forward(mux, supervisor, mayWatch)
		control.Decide.Forward(mux, supervisor, mayWatch)
		control.Pause.Forward(mux, supervisor, signedIn)
		control.Resume.Forward(mux, supervisor, signedIn)
		control.Diff.Op().Forward(mux, supervisor, signedIn)
		interact.Stat.Forward(mux, supervisor, signedIn)
		interact.List.Forward(mux, supervisor, signedIn)
		interact.Read.Forward(mux, supervisor, signedIn)
		interact.Pack.Forward(mux, supervisor, signedIn)
		s.handleMove(mux, box, supervisor, signedIn)
		refused := func() error { return wire.Denied.Errorf("this takes alloc-exec in the task's own namespace") }
		for op := range s.relayOperations(box, supervisor) {
			if mux[op] == nil {
				wire.Op[wire.None, wire.None](op).Forward(mux, supervisor, refused)
			}
		}
		if err := stream.Send(wire.None{}); err != nil {
			return err
		}
		ServeStream(ctx, mux, stream.Reader(wire.Stdin), stream.Writer(wire.Stdout), supervisor.Done())
		return nil
	})
}

// spread keeps a hold that was made on another node, so that its job cannot move here, or removes one.
func (s RecordServer) spread(ctx context.Context, signed control.SignedOrder) (wire.None, error) {
	served, err := s.scopeUnder(s.source.LastGood())
	if err != nil {
		return wire.None{}, err
	}
	if !served.covers(signed.Order.Namespace) {
		return wire.None{}, wire.NotFound.Errorf("this server serves only the namespace %q", served.own)
	}
	order, err := s.verify(signed)
	switch {
	case err != nil:
	case order.Kind == control.OrderRelease:
		err = s.Host.Obey(ctx, nil, order)
	case order.MakesHold():
		err = s.Host.Holds().Add(control.Hold{CheckedOrder: order, At: time.Now().UTC()})
	default:
		err = wire.Invalid.Errorf("an order to %s is for its own sandbox alone", order.Kind)
	}
	return wire.None{}, err
}

func (s RecordServer) listHolds(_ context.Context, namespace string, w *bufio.Writer) (wire.None, error) {
	served, err := s.scopeUnder(s.source.LastGood())
	if err != nil {
		return wire.None{}, err
	}
	holds, err := s.Host.Holds().List(namespace)
	if err != nil {
		return wire.None{}, err
	}
	holds = slices.DeleteFunc(holds, func(h control.Hold) bool { return !served.covers(h.Namespace) })
	return wire.None{}, json.NewEncoder(w).Encode(holds)
}
