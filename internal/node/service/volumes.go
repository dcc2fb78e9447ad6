package service

import (
	"bufio"
	"context"
	"encoding/json"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// keysVolumes leaves out the volumes of jobs, which only the node's operator manages.
func (s RecordServer) keysVolumes(ctx context.Context, namespace string) ([]control.Volume, error) {
	served, err := s.scope()
	if err != nil || !served.covers(namespace) {
		return nil, err
	}
	volumes, err := s.Host.ListVolumes(ctx, namespace)
	return slices.DeleteFunc(volumes, func(v control.Volume) bool { return v.Owner == "" }), err
}

func (s RecordServer) listVolumes(ctx context.Context, namespace string, w *bufio.Writer) (wire.None, error) {
	volumes, err := s.keysVolumes(ctx, namespace)
	if err != nil {
		return wire.None{}, err
	}
	return wire.None{}, json.NewEncoder(w).Encode(volumes)
}

func (s RecordServer) removeVolume(ctx context.Context, v control.Volume) (wire.None, error) {
	volumes, err := s.keysVolumes(ctx, v.Namespace)
	if err != nil {
		return wire.None{}, err
	}
	if !slices.ContainsFunc(volumes, func(other control.Volume) bool { return other.Name == v.Name }) {
		return wire.None{}, wire.NotFound.Errorf("the node has no volume %.200q", v.Name)
	}
	return wire.None{}, s.Host.RemoveVolume(ctx, v)
}
