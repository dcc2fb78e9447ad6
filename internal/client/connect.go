package client

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// maxDials keeps well below the 100 connections that Nomad allows one address.
	maxDials = 16
	// dialTimeout allows for a restart of the plugin or of Nomad.
	dialTimeout = 30 * time.Second
)

type linkKey struct{ id, task string }

// A link is one attempt at a connection, which all who want it share.
type link struct {
	ready  chan struct{} // closed when the others are set
	client *wire.Client
	err    error
}

func (l *link) broken() bool {
	select {
	case <-l.ready:
		return l.err != nil || isClosed(l.client)
	default:
		return false
	}
}

func isClosed(client *wire.Client) bool {
	select {
	case <-client.Done():
		return true
	default:
		return false
	}
}

// Connect returns a connection to the sandbox's supervisor, which speaks package
// control. It is shared, so do not close it. Ask again for each piece of work, since
// one that has broken, as when the plugin restarts, is replaced. The error is
// ErrEnded if the sandbox has.
func (f *Fleet) Connect(ctx context.Context, box Sandbox) (*wire.Client, error) {
	key := linkKey{box.ID, box.Task}
	f.mu.Lock()
	l := f.links[key]
	if l == nil || l.broken() {
		l = &link{ready: make(chan struct{})}
		f.links[key] = l
		go f.maintain(context.WithoutCancel(ctx), key, l, box)
	}
	f.mu.Unlock()

	select {
	case <-l.ready:
		return l.client, l.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// maintain makes a link, and forgets it when it ends.
func (f *Fleet) maintain(ctx context.Context, key linkKey, l *link, box Sandbox) {
	f.dials <- struct{}{}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	l.client, l.err = f.backend.dial(ctx, box)
	cancel()
	<-f.dials
	close(l.ready)

	if l.err == nil {
		<-l.client.Done()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.links[key] == l {
		delete(f.links, key)
	}
}

// Close ends the fleet's connections, and leaves its sandboxes running.
func (f *Fleet) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, l := range f.links {
		go func() {
			if <-l.ready; l.err == nil {
				_ = l.client.Close()
			}
		}()
	}
}

// Call performs an operation on a sandbox. If the connection breaks meanwhile, the
// operation may or may not have been done, and the error is ErrEnded if that is why.
func Call[Request, Response any](ctx context.Context, f *Fleet, box Sandbox, op wire.Op[Request, Response], req Request) (resp Response, err error) {
	client, err := f.Connect(ctx, box)
	if err != nil {
		return resp, err
	}
	resp, err = op.Call(ctx, client, req)
	if _, answered := errors.AsType[wire.RemoteError](err); err == nil || answered || ctx.Err() != nil {
		return resp, err
	}
	return resp, cmp.Or(f.reconnect(ctx, box, client), err)
}

// reconnect says why a broken connection cannot be replaced, if it cannot. A new one proves
// nothing until it answers, since a supervisor that is being killed can still be dialled.
func (f *Fleet) reconnect(ctx context.Context, box Sandbox, broken *wire.Client) (err error) {
	for range 5 {
		select {
		case <-broken.Done():
		case <-time.After(time.Second): // a stream can end just before its connection
		}
		if broken, err = f.Connect(ctx, box); err != nil {
			return err
		}
		_, err = control.Describe.Call(ctx, broken, wire.None{})
		if _, answered := errors.AsType[wire.RemoteError](err); err == nil || answered || ctx.Err() != nil {
			break
		}
	}
	return nil
}

// Describe asks the sandbox's supervisor what it is doing.
func (f *Fleet) Describe(ctx context.Context, box Sandbox) (control.Description, error) {
	return Call(ctx, f, box, control.Describe, wire.None{})
}
