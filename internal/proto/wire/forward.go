package wire

import (
	"context"
	"io"
	"time"
)

// Forward serves an operation by passing it to another peer, frames unread. It asks
// permit before each call, and gives the caller its error instead.
func (op Op[Request, Response]) Forward(m Mux, to *Client, permit func() error) {
	m.forward(string(op), to, permit)
}

func (m Mux) forward(op string, to *Client, permit func() error) {
	m[op] = func(ctx context.Context, caller *Stream) error {
		// The caller writes its request before it reads, and must not meet a closed stream.
		kind, request, err := caller.ReadFrame()
		if err != nil {
			return err
		}
		_ = caller.conn.SetReadDeadline(time.Time{})
		if err := permit(); err != nil {
			return err
		}
		conn, err := to.session.Open()
		if err != nil {
			return err
		}
		peer := &Stream{conn: conn}
		defer peer.Close()
		defer context.AfterFunc(ctx, func() { _ = peer.Close() })()
		if err := peer.Send(op); err != nil {
			return err
		}
		if err := peer.WriteFrame(kind, request); err != nil {
			return err
		}
		go func() {
			_, _ = io.Copy(conn, caller.conn)
			_ = conn.Close()
		}()
		_, _ = io.Copy(caller.conn, conn) // a failure here could land in the middle of a frame
		return nil
	}
}
