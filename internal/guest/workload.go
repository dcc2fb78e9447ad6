package guest

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/seccomp"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// A workload is the set of namespaces in which a task's commands run.
type workload struct {
	keeper *helper
	pidfd  int // the keeper's
	// ended is closed when the last process has gone. Before that, shutDown is set
	// if the workload itself caused it.
	ended    chan struct{}
	shutDown bool

	doors   []*os.File
	user    account
	workDir string
	seccomp seccomp.Profile
	// nursery runs functions on the thread that all launchers are born of, so that
	// they share one Landlock domain and can debug one another.
	nursery chan func()

	mu   sync.Mutex
	env  map[string]string
	main *os.Process
}

func newWorkload(orders keeperOrders, doors []*os.File, landlock bool) (*workload, error) {
	w := &workload{ended: make(chan struct{}), nursery: make(chan func()), doors: doors}
	if err := w.startKeeper(orders); err != nil {
		return nil, fmt.Errorf("create the workload's namespaces: %w", err)
	}
	if err := w.inside(writeNetworkFiles); err != nil {
		return nil, err
	}
	if orders.Privileged {
		if err := w.provideDockerData(); err != nil {
			return nil, fmt.Errorf("mount a directory for Docker: %w", err)
		}
	}
	return w, w.startNursery(landlock)
}

func (w *workload) startKeeper(orders keeperOrders) (err error) {
	attr := &syscall.SysProcAttr{Cloneflags: workloadNamespaces, Setsid: true, PidFD: &w.pidfd}
	if w.keeper, err = startHelper(keeperRole, []*os.File{nil, nil, nil}, attr); err != nil {
		return err
	}
	if err := w.keeper.order(orders); err != nil {
		return err
	}
	go func() {
		// The first process of a namespace is the last to go.
		state, err := w.keeper.Wait()
		w.shutDown = err != nil || exitOf(state).Signal != int(syscall.SIGKILL)
		close(w.ended)
	}()
	return nil
}

// moveIn adapts the image to its first task. It runs inside.
func (w *workload) moveIn(req agent.SetupRequest) error {
	w.seccomp = req.Seccomp
	if err := w.assign(req); err != nil {
		return err
	}
	if req.ImageWorkDir == "" {
		return nil
	}
	return os.MkdirAll(req.ImageWorkDir, 0o755)
}

// assign settles how commands are run from now on. It runs inside.
func (w *workload) assign(req agent.SetupRequest) (err error) {
	if w.user, err = lookUpAccount(req.User); err != nil {
		return err
	}
	w.workDir = cmp.Or(req.WorkDir, "/")
	w.env = withDefaults(req.Env, map[string]string{"PATH": defaultPath, "HOME": w.user.Home, "HOSTNAME": hostname})
	return nil
}

func (w *workload) startNursery(landlock bool) error {
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return err
	}
	defer self.Close()

	ready := make(chan error)
	thread.Go(func() {
		err := w.enter(workloadNamespaces)
		if err == nil && landlock {
			err = confineToRoot(self)
		}
		ready <- err
		if err != nil {
			return
		}
		for f := range w.nursery {
			f()
		}
	})
	return <-ready
}

// inside runs f with the workload's root as its own, so that no link in the image
// leads anywhere else.
func (w *workload) inside(f func() error) error {
	return thread.Do(func() error {
		if err := w.enter(unix.CLONE_NEWNS); err != nil {
			return err
		}
		return f()
	})
}

// enter moves the calling thread into some of the workload's namespaces.
func (w *workload) enter(namespaces int) error {
	err := unix.Unshare(unix.CLONE_FS)
	if err == nil {
		err = unix.Setns(w.pidfd, namespaces)
	}
	if err != nil {
		return fmt.Errorf("enter the workload's namespaces: %w", err)
	}
	return nil
}

// end kills all of the workload, and waits until it has gone.
func (w *workload) end() {
	_ = w.keeper.Kill() // it may have gone already
	<-w.ended
}

// wasShutDown reports whether the workload has ended by its own doing.
func (w *workload) wasShutDown() bool {
	select {
	case <-w.ended:
		return w.shutDown
	default:
		return false
	}
}
