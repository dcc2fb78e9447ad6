package sandbox

import (
	"context"
	"errors"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/volume"
)

// ListVolumes returns the named volumes of a namespace.
func (h Host) ListVolumes(ctx context.Context, namespace string) (volumes []control.Volume, err error) {
	stored, err := h.Volumes().List(ctx)
	for _, info := range stored {
		if info.Namespace != namespace {
			continue
		}
		v := control.Volume{Namespace: namespace, Name: info.Name, CreatedAt: info.CreatedAt}
		if info.Owner != nil {
			v.Owner = *info.Owner
		}
		volumes = append(volumes, v)
	}
	return volumes, err
}

// RemoveVolume deletes one. The error is [wire.NotFound] if there is none, and [wire.Conflict] if it is in use.
func (h Host) RemoveVolume(ctx context.Context, v control.Volume) error {
	err := h.Volumes().Remove(ctx, v.Namespace, v.Name)
	switch {
	case errors.Is(err, volume.ErrNotFound):
		return wire.NotFound.Wrap(err)
	case errors.Is(err, volume.ErrInUse):
		return wire.Conflict.Wrap(err)
	}
	return err
}
