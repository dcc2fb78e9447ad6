package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/fork"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
	"github.com/paddock-sandbox/paddock/internal/sys/unixsock"
)

// shutdownSignals are how reboot, halt and poweroff ask the first process to shut down.
var shutdownSignals = []os.Signal{syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2}

type initConfig struct {
	SharedMemory int64
	Privileged   bool
	// ProcIsGuarded says that no part of /proc needs covering: see [guardProc].
	ProcIsGuarded bool
	// SharesKernel says that the kernel is the host's.
	SharesKernel bool
}

// createNamespaces makes the namespaces that separate the workload from the agent, and
// leaves the calling thread in them.
func (w *workload) createNamespaces(config initConfig) error {
	namespaces := unix.CLONE_FS | unix.CLONE_NEWNS | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS
	if config.Privileged { // any other command makes its own
		namespaces |= unix.CLONE_NEWCGROUP
	}
	if err := unix.Unshare(namespaces); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := prepareRoot(); err != nil {
		return err
	}
	if err := w.startInit(config.Privileged); err != nil {
		return fmt.Errorf("start init: %w", err)
	}
	if err := enterRoot(config); err != nil {
		return err
	}
	return w.enter(unix.CLONE_NEWPID)
}

// prepareRoot readies the workload's root filesystem for the mounts on it.
func prepareRoot() error {
	if err := mount.Detach(); err != nil {
		return err
	}
	// A user namespace may pivot only to a mount of its own.
	if err := mount.Bind(agent.RootDir, agent.RootDir, 0); err != nil {
		return err
	}
	for _, name := range []string{"proc", "sys", "dev"} {
		// The image could make these links, to divert what is mounted on them.
		dir := filepath.Join(agent.RootDir, name)
		if info, err := os.Lstat(dir); err == nil && !info.IsDir() {
			if err := os.Remove(dir); err != nil {
				return err
			}
		}
	}
	return os.MkdirAll(agent.RootDir+"/proc", 0o755)
}

// startInit starts the first process of a new pid namespace. It mounts /proc, which only a process
// in there can, and waits to be killed or asked to shut down.
func (w *workload) startInit(privileged bool) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	attr := fork.Attr{Namespaces: unix.CLONE_NEWPID, Stdio: [3]*os.File{null, null, null}}

	s := new(fork.Script)
	s.Call("start a session", unix.SYS_SETSID)
	s.Call("mount /proc", unix.SYS_MOUNT, s.String("proc"), s.String(agent.RootDir+"/proc"), s.String("proc"), mount.DataOnly)
	// With SIGCHLD ignored, the kernel reaps orphans for it.
	const signalSetSize = 8
	ignore := [4]uintptr{1} // a struct sigaction with SIG_IGN
	s.Call("ignore SIGCHLD", unix.SYS_RT_SIGACTION, uintptr(unix.SIGCHLD), fork.Pointer(s, &ignore), 0, signalSetSize)
	if privileged {
		w.bootConn, attr.Stdio[0], err = unixsock.Pair()
		if err != nil {
			return err
		}
		defer attr.Stdio[0].Close()
		s.Exec("/proc/self/exe", []string{"paddock-guest", initRole}, []string{"GOMAXPROCS=1"})
	} else {
		var set uint64
		for _, sig := range shutdownSignals {
			set |= 1 << (sig.(syscall.Signal) - 1)
		}
		s.Call("block signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_BLOCK, fork.Pointer(s, &set), 0, signalSetSize)
		s.Ready()
		s.Call("wait for a signal", unix.SYS_RT_SIGTIMEDWAIT, fork.Pointer(s, &set), 0, 0, signalSetSize)
	}

	child, err := s.Start(attr)
	if err != nil {
		return err
	}
	if err := child.Await(); err != nil {
		return err
	}
	w.init = child.Process
	w.pidfd, err = unix.PidfdOpen(child.Pid, 0)
	go func() {
		// The first process of a namespace is the last to go.
		w.initExit = awaitExit(w.init)
		close(w.ended)
	}()
	return os.NewSyscallError("pidfd_open", err)
}

// enterRoot gives the workload's namespaces their root filesystem and name.
func enterRoot(config initConfig) error {
	if err := os.Chdir(agent.RootDir); err != nil {
		return err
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

// mountPrivileged mounts /sys and /dev with nothing hidden.
func mountPrivileged(config initConfig) error {
	for _, m := range []struct {
		kind, dir string
		flags     uintptr
	}{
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

// mountUnprivileged mounts /sys and /dev. It hides their dangerous parts and those of /proc, or makes them read-only.
func mountUnprivileged(config initConfig) error {
	return errors.Join(coverProc(config.ProcIsGuarded), mountSys(), mountCgroups(), mountDev(config.SharedMemory))
}

func coverProc(isGuarded bool) error {
	if isGuarded {
		return nil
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
