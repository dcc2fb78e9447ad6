// Package isolation starts the machine in which a guest agent runs: a Cloud
// Hypervisor VM, a QEMU VM, or a set of namespaces on the host.
//
// Its caller has mount and pid namespaces of its own, and cleans up by ending.
package isolation

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/paddock-sandbox/paddock/internal/cgroup"
	"github.com/paddock-sandbox/paddock/internal/guestbin"
	"github.com/paddock-sandbox/paddock/internal/jail"
	"github.com/paddock-sandbox/paddock/internal/network"
	"github.com/paddock-sandbox/paddock/policy"
)

// Tools says where a host keeps what the isolations need. An empty path is
// looked for in the usual places.
type Tools struct {
	Kernel          string
	CloudHypervisor string
	// CacheDir holds what is derived from them.
	CacheDir string
}

// A Config describes one machine.
type Config struct {
	Tools
	Limits policy.Limits
	// Privileged adds the modules that a container engine needs to a guest's kernel.
	Privileged bool
	// Layers are the image's filesystems, lowest first.
	Layers []string
	// Dir is the sandbox's own directory. The machine's files go in it.
	Dir     string
	Network *network.Network
	// ID is the first of the user IDs that the machine may use.
	ID int
	// Group is for the VMM or the agent. Workload is for the workload, if the
	// host runs it.
	Group, Workload cgroup.Group
}

// A Machine is a running VMM or namespace sandbox.
type Machine struct {
	*jail.Process
	// Agent is the channel to the guest agent, which may still be booting.
	Agent io.ReadWriteCloser
	// Description names the isolation and what it runs on.
	Description string
}

// An isolation is one kind of machine.
type isolation interface {
	// check returns the path of the VMM, if there is one, or says what is lacking.
	check(Tools) (vmm string, err error)
	start(ctx context.Context, c Config, vmm string) (*Machine, error)
}

func lookUp(name policy.Isolation) (isolation, error) {
	switch name {
	case policy.CloudHypervisor:
		return cloudHypervisor{}, nil
	case policy.QEMU:
		return qemu{}, nil
	case policy.Namespace:
		return namespace{}, nil
	}
	return nil, fmt.Errorf("unknown isolation %q", name)
}

// Check says what an isolation lacks on this host, beyond what CheckHost does, and
// how to get that.
func Check(name policy.Isolation, tools Tools) error {
	i, err := lookUp(name)
	if err == nil {
		_, err = i.check(tools)
	}
	return err
}

// Probe makes both checks, and returns the version of what an isolation runs on.
func Probe(ctx context.Context, name policy.Isolation, tools Tools) (version string, err error) {
	i, err := lookUp(name)
	if err != nil {
		return "", err
	}
	if err := CheckHost(); err != nil {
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
	_, cgroupErr := cgroup.Version()
	_, mkfsErr := findMkfs()
	return errors.Join(needKernel(5, 14), cgroupErr, mkfsErr, guestbin.Check())
}

// Start starts a machine. If it fails, the caller must still empty the cgroups.
func Start(ctx context.Context, name policy.Isolation, config Config) (*Machine, error) {
	i, err := lookUp(name)
	if err != nil {
		return nil, err
	}
	vmm, err := i.check(config.Tools)
	if err != nil {
		return nil, fmt.Errorf("%s isolation cannot run here: %w", name, err)
	}
	return i.start(ctx, config, vmm)
}
