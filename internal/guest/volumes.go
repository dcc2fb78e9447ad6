package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

func (srv *server) mountVolumes(volumes []agent.Volume) error {
	for i, volume := range volumes {
		if err := srv.mountVolume(i, volume); err != nil {
			return fmt.Errorf("mount the volume at %s: %w", volume.Target, err)
		}
	}
	return nil
}

func (srv *server) mountVolume(n int, volume agent.Volume) error {
	w, dir := srv.current(), agent.VolumeDir(n)
	if srv.vm != nil {
		device, err := findSharedDisk(agent.VolumeDisk(n))
		if err != nil {
			return err
		}
		if err := mount.Volume(device, dir, volume.ReadOnly); err != nil {
			return err
		}
	}
	if !volume.ReadOnly {
		_ = unix.Rmdir(filepath.Join(dir, "lost+found")) // some programs insist on an empty directory
		if entries, err := os.ReadDir(dir); err == nil && len(entries) == 0 {
			if err := os.Chown(dir, w.user.UID, w.user.GID); err != nil {
				return err
			}
		}
	}
	return w.bindMount(dir, volume.Target)
}

// bindMount mounts one of the agent's directories at a path of the workload's.
func (w *workload) bindMount(dir, target string) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return &fs.PathError{Op: "open_tree", Path: dir, Err: err}
	}
	defer unix.Close(tree)
	return w.inWorkloadRoot(func() error {
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
		return unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
	})
}

// remountVolumesReadOnly flushes a VM's volumes, and leaves no journal to replay.
func remountVolumesReadOnly() (err error) {
	for n := 0; ; n++ {
		dir := agent.VolumeDir(n)
		if _, statErr := os.Stat(dir); statErr != nil {
			return err
		}
		unix.Sync() // in case the remount is refused
		err = errors.Join(err, unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NODEV|unix.MS_NOSUID, ""))
	}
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
	err := w.inWorkloadRoot(func() error {
		entries, _ = os.ReadDir(target) // it is usually missing
		return nil
	})
	if err != nil || len(entries) > 0 {
		return err
	}
	return w.bindMount(dir, target)
}
