package guest

import (
	"context"
	"errors"
	"os"
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// run serves agent.Run. The command is killed if the supervisor hangs up, unless the reason
// is that the VM has become a clone.
func (srv *server) run(ctx context.Context, req agent.RunRequest, s *wire.Stream) error {
	w := srv.current()
	if len(req.Argv) == 0 {
		return errors.New("no command was given")
	}
	if req.Main && slices.Equal(req.Argv, []string{interact.Idle}) {
		return w.runIdle(ctx, req, s)
	}
	startCount := cloneCount.Load()
	cloned := func() bool { return cloneCount.Load() != startCount }

	c, err := w.startRequested(req)
	if failure, ok := errors.AsType[*launchError](err); ok {
		return s.Send(agent.RunResponse{Failure: failure.Message, ExitCode: failure.ExitCode})
	} else if err != nil {
		return err
	}
	if req.DryRun {
		return s.Send(agent.RunResponse{})
	}

	var onExit func() error
	if req.Main {
		w.setMain(c.process)
		w.lastMain.Store(c)
		onExit = func() error {
			if !req.KeepChildren && !cloned() {
				w.end()
			}
			return w.shutdownError()
		}
	}
	reader := c.output.addReader(0)
	go func() {
		c.wait(onExit)
		if req.KeepChildren || cloned() {
			c.streams.discard()
		} else {
			c.streams.close()
		}
	}()
	err = c.serve(ctx, s, agent.RunResponse{}, reader, true)
	if !cloned() {
		_ = c.kill(syscall.SIGKILL) // it has usually ended
	}
	return err
}

// startRequested starts a request's command. In a dry run it only checks it, and returns none.
func (w *workload) startRequested(req agent.RunRequest) (*command, error) {
	config := w.launchConfig(req.Argv)
	var terminal *process.Size
	if req.TTY {
		terminal = &req.Size
	}
	isSystemd := req.Main && w.bootsSystemd(config)
	switch {
	case isSystemd && !config.Seccomp.Privileged:
		return nil, &launchError{"systemd needs the whole of a VM: set privileged = true, or pass --privileged", cannotExecute}
	case req.DryRun:
		_, err := w.findProgram(config)
		return nil, err
	case isSystemd:
		return w.startSystemd(config, terminal)
	}
	return w.start(config, terminal)
}

// adopt serves agent.Adopt. The supervisor ends the workload once it has heard of the command's exit.
func (srv *server) adopt(ctx context.Context, req agent.AdoptRequest, s *wire.Stream) error {
	w := srv.current()
	c := w.lastMain.Load()
	if c == nil {
		return wire.NotFound.Errorf("no main command has run in this machine")
	}
	if req.DryRun {
		return s.Send(wire.None{})
	}
	w.setMain(c.process)
	return c.serve(ctx, s, wire.None{}, c.output.addReader(req.OutputAt), false)
}

// runIdle runs interact.Idle. Init stands in for the main command, which therefore lasts
// as long as the workload does.
func (w *workload) runIdle(ctx context.Context, req agent.RunRequest, s *wire.Stream) error {
	if req.DryRun {
		return s.Send(agent.RunResponse{})
	}
	w.setMain(w.init)
	if err := s.Send(agent.RunResponse{}); err != nil {
		return err
	}
	return process.Serve(ctx, s, func(ctx context.Context, _ process.IO) (process.Exit, error) {
		select {
		case <-ctx.Done():
			return process.Exit{}, ctx.Err()
		case <-w.ended:
			return process.Exit{}, w.shutdownError()
		}
	})
}

func (w *workload) setMain(main *os.Process) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.main = main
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
	case main == w.init && !w.hasBooted.Load():
		w.end()
	case main == w.init && (sig == syscall.SIGTERM || sig == syscall.SIGINT):
		err = main.Signal(powerOff) // systemd would take these to mean a restart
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
