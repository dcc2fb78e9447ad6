package guest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/sys/mount"
)

// Systemd boots only as the first process. So if it is a task's command, init executes it in
// its own place, and other commands then run beside the services, as on a machine.

// systemdCgroup is beside the commands' own. Systemd divides it, so they could not enter it.
const systemdCgroup = "limits/systemd"

// powerOff is the signal that has systemd stop its services and the machine: SIGRTMIN+4.
const powerOff = syscall.Signal(38)

// A bootConfig tells init to become systemd.
type bootConfig struct {
	Launch launchConfig
	// Terminal is the number of the terminal that is to be the console.
	Terminal int
}

// bootsSystemd reports whether a command is systemd, as the system's manager.
func (w *workload) bootsSystemd(config launchConfig) (boots bool) {
	name := filepath.Base(config.Argv[0])
	if name != "init" && (name != "systemd" || len(config.Argv) > 1) {
		return false
	}
	// A command that cannot be found is reported when it starts.
	_ = w.inWorkloadRoot(func() error {
		path, err := findCommand(config.Argv[0], config.Env["PATH"])
		if err == nil {
			path, err = filepath.EvalSymlinks(path)
		}
		boots = filepath.Base(path) == "systemd"
		return err
	})
	return boots
}

// startSystemd is [workload.start] for such a command. Its streams are the console.
func (w *workload) startSystemd(config launchConfig, terminal *process.Size) (*command, error) {
	if w.hasBooted.Swap(true) {
		return nil, &launchError{"systemd is running already, in the snapshot's memory: give the task another command", cannotExecute}
	}
	if terminal == nil {
		terminal = new(process.Size)
	}
	config.Env = withDefaults(config.Env, map[string]string{"container": "paddock"}) // or it would take over the disks
	boot, c := bootConfig{Launch: config}, newCommand()
	err := w.onLaunchThread(func() (err error) {
		c.streams, err = openTerminal(*terminal)
		return err
	})
	if err == nil {
		err = withFD(c.streams.stdin, func(fd int) (err error) {
			boot.Terminal, err = unix.IoctlGetInt(fd, unix.TIOCGPTN)
			return err
		})
	}
	if err == nil {
		err = w.sendBootConfig(boot)
	}
	if err != nil {
		c.streams.close()
		return nil, fmt.Errorf("start systemd: %w", err)
	}
	// The child's end of the terminal stays open, since systemd opens the console only to write.
	c.process = w.init
	c.awaitExit = func() process.Exit {
		<-w.ended
		if w.initExit.Signal == int(syscall.SIGINT) { // the kernel's sign of a halt
			return process.Exit{}
		}
		return w.initExit
	}
	return c, nil
}

// sendBootConfig waits until init has become systemd. If that fails, the workload is ended.
func (w *workload) sendBootConfig(config bootConfig) error {
	defer w.bootConn.Close()
	failure := new(launchError)
	err := json.NewEncoder(w.bootConn).Encode(config)
	if err == nil {
		err = json.NewDecoder(w.bootConn).Decode(failure)
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	w.end()
	if err != nil {
		return fmt.Errorf("configure init: %w", err)
	}
	return failure
}

// runPrivilegedInit does what any init does, until a bootConfig arrives on its standard input.
func runPrivilegedInit() error {
	signal.Ignore()
	shutdown := make(chan os.Signal, 1)
	signal.Notify(shutdown, shutdownSignals...)
	go func() {
		<-shutdown
		os.Exit(0)
	}()

	// Systemd gets /dev/null in its place, so the agent sees it close.
	fd, err := unix.FcntlInt(0, unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		err = unix.Dup3(1, 0, 0)
	}
	if err != nil {
		return fmt.Errorf("move standard input: %w", err)
	}
	conn := os.NewFile(uintptr(fd), "boot")
	var config bootConfig
	if err := json.NewDecoder(conn).Decode(&config); err != nil {
		return err
	}
	return json.NewEncoder(conn).Encode(asLaunchError(becomeSystemd(config)))
}

// becomeSystemd returns only if it fails. It runs in init, on its main thread.
func becomeSystemd(config bootConfig) error {
	if err := mount.Bind(fmt.Sprintf("/dev/pts/%d", config.Terminal), "/dev/console", 0); err != nil {
		return err
	}
	// Systemd would cover a /run that is not a mount, and with it Paddock's files.
	if err := os.MkdirAll("/run", 0o755); err != nil {
		return err
	}
	if err := mount.Bind("/run", "/run", 0); err != nil {
		return err
	}
	own, err := os.OpenFile(filepath.Join(cgroupDir, systemdCgroup, "cgroup.procs"), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer own.Close()
	if err := showOnlyOwnCgroup(own); err != nil {
		return err
	}

	launch := config.Launch
	path, err := findCommand(launch.Argv[0], launch.Env["PATH"])
	if err != nil {
		return err
	}
	env := environ(launch.Env)
	if err := setResourceLimits(true); err != nil { // the runtime has changed one
		return fmt.Errorf("set resource limits: %w", err)
	}
	if err := launch.Seccomp.Filter().InstallOnThread(); err != nil {
		return err
	}
	// This comes last because our own threads may be more than the cgroup allows.
	if err := joinCgroup(own); err != nil {
		return err
	}
	return explainExec(path, syscall.Exec(path, launch.Argv, env))
}

// joinCgroup takes a cgroup.procs file. Its raw call gives the runtime no cause to start
// a thread, which the cgroup might not allow.
func joinCgroup(procs *os.File) error {
	self := byte('0')
	if _, _, errno := unix.RawSyscall(unix.SYS_WRITE, procs.Fd(), uintptr(unsafe.Pointer(&self)), 1); errno != 0 {
		return fmt.Errorf("enter a cgroup: %w", errno)
	}
	return nil
}

// showOnlyOwnCgroup makes systemd's cgroup look like the root, where container runtimes expect
// its slices. Their containers thus stay within the workload's limits, and freeze with it.
// Only a member can do that, so init is one for a moment.
func showOnlyOwnCgroup(own *os.File) error {
	root, err := os.OpenFile(filepath.Join(cgroupDir, "cgroup.procs"), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := joinCgroup(own); err != nil {
		return err
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_UNSHARE, unix.CLONE_NEWCGROUP, 0, 0); errno != 0 {
		return fmt.Errorf("make a cgroup namespace: %w", errno)
	}
	if err := joinCgroup(root); err != nil {
		return err
	}
	if err := unix.Unmount(cgroupDir, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", cgroupDir, err)
	}
	return mount.New("cgroup2", "cgroup2", cgroupDir, mount.DataOnly, "")
}
