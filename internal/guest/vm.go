package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/ebpf"
	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// A vm does for a workload what, under namespace isolation, the host does: it
// mounts the root filesystem, sets limits and keeps the audit.
type vm struct {
	// group is the workload's. From a nested namespace its root can mount that and change its
	// limits, so the parent has them too.
	group, parent cgroup.Group
	audit         *ebpf.Audit // nil if it is off
	// earlierHits are those of the sandboxes that this one is a clone of.
	earlierHits cgroup.Hits
}

const diskSerials = "/sys/block/*/serial"

// prepare mounts the root filesystem, makes the workload's cgroup and starts the audit.
func (v *vm) prepare(req agent.PrepareRequest) (joinFiles []*os.File, err error) {
	if err := mountRoot(req.Layers, req.Kept); err != nil {
		return nil, err
	}
	root, err := cgroup.At(".")
	if err != nil {
		return nil, err
	}
	v.parent = root.Child("limits")
	v.group = v.parent.Child("workload")
	if err := v.group.Create(); err != nil {
		return nil, err
	}
	if req.Audit {
		v.audit, err = ebpf.AuditGuest(req.FullAudit, req.AuditTypes)
		if err != nil {
			return nil, err
		}
		debug.FreeOSMemory() // or the workload would have that much less
	}
	if req.Privileged {
		if err := root.Child(systemdCgroup).Create(); err != nil {
			return nil, err
		}
	}
	if err := v.group.Show(agent.CgroupDir); err != nil {
		return nil, err
	}
	return v.group.OpenJoinFiles()
}

// setup sets a task's limits. A clone keeps the memory limit that it has.
func (v *vm) setup(pids int, isClone bool) error {
	if err := errors.Join(v.parent.LimitPids(pids), v.group.LimitPids(pids)); err != nil {
		return err
	}
	if isClone {
		return v.resetAccounting()
	}
	memory, err := availableMemory()
	if err != nil {
		return err
	}
	return errors.Join(v.parent.LimitMemory(memory), v.group.LimitMemory(memory))
}

// resetAccounting keeps what happened before a snapshot out of a clone's record.
func (v *vm) resetAccounting() (err error) {
	if v.audit != nil {
		v.audit, err = v.audit.Renew()
		if err != nil {
			return err
		}
	}
	v.earlierHits, err = v.group.Hits()
	return err
}

func (v *vm) freeze(ctx context.Context, frozen bool) (wire.None, error) {
	if frozen {
		return wire.None{}, v.parent.Freeze(ctx)
	}
	return wire.None{}, v.parent.Thaw()
}

func mountRoot(layers int, kept bool) error {
	dirs := make([]string, layers)
	for i := range dirs {
		device, err := findDevice(diskSerials, agent.LayerDisk(i))
		if err != nil {
			return err
		}
		dirs[i] = "/layers/" + strconv.Itoa(i)
		if err := mount.Layer(device, dirs[i]); err != nil {
			return err
		}
	}
	if kept {
		device, err := findDevice(diskSerials, agent.KeptDisk)
		if err != nil {
			return err
		}
		const dir = "/layers/kept"
		if err := mount.Layer(device, dir); err != nil {
			return err
		}
		dirs = append(dirs, mount.Upper(dir))
	}
	scratch, err := findSharedDisk(agent.ScratchDisk)
	if err != nil {
		return err
	}
	return mount.Root(agent.RootDir, dirs, scratch, 0)
}

// findSharedDisk finds a disk whose I/O bypasses the host's cache, and keeps it to its share of the host's disk.
func findSharedDisk(serial string) (string, error) {
	device, err := findDevice(diskSerials, serial)
	if err == nil {
		_, err = blockqueue.Bound(device)
	}
	return device, err
}

// availableMemory returns the workload's memory limit. It leaves a reserve, so that the
// workload runs out of memory before the agent does.
func availableMemory() (int64, error) {
	const reserve = 12 << 20
	info, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(info), "MemAvailable:")
	var kib int64
	if _, err := fmt.Sscan(rest, &kib); err != nil {
		return 0, fmt.Errorf("read MemAvailable: %w", err)
	}
	if kib<<10 < 2*reserve {
		return 0, errors.New("the guest kernel leaves no memory for the workload; raise the memory limit")
	}
	return kib<<10 - reserve, nil
}

func (v *vm) streamAudit(_ context.Context, _ wire.None, s *wire.Stream) error {
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	return v.audit.Watch(func(b ebpf.Batch) error { return s.Send(b) })
}

func (v *vm) finish() (cgroup.Hits, error) {
	hits, err := v.group.Hits()
	err = errors.Join(err, remountVolumesReadOnly())
	if v.audit != nil {
		err = errors.Join(err, v.audit.Flush())
	}
	return hits.Since(v.earlierHits), err
}
