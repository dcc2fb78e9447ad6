package node

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// prepareBase pulls the plan's image or leases its snapshot, and notes which in config.
func prepareBase(ctx context.Context, host sandbox.Host, config *sandbox.Config, o Options) (cleanUp func(), err error) {
	p := config.Plan
	if p.Storage.Snapshot == "" {
		images, err := host.Images()
		if err != nil {
			return nil, err
		}
		images.Anonymous = p.AnonymousPull
		config.From, config.Restore = nil, ""
		config.Image, err = images.Pull(ctx, p.Image, o.progress)
		return func() {}, err
	}

	snap, err := host.Snapshots().Open(ctx, config.SnapshotRef(p.Storage.Snapshot))
	if err != nil {
		return nil, err
	}
	memory := snap.HasMemory() && !p.Storage.DiskOnly
	if err := checkFit(snap, p, memory); err != nil {
		snap.Close()
		return nil, err
	}
	startFrom(config, snap, memory)
	return snap.Close, nil
}

// checkFit refuses what plainly cannot work. The supervisor compares the machines in full.
func checkFit(snap *snapshot.Snapshot, p plan.Plan, memory bool) error {
	const hint = "to start from its files alone, add --disk-only, or snapshot_disk_only = true in a job"
	switch {
	case p.Image != snap.Plan.Image:
		return fmt.Errorf("%s was made from the image %q, and the policy has judged %q", snap.Ref, snap.Plan.Image, p.Image)
	case !memory && snap.Disk == nil:
		return fmt.Errorf("%s holds a machine, and no files that could be used without it", snap.Ref)
	case memory && p.Isolation != snap.Plan.Isolation:
		return fmt.Errorf("%s holds the memory of a %s VM, which %s isolation cannot restore; %s", snap.Ref, snap.Plan.Isolation, p.Isolation, hint)
	case memory && p.Storage.Volumes != nil:
		return fmt.Errorf("%s holds the memory of a VM, to which volumes cannot be added; %s", snap.Ref, hint)
	}
	return nil
}

func startFrom(config *sandbox.Config, snap *snapshot.Snapshot, memory bool) {
	config.From = snap.Origin(memory)
	if memory {
		config.Image, config.Restore = snap.Image, snap.MachineDir()
	} else {
		config.Image, config.Restore = *snap.Disk, ""
	}
}
