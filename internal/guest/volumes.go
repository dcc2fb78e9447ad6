package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

func (a *server) mountVolumes(volumes []agent.Volume) error {
	for i, volume := range volumes {
		if err := a.mountVolume(i, volume); err != nil {
			return fmt.Errorf("mount the volume at %s: %w", volume.Target, err)
		}
	}
	return nil
}

func (a *server) mountVolume(n int, volume agent.Volume) error {
	w, dir := a.current(), agent.VolumeDir(n)
	if a.vm != nil {
		device, err := findDevice(diskSerials, agent.VolumeDisk(n))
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
	return w.show(dir, func(tree int) error { return attach(tree, volume.Target) })
}

// show calls place, inside, with a mount of one of the agent's directories.
func (w *workload) show(dir string, place func(tree int) error) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	return w.inside(func() error { return place(tree) })
}

// attach mounts tree on dir. It runs inside, where links lead nowhere else.
func attach(tree int, dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return unix.MoveMount(tree, "", unix.AT_FDCWD, dir, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

// settleVolumes leaves a VM's volumes whole on their disks, with nothing to recover.
func settleVolumes() (err error) {
	for n := 0; ; n++ {
		dir := agent.VolumeDir(n)
		if _, statErr := os.Stat(dir); statErr != nil {
			return err
		}
		unix.Sync() // in case the remount is refused
		err = errors.Join(err, unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NODEV|unix.MS_NOSUID, ""))
	}
}
