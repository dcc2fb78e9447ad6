package client

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
)

// A Volume is a named volume. A sandbox that asks for one makes it.
type Volume struct {
	control.Volume
	// Node is the ID of its node, on Nomad.
	Node string
}

// A VolumeStore is a backend whose volumes can be reached without a sandbox.
type VolumeStore interface {
	// Volumes returns a namespace's volumes: on Nomad those of API keys, which the record servers
	// list. If some cannot be read, it returns the others with the error.
	Volumes(ctx context.Context, namespace string) ([]Volume, error)
	// RemoveVolume deletes one of those. The error is [wire.Conflict] if it is in use.
	RemoveVolume(ctx context.Context, v Volume) error
}

// VolumeStore returns the backend's volumes, or nil if it has none.
func (c *Client) VolumeStore() VolumeStore {
	store, _ := c.backend.(VolumeStore)
	return store
}

var _ VolumeStore = (*cluster)(nil)

func (c *cluster) Volumes(ctx context.Context, namespace string) (all []Volume, err error) {
	byNode, err := listByNode[control.Volume](ctx, c, records.ListVolumes, namespace)
	for node, found := range byNode {
		for _, v := range found {
			all = append(all, Volume{v, node})
		}
	}
	return all, err
}

func (c *cluster) RemoveVolume(ctx context.Context, v Volume) error {
	return removeOnNode(ctx, c, v.Node, records.RemoveVolume, v.Volume)
}
