package interact

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A Conn is a connection to a port in a sandbox. It has no deadlines: close it instead.
type Conn struct {
	io.ReadCloser
	input io.WriteCloser
	port  uint16
}

var _ net.Conn = (*Conn)(nil)

// Dial connects to a TCP port on the guest's loopback. Unlike elsewhere, ctx governs
// only the connecting.
func (c Client) Dial(ctx context.Context, port uint16) (*Conn, error) {
	_, s, err := open(ctx, c, Dial, port)
	if err != nil {
		return nil, err
	}
	s.stop()
	s.ctx = context.Background()
	return &Conn{s, s.Writer(wire.Stdin), port}, nil
}

func (c *Conn) Write(p []byte) (int, error) { return c.input.Write(p) }

// CloseWrite tells the server that nothing more will be written.
func (c *Conn) CloseWrite() error { return c.input.Close() }

// LocalAddr returns an empty address.
func (*Conn) LocalAddr() net.Addr { return &net.TCPAddr{} }

// RemoteAddr returns the address in the guest.
func (c *Conn) RemoteAddr() net.Addr {
	return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(c.port)}
}

// SetDeadline fails.
func (*Conn) SetDeadline(time.Time) error { return os.ErrNoDeadline }

// SetReadDeadline fails.
func (*Conn) SetReadDeadline(time.Time) error { return os.ErrNoDeadline }

// SetWriteDeadline fails.
func (*Conn) SetWriteDeadline(time.Time) error { return os.ErrNoDeadline }

// DialLoopback connects to a port on the loopback of the calling thread's network. A
// server that asked for localhost may be on either address.
func DialLoopback(ctx context.Context, port uint16) (*net.TCPConn, error) {
	if port == 0 {
		return nil, wire.Invalid.Errorf("a port is a number from 1 to 65535")
	}
	dialer := net.Dialer{Timeout: 30 * time.Second}
	dial := func(ip netip.Addr) (*net.TCPConn, error) {
		return dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(ip, port))
	}
	conn, err := dial(netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	if !errors.Is(err, syscall.ECONNREFUSED) {
		return conn, err
	}
	conn, err = dial(netip.IPv6Loopback())
	if err != nil {
		return nil, wire.NotListening.Errorf("nothing in the sandbox listens on port %d of localhost", port)
	}
	return conn, nil
}

// ServeConn answers Dial with conn, and closes that once both sides have finished or
// either has gone.
func ServeConn(s *wire.Stream, conn *net.TCPConn) error {
	defer conn.Close()
	if err := s.Send(wire.None{}); err != nil {
		return err
	}
	sent := make(chan struct{})
	go func() {
		_, err := io.Copy(conn, s.Reader(wire.Stdin))
		if err == nil {
			_ = conn.CloseWrite()
		}
		close(sent)
		s.AwaitHangUp()
		_ = conn.Close()
		_ = s.Close()
	}()
	output := s.Writer(wire.Stdout)
	if _, err := io.Copy(output, conn); err != nil {
		return err
	}
	err := output.Close()
	<-sent
	return err
}
