// Package guest is the agent inside a sandbox, the same under every isolation.
// One binary plays three parts:
//
//   - The agent is the sandbox's first process, and serves the supervisor.
//   - The keeper is the first process of the workload's namespaces. It builds
//     their view of the filesystem and then only exists, so that they do.
//   - A launcher is born in those namespaces for each command, sheds its
//     privileges and becomes the command.
//
// The workload cannot see the agent. All it can do to the keeper is to ask for a
// shutdown, which ends its own sandbox.
package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	keeperRole   = "keep"
	launcherRole = "launch"
)

// Main plays the part that args name.
func Main(args []string) error {
	// Without this, a workload with our user ID could trace us or read our memory.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		return fmt.Errorf("become undumpable: %w", err)
	}
	syscall.Umask(0o022)
	if len(args) == 0 {
		return errors.New("this program is started by paddock")
	}

	switch args[0] {
	case agent.DoNothing:
		return nil
	case keeperRole:
		return keep()
	case launcherRole:
		return launch()
	case agent.OverVsock, agent.OverSerial:
		return serveVM(args[0])
	case agent.InNamespace:
		doors, err := strconv.Atoi(args[len(args)-1])
		if err != nil {
			return fmt.Errorf("count of doors: %w", err)
		}
		files := inherited(1 + doors)
		(&server{doors: files[1:]}).operations().Serve(context.Background(), files[0])
		return errHungUp
	}
	return fmt.Errorf("unknown part %q", args[0])
}

// inherited returns the first n descriptors after the standard three, and keeps
// them from being passed on.
func inherited(n int) []*os.File {
	files := make([]*os.File, n)
	for i := range files {
		syscall.CloseOnExec(3 + i)
		files[i] = os.NewFile(uintptr(3+i), "inherited")
	}
	return files
}

// A server answers one supervisor, which it trusts to call Prepare and Setup first.
type server struct {
	vm    *vm        // nil under namespace isolation
	doors []*os.File // to the workload's cgroup

	mu       sync.Mutex
	workload *workload
	occupied bool // by a task, this one or the one that it is a clone of
}

var errHungUp = errors.New("the supervisor hung up")

// operations readies the agent, and returns what it serves.
func (a *server) operations() wire.Mux {
	// Commands must not inherit whatever signals our ancestors ignored.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT)

	mux := wire.Mux{}
	agent.Hello.Handle(mux, func(context.Context, wire.None) (wire.None, error) { return wire.None{}, nil })
	agent.Prepare.Handle(mux, func(_ context.Context, req agent.PrepareRequest) (wire.None, error) {
		return wire.None{}, a.prepare(req)
	})
	agent.Setup.Handle(mux, a.setup)
	agent.Trust.HandleStream(mux, a.serveTrust)
	agent.Unpack.HandleStream(mux, func(_ context.Context, req agent.UnpackRequest, s *wire.Stream) error {
		return a.current().unpack(req.Dir, s)
	})
	agent.WriteFile.Handle(mux, func(_ context.Context, f agent.File) (wire.None, error) {
		return wire.None{}, a.current().inside(func() error { return replaceFile(f.Path, f.Content) })
	})
	agent.Run.HandleStream(mux, func(ctx context.Context, req agent.RunRequest, s *wire.Stream) error {
		return a.current().run(ctx, req, s)
	})
	agent.Signal.Handle(mux, func(_ context.Context, sig syscall.Signal) (wire.None, error) {
		return wire.None{}, a.current().signal(sig)
	})
	agent.Layer.HandleStream(mux, a.sendLayer)
	agent.Finish.Handle(mux, a.finish)
	a.serveState(mux)
	a.serveInteraction(mux)
	a.serveWorkspace(mux)
	if a.vm != nil {
		agent.Audit.HandleStream(mux, a.vm.streamAudit)
	}
	return mux
}

func (a *server) current() *workload {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.workload
}

func (a *server) prepare(req agent.PrepareRequest) (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.vm == nil {
		err = rationHostResources()
	} else if err = a.vm.prepare(req); err == nil {
		a.doors, err = a.vm.group.OpenJoinFiles()
	}
	if err != nil {
		return err
	}
	if err := configureNetwork(); err != nil {
		return fmt.Errorf("configure the network: %w", err)
	}
	// A VM's kernel is the workload's alone; the host's deserves another fence.
	a.workload, err = newWorkload(keeperOrders{req.SharedMemory, req.Privileged}, a.doors, a.vm == nil)
	return err
}

func (a *server) setup(_ context.Context, req agent.SetupRequest) (resp agent.SetupResponse, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()

	if a.occupied {
		return a.adopt(req)
	}
	a.occupied = true
	if a.vm != nil {
		if err := a.vm.setup(req); err != nil {
			return resp, err
		}
	}
	err = a.workload.inside(func() error {
		resp.HasRoots = imageRoots() != nil
		return a.workload.moveIn(req)
	})
	return resp, err
}

func (a *server) finish(context.Context, wire.None) (report agent.Report, err error) {
	a.current().end()
	report.DiskFull = diskFull()
	if a.vm != nil {
		report.Hits, err = a.vm.finish()
	}
	return report, err
}

// rationHostResources limits what the kernel would otherwise let a user namespace
// take from the quota of its creator, the host's root.
func rationHostResources() error {
	for name, limit := range map[string]string{
		"max_user_namespaces":   "0",
		"max_inotify_instances": "32",
		"max_inotify_watches":   "32768",
	} {
		if err := os.WriteFile("/proc/sys/user/"+name, []byte(limit), 0); err != nil {
			return err
		}
	}
	return nil
}

func diskFull() bool {
	const slack = 256 << 10 // a failed write can leave this much
	var fs unix.Statfs_t
	return unix.Statfs(agent.RootDir, &fs) == nil && (fs.Bavail*uint64(fs.Bsize) < slack || fs.Ffree == 0)
}
