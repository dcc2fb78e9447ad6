package supervisor

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
)

// openStores takes the sandbox's volumes, and keeps its snapshot from being collected until
// this process ends: a reset needs it again, and so does the verifier after the tear-down.
func (s *supervisor) openStores(ctx context.Context) (err error) {
	if s.From != nil {
		if s.origin, err = s.Host.Snapshots().Use(ctx, *s.From); err != nil {
			return err
		}
	}
	for _, wanted := range s.Plan.Storage.Volumes {
		v, err := s.Host.Volumes().Acquire(ctx, s.Plan, wanted, s.ID, machine.FormatVolume)
		if err != nil {
			return err
		}
		s.undo = append(s.undo, v.Close)
		s.Disks = append(s.Disks, machine.Volume{File: v.Disk, Target: wanted.Path})
	}
	return nil
}
