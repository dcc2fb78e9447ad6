package guest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

var errShutDown = errors.New("the workload rebooted or shut down its sandbox")

// run serves one command from its start to its exit.
func (w *workload) run(ctx context.Context, req agent.RunRequest, s *wire.Stream) error {
	if len(req.Argv) == 0 {
		return errors.New("no command was given")
	}
	if req.Main && slices.Equal(req.Argv, []string{interact.Idle}) {
		if req.DryRun {
			return s.Send(agent.RunResponse{})
		}
		return w.idle(ctx, s)
	}
	inherited := w.lineage()
	var terminal *process.Size
	if req.TTY {
		terminal = new(process.Size)
	}
	orders := w.orders(req.Argv)
	orders.DryRun = req.DryRun
	command, streams, err := w.start(orders, terminal)
	if f, ok := errors.AsType[*failure](err); ok {
		return s.Send(agent.RunResponse{Failure: f.Message, ExitCode: f.ExitCode})
	} else if err != nil {
		return err
	}
	if req.DryRun {
		_, _ = command.Wait() // it has said all it had to
		streams.close()
		return s.Send(agent.RunResponse{})
	}
	defer func() {
		if req.Keep || inherited() {
			streams.abandon()
		} else {
			streams.close()
		}
	}()
	if req.Main {
		w.mu.Lock()
		w.main = command
		w.mu.Unlock()
	}
	// If this fails, so does the stream below, and that ends the command.
	_ = s.Send(agent.RunResponse{})

	return process.Serve(ctx, s, func(ctx context.Context, stdio process.IO) (process.Exit, error) {
		drain := streams.connect(ctx, outlasting(stdio, inherited))
		stop := context.AfterFunc(ctx, func() {
			if !inherited() {
				_ = syscall.Kill(-command.Pid, syscall.SIGKILL)
			}
		})
		state, err := command.Wait()
		stop()
		if req.Main && !req.Keep && !inherited() {
			w.end()
		}
		drain()

		switch {
		case err != nil:
			return process.Exit{}, err
		case req.Main && w.wasShutDown():
			return process.Exit{}, errShutDown
		}
		return exitOf(state), nil
	})
}

// orders describe a command as the task would run it.
func (w *workload) orders(argv []string) launchOrders {
	w.mu.Lock()
	defer w.mu.Unlock()
	return launchOrders{Argv: argv, Env: maps.Clone(w.env), WorkDir: w.workDir, User: w.user, Seccomp: w.seccomp, Doors: len(w.doors)}
}

// start starts a command on pipes, or on a terminal if it is given the size of one.
func (w *workload) start(orders launchOrders, terminal *process.Size) (*os.Process, *streams, error) {
	open := openPipes
	if terminal != nil {
		open = func() (*streams, error) { return openTerminal(*terminal) }
		orders.Env = withDefaults(orders.Env, map[string]string{"TERM": "xterm"})
	}

	var (
		s        *streams
		launcher *helper
		started  = make(chan error)
	)
	w.nursery <- func() {
		var err error
		if s, err = open(); err == nil {
			attr := &syscall.SysProcAttr{Setsid: true, Setctty: terminal != nil}
			launcher, err = startHelper(launcherRole, append(s.theirs[:], w.doors...), attr)
			s.closeTheirs()
		}
		started <- err
	}
	err := <-started
	if err != nil {
		err = fmt.Errorf("start a process in the sandbox: %w", err)
	} else {
		err = launcher.order(orders)
	}
	if err != nil {
		s.close()
		return nil, nil, err
	}
	return launcher.Process, s, nil
}

// signal signals the main command. An interrupt goes to its whole process group,
// as it does from a terminal.
func (w *workload) signal(sig syscall.Signal) error {
	w.mu.Lock()
	main := w.main
	w.mu.Unlock()

	var err error
	switch {
	case main == nil:
		return errors.New("the command has not started")
	case main == w.keeper.Process:
		w.end()
	case sig == syscall.SIGINT:
		err = syscall.Kill(-main.Pid, sig)
	default:
		err = main.Signal(sig)
	}
	if errors.Is(err, os.ErrProcessDone) || errors.Is(err, syscall.ESRCH) {
		return nil
	}
	return err
}

func exitOf(state *os.ProcessState) process.Exit {
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return process.Killed(int(status.Signal()))
	}
	return process.Exit{Code: state.ExitCode()}
}
