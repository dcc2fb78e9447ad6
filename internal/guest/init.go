package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// workloadNamespaces are those that separate the workload from the agent.
const workloadNamespaces = unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

type initConfig struct {
	SharedMemory int64
	Privileged   bool
	// ProcIsGuarded says that no part of /proc needs covering: see [guardProc].
	ProcIsGuarded bool
	// SharesKernel says that the kernel is the host's.
	SharesKernel bool
	// CgroupTrees is how many join files it has of each of two cgroups. The socket for a
	// bootConfig comes after them.
	CgroupTrees int
}

// runInit sets up the workload's namespaces, and waits to be killed, or asked to shut down or
// to become systemd.
func runInit() {
	// With SIGCHLD ignored, the kernel reaps orphans for us. The three signals that we
	// handle are how reboot, halt and poweroff ask the first process to shut down.
	signal.Ignore()
	shutdown := make(chan os.Signal, 1)
	signal.Notify(shutdown, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2)

	var boot *os.File
	ready := runHelper(extraFiles(1)[0], func(config initConfig) error {
		boot = os.NewFile(uintptr(firstHelperFile+2*config.CgroupTrees), "boot")
		return setUpNamespaces(config)
	})
	if !ready {
		return
	}
	go func() {
		<-shutdown
		os.Exit(0)
	}()
	runHelper(boot, becomeSystemd)
}

// setUpNamespaces gives the workload's namespaces their root filesystem and name.
func setUpNamespaces(config initConfig) error {
	if err := mount.Detach(); err != nil {
		return err
	}
	// A user namespace may pivot only to a mount of its own.
	if err := mount.Bind(agent.RootDir, agent.RootDir, 0); err != nil {
		return err
	}
	if err := os.Chdir(agent.RootDir); err != nil {
		return err
	}
	for _, dir := range []string{"proc", "sys", "dev"} {
		// The image could make these links, to divert what is mounted on them.
		if info, err := os.Lstat(dir); err == nil && !info.IsDir() {
			if err := os.Remove(dir); err != nil {
				return err
			}
		}
	}
	mountAll := mountUnprivileged
	if config.Privileged {
		mountAll = mountPrivileged
	}
	if err := mountAll(config); err != nil {
		return err
	}
	if config.SharesKernel {
		if err := replaceBootID(); err != nil {
			return fmt.Errorf("replace the boot ID: %w", err)
		}
	}
	if err := unix.Sethostname([]byte(hostname)); err != nil {
		return fmt.Errorf("set host name: %w", err)
	}
	return mount.Pivot(".")
}

// replaceBootID covers the host's boot ID with a new one, by which programs tell that they have been restarted.
func replaceBootID() error {
	const source = "dev/boot_id"
	id, err := os.ReadFile("proc/sys/kernel/random/uuid")
	if err != nil {
		return err
	}
	if err := os.WriteFile(source, id, 0o444); err != nil {
		return err
	}
	if err := mount.Bind(source, "proc/sys/kernel/random/boot_id", unix.MOUNT_ATTR_RDONLY); err != nil {
		return err
	}
	return os.Remove(source)
}

// mountPrivileged mounts /proc, /sys and /dev with nothing hidden.
func mountPrivileged(config initConfig) error {
	for _, m := range []struct {
		kind, dir string
		flags     uintptr
	}{
		{"proc", "proc", mount.DataOnly},
		{"sysfs", "sys", mount.DataOnly},
		{"cgroup2", "sys/fs/cgroup", mount.DataOnly},
		{"devtmpfs", "dev", unix.MS_NOSUID},
	} {
		if err := mount.New(m.kind, m.kind, m.dir, m.flags, ""); err != nil {
			return err
		}
	}
	if err := os.Remove("dev/ptmx"); err != nil {
		return err
	}
	return mountDevExtras(config.SharedMemory)
}

// mountUnprivileged mounts /proc, /sys and /dev, with their dangerous parts hidden or read-only.
func mountUnprivileged(config initConfig) error {
	if err := rootCgroupNamespace(config.CgroupTrees); err != nil {
		return err
	}
	return errors.Join(mountProc(config.ProcIsGuarded), mountSys(), mountCgroups(), mountDev(config.SharedMemory))
}

func mountProc(isGuarded bool) error {
	if err := mount.New("proc", "proc", "proc", mount.DataOnly, ""); err != nil || isGuarded {
		return err
	}
	for _, name := range []string{"bus", "fs", "irq", "mtrr", "sys", "sysrq-trigger"} {
		path := filepath.Join("proc", name)
		if err := mount.Bind(path, path, unix.MOUNT_ATTR_RDONLY); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return hide("proc/acpi", "proc/asound", "proc/interrupts", "proc/kcore", "proc/keys", "proc/kmsg",
		"proc/latency_stats", "proc/sched_debug", "proc/scsi", "proc/timer_list")
}

func mountSys() error {
	if err := mount.New("sysfs", "sysfs", "sys", mount.DataOnly|unix.MS_RDONLY, ""); err != nil {
		return err
	}
	return hide("sys/firmware", "sys/devices/virtual/powercap", "sys/devices/virtual/block")
}

// hide covers those of the paths that exist with something empty.
func hide(paths ...string) error {
	for _, path := range paths {
		info, err := os.Stat(path)
		switch {
		case err != nil:
			continue
		case info.IsDir():
			err = mount.New("tmpfs", "tmpfs", path, mount.DataOnly|unix.MS_RDONLY, "")
		default:
			err = mount.Bind(os.DevNull, path, unix.MOUNT_ATTR_RDONLY)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func mountDev(sharedMemory int64) error {
	if err := mount.New("tmpfs", "tmpfs", "dev", mount.DataOnly, "mode=755,size=1m,nr_inodes=1k"); err != nil {
		return err
	}
	err := mountDevExtras(sharedMemory)
	for _, device := range agent.Devices() {
		// Read-only protects the node's mode and owner. The device still takes writes.
		err = errors.Join(err, mount.Bind(device, "."+device, unix.MOUNT_ATTR_RDONLY))
	}
	return err
}

// mountDevExtras adds the parts of /dev that are not device nodes.
func mountDevExtras(sharedMemory int64) error {
	err := errors.Join(
		mount.New("devpts", "devpts", "dev/pts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"),
		mount.New("tmpfs", "shm", "dev/shm", mount.DataOnly, fmt.Sprintf("mode=1777,size=%d", sharedMemory)),
	)
	for name, target := range map[string]string{
		"ptmx": "pts/ptmx", "fd": "/proc/self/fd",
		"stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	} {
		err = errors.Join(err, os.Symlink(target, "dev/"+name))
	}
	return err
}
