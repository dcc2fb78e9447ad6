// Package guest is the agent inside a sandbox, the same under every isolation.
// One binary has three roles:
//
//   - The agent is the sandbox's first process, and serves the supervisor. It forks each
//     command, which drops its privileges and executes its program.
//   - Init is the first process of the workload's namespaces. It only reaps orphans, and when it ends, the
//     workload does. It is a fork too, and executes this program only if it may have to become systemd.
//   - Under the name runc, it makes a privileged task's containers trust the sandbox's CA.
//
// The workload cannot see the agent. All it can do to init is to ask for a shutdown,
// which ends its own sandbox.
//
// A function that "runs in the workload's root" is called through
// [workload.inWorkloadRoot]. The files that it meets may be hostile.
package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// initRole is the first argument of a privileged workload's init.
const initRole = "keep"

var errHungUp = errors.New("the supervisor hung up")

// Main runs the role that args name.
func Main(args []string) error {
	if filepath.Base(os.Args[0]) == filepath.Base(runcWrapper) {
		return wrapRunc(args)
	}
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
	case initRole:
		return runPrivilegedInit()
	case agent.OverVsock, agent.OverSerial:
		thread.RelaxTimers()
		return serveVM(args[0])
	case agent.InNamespace:
		thread.RelaxTimers()
		count, err := strconv.Atoi(args[len(args)-1])
		if err != nil {
			return fmt.Errorf("read the number of cgroup files: %w", err)
		}
		files := extraFiles(1 + count)
		(&server{joinFiles: files[1:]}).operations().Serve(context.Background(), files[0])
		return errHungUp
	}
	return fmt.Errorf("unknown role %q", args[0])
}

// extraFiles returns the first n descriptors after the standard three, and marks them
// close-on-exec.
func extraFiles(n int) []*os.File {
	files := make([]*os.File, n)
	for i := range files {
		syscall.CloseOnExec(3 + i)
		files[i] = os.NewFile(uintptr(3+i), "inherited")
	}
	return files
}
