package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// A guestProxy passes callers' commands and file operations to the guest, which it resumes
// if need be. Those that start or change something are logged first, so that a guest cannot
// keep them out of the record.
type guestProxy struct{ *lifecycle }

func (p guestProxy) handle(mux wire.Mux) {
	control.Exec.HandleStream(mux, p.exec)
	interact.Dial.HandleStream(mux, p.dial)

	forwardToGuest(p, mux, interact.Start, sessionEvent)
	forwardToGuest(p, mux, interact.Attach, nil)
	forwardToGuest(p, mux, interact.Processes, nil)
	forwardToGuest(p, mux, interact.Input, nil)
	forwardToGuest(p, mux, interact.Signal, nil)
	forwardToGuest(p, mux, interact.Resize, nil)

	forwardToGuest(p, mux, interact.Write, fileEvent(record.OpWrite))
	forwardToGuest(p, mux, interact.Unpack, fileEvent(record.OpWrite))
	forwardToGuest(p, mux, interact.Mkdir, fileEvent(record.OpMkdir))
	forwardToGuest(p, mux, interact.Remove, fileEvent(record.OpRemove))
	forwardToGuest(p, mux, interact.Move, func(req interact.MoveRequest) record.Event {
		e := fileEvent(record.OpRename)(req.Path)
		e.Target = req.To
		return e
	})
	forwardToGuest(p, mux, interact.SetAttributes, attributesEvent)
	forwardToGuest(p, mux, interact.Stat, nil)
	forwardToGuest(p, mux, interact.List, nil)
	forwardToGuest(p, mux, interact.Read, nil)
	forwardToGuest(p, mux, interact.Pack, nil)
	forwardToGuest(p, mux, interact.Watch, nil)
	forwardToGuest(p, mux, interact.Changes, nil)
	forwardToGuest(p, mux, interact.Unwatch, nil)

	forwardToGuest(p, mux, interact.BeginStep, nil)
	forwardToGuest(p, mux, interact.Export, nil)
	forwardToGuest(p, mux, interact.Import, func(to interact.Destination) record.Event {
		return fileEvent(record.OpWrite)(interact.Path{Path: to.Path})
	})
}

// sessionEvent cuts a command short, since agents send whole files in theirs.
func sessionEvent(c interact.Command) record.Event {
	e := record.Event{Type: record.TypeSession, Dir: c.Dir, Reason: "started from outside" + asUser(c.User)}
	e.Argv, e.Truncated = interact.Abridge(c.Argv, 8<<10)
	return e
}

func fileEvent(op record.Op) func(interact.Path) record.Event {
	return func(p interact.Path) record.Event {
		return record.Event{Type: record.TypeFile, Op: op, Path: p.Path, Reason: "asked for from outside" + asUser(p.User)}
	}
}

// attributesEvent is named for the change that matters most, and has the mode in any case.
func attributesEvent(req interact.AttributesRequest) record.Event {
	e := fileEvent(record.OpSetxattr)(req.Path)
	if req.Mode != nil {
		e.Op, e.Mode = record.OpChmod, fmt.Sprintf("%04o", *req.Mode)
	}
	if req.Owner != "" {
		e.Op, e.Target = record.OpChown, req.Owner
	} else if req.UID != nil || req.GID != nil {
		e.Op, e.Args = record.OpChown, []int64{-1, -1}
		for i, id := range []*uint32{req.UID, req.GID} {
			if id != nil {
				e.Args[i] = int64(*id)
			}
		}
	}
	return e
}

func asUser(user string) string {
	if user == "" {
		return ""
	}
	return fmt.Sprintf(" as user %.64q", user)
}

// forwardToGuest serves an operation by passing it to the guest. Event may be nil.
func forwardToGuest[Request, Response any](p guestProxy, mux wire.Mux, op wire.Op[Request, Response], event func(Request) record.Event) {
	op.HandleStream(mux, func(ctx context.Context, req Request, caller *wire.Stream) error {
		if err := interact.Check(req); err != nil {
			return interact.WithCode(err)
		}
		with := p.withRunningMachine
		if slices.Contains(operatorsInQuarantine, string(op)) {
			with = p.withAgent
		}
		return sanitize(with(ctx, func(m *instance) error {
			if event != nil {
				e := event(req)
				e.Source = record.Host
				p.log(e)
			}
			return relay(ctx, caller, func(ctx context.Context) (any, *wire.Stream, error) { return op.Open(ctx, m.Agent(), req) })
		}))
	})
}

// relay opens an operation in the guest, and passes on its response and all later frames.
func relay(ctx context.Context, caller *wire.Stream, open func(context.Context) (any, *wire.Stream, error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	opened := make(chan *wire.Stream, 1)
	defer close(opened)
	go func() {
		defer cancel()
		passInput(caller, opened)
	}()

	resp, guest, err := open(ctx)
	if err != nil {
		return err
	}
	defer guest.Close()
	opened <- guest
	// Each side may be blocked in a write that nobody will read.
	defer context.AfterFunc(ctx, func() { _, _ = guest.Close(), caller.Close() })()
	if err := caller.Send(resp); err != nil {
		return err
	}
	return passFrames(caller, guest)
}

// passInput returns when the caller hangs up, which it may do before the guest answers.
func passInput(caller *wire.Stream, opened <-chan *wire.Stream) {
	kind, payload, err := caller.ReadFrame()
	if err != nil {
		return
	}
	defer caller.AwaitHangUp()
	guest, ok := <-opened
	if !ok {
		return
	}
	if err := guest.WriteFrame(kind, payload); err == nil {
		_ = passFrames(guest, caller)
	}
}

func passFrames(to, from *wire.Stream) error {
	for {
		kind, payload, err := from.ReadFrame()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := to.WriteFrame(kind, payload); err != nil {
			return err
		}
	}
}

// dial connects a caller to a port on the guest's loopback.
func (p guestProxy) dial(ctx context.Context, port uint16, caller *wire.Stream) error {
	return sanitize(p.withRunningMachine(ctx, func(m *instance) error {
		dialer, ok := m.Machine.(machine.Dialer)
		if !ok {
			return relay(ctx, caller, func(ctx context.Context) (any, *wire.Stream, error) { return interact.Dial.Open(ctx, m.Agent(), port) })
		}
		conn, err := dialer.DialLoopback(ctx, port)
		if err != nil {
			return interact.WithCode(err)
		}
		return interact.ServeConn(caller, conn)
	}))
}

// exec runs a command beside the task's own. One that cannot be started is reported as a
// shell would report it, on standard error and by its exit code.
func (p guestProxy) exec(ctx context.Context, req control.ExecRequest, caller *wire.Stream) error {
	return sanitize(p.withRunningMachine(ctx, func(m *instance) error {
		p.log(record.Event{Type: record.TypeSession, Source: record.Host, Argv: req.Argv})
		_ = p.guest.refreshFiles(m) // a notice has said so, and this command may be the repair
		command, err := spawn(ctx, m.Agent(), agent.RunRequest{Argv: req.Argv, TTY: req.TTY})
		failure, refused := errors.AsType[*ending](err)
		if err != nil && !refused {
			return err
		}
		// If this fails, so does the stream below, and that ends the command.
		_ = caller.Send(wire.None{})

		return process.Serve(ctx, caller, func(ctx context.Context, stdio process.IO) (process.Exit, error) {
			if refused {
				_, err := fmt.Fprintln(stdio.Stderr, "paddock:", printable.String(failure.message))
				return failure.exit, err
			}
			return process.Attach(ctx, command, stdio)
		})
	}))
}
