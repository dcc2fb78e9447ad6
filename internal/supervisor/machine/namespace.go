package machine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/files/overlay"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/internal/sys/jail"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

func checkNamespaces() error {
	err := needDevice(loopControl, "loop")
	if err == nil && landlockABI() < 2 {
		err = errors.New("the kernel has Landlock turned off; add landlock to lsm= on its command line")
	}
	if limit, _ := os.ReadFile("/proc/sys/user/max_user_namespaces"); len(limit) == 0 || limit[0] == '0' {
		err = errors.Join(err, errors.New("user namespaces are turned off; raise the sysctl user.max_user_namespaces"))
	}
	return err
}

// landlockABI returns zero if the kernel has no Landlock.
func landlockABI() int {
	abi, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	if errno != 0 {
		return 0
	}
	return int(abi)
}

// newNamespaceFactory runs the agent on the host's kernel, as root of a user namespace.
func newNamespaceFactory(c Config) (*Factory, error) {
	first := c.Prepared
	if first != nil {
		if err := allocate(c.diskPath(), c.diskSize()); err != nil {
			return nil, err
		}
	}
	return &Factory{start: func(ctx context.Context, _ string) (_ Machine, err error) {
		var m *namespaceMachine
		if first != nil {
			m, first = first.machine, nil
		} else {
			m, err = startOnNewDisk(ctx, c)
		}
		if err != nil {
			return nil, err
		}
		if err := c.Launched(false); err != nil {
			_ = m.conn.Close()
			return nil, err
		}
		m.share.begin()
		return m, nil
	}}, nil
}

func startOnNewDisk(ctx context.Context, c Config) (*namespaceMachine, error) {
	if err := c.makeDisk(ctx, ""); err != nil {
		return nil, err
	}
	return startNamespaces(c)
}

// A namespaceMachine is a [Machine], a [Dialer] and [Volatile]. Its workload is in a cgroup of the host.
type namespaceMachine struct {
	*base
	config   Config
	agentPID int // in our pid namespace
	share    *diskShare
	// earlierHits are those of the workload's cgroup, which outlasts a reset, at the start.
	earlierHits cgroup.Hits

	isPrepared bool
	prepareErr error
}

var (
	_ Dialer   = (*namespaceMachine)(nil)
	_ Volatile = (*namespaceMachine)(nil)
)

func startNamespaces(c Config) (_ *namespaceMachine, err error) {
	conn, agentEnd, err := unixsock.Pair()
	if err != nil {
		return nil, err
	}
	defer agentEnd.Close()
	defer closeOnError(conn, &err)
	share := newDiskShare()
	defer func() {
		if err != nil {
			closeAll(share.devices)
		}
	}()
	process, err := c.startAgent(agentEnd, share)
	if err != nil {
		return nil, err
	}
	if err := c.Network.Veth(process.PID()); err != nil {
		return nil, err
	}
	m := &namespaceMachine{base: newBase(process, conn, "namespaces on Linux "+kernelRelease()), config: c, agentPID: process.PID(), share: share}
	go share.enforce(m.done)
	m.earlierHits = m.hits()
	return m, nil
}

func (*namespaceMachine) Name() string { return "sandbox" }

// Prepare can be repeated, and then says how it went.
func (m *namespaceMachine) Prepare(ctx context.Context) error {
	if !m.isPrepared {
		m.isPrepared = true
		_, m.prepareErr = agent.Prepare.Call(ctx, m.agent, m.config.prepareRequest())
	}
	return m.prepareErr
}

// Refresh has nothing to do, because the clock and the random numbers are the host's.
func (*namespaceMachine) Refresh(context.Context) error { return nil }

func (m *namespaceMachine) Pause(ctx context.Context) error { return m.Freeze(ctx) }

func (m *namespaceMachine) Resume(ctx context.Context) error { return m.Thaw(ctx) }

func (m *namespaceMachine) Freeze(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, FreezeTimeout)
	defer cancel()
	return m.config.Workload.Freeze(ctx)
}

func (m *namespaceMachine) Thaw(context.Context) error { return m.config.Workload.Thaw() }

func (m *namespaceMachine) ReplacedDirs(ctx context.Context) ([]string, error) {
	return overlay.Replaced(ctx, fmt.Sprintf("/proc/%d/root%s", m.agentPID, agent.UpperDir))
}

func (m *namespaceMachine) MakeDurable() error {
	return mount.SetOption(fmt.Sprintf("/proc/%d/root%s", m.agentPID, mount.Scratch(agent.RootDir)), "barrier")
}

func (m *namespaceMachine) Finish(ctx context.Context) (agent.Report, error) {
	report, err := m.base.Finish(ctx)
	report.Hits = m.hits().Since(m.earlierHits)
	return report, err
}

func (m *namespaceMachine) Close() {
	m.base.Close()
	<-m.share.released
}

// hits is zero if they cannot be read. They only explain an end, and must not hold it up.
func (m *namespaceMachine) hits() cgroup.Hits {
	hits, _ := m.config.Workload.Hits()
	return hits
}

func (m *namespaceMachine) OpenNetwork() (*os.File, error) {
	network, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", m.agentPID))
	if err != nil {
		return nil, fmt.Errorf("find the sandbox's network: %w", err)
	}
	return network, nil
}

func (m *namespaceMachine) DialLoopback(ctx context.Context, port uint16) (conn *net.TCPConn, err error) {
	network, err := m.OpenNetwork()
	if err != nil {
		return nil, err
	}
	defer network.Close()
	err = thread.InNetwork(network, func() (err error) {
		conn, err = interact.DialLoopback(ctx, port)
		return err
	})
	return conn, err
}

// startAgent starts the agent in its jail, with conn as its connection to us.
func (c Config) startAgent(conn *os.File, share *diskShare) (*jail.Process, error) {
	program, err := embedded.Agent.Path()
	if err != nil {
		return nil, err
	}
	mapping, err := jail.IDMapping(0, c.ID)
	if err != nil {
		return nil, err
	}
	defer mapping.Close()
	var keptMapping *os.File
	if c.Kept != nil {
		keptMapping, err = jail.IDMapping(c.Kept.RootID, c.ID)
		if err != nil {
			return nil, err
		}
		defer keptMapping.Close()
	}
	joinFiles, err := c.Workload.OpenJoinFiles()
	if err != nil {
		return nil, err
	}
	defer closeAll(joinFiles)
	if err := c.Workload.Admit(c.ID); err != nil {
		return nil, err
	}

	return jail.Jail{
		Dir:           filepath.Join(c.Dir, "agent"),
		Group:         c.Group,
		ID:            c.ID,
		UserNamespace: true,
		Program:       program,
		Args:          []string{agent.InNamespace, strconv.Itoa(len(joinFiles))},
		Env:           []string{"GOMAXPROCS=2"},
		Files:         append([]*os.File{conn}, joinFiles...),
		Devices:       agent.Devices(),
		Populate: func() error {
			// A user namespace may mount these two only where it can already see them.
			if err := mount.New("proc", "proc", "proc", mount.DataOnly, ""); err != nil {
				return err
			}
			if err := mount.New("sysfs", "sysfs", "sys", mount.DataOnly|unix.MS_RDONLY, ""); err != nil {
				return err
			}
			if err := c.Workload.Show("." + agent.CgroupDir); err != nil {
				return err
			}
			if err := c.mountRoot(mapping, keptMapping, share); err != nil {
				return err
			}
			return c.mountVolumes(mapping, share)
		},
	}.Start()
}

func closeAll(files []*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// mountRoot assembles the workload's root filesystem in the working directory. The
// image's owners are shifted into the range of mapping, a user namespace, and those of a
// kept disk by keptMapping.
func (c Config) mountRoot(mapping, keptMapping *os.File, share *diskShare) error {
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
	if c.Kept != nil {
		const dir = "layers/kept"
		err := withLoop(c.keptCopyPath(), os.O_RDWR, func(device string) error { return mount.Layer(device, dir) })
		if err == nil {
			err = mount.ShiftOwners(dir, keptMapping)
		}
		if err != nil {
			return fmt.Errorf("mount the kept disk: %w", err)
		}
		dirs = append(dirs, mount.Upper(dir))
	}
	return share.withLoop(c.diskPath(), func(device string) error {
		return mount.Root("."+agent.RootDir, dirs, device, c.ID, "nobarrier") // until MakeDurable
	})
}

// mountVolumes mounts the volumes and images where the agent expects them. What is stored in them
// has the workload's own IDs, whichever range it has on the host.
func (c Config) mountVolumes(mapping *os.File, share *diskShare) error {
	for i, file := range c.Volumes {
		dir := "." + agent.VolumeDir(i)
		err := share.withLoop(file, func(device string) error { return mount.Volume(device, dir, false) })
		if err == nil {
			err = mount.ShiftOwners(dir, mapping)
		}
		if err != nil {
			return fmt.Errorf("mount the volume at %s: %w", c.Plan.Storage.NamedVolumes[i].Path, err)
		}
	}
	for i, m := range c.Mounts {
		dir := "." + agent.VolumeDir(len(c.Volumes)+i)
		err := withLoop(m.File, os.O_RDONLY, func(device string) error { return mount.Volume(device, dir, true) })
		if err == nil {
			err = mount.ShiftOwners(dir, mapping)
		}
		if err != nil {
			return fmt.Errorf("mount the image at %s: %w", m.Path, err)
		}
	}
	return nil
}
