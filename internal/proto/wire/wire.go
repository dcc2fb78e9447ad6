// Package wire carries typed operations between Paddock's processes, many at
// once, over any byte stream: a socket, vsock or a virtio port.
//
// An operation is declared once, as an [Op], and both sides use that value. Each
// call is a stream of length-prefixed frames: the operation's name, its request,
// its response, and then whatever else the operation defines.
//
// Either side may be hostile. Frames are bounded, a [Client] accepts no streams,
// and a [Mux] serves a bounded number at once.
package wire

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/hashicorp/yamux"
)

const (
	// maxStreams is how many operations a peer may have in progress.
	maxStreams = 1024
	// requestTimeout is how long a peer may take to say what it wants.
	requestTimeout = time.Minute
)

var longAgo = time.Unix(1, 0)

// None is the request or response of an operation that has none.
type None struct{}

// An Op names an operation and fixes the types of its request and response.
//
// Its methods are compiled again for each operation in each package that uses it, so they
// leave the work to functions that are not generic.
type Op[Request, Response any] string

func sessionConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	// A throttled guest can be silent for long and still be well, so deadlines
	// come from callers' contexts alone.
	config.EnableKeepAlive = false
	config.StreamOpenTimeout = 0
	config.StreamCloseTimeout = 0
	config.ConnectionWriteTimeout = 365 * 24 * time.Hour
	return config
}

// A Client calls operations on one peer. It is safe for concurrent use.
type Client struct{ session *yamux.Session }

// NewClient takes ownership of conn, whose other end is served by a Mux.
func NewClient(conn io.ReadWriteCloser) *Client {
	session, err := yamux.Client(conn, sessionConfig())
	if err != nil {
		panic(err) // only an invalid configuration fails
	}
	go func() {
		// Hang up on a server that opens a stream, since each would hold a buffer.
		_, _ = session.Accept()
		_ = session.Close()
	}()
	return &Client{session}
}

// Done is closed when the connection has ended.
func (c *Client) Done() <-chan struct{} { return c.session.CloseChan() }

// Close ends the connection and every call on it.
func (c *Client) Close() error { return c.session.Close() }

// Call performs an operation that ends with its response.
func (op Op[Request, Response]) Call(ctx context.Context, c *Client, req Request) (Response, error) {
	resp, stream, err := op.Open(ctx, c, req)
	if err == nil {
		_ = stream.Close()
	}
	return resp, err
}

// Open starts an operation and returns its response with the stream on which it
// goes on. The caller closes the stream; ctx governs only the wait for the response.
func (op Op[Request, Response]) Open(ctx context.Context, c *Client, req Request) (Response, *Stream, error) {
	var resp, zero Response
	stream, err := c.open(ctx, string(op), req, &resp)
	if err != nil {
		return zero, nil, err
	}
	return resp, stream, nil
}

// open may go on writing to resp after it has returned an error.
func (c *Client) open(ctx context.Context, op string, req, resp any) (*Stream, error) {
	type opened struct {
		stream *Stream
		err    error
	}
	// Opening blocks while the peer is not reading, and yamux takes no context.
	result := make(chan opened)
	go func() {
		stream, err := c.exchange(ctx, op, req, resp)
		select {
		case result <- opened{stream, err}:
		case <-ctx.Done():
			if err == nil {
				_ = stream.Close()
			}
		}
	}()
	select {
	case o := <-result:
		return o.stream, o.err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

func (c *Client) exchange(ctx context.Context, op string, req, resp any) (*Stream, error) {
	conn, err := c.session.Open()
	if err != nil {
		return nil, err
	}
	stream := &Stream{conn: conn}
	stop := context.AfterFunc(ctx, func() { _ = stream.Close() })
	err = stream.Send(op)
	if err == nil {
		err = stream.Send(req)
	}
	if err == nil {
		err = stream.Receive(resp)
	}
	if !stop() {
		return nil, context.Cause(ctx)
	}
	if err != nil {
		_ = stream.Close()
		return nil, err
	}
	return stream, nil
}

// A Mux maps operations to their handlers. Fill it before serving.
type Mux map[string]func(context.Context, *Stream) error

// Handle serves an operation that ends with its response.
func (op Op[Request, Response]) Handle(m Mux, handle func(context.Context, Request) (Response, error)) {
	op.HandleStream(m, func(ctx context.Context, req Request, s *Stream) error {
		resp, err := handle(ctx, req)
		if err != nil {
			return err
		}
		return s.Send(resp)
	})
}

// HandleStream serves an operation that goes on after its response. The handler
// sends the response itself. Its error goes to the caller, and its stream is
// closed when it returns.
func (op Op[Request, Response]) HandleStream(m Mux, handle func(context.Context, Request, *Stream) error) {
	m[string(op)] = func(ctx context.Context, s *Stream) error {
		var req Request
		if err := s.receiveRequest(string(op), &req); err != nil {
			return err
		}
		return handle(ctx, req, s)
	}
}

func (s *Stream) receiveRequest(op string, req any) error {
	if err := s.Receive(req); err != nil {
		return fmt.Errorf("read %s request: %w", op, err)
	}
	_ = s.conn.SetReadDeadline(time.Time{})
	return nil
}

// Serve answers calls on conn until it or ctx ends, then closes conn and cancels
// the handlers' contexts. It does not wait for the handlers.
func (m Mux) Serve(ctx context.Context, conn io.ReadWriteCloser) {
	session, err := yamux.Server(conn, sessionConfig())
	if err != nil {
		panic(err) // only an invalid configuration fails
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = session.Close() })

	for {
		conn, err := session.Accept()
		if err != nil || session.NumStreams() > maxStreams {
			return
		}
		go m.serveStream(ctx, &Stream{conn: conn})
	}
}

func (m Mux) serveStream(ctx context.Context, s *Stream) {
	defer s.Close()
	if err := m.dispatch(ctx, s); err != nil {
		_ = s.WriteFrame(Failure, []byte(EncodeError(err)))
	}
}

func (m Mux) dispatch(ctx context.Context, s *Stream) error {
	_ = s.conn.SetReadDeadline(time.Now().Add(requestTimeout))
	var op string
	if err := s.Receive(&op); err != nil {
		return err
	}
	handle, ok := m[op]
	if !ok {
		return Unsupported.Errorf("unknown operation %s", op)
	}
	return handle(ctx, s)
}
