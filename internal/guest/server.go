package guest

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/localport"
)

// A server answers the supervisor, which it trusts to call Prepare and Setup first.
type server struct {
	vm        *vm            // nil under namespace isolation
	joinFiles []*os.File     // of the workload's cgroup
	ports     *localport.Set // in a VM

	mu       sync.Mutex
	workload *workload
	isSetUp  bool // by this supervisor, or by that of the VM that this is a clone of
}

// operations returns all that the agent serves.
func (srv *server) operations() wire.Mux {
	// Commands must not inherit whatever signals our ancestors ignored.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT)

	mux := wire.Mux{}
	handleAction(mux, agent.Hello, func(wire.None) error { return nil })
	handleAction(mux, agent.Prepare, srv.prepare)
	agent.Setup.Handle(mux, srv.setup)
	agent.Trust.HandleStream(mux, srv.serveTrust)
	handleAction(mux, agent.MountVolumes, srv.mountVolumes)
	agent.Unpack.HandleStream(mux, srv.unpack)
	handleAction(mux, agent.WriteFile, func(f agent.File) error {
		return srv.current().inWorkloadRoot(func() error { return replaceFile(f.Path, f.Content) })
	})
	agent.Run.HandleStream(mux, srv.run)
	agent.Adopt.HandleStream(mux, srv.adopt)
	handleAction(mux, agent.Signal, func(sig syscall.Signal) error { return srv.current().signal(sig) })
	agent.Layer.HandleStream(mux, srv.sendLayer)
	handleAction(mux, agent.Sync, func(wire.None) error { return syncRoot() })
	agent.ListTree.Handle(mux, listTree)
	agent.Finish.Handle(mux, srv.finish)
	srv.serveInteraction(mux)
	srv.serveWorkspace(mux)
	if srv.vm != nil {
		srv.servePorts(mux)
		agent.Audit.HandleStream(mux, srv.vm.streamAudit)
		agent.PrepareTrust.HandleStream(mux, srv.servePrepareTrust)
		agent.Freeze.Handle(mux, srv.vm.freeze)
		handleAction(mux, agent.Refresh, refresh)
		handleAction(mux, agent.Rename, func(name string) error { return srv.current().rename(name) })
	}
	return mux
}

// handleAction serves an operation that has no result and cannot be cancelled.
func handleAction[Request any](mux wire.Mux, op wire.Op[Request, wire.None], action func(Request) error) {
	op.Handle(mux, func(_ context.Context, req Request) (wire.None, error) { return wire.None{}, action(req) })
}

func (srv *server) current() *workload {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	return srv.workload
}

func (srv *server) prepare(req agent.PrepareRequest) (err error) {
	srv.mu.Lock()
	defer srv.mu.Unlock()

	if srv.vm == nil {
		err = limitUserNamespace()
	} else {
		srv.joinFiles, err = srv.vm.prepare(req)
	}
	if err != nil {
		return err
	}
	if err := configureNetwork(); err != nil {
		return fmt.Errorf("configure the network: %w", err)
	}
	config := initConfig{SharedMemory: req.SharedMemory, Privileged: req.Privileged, SharesKernel: srv.vm == nil}
	if srv.vm != nil && !req.Privileged {
		config.ProcIsGuarded, err = guardProc()
		if err != nil {
			return err
		}
	}
	srv.workload, err = newWorkload(config, srv.joinFiles)
	return err
}

// setup gives the workload its task. In a clone the workload exists and is frozen: its
// processes keep their user and environment, and new commands get those of the new task.
func (srv *server) setup(_ context.Context, req agent.SetupRequest) (resp agent.SetupResponse, err error) {
	srv.mu.Lock()
	defer srv.mu.Unlock()

	isClone := srv.isSetUp
	srv.isSetUp = true
	if srv.vm != nil {
		srv.ports.Clear() // of the group that a clone's original was in
		if err := srv.vm.setup(req.Pids, isClone); err != nil {
			return resp, err
		}
	}
	err = srv.workload.inWorkloadRoot(func() error {
		resp.HasRoots = srv.workload.hasRoots()
		return srv.workload.setTask(req, isClone)
	})
	return resp, err
}

func (srv *server) finish(context.Context, wire.None) (report agent.Report, err error) {
	srv.current().end()
	report.DiskFull = diskFull()
	if srv.vm != nil {
		report.Hits, err = srv.vm.finish()
	}
	return report, err
}

// limitUserNamespace limits what the kernel would otherwise let a user namespace
// take from the quota of its creator, the host's root.
func limitUserNamespace() error {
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

func syncRoot() error {
	root, err := os.Open(agent.RootDir)
	if err != nil {
		return err
	}
	defer root.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(root.Fd())))
}

func diskFull() bool {
	const slack = 256 << 10 // a failed write can leave this much
	var stat unix.Statfs_t
	if err := unix.Statfs(agent.RootDir, &stat); err != nil {
		return false
	}
	return stat.Bavail*uint64(stat.Bsize) < slack || stat.Ffree == 0
}
