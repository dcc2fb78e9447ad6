package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// What [Group.Show] makes in its directory.
const (
	// ShownUnified is the group in the version 2 tree. It is writable, or no child could be started in it.
	ShownUnified = "unified"
	// ShownUsual is read-only, and laid out as /sys/fs/cgroup would be if the group were the root.
	ShownUsual = "usual"
)

const (
	dataOnly = unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC
	readOnly = dataOnly | unix.MOUNT_ATTR_RDONLY
)

// Show mounts the group below dir. No other group can be reached from there.
func (g Group) Show(dir string) error {
	unified, usual := filepath.Join(dir, ShownUnified), filepath.Join(dir, ShownUsual)
	if err := g.showUnified(unified); err != nil {
		return err
	}
	if g.isV2() {
		return mount.Bind(unified, usual, readOnly)
	}
	for _, tree := range g.v1Trees() {
		if err := mount.Bind(g.in(tree), filepath.Join(usual, filepath.Base(tree)), readOnly); err != nil {
			return err
		}
	}
	for controller, tree := range g.v1 {
		if name := filepath.Base(tree); name != controller {
			if err := os.Symlink(name, filepath.Join(usual, controller)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (g Group) showUnified(target string) error {
	if g.mountsUnified() {
		return mount.Bind(g.in(g.unified), target, dataOnly)
	}
	// Nothing can be bound from our own mount of the tree, which is attached nowhere.
	whole := target + ".whole"
	if err := mount.New("cgroup2", "cgroup2", whole, mount.DataOnly, ""); err != nil {
		return err
	}
	return errors.Join(mount.Bind(g.in(whole), target, dataOnly), os.NewSyscallError("umount", unix.Unmount(whole, 0)))
}

// Admit lets a user's processes in a sibling of the group start children in it, given its directory.
func (g Group) Admit(user int) error {
	// The kernel asks for the right to move processes to the group, and within the common ancestor.
	for _, group := range []Group{g, g.parent()} {
		if err := os.Chown(filepath.Join(group.in(g.unified), "cgroup.procs"), user, -1); err != nil {
			return fmt.Errorf("admit to cgroup: %w", err)
		}
	}
	return nil
}
