// Package machine starts the machine in which a guest agent runs: a Cloud
// Hypervisor VM, a QEMU VM, or a set of namespaces on the host.
//
// Its caller has mount and pid namespaces of its own, and cleans up by ending.
package machine

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/embedded"
	"github.com/paddock-sandbox/paddock/internal/supervisor/network"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Tools says where a host keeps what the isolations need.
type Tools = sandbox.Tools

// A Config describes one machine.
type Config struct {
	Tools
	Limits plan.Limits
	// Privileged adds the modules that a container engine needs to a guest's kernel.
	Privileged bool
	// Layers are the image's filesystems, lowest first.
	Layers []string
	// Volumes are further disks, at most [plan.MaxVolumes]. With the 17 layers of the deepest
	// snapshot, its own disk, the network and the agent's port, a VM fills 23 of QEMU's 24 slots.
	Volumes []Volume
	// Traits are what else must be the same in a VM that is saved and one that is restored.
	Traits Shape
	// Dir is the sandbox's own directory. The machine's files go in it.
	Dir     string
	Network *network.Network
	// ID is the first of the user IDs that the machine may use.
	ID int
	// Group is for the VMM or the agent. Workload is for the workload, if the
	// host runs it.
	Group, Workload cgroup.Group
	// Launched is called when a new VMM has answered, before it is given a saved guest,
	// or when the agent of a namespace sandbox has been started.
	Launched func() error
}

// A Volume is a file with an ext4 filesystem, for the workload to see at Target.
type Volume = sandbox.Disk

// A Blueprint starts machines of one kind, one at a time.
type Blueprint struct {
	// Shape is nil unless they are VMs.
	Shape Shape
	// Kernel is the path of what they boot, if they are VMs.
	Kernel string
	start  func(ctx context.Context, saved string) (*Machine, error)
}

// Start starts a machine with an empty disk or, unless saved is empty, a clone of the
// VM that was saved in that directory. If it fails, the caller must still empty the cgroups.
func (b *Blueprint) Start(ctx context.Context, saved string) (*Machine, error) {
	if saved != "" {
		if err := b.Shape.admit(saved); err != nil {
			return nil, err
		}
	}
	return b.start(ctx, saved)
}

// An isolation is one kind of machine.
type isolation interface {
	// check returns the path of the VMM, if there is one, or says what is lacking.
	check(Tools) (vmm string, err error)
	design(ctx context.Context, c Config, vmm string) (*Blueprint, error)
}

func lookUp(name plan.Isolation) (isolation, error) {
	switch name {
	case plan.CloudHypervisor:
		return cloudHypervisor{}, nil
	case plan.QEMU:
		return qemu{}, nil
	case plan.Namespace:
		return namespace{}, nil
	}
	return nil, fmt.Errorf("unknown isolation %q", name)
}

// Check says what an isolation lacks on this host, beyond what CheckHost does, and
// how to get that.
func Check(name plan.Isolation, tools Tools) error {
	i, err := lookUp(name)
	if err == nil {
		_, err = i.check(tools)
	}
	return err
}

// Probe makes both checks, and returns the version of what an isolation runs on.
func Probe(ctx context.Context, name plan.Isolation, tools Tools) (version string, err error) {
	i, err := lookUp(name)
	if err != nil {
		return "", err
	}
	if err := errors.Join(CheckHost(), CheckExec(tools.CacheDir)); err != nil {
		return "", err
	}
	switch vmm, err := i.check(tools); {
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
	return errors.Join(kernelErr, cgroupErr, mkfsErr, embedded.Check())
}

// Design prepares what all the machines of a sandbox have in common.
func Design(ctx context.Context, name plan.Isolation, config Config) (*Blueprint, error) {
	if n := len(config.Volumes); n > plan.MaxVolumes {
		return nil, fmt.Errorf("%d named volumes are too many: a sandbox can have %d", n, plan.MaxVolumes)
	}
	i, err := lookUp(name)
	if err != nil {
		return nil, err
	}
	vmm, err := i.check(config.Tools)
	if err != nil {
		return nil, fmt.Errorf("%s isolation cannot run here: %w", name, err)
	}
	return i.design(ctx, config, vmm)
}
