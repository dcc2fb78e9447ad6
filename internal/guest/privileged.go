package guest

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// mountPrivileged mounts /proc, /sys and /dev with nothing hidden.
func mountPrivileged(sharedMemory int64) error {
	for _, m := range []struct {
		kind, dir string
		flags     uintptr
	}{
		{"proc", "proc", mount.DataOnly},
		{"sysfs", "sys", mount.DataOnly},
		{"cgroup2", "sys/fs/cgroup", mount.DataOnly},
		{"devtmpfs", "dev", unix.MS_NOSUID},
	} {
		if err := mount.New(m.kind, m.kind, m.dir, m.flags, ""); err != nil {
			return err
		}
	}
	if err := os.Remove("dev/ptmx"); err != nil {
		return err
	}
	return mountDevExtras(sharedMemory)
}

// mountDockerData gives Docker Engine a directory of the scratch disk, since it cannot
// stack its overlays on ours. An image that brings data of its own keeps that, and
// Docker then copies layers instead.
func (w *workload) mountDockerData() error {
	const target = "/var/lib/docker"
	dir := mount.Scratch(agent.RootDir) + "/docker"
	if err := os.Mkdir(dir, 0o710); err != nil {
		return err
	}
	var entries []os.DirEntry
	err := w.inside(func() error {
		entries, _ = os.ReadDir(target) // it is usually missing
		return nil
	})
	if err != nil || len(entries) > 0 {
		return err
	}
	return w.bindMount(dir, target)
}
