package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// A daemon is a server that logs to a file.
type daemon struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

// startDaemon runs a program, on a machine if that is not nil, and returns once ready succeeds.
func startDaemon(ctx context.Context, machine *testbed.Machine, log string, ready func() error, program string, args ...string) (*daemon, error) {
	if !testbed.Entered() {
		return nil, fmt.Errorf("%s may only run in a testbed", program)
	}
	out, err := os.OpenFile(log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer out.Close()

	d := &daemon{cmd: exec.Command(program, args...), log: log, exited: make(chan struct{})}
	d.cmd.Stdout, d.cmd.Stderr = out, out
	// Ctrl-C goes to us alone, so that things stop in order. If we crash, the end
	// of the thread below takes the daemon along.
	d.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGTERM}
	started := make(chan error)
	thread.Go(func() {
		defer close(d.exited)
		if machine != nil {
			if err := unix.Setns(int(machine.Network.Fd()), unix.CLONE_NEWNET); err != nil {
				started <- err
				return
			}
		}
		started <- d.cmd.Start()
		_ = d.cmd.Wait() // the log says more than the status
	})
	if err := <-started; errors.Is(err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%s is not on PATH; `make setup` installs it", program)
	} else if err != nil {
		return nil, err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() { <-d.exited; cancel() }()
	if err := testbed.Await(ctx, 2*time.Minute, ready); err != nil {
		d.stop(syscall.SIGTERM)
		return nil, fmt.Errorf("%s did not come up: %w\n%s", program, err, d.tail())
	}
	return d, nil
}

// stop signals the daemon and waits for its end, which it forces if need be.
func (d *daemon) stop(sig syscall.Signal) {
	_ = d.cmd.Process.Signal(sig) // it may have ended already
	select {
	case <-d.exited:
	case <-time.After(testbed.Scale(30 * time.Second)):
		_ = d.cmd.Process.Kill()
		<-d.exited
	}
}

// tail returns the end of the daemon's log.
func (d *daemon) tail() string {
	data, err := os.ReadFile(d.log)
	if err != nil {
		return err.Error()
	}
	lines := strings.SplitAfter(string(data), "\n")
	return strings.Join(lines[max(0, len(lines)-30):], "")
}
