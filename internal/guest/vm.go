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
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// A vm does for a workload what, under namespace isolation, the host does: it
// mounts the root filesystem, sets limits and keeps the audit.
type vm struct {
	group cgroup.Group
	audit *ebpf.Audit // nil if it is off
	// inherited are the hits of the sandboxes that this one is a clone of.
	inherited cgroup.Hits
}

const diskSerials = "/sys/block/*/serial"

func (v *vm) prepare(req agent.PrepareRequest) (err error) {
	if err := mountRoot(req.Layers); err != nil {
		return err
	}

	if v.group, err = cgroup.At("workload"); err != nil {
		return err
	}
	if err := v.group.Create(); err != nil {
		return err
	}
	if req.Audit {
		if v.audit, err = ebpf.AuditGuest(req.FullAudit, req.AuditTypes); err != nil {
			return err
		}
		debug.FreeOSMemory() // or the workload would have that much less
	}
	return nil
}

func (v *vm) setup(req agent.SetupRequest) error {
	memory, err := spareMemory()
	if err != nil {
		return err
	}
	return errors.Join(v.group.LimitMemory(memory), v.group.LimitPids(req.Pids))
}

func mountRoot(layers int) error {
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
	scratch, err := findDevice(diskSerials, agent.ScratchDisk)
	if err != nil {
		return err
	}
	return mount.Root(agent.RootDir, dirs, scratch, 0)
}

// spareMemory returns how much the workload may use so that it, and not the agent,
// is what runs out.
func spareMemory() (int64, error) {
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
	hits, err = hits.Since(v.inherited), errors.Join(err, settleVolumes())
	if v.audit != nil {
		err = errors.Join(err, v.audit.Flush())
	}
	return hits, err
}
