package supervisor

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/isolation"
)

// openStores keeps the sandbox's snapshot from being collected, since a reset needs it
// again, and takes its volumes.
func (s *supervisor) openStores(ctx context.Context) error {
	if s.From != nil {
		snap, err := s.Host.Snapshots().Use(ctx, *s.From)
		if err != nil {
			return err
		}
		s.undo = append(s.undo, snap.Close)
	}
	for _, wanted := range s.Plan.Storage.Volumes {
		v, err := s.Host.Volumes().Acquire(ctx, s.Plan, wanted, s.ID, isolation.FormatVolume)
		if err != nil {
			return err
		}
		s.undo = append(s.undo, v.Close)
		s.Disks = append(s.Disks, isolation.Volume{File: v.Disk, Target: wanted.Path})
	}
	return nil
}
