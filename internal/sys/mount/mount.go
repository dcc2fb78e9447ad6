// Package mount builds filesystem views. Its callers are in mount namespaces of
// their own, whose end undoes everything, so nothing here needs unmounting.
package mount

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// DataOnly are the flags for a filesystem that holds only data.
const DataOnly = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// New mounts a filesystem on target, making that directory if need be.
func New(fstype, source, target string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, fstype, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

// Bind shows source, with what is mounted below it, at target, making that file
// or directory if need be. Attr is a set of unix.MOUNT_ATTR flags to add.
func Bind(source, target string, attr uint64) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if err := makeMountPoint(target, info.IsDir()); err != nil {
		return err
	}
	err = unix.Mount(source, target, "", unix.MS_BIND|unix.MS_REC, "")
	if err == nil && attr != 0 {
		err = unix.MountSetattr(unix.AT_FDCWD, target, unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attr})
	}
	if err != nil {
		return fmt.Errorf("bind %s to %s: %w", source, target, err)
	}
	return nil
}

func makeMountPoint(path string, dir bool) error {
	if _, err := os.Lstat(path); err == nil {
		return nil
	}
	if dir {
		return os.MkdirAll(path, 0o755)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, nil, 0o644)
}

// Detach keeps the caller's mounts from spreading to other namespaces, while
// unmounts elsewhere still arrive. It is the first step in a new namespace.
func Detach() error {
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return fmt.Errorf("detach mounts: %w", err)
	}
	return nil
}

// Pivot makes the mount at dir the root of the caller's namespace, and drops all
// that is outside it.
func Pivot(dir string) error {
	err := unix.Chdir(dir)
	if err == nil {
		// This leaves the old root stacked on the new; see pivot_root(2).
		err = unix.PivotRoot(".", ".")
	}
	if err == nil {
		err = unix.Unmount(".", unix.MNT_DETACH)
	}
	if err == nil {
		err = unix.Chdir("/")
	}
	if err != nil {
		return fmt.Errorf("pivot to %s: %w", dir, err)
	}
	return nil
}

// Root assembles a sandbox's root filesystem on target. Layers are the mounted
// layers of its image, lowest first. Scratch is the ext4 device that takes every
// write; it is mounted on a sibling of target. Owner is the ID of the sandbox's
// root user and group. Options are further ones for the scratch disk.
func Root(target string, layers []string, scratch string, owner int, options ...string) error {
	disk := Scratch(target)
	// Zeroing inode tables would be wasted on a disk that starts as zeros.
	if err := New("ext4", scratch, disk, unix.MS_NOATIME, strings.Join(append(options, "noinit_itable"), ",")); err != nil {
		return err
	}
	upper, work := Upper(disk), filepath.Join(disk, "work")
	for _, dir := range []string{upper, work} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	if err := os.Chown(upper, owner, owner); err != nil {
		return err
	}

	lower := slices.Clone(layers)
	slices.Reverse(lower)
	dirs := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,redirect_dir=on", strings.Join(lower, ":"), upper, work)
	return New("overlay", "overlay", target, unix.MS_NODEV|unix.MS_NOATIME, dirs)
}

// SetOption turns on an option of the filesystem that is mounted on dir, which may be in another namespace.
func SetOption(dir, option string) error {
	config, err := unix.Fspick(unix.AT_FDCWD, dir, unix.FSPICK_CLOEXEC|unix.FSPICK_SYMLINK_NOFOLLOW)
	if err == nil {
		defer unix.Close(config)
		err = unix.FsconfigSetFlag(config, option)
	}
	if err == nil {
		err = unix.FsconfigReconfigure(config)
	}
	if err != nil {
		return fmt.Errorf("remount %s with %s: %w", dir, option, err)
	}
	return nil
}

// Scratch returns where Root mounts the scratch disk itself.
func Scratch(target string) string { return target + ".scratch" }

// Upper returns the directory of a mounted scratch disk that has what its sandbox wrote.
func Upper(disk string) string { return filepath.Join(disk, "upper") }

// Layer mounts the device of an image's layer, or an earlier sandbox's scratch disk, on target,
// read-only. A journal that a crash left is replayed first, which takes a writable device.
func Layer(device, target string) error {
	return New("ext4", device, target, unix.MS_RDONLY|unix.MS_NODEV, "")
}

// Volume mounts the device of a named volume on target.
func Volume(device, target string, readOnly bool) error {
	flags := uintptr(unix.MS_NODEV | unix.MS_NOSUID)
	if readOnly {
		flags |= unix.MS_RDONLY
	}
	return New("ext4", device, target, flags, "noinit_itable")
}

// ShiftOwners covers the mount at dir with an id-mapped one, on which each file's owner
// is translated as the user namespace mapping translates it.
func ShiftOwners(dir string, mapping *os.File) error {
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err == nil {
		defer unix.Close(tree)
		attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(mapping.Fd())}
		err = unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &attr)
	}
	if err == nil {
		err = unix.MoveMount(tree, "", unix.AT_FDCWD, dir, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("id-map %s: %w", dir, err)
	}
	return nil
}
