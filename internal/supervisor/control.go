package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// serveControl answers callers for as long as this process lives. They take the
// end of their connection to mean that it has ended.
func (s *supervisor) serveControl() error {
	socket := os.NewFile(sandbox.ControlFD, "control socket")
	defer socket.Close()
	listener, err := net.FileListener(socket)
	if err != nil {
		return err
	}

	mux := wire.Mux{}
	control.Started.Handle(mux, func(ctx context.Context, _ wire.None) (wire.None, error) {
		return wire.None{}, s.awaitStart(ctx)
	})
	control.Ready.Handle(mux, func(ctx context.Context, _ wire.None) (wire.None, error) {
		return wire.None{}, s.awaitReady(ctx)
	})
	control.Claim.Handle(mux, func(context.Context, wire.None) (wire.None, error) {
		s.claim()
		return wire.None{}, nil
	})
	control.Stop.Handle(mux, func(_ context.Context, req control.StopRequest) (wire.None, error) {
		s.stop(req)
		return wire.None{}, nil
	})
	control.Signal.Handle(mux, func(ctx context.Context, signal syscall.Signal) (wire.None, error) {
		return wire.None{}, s.signal(ctx, signal)
	})
	control.Usage.Handle(mux, func(context.Context, wire.None) (summary.Usage, error) { return s.usage() })
	control.AwaitNotice.Handle(mux, func(ctx context.Context, size int64) (wire.None, error) {
		return wire.None{}, s.notices.await(ctx, size)
	})
	control.Refusals.Handle(mux, s.refusals)
	control.Exec.HandleStream(mux, s.exec)
	s.serveApprovals(mux)
	s.serveState(mux)
	s.serveSnapshots(mux)
	s.serveLease(mux)
	s.serveWorkspace(mux)
	s.serveInteraction(mux)

	go func() {
		for {
			if conn, err := listener.Accept(); err == nil {
				go mux.Serve(context.Background(), conn)
			} else {
				time.Sleep(100 * time.Millisecond) // out of descriptors, for now
			}
		}
	}()
	return nil
}

// stop returns at once, but not before it has kept a command from starting that has yet to.
func (s *supervisor) stop(req control.StopRequest) {
	s.skipVerifier()
	if !s.hasStarted() && !s.wasReleased() {
		s.end(killed("stopped before the command started"))
		return
	}
	imageSignal, _ := process.ParseSignal(s.Image.Config.StopSignal)
	signal := cmp.Or(req.Signal, imageSignal, syscall.SIGTERM)
	go func() { _ = s.signal(s.running, signal) }() // the deadline holds whatever comes of it
	go func() {
		if s.sleep(req.Grace) && signal != syscall.SIGKILL {
			s.end(killed("the command did not stop within %s of its stop signal, and was killed", req.Grace))
		}
	}()
}

func (s *supervisor) signal(ctx context.Context, signal syscall.Signal) error {
	if signal == syscall.SIGKILL {
		s.end(killed("killed on request")) // which needs no help from the guest
		return nil
	}
	return s.withGuest(ctx, func(conn *wire.Client) error {
		_, err := agent.Signal.Call(ctx, conn, signal)
		return fromGuest(err)
	})
}

func (s *supervisor) exec(ctx context.Context, req control.ExecRequest, caller *wire.Stream) error {
	return s.withGuest(ctx, func(conn *wire.Client) error { return s.execOn(ctx, conn, req, caller) })
}

func (s *supervisor) execOn(ctx context.Context, conn *wire.Client, req control.ExecRequest, caller *wire.Stream) error {
	s.log.Add(record.Event{Type: record.TypeSession, Source: record.Host, Argv: req.Argv})
	command, err := spawn(ctx, conn, agent.RunRequest{Argv: req.Argv, TTY: req.TTY})
	failed, isFailure := errors.AsType[*ending](err)
	if err != nil && !isFailure {
		return fromGuest(err)
	}
	// If this fails, so does the stream below, and that ends the command.
	_ = caller.Send(wire.None{})

	return fromGuest(process.Serve(ctx, caller, func(ctx context.Context, stdio process.IO) (process.Exit, error) {
		if isFailure {
			_, err := fmt.Fprintln(stdio.Stderr, "paddock:", printable.String(failed.message))
			return failed.exit, err
		}
		return process.Attach(ctx, command, stdio)
	}))
}

// fromGuest makes an error whose text the guest may have chosen fit to pass on. It keeps
// the error's code, unless the guest claims one that only the host can give.
func fromGuest(err error) error {
	if err == nil {
		return nil
	}
	code := wire.CodeOf(err)
	if wire.IsRemote(err) && (code == wire.Denied || code == wire.Ended) {
		code = ""
	}
	return code.Wrap(errors.New(printable.String(err.Error())))
}
