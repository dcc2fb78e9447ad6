package service

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// handleMove serves the operations by which an operator who has signed in sends a sandbox away.
func (s *Service) handleMove(mux wire.Mux, box *sandbox.Sandbox, supervisor *wire.Client, signedIn func() error) {
	ref := box.Manifest().SnapshotRef(box.Manifest().MoveName)
	handle(mux, control.CheckMove, signedIn, func(ctx context.Context, _ wire.None) (name string, err error) {
		err = s.withRegistry(func(*snapshot.Registry) error {
			name, err = control.CheckMove.Call(ctx, supervisor, wire.None{})
			return err
		})
		return name, err
	})
	handle(mux, control.Depart, signedIn, func(ctx context.Context, _ wire.None) (wire.None, error) {
		return wire.None{}, s.withRegistry(func(r *snapshot.Registry) error {
			_, err := control.Depart.Call(ctx, supervisor, wire.None{})
			if err == nil {
				err = r.Publish(ctx, ref)
			}
			return err
		})
	})
	handle(mux, control.Stay, signedIn, func(ctx context.Context, _ wire.None) (wire.None, error) {
		return wire.None{}, s.withRegistry(func(r *snapshot.Registry) error {
			// The registry hears first, so that no other node goes on from a sandbox that runs here.
			// If it cannot now, it does once the supervisor has removed the snapshot.
			_, _ = r.Withdraw(ctx, ref)
			_, err := control.Stay.Call(ctx, supervisor, wire.None{})
			return err
		})
	})
}

// settleArrival removes the snapshot that a sandbox moved here in, from all nodes, once its command
// has started. A later start of the task then begins anew, as it would have without the move.
func (s *Service) settleArrival(ctx context.Context, box *sandbox.Sandbox) {
	config := box.Manifest()
	if config.Move == nil {
		return
	}
	err := box.Connect(func(supervisor *wire.Client) error {
		_, err := control.Started.Call(ctx, supervisor, wire.None{})
		return err
	})
	if err != nil {
		if result, err := box.Wait(ctx); err != nil || result.StartedAt.IsZero() {
			return
		}
	}
	store, ref := s.Host.Snapshots(), config.SnapshotRef(config.MoveName)
	err = store.RemoveOrigin(ctx, ref.Namespace, *config.From)
	if errors.Is(err, snapshot.ErrNotFound) { // as after a restart of the plugin
		return
	}
	err = errors.Join(err, s.withRegistry(func(r *snapshot.Registry) error { return r.PublishRemoval(ctx, ref) }))
	if err != nil {
		s.log.Warn("could not remove the snapshot of a sandbox that has moved here", "sandbox", config.ID, "error", err)
	}
}

// handleDrain serves the operations of a drain that are for a node, and not for one of its sandboxes.
func (s RecordServer) handleDrain(mux wire.Mux) {
	isOperators := func() error {
		served, err := s.scope()
		if err == nil && !served.all {
			err = wire.Denied.Errorf("only the record server of an operators' namespace moves sandboxes")
		}
		return err
	}
	handle(mux, records.Expect, isOperators, func(ctx context.Context, a records.Arrival) (wire.None, error) {
		return wire.None{}, s.withSaved(a.SavedRef, func(r *snapshot.Registry, ref snapshot.Ref) error {
			if _, err := s.CheckArrival(a.Plan, a.Job); err != nil {
				return err
			}
			isSent, err := r.Has(ctx, ref)
			if err != nil {
				return err
			}
			return errors.Join(s.Records.CheckRoom(ref.Namespace), s.Host.Snapshots().SetExpected(ref, true, isSent))
		})
	})
	handle(mux, records.EndMove, isOperators, func(ctx context.Context, saved records.SavedRef) (wire.None, error) {
		return wire.None{}, s.withSaved(saved, func(r *snapshot.Registry, ref snapshot.Ref) error {
			return errors.Join(s.Host.Snapshots().SetExpected(ref, false, false), r.Fetch(ctx, ref, nil))
		})
	})
	handle(mux, records.GiveShares, isOperators, func(ctx context.Context, saved records.SavedRef) (records.Handover, error) {
		h := records.Handover{SavedRef: saved}
		err := s.withSaved(saved, func(_ *snapshot.Registry, ref snapshot.Ref) error {
			snap, err := s.Host.Snapshots().Open(ctx, ref)
			if err != nil {
				return err
			}
			defer snap.Close()
			h.Shares, err = egress.GiveShares(ctx, s.Host, &snap.Manifest)
			return err
		})
		return h, err
	})
	handle(mux, records.TakeSaved, isOperators, func(ctx context.Context, h records.Handover) (wire.None, error) {
		return wire.None{}, s.withSaved(h.SavedRef, func(r *snapshot.Registry, ref snapshot.Ref) error {
			err := r.Take(ctx, ref, func(m *snapshot.Manifest) (plan.Quota, error) {
				return s.CheckArrival(m.Plan, m.Pause.Labels[LabelJob])
			})
			if err != nil {
				return err
			}
			return egress.ReceiveShares(ctx, s.Host, ref.Namespace, h.Shares)
		})
	})
	records.ShareAll.Handle(mux, func(ctx context.Context, _ wire.None, w *bufio.Writer) (wire.None, error) {
		if err := isOperators(); err != nil {
			return wire.None{}, err
		}
		saved, err := s.shareAll(ctx)
		if err != nil {
			return wire.None{}, err
		}
		return wire.None{}, json.NewEncoder(w).Encode(saved)
	})
}

func (s *Service) withSaved(saved records.SavedRef, use func(*snapshot.Registry, snapshot.Ref) error) error {
	ref := snapshot.Ref{Namespace: saved.Namespace, Name: saved.Snapshot}
	if !ref.IsPaused() {
		return wire.Invalid.Errorf("%.200q is not the snapshot of a saved sandbox", ref.Name)
	}
	return s.withRegistry(func(r *snapshot.Registry) error { return use(r, ref) })
}

// shareAll returns the saved sandboxes that have ended, which it has shared with all else.
func (s *Service) shareAll(ctx context.Context) (saved []records.SavedRef, err error) {
	registry, err := s.Host.Registry()
	if err == nil && registry != nil {
		err = registry.Sync(ctx)
	}
	entries, listErr := s.Host.Snapshots().List()
	err = errors.Join(err, listErr)
	running := slices.DeleteFunc(s.sandboxes(), func(box *sandbox.Sandbox) bool { return !box.Alive() })
	for _, e := range entries {
		isRunning := slices.ContainsFunc(running, func(box *sandbox.Sandbox) bool { return box.ID() == e.Sandbox })
		if e.Pause == nil || e.Pause.Labels[LabelAlloc] == "" || isRunning {
			continue
		}
		saved = append(saved, records.SavedRef{Namespace: e.Namespace, Snapshot: e.Name})
		if !strings.HasPrefix(e.Name, plan.MovePrefix) { // which Depart has shared
			err = errors.Join(err, s.withRegistry(func(r *snapshot.Registry) error { return r.Publish(ctx, e.Ref) }))
		}
	}
	return saved, err
}
