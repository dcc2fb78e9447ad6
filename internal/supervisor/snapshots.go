package supervisor

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// serveSnapshots lets callers manage the snapshots of the sandbox's own namespace.
func (s *supervisor) serveSnapshots(mux wire.Mux) {
	control.ListSnapshots.Handle(mux, func(context.Context, wire.None) ([]control.SnapshotSummary, error) {
		return s.Host.ListSnapshots(s.Plan.Storage.Namespace)
	})
	control.RemoveSnapshot.Handle(mux, func(ctx context.Context, name string) (wire.None, error) {
		return wire.None{}, s.Host.Snapshots().Remove(ctx, s.SnapshotRef(name))
	})
}
