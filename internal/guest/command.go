package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/fork"
)

// A command is a process that the agent has started in the workload, with its input and
// output. It serves both agent.Run and interact.Start, and needs no caller to go on.
type command struct {
	process   *os.Process
	awaitExit func() process.Exit
	pid       int // as the workload sees it
	streams   *streams
	output    *outputBuffer
	inputLock chan struct{}
	// ended is closed once exit is set. Output may still be on its way.
	ended chan struct{}
	exit  process.Exit
	// err, if it is set when the output ends, is reported in place of exit.
	err error
}

func newCommand() *command {
	return &command{output: newOutputBuffer(), inputLock: make(chan struct{}, 1), ended: make(chan struct{})}
}

// launchConfig describes a command as the task would run it.
func (w *workload) launchConfig(argv []string) launchConfig {
	w.mu.Lock()
	defer w.mu.Unlock()
	return launchConfig{Argv: argv, Env: maps.Clone(w.env), WorkDir: w.workDir, User: w.user, Seccomp: w.seccomp}
}

// start starts a command on pipes, or on a terminal if it is given the size of one.
// The caller must call wait, and then close or discard the command's streams.
func (w *workload) start(config launchConfig, terminal *process.Size) (*command, error) {
	if terminal != nil {
		config.Env = withDefaults(config.Env, map[string]string{"TERM": "xterm"})
	}
	path, err := w.findProgram(config)
	if err != nil {
		return nil, err
	}
	c := newCommand()
	var child *fork.Child
	err = w.onLaunchThread(func() (err error) {
		c.streams, err = openStreams(terminal)
		if err != nil {
			return err
		}
		defer c.streams.closeChild()
		child, err = w.launch(config, path, c.streams)
		return err
	})
	if err != nil {
		c.streams.close()
		return nil, fmt.Errorf("start a process in the sandbox: %w", err)
	}
	if err := w.awaitLaunch(child, config, path); err != nil {
		c.streams.close()
		return nil, err
	}
	c.process = child.Process
	c.awaitExit = func() process.Exit { return awaitExit(c.process) }
	return c, nil
}

// wait collects the command's output until it exits. It calls onExit, unless that is nil,
// before it takes the last of the output.
func (c *command) wait(onExit func() error) {
	drain := c.streams.copyOutput(outputWriter{c.output, false}, outputWriter{c.output, true})
	c.exit = c.awaitExit()
	close(c.ended)
	if onExit != nil {
		c.err = onExit()
	}
	drain()
	c.output.close()
}

func awaitExit(p *os.Process) process.Exit {
	state, err := p.Wait()
	if err != nil {
		return process.Killed(int(syscall.SIGKILL))
	}
	if status := state.Sys().(syscall.WaitStatus); status.Signaled() {
		return process.Killed(int(status.Signal()))
	}
	return process.Exit{Code: state.ExitCode()}
}

func (c *command) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

func (c *command) errEnded() error { return wire.NotFound.Errorf("process %d has ended", c.pid) }

// serve sends a response, and then connects the command to the caller until either ends.
// With ownsInput, the end of the caller's input closes the command's. It removes the reader.
func (c *command) serve(ctx context.Context, s *wire.Stream, response any, reader *reader, ownsInput bool) error {
	defer c.output.removeReader(reader)
	if err := s.Send(response); err != nil {
		return err
	}
	return process.Serve(ctx, s, func(ctx context.Context, stdio process.IO) (process.Exit, error) {
		go c.copyInput(ctx, stdio.Stdin, ownsInput)
		if c.streams.isTerminal() {
			go c.streams.resize(ctx, stdio.Resize)
		}
		if err := c.output.copyTo(ctx, reader, stdio); err != nil {
			return process.Exit{}, err
		}
		return c.exit, c.err
	})
}

// copyInput passes on a caller's input, and drops what the process will not take.
func (c *command) copyInput(ctx context.Context, input io.Reader, thenClose bool) {
	buf := make([]byte, 32<<10)
	for {
		n, err := input.Read(buf)
		if err != nil {
			break
		}
		_ = c.write(ctx, buf[:n], false)
	}
	if thenClose {
		_ = c.write(context.WithoutCancel(ctx), nil, true)
	}
}

// write writes to the input, and waits while the process has no room for more.
func (c *command) write(ctx context.Context, data []byte, thenClose bool) error {
	select {
	case c.inputLock <- struct{}{}:
		defer func() { <-c.inputLock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.hasEnded() {
		return c.errEnded()
	}
	stdin := c.streams.stdin
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = stdin.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	defer func() {
		if !stop() {
			<-interrupted
			_ = stdin.SetWriteDeadline(time.Time{})
		}
	}()

	if len(data) > 0 {
		if _, err := stdin.Write(data); errors.Is(err, os.ErrClosed) || errors.Is(err, syscall.EPIPE) {
			return wire.Invalid.Errorf("the standard input of process %d is closed, or was not asked for at its start", c.pid)
		} else if err != nil {
			return fmt.Errorf("write to process %d: %w", c.pid, err)
		}
	}
	if thenClose {
		c.streams.endInput()
	}
	return nil
}

// kill signals the process's group, so that a shell does not leave its command behind.
func (c *command) kill(sig syscall.Signal) error {
	if c.hasEnded() {
		return c.errEnded()
	}
	if err := syscall.Kill(-c.process.Pid, sig); errors.Is(err, syscall.ESRCH) {
		return c.errEnded()
	} else if err != nil {
		return fmt.Errorf("send signal %d: %w", sig, err)
	}
	return nil
}
