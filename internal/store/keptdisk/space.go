package keptdisk

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// unmountTimeout is how long the kernel has to write out the disk of a sandbox that is gone.
const unmountTimeout = 30 * time.Second

// kept returns the manifests of the kept disks, oldest first. It goes on past those that it
// cannot read.
func (s *Store) kept() (manifests []Manifest, err error) {
	for _, name := range s.names() {
		d, leaseErr := s.lease(name)
		if leaseErr == nil {
			manifests = append(manifests, d.Manifest)
			d.Close()
		} else if !errors.Is(leaseErr, fs.ErrNotExist) && !errors.Is(leaseErr, flock.ErrBusy) {
			err = errors.Join(err, leaseErr)
		}
	}
	slices.SortFunc(manifests, func(a, b Manifest) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return manifests, err
}

// List describes the kept disks of a namespace or, if that is empty, of all, oldest first. If
// some cannot be read, it returns the others with the error.
func (s *Store) List(namespace string) (disks []control.KeptDisk, err error) {
	manifests, err := s.kept()
	for _, m := range manifests {
		if p := m.Plan; namespace == "" || p.Storage.Namespace == namespace {
			disks = append(disks, control.KeptDisk{
				Name: m.Name, Namespace: p.Storage.Namespace, Sandbox: m.Sandbox, RecordDir: m.RecordDir, Alloc: m.Alloc,
				CreatedAt: m.CreatedAt, Size: s.size(m), Quota: p.Storage.Quota.KeptDiskSpace, Memory: p.Limits.Memory,
			})
		}
	}
	return disks, err
}

// Layers returns the files of the image cache that kept disks lie on.
func (s *Store) Layers() (layers []string) {
	manifests, _ := s.kept() // List reports those that cannot be read
	for _, m := range manifests {
		layers = append(layers, m.Image.Layers...)
	}
	return layers
}

// size returns the space that a disk takes, with its share of the layers that snapshots
// and its workspace added. An image's own layers are free.
func (s *Store) size(m Manifest) (total plan.Size) {
	var stat syscall.Stat_t
	if err := syscall.Stat(s.path(m.Name, diskFile), &stat); err == nil {
		total = plan.Size(stat.Blocks * 512)
	}
	img := s.relocate(m)
	free := len(img.WithoutWorkspace().Layers)
	if len(img.Changes) > 0 {
		free = img.Changes[0].Below
	}
	for _, layer := range img.Layers[free:] {
		if err := syscall.Stat(layer, &stat); err == nil {
			total += plan.Size(stat.Blocks*512) / plan.Size(max(stat.Nlink, 1))
		}
	}
	return total
}

// CheckRoom fails with [wire.NoRoom] if a namespace's kept disks have reached its quota. Work
// is never removed to make room.
func (s *Store) CheckRoom(storage plan.Storage) error {
	disks, _ := s.List(storage.Namespace) // one that cannot be read is no reason to start nothing
	var total plan.Size
	for _, d := range disks {
		total += d.Size
	}
	if quota := storage.Quota.KeptDiskSpace; quota > 0 && total >= quota {
		return wire.NoRoom.Errorf("namespace %q has %s of uncollected work on this node, and its profile's storage.max_kept_disk_space is %s: "+
			"list the disks with `paddock ls --kept`, collect each with `paddock recover`, and delete it with `paddock recover --remove`",
			storage.Namespace, total, quota)
	}
	return nil
}

// AwaitUnmount returns once no loop device can write to a disk's file. Such a device
// outlasts its sandbox for a moment, and holds a shared lock on the file.
func AwaitUnmount(ctx context.Context, file string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, unmountTimeout, errors.New("the sandbox's disk is still mounted"))
	defer cancel()
	lock, err := flock.Open(ctx, file, flock.Exclusive)
	if err == nil {
		flock.Release(lock)
	}
	return err
}

// Trim frees the space that was reserved for a disk and never written, if the disk is in the
// store. Its machine must be gone.
func (s *Store) Trim(ctx context.Context, name string) error {
	file, err := os.OpenFile(s.path(name, diskFile), os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	if err := AwaitUnmount(ctx, file.Name()); err != nil {
		return err
	}
	size, err := file.Seek(0, unix.SEEK_END)
	if err != nil {
		return err
	}
	// Reserved blocks that have been read into the cache would count as data.
	_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED)
	for end := int64(0); end < size; {
		hole, err := file.Seek(end, unix.SEEK_HOLE)
		if err != nil || hole == size {
			return err
		}
		end, err = file.Seek(hole, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			end = size
		} else if err != nil {
			return err
		}
		if err := unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, hole, end-hole); err != nil {
			return os.NewSyscallError("fallocate", err)
		}
	}
	return nil
}
