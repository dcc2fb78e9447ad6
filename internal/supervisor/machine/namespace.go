package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/supervisor/embedded"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// namespace runs the agent on the host's kernel, as root of a user namespace.
type namespace struct{}

func (namespace) check(Tools) (string, error) {
	err := needDevice(loopControl, "loop")
	if err == nil && landlockABI() < 2 {
		err = errors.New("the kernel has Landlock turned off; add landlock to lsm= on its command line")
	}
	if limit, _ := os.ReadFile("/proc/sys/user/max_user_namespaces"); len(limit) == 0 || limit[0] == '0' {
		err = errors.Join(err, errors.New("user namespaces are turned off; raise the sysctl user.max_user_namespaces"))
	}
	return "", err
}

// landlockABI returns zero if the kernel has no Landlock.
func landlockABI() int {
	abi, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	if errno != 0 {
		return 0
	}
	return int(abi)
}

func (n namespace) design(ctx context.Context, c Config, _ string) (*Blueprint, error) {
	// The first machine's disk is made here, while the caller sees to other things.
	scratch, err := c.makeDisk(ctx, "")
	if err != nil {
		return nil, err
	}
	used := false
	return &Blueprint{start: func(ctx context.Context, _ string) (*Machine, error) {
		if used {
			if _, err := c.makeDisk(ctx, ""); err != nil {
				return nil, err
			}
		}
		used = true
		return n.start(c, scratch)
	}}, nil
}

func (namespace) start(c Config, scratch string) (*Machine, error) {
	program, err := embedded.Agent.Install(c.CacheDir)
	if err != nil {
		return nil, err
	}
	mapping, err := jail.IDMapping(c.ID)
	if err != nil {
		return nil, err
	}
	defer mapping.Close()
	doors, err := c.Workload.OpenJoinFiles()
	if err != nil {
		return nil, err
	}
	conn, channel, err := unixsock.Pair()
	defer func() {
		for _, f := range append(doors, channel) {
			_ = f.Close()
		}
	}()
	if err != nil {
		return nil, err
	}

	process, err := jail.Jail{
		Dir:           filepath.Join(c.Dir, "agent"),
		Group:         c.Group,
		ID:            c.ID,
		UserNamespace: true,
		Program:       program,
		Args:          []string{agent.InNamespace, strconv.Itoa(len(doors))},
		Env:           []string{"GOMAXPROCS=2"},
		Files:         append([]*os.File{channel}, doors...),
		Devices:       agent.Devices(),
		Populate: func() error {
			// A user namespace may mount these two only where it can already see them.
			return errors.Join(
				mount.New("proc", "proc", "proc", mount.DataOnly, ""),
				mount.New("sysfs", "sysfs", "sys", mount.DataOnly|unix.MS_RDONLY, ""),
				c.mountRoot(scratch, mapping),
				c.mountVolumes(mapping),
			)
		},
	}.Start()
	if err == nil {
		err = c.Network.Veth(process.PID())
	}
	if err == nil {
		err = c.Launched()
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return newMachine(process, conn, "namespaces on Linux "+kernelRelease()), nil
}

// mountRoot assembles the workload's root filesystem in the working directory. The
// image's owners are shifted into the range of mapping, a user namespace.
func (c Config) mountRoot(scratch string, mapping *os.File) error {
	dirs := make([]string, len(c.Layers))
	for i, layer := range c.Layers {
		dirs[i] = "layers/" + strconv.Itoa(i)
		err := withLoop(layer, os.O_RDONLY, func(device string) error { return mount.Layer(device, dirs[i]) })
		if err == nil {
			err = mount.ShiftOwners(dirs[i], mapping)
		}
		if err != nil {
			return fmt.Errorf("mount the image: %w", err)
		}
	}
	return withLoop(scratch, writeMode(scratch), func(device string) error { return mount.Root("."+agent.RootDir, dirs, device, c.ID) })
}

// mountVolumes mounts the volumes where the agent expects them. What is stored in them
// has the workload's own IDs, whichever range it has on the host.
func (c Config) mountVolumes(mapping *os.File) error {
	for i, volume := range c.Volumes {
		dir, mode := "."+agent.VolumeDir(i), os.O_RDONLY
		if !volume.ReadOnly {
			mode = writeMode(volume.File)
		}
		err := withLoop(volume.File, mode, func(device string) error { return mount.Volume(device, dir, volume.ReadOnly) })
		if err == nil {
			err = mount.ShiftOwners(dir, mapping)
		}
		if err != nil {
			return fmt.Errorf("mount the volume at %s: %w", volume.Target, err)
		}
	}
	return nil
}
