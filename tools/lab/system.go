package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// hostView shows the whole of the host's tree, with what the lab's own mounts cover.
const hostView = "/run/host"

// scratchDirs start empty on the disk, because state directories need what an overlay
// lacks: they hold the upper layers of overlays, and id-mapped mounts.
var scratchDirs = []string{"/tmp", "/var/tmp", "/var/lib"}

type mount struct {
	source, target, fstype string
	flags                  uintptr
	options                string
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.fstype, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// startKernel loads the modules, and makes their devices visible.
func startKernel() error {
	paths, _ := filepath.Glob("/modules/*.ko") // sorted, which is the order to load them in
	for _, path := range paths {
		image, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(image, "")
		}
		if err != nil {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	return mountAll(mount{"dev", "/dev", "devtmpfs", 0, ""}, mount{"sys", "/sys", "sysfs", 0, ""})
}

// startSystem leaves the machine as systemd would, but with no services.
func startSystem(j job) error {
	if err := switchRoot(j.Filesystem); err != nil {
		return err
	}
	if err := revealAll(hostView, j.Keep); err != nil {
		return err
	}
	if err := mountAll(mount{"", "/", "", unix.MS_SHARED | unix.MS_REC, ""}); err != nil {
		return err
	}
	for name, target := range map[string]string{"fd": "fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"} {
		if err := os.Symlink("/proc/self/"+target, "/dev/"+name); err != nil {
			return err
		}
	}
	if err := os.WriteFile("/sys/fs/cgroup/cgroup.subtree_control", []byte("+cpu +cpuset +io +memory +pids"), 0); err != nil {
		return err
	}
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1024, Max: 512 << 10}); err != nil {
		return fmt.Errorf("raise the limit on open files: %w", err)
	}
	// A name that the host's /etc/hosts is sure to resolve.
	if err := unix.Sethostname([]byte("localhost")); err != nil {
		return fmt.Errorf("set the host name: %w", err)
	}
	return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
}

// switchRoot makes the root an overlay of the scratch disk on the host's root.
func switchRoot(filesystem string) error {
	err := mountAll(
		mount{shareTag, "/host", "virtiofs", unix.MS_RDONLY, ""},
		mount{"/dev/vda", "/disk", filesystem, unix.MS_NOATIME, filesystems[filesystem].mountOptions},
	)
	if err != nil {
		return err
	}
	for _, dir := range append([]string{"/upper", "/work"}, scratchDirs...) {
		if err := os.MkdirAll("/disk"+dir, 0o755); err != nil {
			return err
		}
		if filepath.Base(dir) == "tmp" {
			if err := os.Chmod("/disk"+dir, os.ModeSticky|0o777); err != nil {
				return err
			}
		}
	}
	mounts := []mount{
		{"lab", "/new", "overlay", unix.MS_NOATIME, "lowerdir=/host,upperdir=/disk/upper,workdir=/disk/work"},
		{"/dev", "/new/dev", "", unix.MS_MOVE, ""},
		{"/sys", "/new/sys", "", unix.MS_MOVE, ""},
		{"proc", "/new/proc", "proc", 0, ""},
		{"devpts", "/new/dev/pts", "devpts", 0, "gid=5,mode=620,ptmxmode=666"},
		{"shm", "/new/dev/shm", "tmpfs", 0, ""},
		{"cgroup2", "/new/sys/fs/cgroup", "cgroup2", 0, "nsdelegate"},
		{"bpf", "/new/sys/fs/bpf", "bpf", 0, "mode=700"},
		{"tracefs", "/new/sys/kernel/tracing", "tracefs", 0, ""},
		{"run", "/new/run", "tmpfs", 0, "mode=755"},
		{"/new", "/new" + hostView, "", unix.MS_BIND, ""},
	}
	for _, dir := range scratchDirs {
		mounts = append(mounts, mount{"/disk" + dir, "/new" + dir, "", unix.MS_BIND, ""})
	}
	if err := mountAll(mounts...); err != nil {
		return err
	}
	return enterRoot("/new")
}

func enterRoot(dir string) error {
	// A bare chroot would forbid pivot_root and user namespaces, so move the mount too.
	if err := os.Chdir(dir); err != nil {
		return err
	}
	if err := mountAll(mount{".", "/", "", unix.MS_MOVE, ""}); err != nil {
		return err
	}
	return unix.Chroot(".")
}

// revealAll makes host paths visible where they are missing. View shows the host's tree.
func revealAll(view string, paths []string) error {
	for _, path := range paths {
		if err := reveal(view, path); err != nil {
			return fmt.Errorf("share %s: %w", path, err)
		}
	}
	return nil
}

func reveal(view, path string) error {
	if _, err := os.Lstat(path); err == nil {
		return nil
	}
	source := view + path
	info, err := os.Lstat(source)
	if err != nil {
		return nil // it lies beyond a link, whose target is revealed in its own turn
	}
	if info.IsDir() {
		return mountAll(mount{source, path, "", unix.MS_BIND, ""})
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if target, err := os.Readlink(source); err == nil {
		return os.Symlink(target, path)
	}
	if err := os.WriteFile(path, nil, 0o644); err != nil {
		return err
	}
	return unix.Mount(source, path, "", unix.MS_BIND, "")
}
