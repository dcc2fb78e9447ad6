package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

const diskSize = 64 << 30 // sparse

// filesystems are those that the lab's disk can have.
var filesystems = map[string]struct {
	mkfsOptions  string
	mountOptions string
}{
	"ext4":  {"-m0 -O ^has_journal,^resize_inode,sparse_super2 -E lazy_itable_init,nodiscard", "noinit_itable"},
	"xfs":   {"-K", ""},
	"btrfs": {"-K", ""},
}

// makeDisk creates a filesystem at path. It holds a copy of root, unless that is empty.
func makeDisk(path, filesystem, root string) error {
	kind, ok := filesystems[filesystem]
	if !ok {
		return fmt.Errorf("PADDOCK_LAB_FILESYSTEM is %q: use ext4, xfs or btrfs", filesystem)
	}
	args := slices.Concat([]string{"-q"}, strings.Fields(kind.mkfsOptions))
	if root != "" {
		if filesystem != "ext4" {
			return errors.New("PADDOCK_LAB_ROOT goes only with ext4")
		}
		args = append(args, "-d", root)
	}
	if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, diskSize)); err != nil {
		return err
	}
	if out, err := exec.Command("mkfs."+filesystem, append(args, path)...).CombinedOutput(); err != nil {
		return fmt.Errorf("mkfs.%s: %w: %s", filesystem, err, out)
	}
	return nil
}
