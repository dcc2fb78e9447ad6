package machine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// headroom is what a new disk must leave free, for the records of running sandboxes.
const headroom = 32 * plan.MiB

func findMkfs() (string, error) {
	for _, name := range []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("mkfs.ext4 is missing; install e2fsprogs")
}

func (c Config) diskPath() string { return filepath.Join(c.Dir, sandbox.DiskFile) }

func (c Config) diskSize() plan.Size { return c.Plan.Limits.Disk &^ (4*plan.KiB - 1) }

// makeDisk gives the sandbox a new disk. It is empty, or a copy of that of the VM saved in
// a directory.
func (c Config) makeDisk(ctx context.Context, saved string) error {
	path := c.diskPath()
	if err := os.RemoveAll(path); err != nil {
		return err
	}
	if err := reserve(path, c.diskSize()); err != nil {
		return err
	}
	if saved != "" {
		return copySparse(ctx, path, filepath.Join(saved, sandbox.DiskFile), int64(c.diskSize()))
	}
	return format(ctx, path, c.diskSize(), c.Host.KernelCacheDir())
}

func (c Config) keptCopyPath() string { return filepath.Join(c.Dir, sandbox.KeptCopyFile) }

// copyKeptDisk gives the sandbox a copy of its kept disk, if it has one. Mounting that
// replays its journal, and the original must stay as it is.
func (c Config) copyKeptDisk(ctx context.Context) error {
	if c.Kept == nil {
		return nil
	}
	if err := keptdisk.AwaitUnmount(ctx, c.Kept.File); err != nil {
		return err
	}
	size := Config{Plan: c.Kept.Plan}.diskSize()
	if err := copySparse(ctx, c.keptCopyPath(), c.Kept.File, int64(size)); err != nil {
		return fmt.Errorf("copy the kept disk %s: %w", c.Kept.Name, err)
	}
	return nil
}

// FormatVolume creates the file of an empty named volume.
func FormatVolume(ctx context.Context, path string, size plan.Size) error {
	if err := reserve(path, size&^(4*plan.KiB-1)); err != nil {
		return err
	}
	return mkfs(ctx, path, "-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1")
}

func mkfs(ctx context.Context, path string, options ...string) error {
	program, err := findMkfs()
	if err != nil {
		return err
	}
	options = append(options, "-q", "-F", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0", path)
	output, err := exec.CommandContext(ctx, program, options...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("format the sandbox's disk: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}

// reserve creates a file whose blocks are set aside but not written, so that a
// host that fills up refuses new sandboxes instead of breaking running ones.
func reserve(path string, size plan.Size) error {
	if err := createSparse(path, size); err != nil {
		return err
	}
	return allocate(path, size)
}

// createSparse creates a file that takes no room yet, provided that there is room for it.
func createSparse(path string, size plan.Size) error {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := disableCopyOnWrite(f); err != nil {
		return fmt.Errorf("turn off copy-on-write for %s: %w", path, err)
	}
	return ifRoom(f, size, func() error { return f.Truncate(int64(size)) })
}

// allocate sets aside the blocks that a file does not have yet.
func allocate(path string, size plan.Size) error {
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	err = ifRoom(f, size, func() error { return unix.Fallocate(int(f.Fd()), 0, 0, int64(size)) })
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return err
}

// ifRoom calls grow if the filesystem of f has room for it to take that size.
func ifRoom(f *os.File, size plan.Size, grow func() error) error {
	var (
		fs   unix.Statfs_t
		stat unix.Stat_t
	)
	if err := errors.Join(unix.Fstatfs(int(f.Fd()), &fs), unix.Fstat(int(f.Fd()), &stat)); err != nil {
		return fmt.Errorf("measure free space: %w", err)
	}
	free := plan.Size(fs.Bavail)*plan.Size(fs.Bsize) + plan.Size(stat.Blocks)*512

	var err error = unix.ENOSPC
	if size+headroom <= free {
		err = grow()
	}
	switch {
	case errors.Is(err, unix.ENOSPC):
		return wire.NoSpace.Errorf("no space for a disk of %s: the state directory has %s free, and %s must stay so; "+
			"lower the disk limit or free some space", size, free, headroom)
	case err != nil:
		return fmt.Errorf("reserve %s for the sandbox's disk: %w", size, err)
	}
	return nil
}

// bypassesCache reports whether a file can be used without the host's page cache,
// whose dirty pages would count against the task's memory.
func bypassesCache(path string) bool {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return false
	}
	defer f.Close()
	return !copiesOnWrite(f)
}

// noCopyOnWrite is FS_NOCOW_FL, the flag that `chattr +C` sets.
const noCopyOnWrite = 0x00800000

func onBtrfs(f *os.File) bool {
	var fs unix.Statfs_t
	return unix.Fstatfs(int(f.Fd()), &fs) == nil && fs.Type == unix.BTRFS_SUPER_MAGIC
}

// copiesOnWrite reports whether btrfs copies and checksums a file's blocks. Such a file
// is not safe for direct I/O: a guest that changes a buffer while it is being written
// leaves a wrong checksum, and the block can never be read again.
func copiesOnWrite(f *os.File) bool {
	if !onBtrfs(f) {
		return false
	}
	flags, err := unix.IoctlGetUint32(int(f.Fd()), unix.FS_IOC_GETFLAGS)
	return err != nil || flags&noCopyOnWrite == 0
}

// disableCopyOnWrite makes btrfs overwrite an empty file in place. That makes direct I/O
// safe, and makes every write use the blocks that were reserved for it.
func disableCopyOnWrite(f *os.File) error {
	if !onBtrfs(f) {
		return nil
	}
	// This also clears any inherited compression flag, which cannot be combined with it.
	return unix.IoctlSetPointerInt(int(f.Fd()), unix.FS_IOC_SETFLAGS, noCopyOnWrite)
}

// writeMode returns the flags with which to open a disk for writing.
func writeMode(path string) int {
	if bypassesCache(path) {
		return os.O_RDWR | unix.O_DIRECT
	}
	return os.O_RDWR
}
