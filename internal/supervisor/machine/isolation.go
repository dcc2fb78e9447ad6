package machine

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Config describes a sandbox's machines.
type Config struct {
	Host sandbox.Host
	Plan plan.Plan
	// Layers are the image's filesystems, lowest first.
	Layers []string
	// Volumes are the files of the plan's named volumes, at most [plan.MaxVolumes]. With the 17 layers
	// of the deepest snapshot, its own disk, the network, the agent's port and the balloon, a VM fills QEMU's 24 slots.
	Volumes []string
	// Mounts are given to the agent as further volumes, and count towards the same limit.
	Mounts []image.Mount
	// Kept, if set, is a disk whose files lie over those of the layers. There are no volumes then.
	Kept *keptdisk.Disk
	// Dir is the sandbox's own directory. The machine's files go in it.
	Dir     string
	Network *network.Network
	// ID is the first of the user IDs that the machine may use.
	ID int
	// Group is for the VMM or the agent. Workload is for the workload, if the
	// host runs it.
	Group, Workload cgroup.Group

	// Prepared, if set, is the first machine.
	Prepared *Prepared

	// BeforeVMM is called before each VMM starts, when any earlier one has gone.
	BeforeVMM func() error
	// Launched is called when a new VMM has answered, before it is given a guest, or
	// when the agent of a namespace sandbox has been started.
	Launched func(hasVMM bool) error
	// WhileHalted is given the work of pausing, saving or restoring a VM to run. The VMM
	// needs CPU time for that, and the guest is silent.
	WhileHalted func(work func() error) error
}

func (c Config) prepareRequest() agent.PrepareRequest {
	level, memory := c.Plan.Audit.Level, c.Plan.Limits.Memory
	return agent.PrepareRequest{
		// /dev/shm must fill up before memory does, of which a small guest's kernel takes half.
		SharedMemory: int64(memory-c.Plan.Isolation.MemoryOverhead(memory)) / 4, Privileged: c.Plan.Privileged,
		Layers: len(c.Layers), Kept: c.Kept != nil, Audit: level != plan.AuditOff, FullAudit: level == plan.AuditFull,
	}
}

// A Factory starts a sandbox's machines, one at a time.
type Factory struct {
	// Shape is nil unless they are [Saver]s.
	Shape Shape
	start func(ctx context.Context, saved string) (Machine, error)
}

// Start starts a machine with an empty disk or, unless saved is empty, a clone of the
// VM that was saved in that directory. If it fails, the caller must still empty the cgroups.
func (f *Factory) Start(ctx context.Context, saved string) (Machine, error) {
	if saved != "" {
		if err := f.Shape.checkFits(saved); err != nil {
			return nil, err
		}
	}
	return f.start(ctx, saved)
}

// Check says what an isolation lacks on this host, beyond what CheckHost does, and
// how to get that. It returns the path of the VMM, if the isolation has one.
func Check(name plan.Isolation, host sandbox.Host) (vmm string, err error) {
	switch name {
	case plan.CloudHypervisor:
		return findCloudHypervisor(host)
	case plan.QEMU:
		return findQEMU(host)
	case plan.Namespace:
		return "", checkNamespaces()
	}
	return "", fmt.Errorf("unknown isolation %q", name)
}

// Version returns the version of what an isolation runs on, if [CheckHost] and [Check] pass.
func Version(ctx context.Context, name plan.Isolation, host sandbox.Host) (version string, err error) {
	if err := errors.Join(CheckHost(), embedded.CheckExec(host.KernelCacheDir())); err != nil {
		return "", err
	}
	switch vmm, err := Check(name, host); {
	case err != nil:
		return "", err
	case vmm == "":
		return kernelRelease(), nil
	default:
		return programVersion(ctx, vmm)
	}
}

// CheckHost checks what every isolation needs.
func CheckHost() error {
	if os.Geteuid() != 0 {
		return errors.New("paddock needs root, to create cgroups, namespaces and eBPF programs; run it with sudo")
	}
	_, kernelErr := HostKernel()
	_, cgroupErr := cgroup.Version()
	if cgroupErr != nil {
		cgroupErr = fmt.Errorf("%w; boot with systemd.unified_cgroup_hierarchy=1, or mount cgroup2 at /sys/fs/cgroup", cgroupErr)
	}
	_, mkfsErr := findMkfs()
	return errors.Join(kernelErr, cgroupErr, mkfsErr)
}

// NewFactory prepares what all the machines of a sandbox have in common.
func NewFactory(ctx context.Context, c Config) (*Factory, error) {
	name := c.Plan.Isolation
	if n := len(c.Volumes); n > plan.MaxVolumes {
		return nil, fmt.Errorf("%d named volumes are too many: a sandbox can have %d", n, plan.MaxVolumes)
	}
	program, err := Check(name, c.Host)
	if err != nil {
		return nil, fmt.Errorf("%s isolation cannot run here: %w", name, err)
	}
	if err := c.copyKeptDisk(ctx); err != nil {
		return nil, err
	}
	if name == plan.Namespace {
		return newNamespaceFactory(c)
	}
	version, err := remember(c.Host.KernelCacheDir(), "version", program, func() (string, error) { return programVersion(ctx, program) })
	if err != nil {
		return nil, err
	}
	if name == plan.QEMU {
		return newQEMUFactory(c, program, version)
	}
	return newVMFactory(c, launchCloudHypervisor, program, "Cloud Hypervisor "+version, "virtio_pci", "vmw_vsock_virtio_transport")
}
