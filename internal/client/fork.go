package client

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// LabelForkOf holds the ID of the sandbox that a fork was made of.
	LabelForkOf = "paddock.fork_of"
	// parallelForks is how many forks start at a time.
	parallelForks = 8
)

// ForkPoint saves the sandbox under a name that nobody can guess, for forks to start from.
// Call remove once they have started. They keep what they need, and a fork point that
// cannot be removed ages out.
func (s *Sandbox) ForkPoint(ctx context.Context, diskOnly bool) (name string, remove func(), err error) {
	name = plan.ForkPrefix + NewName()[:16]
	if _, err := s.Snapshot(ctx, control.SnapshotRequest{Name: name, DiskOnly: diskOnly}); err != nil {
		return "", nil, err
	}
	return name, func() { _ = s.RemoveSnapshot(context.WithoutCancel(ctx), name) }, nil
}

// Fork saves the sandbox once, and starts each spec from that moment, on the same node and
// in the same namespace. A spec gets the image, the environment and, if it leaves them out,
// the limits of the original, but only the hosts and credentials that it asks for: see [policy.RequestFor].
//
// Under a VM the original's processes go on in each fork, unless all the specs have
// SnapshotDiskOnly. If one fork fails to start, none is left.
func (s *Sandbox) Fork(ctx context.Context, specs ...Spec) ([]*Sandbox, error) {
	wantsMemory := slices.ContainsFunc(specs, func(spec Spec) bool { return !spec.Spec.SnapshotDiskOnly })
	point, removePoint, err := s.ForkPoint(ctx, !wantsMemory)
	if err != nil {
		return nil, fmt.Errorf("fork %s: %w", s.Name, err)
	}
	defer removePoint()

	forks := make([]*Sandbox, len(specs))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(parallelForks)
	for i, spec := range specs {
		spec.Node, spec.NodePool, spec.Namespace = s.Node, s.NodePool, s.Namespace
		spec.Spec.Snapshot, spec.Spec.Workspace = point, nil
		spec.Labels = maps.Collect(maps.All(spec.Labels))
		spec.Labels[LabelForkOf] = s.ID
		group.Go(func() (err error) {
			if err := groupCtx.Err(); err != nil {
				return err
			}
			forks[i], err = s.client.Start(groupCtx, spec)
			return err
		})
	}
	err = group.Wait()
	if err == nil {
		return forks, nil
	}
	for _, fork := range forks {
		if fork != nil {
			err = errors.Join(err, fork.Remove(context.WithoutCancel(ctx)))
		}
	}
	return nil, fmt.Errorf("fork %s: %w", s.Name, err)
}
