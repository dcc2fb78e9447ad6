package network

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

const (
	// maxRelayed is how many connections one listener carries at once.
	// Further ones wait in its backlog.
	maxRelayed  = 1024
	dialTimeout = 10 * time.Second
)

// listenIn listens in a network namespace, or in the caller's if that is nil.
func listenIn(namespace *os.File, addr netip.AddrPort) (listener *net.TCPListener, err error) {
	err = thread.InNetwork(namespace, func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
		return err
	})
	return listener, err
}

// dialIn is like listenIn. An unspecified address stands for either loopback address.
func dialIn(ctx context.Context, namespace *os.File, addr netip.AddrPort) (c *net.TCPConn, err error) {
	err = thread.InNetwork(namespace, func() (err error) {
		if addr.Addr().IsUnspecified() {
			c, err = interact.DialLoopback(ctx, addr.Port())
		} else {
			c, err = (&net.Dialer{Timeout: dialTimeout}).DialTCP(ctx, "tcp", netip.AddrPort{}, addr)
		}
		return err
	})
	return c, err
}

// A reservation keeps an address from other programs, even while it refuses connections.
type reservation struct{ socket *os.File }

func reserve(namespace *os.File, addr netip.AddrPort) (*reservation, error) {
	listener, err := listenIn(namespace, addr)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	socket, err := listener.File()
	if err != nil {
		return nil, err
	}
	r := &reservation{socket}
	return r, r.refuse()
}

func (r *reservation) control(do func(fd int) error) error {
	raw, err := r.socket.SyscallConn()
	if err != nil {
		return err
	}
	var doErr error
	err = raw.Control(func(fd uintptr) { doErr = do(int(fd)) })
	return errors.Join(err, doErr)
}

// refuse stops listening. The socket stays bound, and without SO_REUSEADDR shares its address with no other.
func (r *reservation) refuse() error {
	return r.control(func(fd int) error {
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 0), unix.Shutdown(fd, unix.SHUT_RD))
	})
}

// listen undoes refuse.
func (r *reservation) listen() (*net.TCPListener, error) {
	err := r.control(func(fd int) error {
		return errors.Join(unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Listen(fd, unix.SOMAXCONN))
	})
	if err != nil {
		return nil, fmt.Errorf("listen: %w", err)
	}
	listener, err := net.FileListener(r.socket)
	if err != nil {
		return nil, err
	}
	return listener.(*net.TCPListener), nil
}

// serve passes each connection from accept to handle, and then closes it. It returns when ctx ends.
func serve[C conn](ctx context.Context, accept func() (C, error), handle func(C)) {
	slots := semaphore.NewWeighted(maxRelayed)
	for ctx.Err() == nil && slots.Acquire(ctx, 1) == nil {
		c, err := accept()
		if err != nil {
			slots.Release(1)
			time.Sleep(100 * time.Millisecond) // out of descriptors, for now
			continue
		}
		go func() {
			defer slots.Release(1)
			defer c.Close()
			handle(c)
		}()
	}
}

// join runs both directions of a connection between a and b. An end is passed on as an end,
// and a failure stops both directions.
func join(a, b conn, toA, toB func() error) {
	pass := func(to conn, transfer func() error) {
		if err := transfer(); err != nil {
			_, _ = a.Close(), b.Close()
			return
		}
		_ = to.CloseWrite()
	}
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		pass(b, toB)
	}()
	pass(a, toA)
	<-sent
}

// copier returns a direction for join.
func copier(to io.Writer, from io.Reader) func() error {
	return func() error {
		// Two bare sockets would be spliced, which stops for good at TCP's urgent data.
		_, err := io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
		return err
	}
}
