package node

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// arrivalPatience is how long a moving sandbox waits for a registry that fails. Its job may have no restarts.
	arrivalPatience = 10 * time.Minute
	arrivalRetry    = 2 * time.Second
)

// fetchShared brings the snapshot or the built: image that a request names up to date with the
// cluster's registry. It downloads nothing for a request that the policy refuses.
func (n Node) fetchShared(ctx context.Context, rules *policy.Policy, req policy.Request) error {
	if name, err := plan.ImageSnapshot(req.Spec.Image); err == nil && req.Spec.Snapshot == "" && plan.IsBuilt(req.Spec.Image) && !req.ForeignImage {
		req.Spec.Image, req.Spec.Snapshot = "", name
	}
	ref := snapshot.Ref{Namespace: req.StorageNamespace(), Name: req.Spec.Snapshot}
	if plan.CheckName(ref.Name) != nil || ref.IsPaused() {
		return nil
	}
	registry, err := n.Host.Registry()
	if registry == nil {
		return err
	}
	return registry.Fetch(ctx, ref, func(m *snapshot.Manifest) (plan.Quota, error) {
		req, err := req.WithSnapshotDefaults(m.Plan, m.HasMemory() && !req.Spec.SnapshotDiskOnly)
		if err != nil {
			return plan.Quota{}, err
		}
		p, err := rules.Decide(req)
		return p.Storage.Quota, err
	})
}

// CheckArrival returns a namespace's quota, unless this node would refuse a job's sandbox that has a plan.
func (n Node) CheckArrival(p plan.Plan, job string) (plan.Quota, error) {
	rules, err := n.Policy()
	if err != nil {
		return plan.Quota{}, err
	}
	req := policy.RequestFor(p)
	req.Job, req.Spec = job, req.Spec.WithDefaultIdleCommand()
	req, err = req.WithSnapshotDefaults(p, false)
	if err != nil {
		return plan.Quota{}, err
	}
	here, err := rules.Decide(req)
	if err != nil {
		return plan.Quota{}, err
	}
	if here.Storage.Quota.Snapshots == 0 {
		return plan.Quota{}, wire.Denied.Errorf("the profile's storage.max_snapshots is 0")
	}
	return here.Storage.Quota, errors.Join(CheckIsolation(n.Host, here.Isolation), n.Host.KeptDisks().CheckRoom(here.Storage))
}

// Arrive fetches the snapshot of a task's sandbox, if that is moving here, and returns its move. The
// request that it returns no longer needs what the task first started from, which may be gone.
func (n Node) Arrive(ctx context.Context, req policy.Request, name string) (policy.Request, *snapshot.Move, error) {
	store, ref := n.Host.Snapshots(), snapshot.Ref{Namespace: req.StorageNamespace(), Name: name}
	if !store.IsExpected(ref) || req.Spec.Snapshot == name {
		return req, nil, nil
	}
	registry, err := n.Host.Registry()
	if registry == nil {
		return req, nil, err
	}
	admit := func(m *snapshot.Manifest) (plan.Quota, error) { return n.CheckArrival(m.Plan, req.Job) }
	err = registry.Fetch(ctx, ref, admit)
	for began := time.Now(); errors.Is(err, snapshot.ErrRegistry) && ctx.Err() == nil && time.Since(began) < arrivalPatience; {
		time.Sleep(arrivalRetry)
		err = registry.Fetch(ctx, ref, admit)
	}
	if err != nil {
		return req, nil, fmt.Errorf("the task's sandbox is moving here: %w", err)
	}
	snap, err := store.Open(ctx, ref)
	if errors.Is(err, snapshot.ErrNotFound) {
		return req, nil, registry.CheckNotLost(ctx, ref)
	}
	if err != nil {
		return req, nil, err
	}
	defer snap.Close()
	if snap.Plan.Storage.Snapshot != "" {
		req.Spec.Image, req.Spec.Snapshot = "", name
	}
	if snap.Move != nil && snap.Move.Env != nil {
		env := maps.Clone(snap.Move.Env)
		maps.Copy(env, req.Env)
		req.Env = env
	}
	return req, snap.Move, nil
}

// prepareArrival is prepareBase for a sandbox that has moved here. It takes the memory if that fits.
func (n Node) prepareArrival(ctx context.Context, config *sandbox.Config, o Options) (cleanUp func(), err error) {
	snap, err := n.Host.Snapshots().Open(ctx, config.SnapshotRef(config.MoveName))
	if err != nil {
		return nil, err
	}
	if err := errors.Join(checkFit(snap, config.Plan, false), n.keepHolds(config.Move.Holds)); err != nil {
		snap.Close()
		return nil, err
	}
	memory := snap.HasMemory()
	if memory {
		fit := machine.Config{Host: n.Host, Plan: config.Plan, Layers: snap.Image.Layers, Mounts: snap.Image.Mounts}
		if err := errors.Join(checkFit(snap, config.Plan, true), machine.CheckRestore(ctx, fit, snap.MachineDir())); err != nil {
			o.say("Moving with its files alone: %v", err)
			memory = false
		}
	}
	startFrom(config, snap, memory)
	if snap.Payer.Task != config.Payer.Task { // a fork's is its original's
		config.Payer = snap.Payer
	}

	config.Labels = maps.Collect(maps.All(config.Labels))
	config.Labels[control.LabelMovedFrom], config.Labels[control.LabelMovedFromAlloc] = config.Move.Sandbox, config.Move.Alloc
	config.Labels[control.LabelMovedWith] = control.MovedWithFiles
	if memory {
		config.Labels[control.LabelMovedWith] = control.MovedWithMemory
	}
	return snap.Close, nil
}

// keepHolds stores those that the node has not heard of, as when it joined the cluster after them.
func (n Node) keepHolds(holds []control.Hold) error {
	for _, h := range holds {
		if err := n.Host.Holds().Add(h); err != nil && !errors.Is(err, wire.Denied) { // which says that it has been released
			return err
		}
	}
	return nil
}
