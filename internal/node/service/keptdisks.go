package service

import (
	"context"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func (s RecordServer) listDisks(_ context.Context, namespace string) ([]control.KeptDisk, error) {
	served, err := s.scope()
	if err != nil {
		return nil, err
	}
	disks, _ := s.Host.KeptDisks().List(namespace) // `paddock doctor` reports those that cannot be read
	disks = slices.DeleteFunc(disks, func(d control.KeptDisk) bool { return !served.covers(d.Namespace) })
	return disks[:min(len(disks), records.MaxDisks)], nil
}

func (s RecordServer) removeDisk(ctx context.Context, ref records.DiskRef) (wire.None, error) {
	served, err := s.scope()
	if err != nil {
		return wire.None{}, err
	}
	if !served.covers(ref.Namespace) {
		return wire.None{}, wire.NotFound.Errorf("namespace %q has no kept disk %.64q on this node", served.own, ref.Name)
	}
	return wire.None{}, s.Host.RemoveKeptDisk(ctx, ref.Namespace, ref.Name)
}
