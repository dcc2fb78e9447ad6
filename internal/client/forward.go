package client

import (
	"context"
	"errors"
	"io"
	"net"
	"time"
)

// maxForwarded is how many connections to one port are forwarded at once. More wait.
const maxForwarded = 128

// Forward connects each of a listener's connections to a port of the sandbox's localhost,
// until the listener is closed. It calls report for each that cannot be connected.
func (s *Sandbox) Forward(ctx context.Context, listener *net.TCPListener, port uint16, report func(error)) {
	slots := make(chan struct{}, maxForwarded)
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, for now
			continue
		}
		slots <- struct{}{}
		go func() {
			if err := s.forward(ctx, conn, port); err != nil && ctx.Err() == nil {
				report(err)
			}
			<-slots
		}()
	}
}

// forward relays one connection, and closes it. It fails only if it cannot connect.
func (s *Sandbox) forward(ctx context.Context, outside *net.TCPConn, port uint16) error {
	defer outside.Close()
	guest, err := s.Guest(ctx)
	if err != nil {
		return err
	}
	inside, err := guest.Dial(ctx, port)
	if err != nil {
		return err
	}
	defer inside.Close()

	// Either side may finish first and still expect the other's data. A failure ends both.
	ended := make(chan error, 2)
	relay := func(to io.Writer, from io.Reader, closeWrite func() error) {
		_, err := io.Copy(to, from)
		if err == nil {
			err = closeWrite()
		}
		ended <- err
	}
	go relay(inside, outside, inside.CloseWrite)
	go relay(outside, inside, outside.CloseWrite)
	if err := <-ended; err == nil {
		<-ended
	}
	return nil
}
