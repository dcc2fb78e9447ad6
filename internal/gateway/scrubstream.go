package gateway

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/paddock-sandbox/paddock/internal/gateway/mask"
)

// A window scrubs a stream that comes in pieces.
type window struct {
	scrubber
	stream mask.Stream
}

// push adds a piece and returns the bytes that are now safe, which are valid until the next push.
func (w *window) push(piece []byte, hold mask.Hold) []byte {
	safe, saw := w.stream.Push(w.secrets.current().Secrets, piece, hold)
	if saw {
		w.found()
	}
	return safe
}

// A scrubbedBody is the body of a reply, free of secrets.
type scrubbedBody struct {
	io.Closer
	source   io.Reader
	window   window
	hold     mask.Hold
	messages *grpcMessages // nil unless the body is gRPC

	safe []byte
	err  error
}

func (b *scrubbedBody) Read(p []byte) (int, error) {
	for len(b.safe) == 0 && b.err == nil && len(p) > 0 {
		var n int
		n, b.err = b.source.Read(p)
		hold := b.hold
		if b.messages != nil {
			b.messages.advance(p[:n])
		}
		if errors.Is(b.err, io.EOF) || b.messages != nil && b.messages.atBoundary() {
			hold = mask.HoldNothing
		}
		b.safe = b.window.push(p[:n], hold)
	}
	n := copy(p, b.safe)
	b.safe = b.safe[n:]
	if len(b.safe) > 0 {
		return n, nil
	}
	return n, b.err
}

// grpcMessages follows gRPC's framing: a flag, a length of four bytes, a message.
// The peer may be waiting for an answer to one, so none of it can be held back.
type grpcMessages struct {
	prefix []byte
	left   int64
}

// atBoundary reports whether the stream is between messages.
func (m *grpcMessages) atBoundary() bool { return m.left == 0 && len(m.prefix) == 0 }

func (m *grpcMessages) advance(piece []byte) {
	for len(piece) > 0 {
		if m.left > 0 {
			n := min(m.left, int64(len(piece)))
			m.left, piece = m.left-n, piece[n:]
			continue
		}
		m.prefix, piece = append(m.prefix, piece[0]), piece[1:]
		if len(m.prefix) == 5 {
			m.left, m.prefix = int64(binary.BigEndian.Uint32(m.prefix[1:])), m.prefix[:0]
		}
	}
}
