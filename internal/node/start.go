package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Options connect a start to its caller. All are optional.
type Options struct {
	// Digest is what the plan's image or snapshot must be. An image is pulled by it where the
	// policy permits that, and any other that has changed gives a [*MovedError].
	Digest string
	// MountDigests are the same for the plan's image mounts, in their order.
	MountDigests []string
	// Progress follows a pull, as for [image.Store.Pull]. Without it, the use of a cached
	// image during an outage is still reported, on SetupOutput or else standard error.
	Progress func(image.Progress)
	// Say is given a line about each other step that may take long.
	Say func(string)
	// SetupOutput receives the standard output and error of a set-up command.
	SetupOutput *os.File
	// SetupRecord returns the directory for a set-up's record, if one has to run. The
	// default is [sandbox.SetupRecordDir], in the task's own record if that is kept.
	SetupRecord func(id string) (string, error)
	// BeforeSpawn is called once the image and the set-up are ready, and returns the
	// workload's standard streams. What it changes in the config, a set-up never sees.
	BeforeSpawn func(*sandbox.Config) (sandbox.Stdio, error)
}

// A MovedError says that a name no longer stands for [Options.Digest].
type MovedError struct{ Name, Was, Is string }

func (e *MovedError) Error() string {
	return fmt.Sprintf("%s was %s, and is now %s", e.Name, e.Was, e.Is)
}

func checkDigest(name, want, digest string) error {
	if want != "" && want != digest {
		return &MovedError{name, want, digest}
	}
	return nil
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

// Start starts a sandbox whose config has a plan from [Node.Decide]. It takes a place in the
// quota, pulls the image or finds the snapshot, runs the set-up unless the node has its
// result, and assigns a spare or a new supervisor. It returns as [sandbox.Host.Spawn] does, so the command
// of a detached sandbox is still held.
func (n Node) Start(ctx context.Context, config sandbox.Config, o Options) (*sandbox.Sandbox, error) {
	unreserve, err := n.Reserve(config)
	if err != nil {
		return nil, err
	}
	defer unreserve()
	// A namespace that is out of room must still be able to collect its work.
	if config.Role == sandbox.Task && config.Plan.Storage.KeptDisk == "" {
		if err := n.Host.KeptDisks().CheckRoom(config.Plan.Storage); err != nil {
			return nil, err
		}
	}
	if n.Forbidden != nil {
		config.Forbidden = slices.Concat(config.Forbidden, n.Forbidden())
	}

	config.Payer.Namespace = cmp.Or(config.Payer.Namespace, config.Plan.Storage.Namespace)
	config.Payer.Task = cmp.Or(config.Payer.Task, config.ID)

	if err := config.ReadUserIgnore(ctx); err != nil {
		return nil, err
	}
	closeBase, err := n.prepareBase(ctx, &config, o)
	if err != nil {
		return nil, err
	}
	defer closeBase()
	if err := n.Host.CheckHolds(config); err != nil { // now that a fork has its original's payer
		return nil, err
	}
	config.Image.Mounts, err = n.prepareMounts(ctx, config, o)
	if err != nil {
		return nil, err
	}
	if config.Plan.Storage.Setup != nil && config.Move == nil {
		snap, err := ensureSetupSnapshot(ctx, n.Host, config, o)
		if err != nil {
			return nil, err
		}
		defer snap.Close()
		startFrom(&config, snap, snap.HasMemory())
	}

	releaseLayer := addWorkspaceLayer(ctx, n.Host, &config, o)
	defer releaseLayer()

	if n.Permission != nil { // the policy may have changed during the pull or the set-up
		config.Permission = n.Permission(config)
	}
	var stdio sandbox.Stdio
	if o.BeforeSpawn != nil {
		stdio, err = o.BeforeSpawn(&config)
		if err != nil {
			return nil, err
		}
	}
	if config.Lifetime == sandbox.Detached {
		// If the caller goes now, its successor finds the sandbox, or the release window ends it.
		ctx = context.WithoutCancel(ctx)
	}
	return n.Host.SpawnFrom(ctx, n.Spares, config, stdio)
}

// prepareBase pulls the plan's image or opens its snapshot, and notes which in config.
// The snapshot is locked against removal until cleanUp is called.
func (n Node) prepareBase(ctx context.Context, config *sandbox.Config, o Options) (cleanUp func(), err error) {
	p := config.Plan
	if config.Move != nil {
		return n.prepareArrival(ctx, config, o)
	}
	if p.Storage.KeptDisk != "" {
		return prepareKeptDisk(n.Host, config)
	}
	if p.Storage.Snapshot == "" {
		config.From, config.Restore, config.Pristine = nil, "", nil
		config.Image, err = n.pull(ctx, p, o)
		return func() {}, err
	}

	snap, err := n.Host.Snapshots().Open(ctx, config.SnapshotRef(p.Storage.Snapshot))
	if err != nil {
		return nil, err
	}
	memory := snap.HasMemory() && !p.Storage.DiskOnly
	if err := errors.Join(checkFit(snap, p, memory), checkDigest(p.Storage.Snapshot, o.Digest, snap.Digest)); err != nil {
		snap.Close()
		return nil, err
	}
	startFrom(config, snap, memory)
	if plan.ContinuesTask(snap.Name) {
		config.Payer = cmp.Or(snap.Payer, config.Payer) // an earlier release saved none
	}
	return snap.Close, nil
}

func (n Node) pull(ctx context.Context, p plan.Plan, o Options) (image.Image, error) {
	images, err := n.Host.Images()
	if err != nil {
		return image.Image{}, err
	}
	images.Anonymous = p.AnonymousPull
	return n.pullAt(ctx, images, p, p.Image, o.Digest, o)
}

// pullAt pulls one of a plan's images, which must have the digest if there is one.
func (n Node) pullAt(ctx context.Context, images *image.Store, p plan.Plan, name, digest string, o Options) (image.Image, error) {
	ref := name
	if digest != "" {
		rules, err := n.Policy()
		if err != nil {
			return image.Image{}, err
		}
		ref = rules.ImageAt(p, name, digest)
	}
	pulled, err := images.Pull(ctx, ref, o.progress)
	if err != nil {
		return image.Image{}, err
	}
	return pulled, checkDigest(name, digest, pulled.Digest)
}

// prepareMounts pulls the plan's image mounts. One that came with a snapshot stays as it was
// then, as the snapshot's own image does.
func (n Node) prepareMounts(ctx context.Context, config sandbox.Config, o Options) (mounts []image.Mount, err error) {
	for place, wanted := range config.Plan.Storage.ImageMounts {
		if i := slices.IndexFunc(config.Image.Mounts, func(m image.Mount) bool { return isSameMount(wanted, m) }); i >= 0 {
			mounts = append(mounts, config.Image.Mounts[i])
			continue
		}
		images, err := n.Host.Images()
		if err != nil {
			return nil, err
		}
		images.Anonymous, images.Flat = wanted.AnonymousPull, true
		var digest string
		if place < len(o.MountDigests) {
			digest = o.MountDigests[place]
		}
		pulled, err := n.pullAt(ctx, images, config.Plan, wanted.Image, digest, o)
		if err != nil {
			return nil, fmt.Errorf("the image to mount at %s: %w", wanted.Path, err)
		}
		mounts = append(mounts, image.Mount{Path: wanted.Path, Ref: wanted.Image, Digest: pulled.Digest, File: pulled.Layers[0]})
	}
	return mounts, nil
}

func isSameMount(wanted plan.ImageMount, m image.Mount) bool {
	return m.Path == wanted.Path && m.Ref == wanted.Image
}

// prepareKeptDisk is prepareBase for a plan that names a kept disk.
func prepareKeptDisk(host sandbox.Host, config *sandbox.Config) (cleanUp func(), err error) {
	p := config.Plan
	disk, err := host.KeptDisks().Open(p.Storage.Namespace, p.Storage.KeptDisk)
	if err != nil {
		return nil, err
	}
	// The host never mounts what a VM wrote, and only the host knows the owners of what it wrote itself.
	if wrote := disk.Plan.Isolation; (wrote == plan.Namespace) != (p.Isolation == plan.Namespace) {
		disk.Close()
		return nil, wire.Invalid.Errorf("the kept disk %s was written under %s isolation, and cannot be read under %s isolation", disk.Name, wrote, p.Isolation)
	}
	config.Image, config.Kept = disk.Image, &disk.Contents
	return disk.Close, nil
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
	case memory && p.Storage.NamedVolumes != nil:
		return fmt.Errorf("%s holds the memory of a VM, to which volumes cannot be added; %s", snap.Ref, hint)
	case memory && !slices.EqualFunc(p.Storage.ImageMounts, snap.Image.Mounts, isSameMount):
		return fmt.Errorf("%s holds the memory of a VM, whose image mounts cannot be changed; %s", snap.Ref, hint)
	}
	return nil
}

func startFrom(config *sandbox.Config, snap *snapshot.Snapshot, memory bool) {
	config.From, config.Pristine = snap.Origin(memory), snap.PristineFor(memory)
	if memory {
		config.Image, config.Restore, config.RestoredInputs = snap.Image, snap.MachineDir(), snap.Inputs
	} else {
		config.Image, config.Restore, config.RestoredInputs = *snap.Disk, "", nil
	}
	if plan.ContinuesTask(snap.Name) { // whose files have the inputs too
		config.RestoredInputs = snap.Inputs
	}
}
