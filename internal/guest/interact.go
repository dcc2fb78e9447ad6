package guest

import (
	"context"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// maxFileOps is how many operations on files go on at once. Each takes a thread.
const maxFileOps = 64

// An interactServer serves package interact. Its processes and watchers outlive their callers.
type interactServer struct {
	workload  func() *workload
	processes processTable
	watchers  watchers
	fileOps   chan struct{} // a semaphore
}

// serveInteraction adds the operations of package interact.
func (srv *server) serveInteraction(mux wire.Mux) {
	h := &interactServer{workload: srv.current, watchers: watchers{all: map[string]*watcher{}}, fileOps: make(chan struct{}, maxFileOps)}

	handleStream(mux, interact.Start, h.start)
	handleStream(mux, interact.Attach, h.processes.attach)
	handle(mux, interact.Processes, h.listProcesses)
	handle(mux, interact.Input, h.processes.input)
	handle(mux, interact.Signal, h.processes.signal)
	handle(mux, interact.Resize, h.processes.resize)

	handle(mux, interact.Stat, h.stat)
	handle(mux, interact.Mkdir, h.mkdir)
	handle(mux, interact.Move, h.move)
	handle(mux, interact.Remove, h.remove)
	handle(mux, interact.SetAttributes, h.setAttributes)
	handleStream(mux, interact.List, h.list)
	handleStream(mux, interact.Read, h.read)
	handleStream(mux, interact.Write, h.write)
	handleStream(mux, interact.Pack, h.pack)
	handleStream(mux, interact.Unpack, h.unpack)
	handleStream(mux, interact.Watch, h.watch)
	handle(mux, interact.Changes, h.watchers.changes)
	handle(mux, interact.Unwatch, h.watchers.unwatch)

	handle(mux, interact.BeginStep, h.beginStep)
	handleStream(mux, interact.Export, h.export)
	handleStream(mux, interact.Import, h.importArchive)

	if srv.vm != nil { // on the host's kernel the agent may not use the network at all
		handleStream(mux, interact.Dial, func(ctx context.Context, port uint16, s *wire.Stream) error {
			conn, err := interact.DialLoopback(ctx, port)
			if err != nil {
				return err
			}
			return interact.ServeConn(s, conn)
		})
	}
}

// handleStream serves an operation that goes on after its response.
func handleStream[Request, Response any](mux wire.Mux, op wire.Op[Request, Response], handler func(context.Context, Request, *wire.Stream) error) {
	op.HandleStream(mux, func(ctx context.Context, req Request, s *wire.Stream) error {
		return interact.WithCode(handler(ctx, req, s))
	})
}

// handle serves an operation that ends with its response, or when its caller leaves.
func handle[Request, Response any](mux wire.Mux, op wire.Op[Request, Response], handler func(context.Context, Request) (Response, error)) {
	handleStream(mux, op, func(ctx context.Context, req Request, s *wire.Stream) error {
		resp, err := handler(s.UntilHangUp(ctx), req)
		if err != nil {
			return err
		}
		return s.Send(resp)
	})
}

// withPath runs f as p's user, with p's absolute path. It waits while maxFileOps are running.
func (h *interactServer) withPath(ctx context.Context, p interact.Path, f func(c *actingUser, path string) error) error {
	select {
	case h.fileOps <- struct{}{}:
		defer func() { <-h.fileOps }()
	case <-ctx.Done():
		return ctx.Err()
	}
	w := h.workload()
	return w.asUser(p.User, func(c *actingUser) error {
		if p.Unchecked && w.user.UID == 0 {
			if err := raiseCapabilities(1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER); err != nil {
				return err
			}
		}
		return f(c, c.resolve(p.Path))
	})
}
