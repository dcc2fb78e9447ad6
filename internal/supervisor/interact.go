package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

// serveInteraction passes the operations of package interact to the guest. Those that
// start or change something are logged first, so that a guest cannot keep them out.
func (s *supervisor) serveInteraction(mux wire.Mux) {
	pass(s, mux, interact.Start, sessionEvent)
	pass(s, mux, interact.Attach, nil)
	pass(s, mux, interact.Processes, nil)
	pass(s, mux, interact.Input, nil)
	pass(s, mux, interact.Signal, nil)
	pass(s, mux, interact.Resize, nil)

	pass(s, mux, interact.Write, fileEvent(record.OpWrite))
	pass(s, mux, interact.Unpack, fileEvent(record.OpWrite))
	pass(s, mux, interact.Mkdir, fileEvent(record.OpMkdir))
	pass(s, mux, interact.Remove, fileEvent(record.OpRemove))
	pass(s, mux, interact.Move, func(req interact.MoveRequest) record.Event {
		e := fileEvent(record.OpRename)(req.Path)
		e.Target = req.To
		return e
	})
	pass(s, mux, interact.Stat, nil)
	pass(s, mux, interact.List, nil)
	pass(s, mux, interact.Read, nil)
	pass(s, mux, interact.Pack, nil)
	pass(s, mux, interact.Watch, nil)
	pass(s, mux, interact.Changes, nil)
	pass(s, mux, interact.Unwatch, nil)

	if s.isVM() {
		pass(s, mux, interact.Dial, nil)
	} else {
		interact.Dial.HandleStream(mux, s.dialInNamespace)
	}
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

func asUser(user string) string {
	if user == "" {
		return ""
	}
	return fmt.Sprintf(" as user %.64q", user)
}

// pass serves an operation by passing it to the guest. Event may be nil.
func pass[Request, Response any](s *supervisor, mux wire.Mux, op wire.Op[Request, Response], event func(Request) record.Event) {
	op.HandleStream(mux, func(ctx context.Context, req Request, caller *wire.Stream) error {
		if err := interact.Check(req); err != nil {
			return interact.WithCode(err)
		}
		return fromGuest(s.withGuest(ctx, func(agent *wire.Client) error {
			if event != nil {
				e := event(req)
				e.Source = record.Host
				s.log.Add(e)
			}
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			opened := make(chan *wire.Stream, 1)
			defer close(opened)
			go func() {
				defer cancel()
				passInput(caller, opened)
			}()

			resp, guest, err := op.Open(ctx, agent, req)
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
		}))
	})
}

// passInput returns when the caller hangs up, which it may do before the guest answers.
func passInput(caller *wire.Stream, opened <-chan *wire.Stream) {
	kind, payload, err := caller.ReadFrame()
	if err != nil {
		return
	}
	if guest, ok := <-opened; ok && guest.WriteFrame(kind, payload) == nil {
		_ = passFrames(guest, caller)
	}
	interact.AwaitHangUp(caller)
}

func passFrames(to, from *wire.Stream) error {
	for {
		kind, payload, err := from.ReadFrame()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = to.WriteFrame(kind, payload)
		}
		if err != nil {
			return err
		}
	}
}

// dialInNamespace does what the agent of a namespace sandbox may not, since the
// firewall allows it no socket. The connection exists in the sandbox's network alone.
func (s *supervisor) dialInNamespace(ctx context.Context, port uint16, caller *wire.Stream) error {
	return interact.WithCode(s.withLife(ctx, func(l *life) error {
		network, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", l.machine.PID()))
		if err != nil {
			return fmt.Errorf("find the sandbox's network: %w", err)
		}
		var conn *net.TCPConn
		err = thread.InNetwork(network, func() (err error) {
			conn, err = interact.DialLoopback(ctx, port)
			return err
		})
		_ = network.Close()
		if err != nil {
			return err
		}
		return interact.ServeConn(caller, conn)
	}))
}
