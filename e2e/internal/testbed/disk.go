package testbed

import (
	"errors"
	"fmt"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

// MountDisk gives dir, which it makes if need be, an ext4 filesystem of its own.
func MountDisk(dir string, mib int) (unmount func() error, err error) {
	if !entered {
		return nil, errNotEntered
	}
	const script = `trap 'rm -f "$1.img"' EXIT; mkdir -p "$1" && mkfs.ext4 -q -m 0 -b 4096 "$1.img" "$2"M && mount -o loop "$1.img" "$1" && rmdir "$1/lost+found"`
	if out, err := exec.Command("sh", "-c", script, "sh", dir, fmt.Sprint(mib)).CombinedOutput(); err != nil {
		return nil, fmt.Errorf("mount a disk on %s: %w: %s", dir, err, out)
	}
	return func() error { return unix.Unmount(dir, unix.MNT_DETACH) }, nil
}

// A DiskFiller takes the free space of a filesystem that [MountDisk] made, until it is closed.
type DiskFiller struct {
	file *os.File
	size int64
}

// NewDiskFiller returns a filler for the filesystem mounted on dir. It has taken nothing yet.
func NewDiskFiller(dir string) (*DiskFiller, error) {
	var here, above unix.Stat_t
	if err := errors.Join(unix.Stat(dir, &here), unix.Stat(dir+"/..", &above)); err != nil || here.Dev == above.Dev {
		return nil, errors.Join(fmt.Errorf("%s has no filesystem of its own to fill", dir), err)
	}
	file, err := os.OpenFile(dir, os.O_RDWR|unix.O_TMPFILE, 0o600)
	return &DiskFiller{file: file}, err
}

// Fill takes all the space that is free now.
func (f *DiskFiller) Fill() error {
	for chunk := int64(256 << 20); chunk >= 4096; {
		switch err := unix.Fallocate(int(f.file.Fd()), 0, f.size, chunk); {
		case err == nil:
			f.size += chunk
		case errors.Is(err, unix.ENOSPC):
			chunk /= 4
		case !errors.Is(err, unix.EINTR):
			return fmt.Errorf("fill the disk: %w", err)
		}
	}
	return nil
}

// Close gives the space back.
func (f *DiskFiller) Close() error { return f.file.Close() }
