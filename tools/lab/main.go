// Command lab runs a command on an emulated host that has working KVM and cgroups v2
// alone, so that Cloud Hypervisor can be tested on machines that have neither.
//
//	lab COMMAND [ARG]...
//
// The command runs as root in the same directory, with no input and no network. It
// sees this machine's files, and what it writes is thrown away. Its output and status
// become lab's own, which makes lab a fit for `go test -exec`.
//
// PADDOCK_LAB_FILESYSTEM chooses ext4, xfs or btrfs for the host's disk. PADDOCK_LAB_ROOT
// names a directory with an installed system: the host then boots a copy of that, with
// its kernel and its systemd, and sees only the command and its directory of ours.
//
// The same static binary is the emulated host's init.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// Lab's own exit statuses, chosen as `paddock run` and shells choose theirs.
const (
	statusFailed      = 125
	statusNotStarted  = 127
	statusSignalled   = 128
	statusInterrupted = statusSignalled + int(syscall.SIGINT)
)

func main() {
	if os.Getpid() == 1 && os.Args[0] == "/init" {
		// When init exits the kernel panics and QEMU ends, and the host shows the console.
		fmt.Fprintln(os.Stderr, "lab init:", serve())
		os.Exit(statusFailed)
	}
	if os.Args[0] == runnerName {
		fmt.Fprintln(os.Stderr, "lab runner:", runUnderSystemd())
		_ = syscall.Reboot(syscall.LINUX_REBOOT_CMD_RESTART) // which ends QEMU too
		os.Exit(statusFailed)
	}
	status, err := run(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		status = statusFailed
	}
	os.Exit(status)
}

func run(args []string) (int, error) {
	if len(args) == 0 {
		return 0, errors.New("usage: lab COMMAND [ARG...]")
	}
	if os.Geteuid() != 0 {
		return 0, errors.New("sharing this machine's files needs root; use `make lab`")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	root := os.Getenv("PADDOCK_LAB_ROOT")
	j, k, err := newJob(args, root)
	if err != nil {
		return 0, err
	}
	var status int
	err = thread.Do(func() (err error) {
		status, err = emulate(ctx, k, root, j)
		return err
	})
	if ctx.Err() != nil {
		return statusInterrupted, nil
	}
	return status, err
}
