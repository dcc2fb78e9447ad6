package client

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy"
)

// parallelForks is how many forks start at a time.
const parallelForks = 8

// Like returns the spec of a sandbox with the limits, hosts and credentials of box, for Fork.
func (f *Fleet) Like(ctx context.Context, box Sandbox) (Spec, error) {
	description, err := f.Describe(ctx, box)
	return Spec{Request: policy.RequestFor(description.Plan)}, err
}

// Fork saves a sandbox once, and starts each spec from that moment, on the same node and
// in the same namespace. A spec gets the image, the environment and, if it leaves them out,
// the limits of the original, but only the hosts and credentials that it asks for: see Like.
//
// Under a VM the original's processes go on in each fork, unless all the specs have
// SnapshotDiskOnly. If one fork fails to start, none is left.
func Fork(ctx context.Context, f *Fleet, box Sandbox, specs ...Spec) ([]Sandbox, error) {
	wantsMemory := slices.ContainsFunc(specs, func(s Spec) bool { return !s.Spec.SnapshotDiskOnly })
	point, err := Call(ctx, f, box, control.Snapshot, control.SnapshotRequest{Name: snapshot.NewForkName(), DiskOnly: !wantsMemory})
	if err != nil {
		return nil, fmt.Errorf("fork %s: %w", box.Name, err)
	}
	// Each fork holds on to it, and nothing else can name it. Failing this, it ages out.
	defer func() { _ = f.RemoveSnapshot(context.WithoutCancel(ctx), box, point.Name) }()

	forks := make([]Sandbox, len(specs))
	g, groupCtx := errgroup.WithContext(ctx)
	g.SetLimit(parallelForks)
	for i, spec := range specs {
		spec.Node, spec.Namespace, spec.Spec.Snapshot, spec.Spec.Workspace = box.Node, box.Namespace, point.Name, nil
		spec.NodePool = box.NodePool
		spec.Labels = maps.Collect(maps.All(spec.Labels))
		spec.Labels[LabelForkOf] = box.ID
		g.Go(func() (err error) {
			if err = groupCtx.Err(); err == nil {
				forks[i], err = f.Start(groupCtx, spec)
			}
			return err
		})
	}
	if err = g.Wait(); err == nil {
		return forks, nil
	}
	for _, fork := range forks {
		if fork.ID != "" {
			err = errors.Join(err, f.Remove(context.WithoutCancel(ctx), fork))
		}
	}
	return nil, fmt.Errorf("fork %s: %w", box.Name, err)
}

// LabelForkOf holds the ID of the sandbox that a fork was made of.
const LabelForkOf = "paddock.fork_of"

// Snapshots lists the snapshots that a sandbox's namespace has on its node.
func (f *Fleet) Snapshots(ctx context.Context, through Sandbox) ([]control.SnapshotSummary, error) {
	return Call(ctx, f, through, control.ListSnapshots, wire.None{})
}

// RemoveSnapshot removes one of those that Snapshots lists.
func (f *Fleet) RemoveSnapshot(ctx context.Context, through Sandbox, name string) error {
	_, err := Call(ctx, f, through, control.RemoveSnapshot, name)
	return err
}
