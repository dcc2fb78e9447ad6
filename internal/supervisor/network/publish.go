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

	"github.com/paddock-sandbox/paddock/internal/proto/subnet"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
)

const (
	// maxInbound is how many connections one published port carries at once.
	// Further ones wait in the listener's backlog.
	maxInbound  = 1024
	dialTimeout = 10 * time.Second
)

// Publish listens at addr in the network namespace outside, or in the caller's if
// that is nil, and relays TCP connections to a port of the guest until ctx ends.
// For each connection it calls around, which either calls relay or lets the connection be closed.
func (n *Network) Publish(ctx context.Context, outside *os.File, addr netip.AddrPort, port uint16, around func(relay func())) error {
	var listener *net.TCPListener
	err := thread.InNetwork(outside, func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
		return err
	})
	if err != nil {
		return fmt.Errorf("publish port %d: %w", port, err)
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })

	go func() {
		slots := semaphore.NewWeighted(maxInbound)
		for slots.Acquire(ctx, 1) == nil {
			client, err := listener.AcceptTCP()
			if err != nil {
				slots.Release(1)
				if !errors.Is(err, net.ErrClosed) {
					time.Sleep(100 * time.Millisecond) // out of descriptors, for now
				}
				continue
			}
			go func() {
				defer slots.Release(1)
				defer client.Close()
				around(func() { n.relay(ctx, client, port) })
			}()
		}
	}()
	return nil
}

func (n *Network) relay(ctx context.Context, client *net.TCPConn, port uint16) {
	var guest *net.TCPConn
	err := thread.InNetwork(n.namespace, func() (err error) {
		dialer := net.Dialer{Timeout: dialTimeout}
		guest, err = dialer.DialTCP(ctx, "tcp4", netip.AddrPort{}, netip.AddrPortFrom(subnet.Guest, port))
		return err
	})
	if err != nil {
		_ = client.SetLinger(0) // the nearest thing to passing the refusal on
		return
	}
	defer guest.Close()

	sent := make(chan struct{})
	go func() {
		defer close(sent)
		pipe(guest, client)
	}()
	pipe(client, guest)
	<-sent
}

// pipe copies one direction of a connection. An end is passed on as an end, and a
// failure stops both directions.
func pipe(to, from *net.TCPConn) {
	if _, err := io.Copy(to, from); err != nil {
		_, _ = to.Close(), from.Close()
		return
	}
	_ = to.CloseWrite()
}
