package wire

import (
	"bufio"
	"context"
	"io"
)

// A Download is an operation that answers with bytes, and then with a summary of them.
type Download[Request, Summary any] string

// Op returns the operation that carries it, whose response is followed by Stdout frames
// up to an empty one, and then by the summary.
func (d Download[Request, Summary]) Op() Op[Request, None] { return Op[Request, None](d) }

// Call performs the operation. What read leaves unread is dropped.
func (d Download[Request, Summary]) Call(ctx context.Context, c *Client, req Request, read func(io.Reader) error) (summary Summary, err error) {
	_, stream, err := d.Op().Open(ctx, c, req)
	if err != nil {
		return summary, err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	content := stream.Reader(Stdout)
	err = read(content)
	if err == nil {
		_, err = io.Copy(io.Discard, content)
	}
	if err == nil {
		err = stream.Receive(&summary)
	}
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return summary, err
}

// Handle serves the operation. The context ends if the caller goes away, and the handler
// flushes what should not wait.
func (d Download[Request, Summary]) Handle(m Mux, handle func(context.Context, Request, *bufio.Writer) (Summary, error)) {
	d.Op().HandleStream(m, func(ctx context.Context, req Request, s *Stream) error {
		if err := s.Send(None{}); err != nil {
			return err
		}
		var summary Summary
		err := s.SendOutput(func(w *bufio.Writer) (err error) {
			summary, err = handle(s.UntilHangUp(ctx), req, w)
			return err
		})
		if err != nil {
			return err
		}
		return s.Send(summary)
	})
}

// CopyTo is the reading function of a [Download] whose bytes go to w.
func CopyTo(w io.Writer) func(io.Reader) error {
	return func(r io.Reader) error {
		_, err := io.Copy(w, r)
		return err
	}
}
