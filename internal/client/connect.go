package client

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxDials keeps well below the 100 connections that Nomad allows one address.
	maxDials = 16
	// dialTimeout allows for a restart of the plugin or of Nomad.
	dialTimeout = 30 * time.Second
	// redialDelay is the pause between attempts to reach a supervisor.
	redialDelay = 250 * time.Millisecond
	// sealTimeout is how long a sandbox may take from losing its guest to sealing its record.
	sealTimeout = 15 * time.Second
)

// connections holds one connection to each sandbox that is in use.
type connections struct {
	dials *semaphore.Weighted

	mu    sync.Mutex
	byRef map[string]*connection
}

// A connection is the result of one dial, which all who want it share.
type connection struct {
	ready  chan struct{} // closed when client and err are set
	client *wire.Client
	err    error
}

func (c *connection) broken() bool {
	return isClosed(c.ready) && (c.err != nil || isClosed(c.client.Done()))
}

func (c *connection) close() {
	<-c.ready
	if c.err == nil {
		_ = c.client.Close()
	}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// get returns the connection to a sandbox, and starts to dial one if none works.
func (cs *connections) get(ctx context.Context, backend Backend, box Info) *connection {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	conn := cs.byRef[box.Ref()]
	if conn == nil || conn.broken() {
		conn = &connection{ready: make(chan struct{})}
		cs.byRef[box.Ref()] = conn
		go cs.dial(context.WithoutCancel(ctx), backend, box, conn)
	}
	return conn
}

// dial completes conn, and forgets it when it ends.
func (cs *connections) dial(ctx context.Context, backend Backend, box Info, conn *connection) {
	_ = cs.dials.Acquire(ctx, 1) // ctx never ends
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	conn.client, conn.err = backend.Dial(ctx, box)
	cancel()
	cs.dials.Release(1)
	close(conn.ready)

	if conn.err == nil {
		<-conn.client.Done()
	}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.byRef[box.Ref()] == conn {
		delete(cs.byRef, box.Ref())
	}
}

func (cs *connections) closeAll() {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	for _, conn := range cs.byRef {
		go conn.close()
	}
}

// Connect returns the connection to the supervisor, for a protocol that Sandbox has no
// methods for, such as a batch worker's. All handles on the sandbox share it. Ask again for
// each piece of work, since one that has broken, as when the plugin restarts, is replaced.
func (s *Sandbox) Connect(ctx context.Context) (*wire.Client, error) {
	conn := s.client.conns.get(ctx, s.client.backend, s.Info)
	select {
	case <-conn.ready:
		return conn.client, conn.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Disconnect closes the connection, and so fails the calls in progress. The next call
// dials again. Nomad limits a caller's connections, so use it when visiting many sandboxes.
func (s *Sandbox) Disconnect() {
	cs := &s.client.conns
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if conn := cs.byRef[s.Ref()]; conn != nil {
		delete(cs.byRef, s.Ref())
		go conn.close()
	}
}

// call performs an operation. If the connection breaks meanwhile, the operation may or
// may not have been done, and the error is [wire.Ended] if that is why.
func call[Request, Response any](ctx context.Context, s *Sandbox, op wire.Op[Request, Response], req Request) (resp Response, err error) {
	conn, err := s.Connect(ctx)
	if err != nil {
		return resp, err
	}
	resp, err = op.Call(ctx, conn, req)
	if !isDisconnect(ctx, err) {
		return resp, err
	}
	if cause := s.reconnect(ctx, conn); cause != nil {
		return resp, cause
	}
	return resp, err
}

// isDisconnect reports whether a call failed because its connection broke.
func isDisconnect(ctx context.Context, err error) bool {
	return err != nil && !wire.IsRemote(err) && ctx.Err() == nil
}

// reconnect replaces a broken connection, and returns the error if it cannot connect. A
// supervisor that is being killed can still be dialled, so it tests the new connection
// with a call, and tries again, up to five times, if that breaks too.
func (s *Sandbox) reconnect(ctx context.Context, conn *wire.Client) (err error) {
	for range 5 {
		select {
		case <-conn.Done():
		case <-time.After(time.Second): // a stream can end just before its connection
		}
		conn, err = s.Connect(ctx)
		if err != nil {
			return err
		}
		if _, err := control.Describe.Call(ctx, conn, wire.None{}); !isDisconnect(ctx, err) {
			break
		}
	}
	return nil
}

// Wait returns nil once the sandbox has ended. It outlasts restarts of Nomad and the plugin.
func (s *Sandbox) Wait(ctx context.Context) error {
	for {
		conn, err := s.Connect(ctx)
		if errors.Is(err, wire.Ended) {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-conn.Done():
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// HasEnded reports whether the sandbox has ended, for a caller whose work in it has failed.
// Work fails as soon as the guest is gone, so if the guest does not answer, HasEnded waits
// for the supervisor to finish too.
func (s *Sandbox) HasEnded(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, sealTimeout)
	defer cancel()
	conn, err := s.Connect(ctx)
	if err != nil {
		return errors.Is(err, wire.Ended)
	}
	if _, err := interact.NewClient(conn).Processes(ctx); err == nil || errors.Is(err, wire.Denied) {
		return false
	}
	select {
	case <-conn.Done():
	case <-ctx.Done():
		return false
	}
	// The connection closes a moment before the supervisor exits.
	for ctx.Err() == nil {
		if _, err := s.Describe(ctx); err == nil || errors.Is(err, wire.Ended) {
			return err != nil
		}
		time.Sleep(redialDelay)
	}
	return false
}
