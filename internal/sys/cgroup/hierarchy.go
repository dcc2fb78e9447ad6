package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// A hierarchy is where this host keeps its cgroups.
type hierarchy struct {
	// unified is the version 2 tree. Every host has one, since eBPF needs it.
	unified string
	// v1 maps controllers to their own trees. It is empty on a version 2 host.
	v1 map[string]string
}

var host = sync.OnceValues(func() (*hierarchy, error) {
	if isFilesystem(mountPoint, unix.CGROUP2_SUPER_MAGIC) {
		return &hierarchy{unified: mountPoint}, nil
	}
	h := &hierarchy{unified: mountPoint + "/unified", v1: map[string]string{}}
	for _, controller := range []string{"cpu", "cpuacct", "cpuset", "memory", "pids"} {
		// Controllers that share a tree are links to it.
		dir, err := filepath.EvalSymlinks(filepath.Join(mountPoint, controller))
		if err != nil || !isFilesystem(dir, unix.CGROUP_SUPER_MAGIC) {
			return nil, fmt.Errorf("the %s cgroup controller is not mounted under %s", controller, mountPoint)
		}
		h.v1[controller] = dir
	}
	if isFilesystem(h.unified, unix.CGROUP2_SUPER_MAGIC) {
		return h, nil
	}
	var err error
	h.unified, err = mountUnified()
	return h, err
})

func isFilesystem(path string, magic int64) bool {
	var fs unix.Statfs_t
	return unix.Statfs(path, &fs) == nil && fs.Type == magic
}

// mountUnified reaches the version 2 tree on a host that does not mount it. The
// mount is attached nowhere, and ends with this process.
func mountUnified() (string, error) {
	config, err := unix.Fsopen("cgroup2", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return "", fmt.Errorf("mount cgroup2: %w", err)
	}
	defer unix.Close(config)
	if err := unix.FsconfigCreate(config); err != nil {
		return "", fmt.Errorf("mount cgroup2: %w", err)
	}
	fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return "", fmt.Errorf("mount cgroup2: %w", err)
	}
	return "/proc/self/fd/" + strconv.Itoa(fd), nil
}

func (h *hierarchy) isV2() bool { return len(h.v1) == 0 }

// mountsUnified reports whether the host has mounted the version 2 tree itself.
func (h *hierarchy) mountsUnified() bool { return strings.HasPrefix(h.unified, mountPoint) }

// v1Trees lists the distinct version 1 trees.
func (h *hierarchy) v1Trees() []string {
	return slices.Compact(slices.Sorted(maps.Values(h.v1)))
}

func (h *hierarchy) trees() []string { return append(h.v1Trees(), h.unified) }

// Version describes the host's cgroups as "v1", "hybrid" or "v2", or says why
// they cannot be used.
func Version() (string, error) {
	h, err := host()
	switch {
	case err != nil:
		return "", err
	case h.isV2():
		return "v2", nil
	case h.mountsUnified():
		return "hybrid", nil
	default:
		return "v1", nil
	}
}

// MoveToRoot moves this process to the root of every tree, where it is out of reach
// of the limits and the clean-up of the service that started it.
func MoveToRoot() error {
	h, err := host()
	if err != nil {
		return err
	}
	for _, tree := range append(h.trees(), mountPoint+"/systemd", mountPoint+"/freezer") {
		if err := write(tree, "cgroup.procs", "0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// write sets a control file, which it never creates. Like readString, it does without
// package os, which would take five more calls to add the file to the runtime's poller.
func write(dir, name, value string) error {
	return withFile(dir, name, unix.O_WRONLY, "write", func(fd int) error {
		_, err := unix.Write(fd, []byte(value))
		return err
	})
}

func readString(dir, name string) (string, error) {
	var text []byte
	err := withFile(dir, name, unix.O_RDONLY, "read", func(fd int) error {
		for buf := make([]byte, 512); ; {
			n, err := unix.Read(fd, buf)
			if n <= 0 {
				return err
			}
			text = append(text, buf[:n]...)
		}
	})
	return strings.TrimSpace(string(text)), err
}

// withFile opens a control file for use, which it repeats if a signal interrupts it.
func withFile(dir, name string, mode int, operation string, use func(fd int) error) error {
	path := filepath.Join(dir, name)
	fd, err := unix.Open(path, mode|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	for {
		switch err := use(fd); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EINTR):
			return &fs.PathError{Op: operation, Path: path, Err: err}
		}
	}
}
