package service

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var errNotSharing = wire.Unsupported.Errorf("the node's plugin has no sharing block, so no snapshot can leave or reach it")

func (s *Service) withRegistry(use func(*snapshot.Registry) error) error {
	registry, err := s.Host.Registry()
	if err != nil {
		return err
	}
	if registry == nil {
		return errNotSharing
	}
	return use(registry)
}

// share calls use if snapshots of that name are shared as they are made. A failure is only
// logged: the node works without the registry, and tells it later.
func (s *Service) share(ref snapshot.Ref, use func(*snapshot.Registry) error) {
	if s.Host.Sharing.Repository == "" || plan.CheckName(ref.Name) != nil || ref.IsPaused() {
		return
	}
	if err := s.withRegistry(use); err != nil {
		s.log.Warn("could not share a snapshot", "namespace", ref.Namespace, "name", ref.Name, "error", err)
	}
}

// shareSnapshots serves the operations on the snapshots and images of a sandbox's namespace. Each
// answers once the other nodes can see what it did.
func (s *Service) shareSnapshots(mux wire.Mux, box *sandbox.Sandbox, supervisor *wire.Client, permit func() error) {
	config := box.Manifest()
	publish := func(ctx context.Context, name string) {
		ref := config.SnapshotRef(name)
		s.share(ref, func(r *snapshot.Registry) error { return r.Publish(ctx, ref) })
	}
	fetch := func(ctx context.Context, name string) {
		ref := config.SnapshotRef(name)
		s.share(ref, func(r *snapshot.Registry) error {
			return r.Fetch(ctx, ref, func(*snapshot.Manifest) (plan.Quota, error) { return config.Plan.Storage.Quota, nil })
		})
	}
	handle(mux, control.Snapshot, permit, func(ctx context.Context, req control.SnapshotRequest) (control.SnapshotResponse, error) {
		ref, isTaken := config.SnapshotRef(req.Name), false
		s.share(ref, func(r *snapshot.Registry) (err error) {
			isTaken, err = r.Has(ctx, ref)
			return err
		})
		if isTaken {
			return control.SnapshotResponse{}, fmt.Errorf("%s %w", ref, snapshot.ErrExists)
		}
		fetch(ctx, req.Name) // which drops a copy of one that was removed elsewhere
		defer publish(ctx, req.Name)
		return control.Snapshot.Call(ctx, supervisor, req)
	})
	handle(mux, control.RemoveSnapshot, permit, func(ctx context.Context, name string) (wire.None, error) {
		ref, isShared := config.SnapshotRef(name), false
		s.share(ref, func(r *snapshot.Registry) (err error) {
			isShared, err = r.Withdraw(ctx, ref)
			return err
		})
		_, err := control.RemoveSnapshot.Call(ctx, supervisor, name)
		if isShared && wire.CodeOf(err) == wire.NotFound { // only other nodes had it
			err = nil
		}
		return wire.None{}, err
	})
	handle(mux, control.FindImage, permit, func(ctx context.Context, name string) (control.Image, error) {
		fetch(ctx, name)
		return control.FindImage.Call(ctx, supervisor, name)
	})
	handle(mux, control.SaveImage, permit, func(ctx context.Context, req control.SaveImageRequest) (control.Image, error) {
		defer publish(ctx, req.Name)
		return control.SaveImage.Call(ctx, supervisor, req)
	})
}

// handle serves an operation for as long as permit allows.
func handle[Request, Response any](mux wire.Mux, op wire.Op[Request, Response], permit func() error, do func(context.Context, Request) (Response, error)) {
	op.Handle(mux, func(ctx context.Context, req Request) (resp Response, err error) {
		if err := permit(); err != nil {
			return resp, err
		}
		return do(ctx, req)
	})
}
