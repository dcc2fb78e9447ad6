// Package node takes a request to a running sandbox, by way of its image, its snapshot
// and its set-up. It is what `paddock run`, the driver, batches and servers share.
package node

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Decide is like [policy.Policy.Decide], but first completes a request that names a
// snapshot with the image and the settings that made it.
func Decide(ctx context.Context, host sandbox.Host, rules *policy.Policy, req policy.Request) (plan.Plan, error) {
	name := strings.TrimSpace(req.Spec.Snapshot)
	if plan.CheckSnapshotName(name) != nil {
		return rules.Decide(req) // which refuses it, if there is one
	}
	snap, err := host.Snapshots().Open(ctx, snapshot.Ref{Namespace: req.StorageNamespace(), Name: name})
	if err != nil {
		return plan.Plan{}, err
	}
	defer snap.Close()
	if req, err = req.WithSnapshotDefaults(snap.Plan, snap.HasMemory() && !req.Spec.SnapshotDiskOnly); err != nil {
		return plan.Plan{}, err
	}
	return rules.Decide(req)
}

// Options say where the news of a launch goes. All are optional.
type Options struct {
	// Progress follows a pull, as for [image.Store.Pull]. Without it, the use of a cached
	// image during an outage is still reported, on SetupOutput or else standard error.
	Progress func(image.Progress)
	// Say is given a line about each other step that may take long.
	Say func(string)
	// SetupOutput receives the standard output and error of a set-up command.
	SetupOutput *os.File
	// SetupRecord returns the directory for a set-up's record, if one has to run. The
	// default is SetupRecordDir, in the sandbox's own record if that is kept.
	SetupRecord func(id string) (string, error)
}

func (o Options) say(format string, args ...any) {
	if o.Say != nil {
		o.Say(fmt.Sprintf(format, args...))
	}
}

func (o Options) progress(p image.Progress) {
	if o.Progress != nil {
		o.Progress(p)
	} else if p.Stage == image.Offline {
		fmt.Fprintln(cmp.Or(o.SetupOutput, os.Stderr), "paddock:", p)
	}
}

// Start prepares a sandbox and starts it.
func Start(ctx context.Context, host sandbox.Host, config sandbox.Config, stdio sandbox.Stdio, o Options) (*sandbox.Sandbox, error) {
	release, err := Prepare(ctx, host, &config, o)
	if err != nil {
		return nil, err
	}
	defer release()
	return host.Start(ctx, config, stdio)
}

// Prepare fills in what a sandbox starts from: it pulls the plan's image or finds its
// snapshot, and runs its set-up unless the node has the result. Until release is called,
// any number of sandboxes can be started from config.
func Prepare(ctx context.Context, host sandbox.Host, config *sandbox.Config, o Options) (release func(), err error) {
	if release, err = prepareBase(ctx, host, config, o); err != nil || config.Plan.Storage.Setup == nil {
		return release, err
	}
	defer release()
	snap, err := setUp(ctx, host, *config, o)
	if err != nil {
		return nil, err
	}
	startFrom(config, snap, snap.HasMemory())
	return snap.Close, nil
}

func prepareBase(ctx context.Context, host sandbox.Host, config *sandbox.Config, o Options) (release func(), err error) {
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
