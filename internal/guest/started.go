package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// started is a process that was started from outside, and needs no caller to go on.
type started struct {
	info    interact.ProcessInfo // what does not change
	command *os.Process
	streams *streams
	output  *replay
	typing  chan struct{} // held while writing input
	// ended is closed once exit is set. Output may still be on its way.
	ended chan struct{}
	exit  process.Exit
}

// run looks after the process until it ends.
func (p *started) run(timeout time.Duration) {
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() { _ = p.kill(syscall.SIGKILL) }).Stop()
	}
	drain := p.streams.collect(replayWriter{p.output, false}, replayWriter{p.output, true})
	p.exit = process.Killed(int(syscall.SIGKILL))
	if state, err := p.command.Wait(); err == nil {
		p.exit = exitOf(state)
	}
	close(p.ended)
	drain()
	p.output.close()
	p.streams.abandon()
}

func (p *started) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

func (p *started) errEnded() error {
	return wire.NotFound.Errorf("process %d has ended", p.info.PID)
}

func (p *started) describe() interact.ProcessInfo {
	info := p.info
	if p.hasEnded() {
		info.Exit = &p.exit
	}
	info.Output = p.output.size()
	return info
}

// serve sends a response, and then connects the process to the caller.
func (p *started) serve(ctx context.Context, s *wire.Stream, response any, reader *reader, tied bool) error {
	defer p.output.leave(reader)
	if err := s.Send(response); err != nil {
		return err
	}
	return process.Serve(ctx, s, func(ctx context.Context, stdio process.IO) (process.Exit, error) {
		go p.feed(ctx, stdio.Stdin, tied)
		if p.info.Terminal {
			go p.streams.resize(ctx, stdio.Resize)
		}
		if err := p.output.copyTo(ctx, reader, stdio); err != nil {
			return process.Exit{}, err
		}
		return p.exit, nil
	})
}

// feed passes on a caller's input, and drops what the process will not take.
func (p *started) feed(ctx context.Context, input io.Reader, thenClose bool) {
	for buf := make([]byte, 4<<10); ; {
		n, err := input.Read(buf)
		if err != nil {
			break
		}
		_ = p.write(ctx, buf[:n], false)
	}
	if thenClose {
		_ = p.write(ctx, nil, true)
	}
}

// write waits until the process has room for data.
func (p *started) write(ctx context.Context, data []byte, thenClose bool) error {
	select {
	case p.typing <- struct{}{}:
		defer func() { <-p.typing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if p.hasEnded() {
		return p.errEnded()
	}
	stdin := p.streams.stdin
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
			return wire.Invalid.Errorf("the standard input of process %d is closed, or was not asked for at its start", p.info.PID)
		} else if err != nil {
			return fmt.Errorf("write to process %d: %w", p.info.PID, err)
		}
	}
	if thenClose {
		p.streams.endInput()
	}
	return nil
}

// kill signals the process's group, so that a shell does not leave its command behind.
func (p *started) kill(sig syscall.Signal) error {
	if p.hasEnded() {
		return p.errEnded()
	}
	if err := syscall.Kill(-p.command.Pid, sig); errors.Is(err, syscall.ESRCH) {
		return p.errEnded()
	} else if err != nil {
		return fmt.Errorf("send signal %d: %w", sig, err)
	}
	return nil
}
