package guest

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// mountWholeGuest is for a privileged workload what mountProc, mountSys and mountDev
// are for another. It hides nothing.
func mountWholeGuest(sharedMemory int64) error {
	return errors.Join(
		mount.New("proc", "proc", "proc", mount.DataOnly, ""),
		mount.New("sysfs", "sysfs", "sys", mount.DataOnly, ""),
		mount.New("cgroup2", "cgroup2", "sys/fs/cgroup", mount.DataOnly, ""),
		mount.New("devtmpfs", "devtmpfs", "dev", unix.MS_NOSUID, ""),
		os.Remove("dev/ptmx"),
		completeDev(sharedMemory),
	)
}

// mountDockerData gives Docker Engine a directory of the scratch disk, since it cannot
// stack its overlays on ours. An image that brings data of its own keeps that, and
// Docker then copies layers instead. This runs inside, where links lead nowhere else.
func mountDockerData(data int) error {
	const dir = "/var/lib/docker"
	if entries, _ := os.ReadDir(dir); len(entries) > 0 {
		return nil
	}
	return attach(data, dir)
}

// provideDockerData calls mountDockerData with a mount that it takes from outside.
func (w *workload) provideDockerData() error {
	dir := mount.Scratch(agent.RootDir) + "/docker"
	if err := os.Mkdir(dir, 0o710); err != nil {
		return err
	}
	return w.show(dir, mountDockerData)
}
