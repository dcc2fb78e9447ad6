// Package link is the byte stream between a supervisor and the agent in a VM. It can
// be parked: brought to a point at which no byte is on its way in either direction.
// A VM that is saved then can go on over another connection, in another VMM, with
// nothing lost or repeated. Or it can be told that it is a clone, and start a new stream.
//
// Bytes travel in frames, each after its length. An empty frame from the host asks to
// park, and one from the guest agrees. The host ends the parking with a single byte.
package link

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
)

const headerSize = 4

// The bytes that end a parking.
const (
	resumeSame byte = iota + 1
	resumeAsClone
)

// An end is what the two ends have in common. It has one reader.
type end struct {
	// writeLock is held to write, and for as long as the link is parked.
	writeLock chan struct{}
	closed    chan struct{}
	once      sync.Once
	unread    uint32 // of the current frame

	mu   sync.Mutex
	conn io.ReadWriteCloser
}

func newEnd(conn io.ReadWriteCloser) *end {
	return &end{writeLock: make(chan struct{}, 1), closed: make(chan struct{}), conn: conn}
}

func (e *end) current() io.ReadWriteCloser {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.conn
}

func (e *end) replace(conn io.ReadWriteCloser) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if conn != e.conn {
		_ = e.conn.Close()
		e.conn = conn
	}
}

func (e *end) markClosed() { e.once.Do(func() { close(e.closed) }) }

func (e *end) lockWrites() error {
	select {
	case e.writeLock <- struct{}{}:
		return nil
	case <-e.closed:
		return net.ErrClosed
	}
}

func (e *end) writeFrame(p []byte) error {
	frame := binary.BigEndian.AppendUint32(make([]byte, 0, headerSize+len(p)), uint32(len(p)))
	_, err := e.current().Write(append(frame, p...))
	return err
}

// Write waits while the link is parked.
func (e *end) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if err := e.lockWrites(); err != nil {
		return 0, err
	}
	defer func() { <-e.writeLock }()
	if err := e.writeFrame(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// read calls park at each empty frame, and reads on if that succeeds.
func (e *end) read(p []byte, park func() error) (int, error) {
	for e.unread == 0 {
		var header [headerSize]byte
		if _, err := io.ReadFull(e.current(), header[:]); err != nil {
			return 0, err
		}
		e.unread = binary.BigEndian.Uint32(header[:])
		if e.unread == 0 {
			if err := park(); err != nil {
				return 0, err
			}
		}
	}
	n, err := e.current().Read(p[:min(len(p), int(e.unread))])
	e.unread -= uint32(n)
	return n, err
}

// A Host is the supervisor's end. Something must be reading it.
type Host struct {
	*end
	parking         atomic.Bool
	parked, resumed chan struct{}
}

// NewHost takes ownership of the connection to a guest that has booted.
func NewHost(conn io.ReadWriteCloser) *Host {
	return &Host{end: newEnd(conn), parked: make(chan struct{}, 1), resumed: make(chan struct{}, 1)}
}

// Adopt is NewHost for a guest that was saved while it was parked by another host.
func Adopt(conn io.ReadWriteCloser) (*Host, error) {
	if _, err := conn.Write([]byte{resumeAsClone}); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return NewHost(conn), nil
}

func (h *Host) Read(p []byte) (int, error) {
	return h.read(p, func() error {
		expected := h.parking.Swap(false)
		if !expected {
			return errors.New("the guest parked its link unasked")
		}
		h.parked <- struct{}{}
		select {
		case <-h.resumed:
			return nil
		case <-h.closed:
			return net.ErrClosed
		}
	})
}

// Park returns once each side has read all that the other has written. If it fails,
// the link is of no more use.
func (h *Host) Park(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = h.Close() })()
	if err := h.park(); err != nil {
		return errors.Join(context.Cause(ctx), err)
	}
	return nil
}

func (h *Host) park() error {
	if err := h.lockWrites(); err != nil {
		return err
	}
	h.parking.Store(true)
	if err := h.writeFrame(nil); err != nil {
		return err
	}
	select {
	case <-h.parked:
		return nil
	case <-h.closed:
		return net.ErrClosed
	}
}

// Resume ends a parking, over a new connection unless that is nil.
func (h *Host) Resume(conn io.ReadWriteCloser) error {
	if conn != nil {
		h.replace(conn)
	}
	if _, err := h.current().Write([]byte{resumeSame}); err != nil {
		return err
	}
	h.resumed <- struct{}{}
	<-h.writeLock
	return nil
}

// Close ends the link, parked or not.
func (h *Host) Close() error {
	h.markClosed()
	return h.current().Close()
}

// A Dialer connects a guest to its host. It may return the same connection again.
type Dialer func() (io.ReadWriteCloser, error)

// A Guest is the agent's end. Something must be reading it.
type Guest struct {
	*end
	dial   Dialer
	cloned func(next *Guest)
}

// NewGuest connects to the host. If the VM wakes as a clone, cloned is called with the
// link to its new supervisor, and then this link ends.
func NewGuest(dial Dialer, cloned func(next *Guest)) (*Guest, error) {
	conn, err := dial()
	if err != nil {
		return nil, err
	}
	return &Guest{newEnd(conn), dial, cloned}, nil
}

func (g *Guest) Read(p []byte) (int, error) { return g.read(p, g.park) }

func (g *Guest) park() error {
	if err := g.lockWrites(); err != nil {
		return err
	}
	if err := g.writeFrame(nil); err != nil {
		return err
	}
	var reply [1]byte
	for {
		if _, err := io.ReadFull(g.current(), reply[:]); err == nil {
			break
		}
		conn, err := g.dial() // we are in a new VMM
		if err != nil {
			return err
		}
		g.replace(conn)
	}
	if reply[0] == resumeSame {
		<-g.writeLock
		return nil
	}
	g.cloned(&Guest{newEnd(g.current()), g.dial, g.cloned})
	g.markClosed()
	return io.EOF
}

// Close leaves the connection open, since the next link may have it.
func (g *Guest) Close() error {
	g.markClosed()
	return nil
}
