package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// A workload is the set of namespaces in which a task's commands run.
type workload struct {
	init  *os.Process
	pidfd int // init's
	// bootConn takes the configuration with which a privileged init becomes systemd, and hasBooted says that it has.
	bootConn  *os.File
	hasBooted atomic.Bool
	// ended is closed when the last process has gone. Before that, initExit is set.
	ended    chan struct{}
	initExit process.Exit

	cgroup  workloadCgroup
	user    account
	workDir string
	seccomp seccomp.Profile
	// launchThread runs functions on the one thread that starts all commands. They
	// thus share a Landlock domain, and can debug one another.
	launchThread chan func()
	// step is set once a step of a build has begun.
	step atomic.Pointer[buildStep]
	// lastMain is the latest main command, which outlasts the set-up of a clone.
	lastMain atomic.Pointer[command]

	mu   sync.Mutex
	env  map[string]string
	main *os.Process
	// preparedBundles are what prepareStores returned, until trust has used them.
	preparedBundles []string
}

func newWorkload(config initConfig, joinFiles []*os.File) (*workload, error) {
	if err := setResourceLimits(!config.SharesKernel); err != nil {
		return nil, fmt.Errorf("set resource limits: %w", err)
	}
	group, err := openWorkloadCgroup(joinFiles)
	if err != nil {
		return nil, err
	}
	w := &workload{ended: make(chan struct{}), launchThread: make(chan func()), cgroup: group}
	thread.Go(func() {
		for f := range w.launchThread {
			f()
		}
	})
	if err := w.onLaunchThread(func() error { return w.confineLaunchThread(config) }); err != nil {
		return nil, err
	}
	if err := w.inWorkloadRoot(writeNetworkFiles); err != nil {
		return nil, err
	}
	if config.Privileged {
		if err := w.mountDockerData(); err != nil {
			return nil, fmt.Errorf("mount a directory for Docker: %w", err)
		}
	}
	return w, nil
}

func (w *workload) onLaunchThread(f func() error) error {
	done := make(chan error)
	w.launchThread <- func() { done <- f() }
	return <-done
}

// confineLaunchThread gives the calling thread all the confinement that commands have in common.
func (w *workload) confineLaunchThread(config initConfig) error {
	if err := w.createNamespaces(config); err != nil {
		return fmt.Errorf("create the workload's namespaces: %w", err)
	}
	if config.Privileged {
		return nil
	}
	if err := boundCapabilities(rootCapabilities(!config.SharesKernel)); err != nil {
		return fmt.Errorf("limit capabilities: %w", err)
	}
	if config.SharesKernel { // a further defence for the host's kernel
		return confineToRoot()
	}
	return nil
}

// setTask decides how commands are run from now on. It runs in the workload's root.
func (w *workload) setTask(req agent.SetupRequest, isClone bool) error {
	user, err := lookUpAccount(req.User)
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.main = nil
	w.user = user
	w.workDir = cmp.Or(req.WorkDir, "/")
	w.env = withDefaults(req.Env, map[string]string{"PATH": defaultPath, "HOME": user.Home, "HOSTNAME": hostname})
	if isClone {
		return nil
	}
	w.seccomp = req.Seccomp
	if req.ImageWorkDir == "" {
		return nil
	}
	return os.MkdirAll(req.ImageWorkDir, 0o755)
}

// inWorkloadRoot runs f with the workload's root as its own, so that no link in the image
// leads anywhere else.
func (w *workload) inWorkloadRoot(f func() error) error {
	return thread.Do(func() error {
		if err := w.enter(unix.CLONE_NEWNS); err != nil {
			return err
		}
		return f()
	})
}

// enter moves the calling thread into some of the workload's namespaces.
func (w *workload) enter(namespaces int) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return fmt.Errorf("give a thread its own root: %w", err)
	}
	if err := unix.Setns(w.pidfd, namespaces); err != nil {
		return fmt.Errorf("enter the workload's namespaces: %w", err)
	}
	return nil
}

// end kills all of the workload, and waits until it has gone.
func (w *workload) end() {
	_ = w.init.Kill() // it may have gone already
	// Init cannot end before the children that a command has given us, with CLONE_PARENT, have been
	// waited for. A child that stays a zombie from one look to the next is one of those.
	for earlier := 0; ; {
		select {
		case <-w.ended:
			return
		case <-time.After(250 * time.Millisecond):
		}
		zombie := firstZombie()
		for isStray := zombie == earlier; isStray && zombie != 0 && zombie != w.init.Pid; zombie = firstZombie() {
			_, _ = unix.Wait4(zombie, nil, unix.WNOHANG|unix.WALL, nil)
		}
		earlier = zombie
	}
}

// firstZombie returns a child that has ended and not been waited for, or zero.
func firstZombie() int {
	var info unix.Siginfo
	_ = unix.Waitid(unix.P_ALL, 0, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT|unix.WALL, nil) // there may be no child
	const pidOffset = 16                                                                         // on a 64-bit machine
	return int(*(*int32)(unsafe.Add(unsafe.Pointer(&info), pidOffset)))
}

// shutdownError returns an error if the workload has ended by its own doing.
func (w *workload) shutdownError() error {
	select {
	case <-w.ended:
		// Systemd's end is that of a command, except for a reboot, which the kernel marks with SIGHUP.
		signal := syscall.Signal(w.initExit.Signal)
		if signal == syscall.SIGHUP || signal != syscall.SIGKILL && !w.hasBooted.Load() {
			return errors.New("the workload rebooted or shut down its sandbox")
		}
	default:
	}
	return nil
}
