package node

import (
	"context"
	"errors"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// withBuiltImage returns the request with a snapshot in place of its image, if that is a
// built one. As under Docker, a built image comes before a registry's of the same name.
func (n Node) withBuiltImage(ctx context.Context, req policy.Request) (policy.Request, error) {
	name, err := plan.ImageSnapshot(req.Spec.Image)
	if err != nil || req.Spec.Snapshot != "" || req.Spec.KeptDisk != "" {
		return req, nil //nolint:nilerr // the policy says what is wrong with a reference
	}
	snap, err := n.openBuiltImage(ctx, req, name)
	if errors.Is(err, snapshot.ErrNotFound) {
		if !plan.IsBuilt(req.Spec.Image) {
			return req, nil
		}
		return req, wire.NotFound.Errorf("the namespace %q has no image %s on this node: make it with `paddock build`", req.StorageNamespace(), plan.BuiltImage(name))
	}
	if err != nil {
		return req, err
	}
	snap.Close()
	req.Spec.Image, req.Spec.Snapshot = "", name
	return req, nil
}

// openBuiltImage finds nothing for the caller of a server, whose builds have names of their
// own. Nor can a job's build take the place of an image that the operator asks for by a bare name.
func (n Node) openBuiltImage(ctx context.Context, req policy.Request, name string) (*snapshot.Snapshot, error) {
	if req.ForeignImage || plan.CheckName(req.StorageNamespace()) != nil {
		return nil, snapshot.ErrNotFound
	}
	snap, err := n.Host.Snapshots().Open(ctx, snapshot.Ref{Namespace: req.StorageNamespace(), Name: name})
	if err == nil && req.Operator && !snap.Plan.Egress.Operator && !plan.IsBuilt(req.Spec.Image) {
		snap.Close()
		return nil, snapshot.ErrNotFound
	}
	return snap, err
}
