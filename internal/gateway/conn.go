package gateway

import (
	"errors"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/rawio"
)

var pastDeadline = time.Unix(1, 0)

// A socket is a TCP connection.
type socket interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
	SetLinger(seconds int) error
}

// reset ends a connection so that the peer sees an error, not an orderly end.
func reset(s socket) {
	_ = s.SetLinger(0)
	_ = s.Close()
}

// A rawSocket is a socket whose reads and writes are cheaper.
type rawSocket struct{ socket }

func (s rawSocket) Read(p []byte) (int, error)  { return rawio.Read(s.socket, p) }
func (s rawSocket) Write(p []byte) (int, error) { return rawio.Write(s.socket, p) }

// isEstablished reports whether neither end has closed s.
func isEstablished(s socket) (established bool) {
	raw, err := s.SyscallConn()
	if err != nil {
		return false
	}
	_ = raw.Control(func(fd uintptr) { // fails only if s is closed
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		established = err == nil && info.State == unix.BPF_TCP_ESTABLISHED
	})
	return established
}

// A peeker is a connection whose bytes can be looked at before they are read.
type peeker struct {
	net.Conn
	ahead []byte // received, but not read yet
}

// peek waits for more bytes and adds them to p.ahead.
func (p *peeker) peek() error {
	p.ahead = slices.Grow(p.ahead, 512)
	n, err := p.Conn.Read(p.ahead[len(p.ahead):cap(p.ahead)])
	p.ahead = p.ahead[:len(p.ahead)+n]
	if n > 0 {
		return nil
	}
	return err
}

func (p *peeker) Read(b []byte) (int, error) {
	if len(p.ahead) == 0 {
		return p.Conn.Read(b)
	}
	n := copy(b, p.ahead)
	p.ahead = p.ahead[n:]
	if len(p.ahead) == 0 {
		p.ahead = nil
	}
	return n, nil
}

// CloseWrite passes on a half-close.
func (p *peeker) CloseWrite() error {
	if conn, ok := p.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}

// copyAndClose sends dst all that src receives, and then a half-close.
func copyAndClose(dst, src *peeker) error {
	buf := copyBuffers.Get()
	defer copyBuffers.Put(buf)
	if _, err := io.CopyBuffer(dst, src, buf); err != nil {
		return err
	}
	return dst.CloseWrite()
}

// A chargeBytes function is called with the number of bytes about to be sent. An error stops them.
type chargeBytes func(n int) error

// pump sends dst the bytes first, then all that src receives, then a half-close.
// The count is exact, and an idle connection holds neither a buffer nor a pipe.
func pump(dst, src socket, first []byte, spend chargeBytes) error {
	if len(first) > 0 {
		if err := chargeAndWrite(dst, first, spend); err != nil {
			return err
		}
	}
	for {
		err := rawio.Splice(dst, src, spend)
		if errors.Is(err, rawio.ErrMustCopy) {
			err = copyOnce(dst, src, spend)
		}
		if errors.Is(err, io.EOF) {
			return dst.CloseWrite()
		}
		if err != nil {
			return err
		}
	}
}

// copyOnce does the work of a splice that the kernel cannot make.
func copyOnce(dst, src socket, spend chargeBytes) error {
	buf := copyBuffers.Get()
	defer copyBuffers.Put(buf)
	n, err := src.Read(buf)
	if err != nil {
		return err
	}
	return chargeAndWrite(dst, buf[:n], spend)
}

func chargeAndWrite(dst socket, p []byte, spend chargeBytes) error {
	if err := spend(len(p)); err != nil {
		return err
	}
	_, err := dst.Write(p)
	return err
}
