package gateway

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
)

// A window scrubs a stream that comes in pieces.
type window struct {
	secrets *secretSet // which may grow while the stream lasts
	buf     []byte
	held    []byte // the end of buf, which may yet turn out to start a secret
}

// push adds a piece and returns the bytes that are now safe, which are valid
// until the next push. holdBack says how many bytes at the end must be held back.
func (w *window) push(piece []byte, holdBack func(scrubber, []byte) int) []byte {
	w.buf = append(append(w.buf[:0], w.held...), piece...)
	s := w.secrets.scrubber()
	s.mask(w.buf)
	safe := len(w.buf) - holdBack(s, w.buf)
	w.held = w.buf[safe:]
	return w.buf[:safe]
}

// holdNothing is for the end of a stream or message, where no secret can start.
func holdNothing(scrubber, []byte) int { return 0 }

// secretPrefixLen returns the length of the longest suffix of data that is a prefix of
// a secret. That is the least that must be held back, which suits live streams.
func (s scrubber) secretPrefixLen(data []byte) int {
	longest := 0
	for _, secret := range s {
		for n := min(len(secret)-1, len(data)); n > longest; n-- {
			if bytes.HasSuffix(data, secret[:n]) {
				longest = n
			}
		}
	}
	return longest
}

// lineTailLen is like secretPrefixLen, but depends on no secret's content. Otherwise a
// workload could store guesses in a file and see at which one its download pauses.
// A secret is a header's value, and so has no line break.
func (s scrubber) lineTailLen(data []byte) int {
	longest := 0
	for _, secret := range s {
		longest = max(longest, len(secret)-1)
	}
	tail := data[max(0, len(data)-longest):]
	return len(tail) - 1 - bytes.LastIndexByte(tail, '\n')
}

// A scrubbedBody is the body of a reply, free of secrets.
type scrubbedBody struct {
	io.Closer
	source   io.Reader
	window   window
	holdBack func(scrubber, []byte) int
	messages *grpcMessages // nil unless the body is gRPC

	safe []byte
	err  error
}

func (b *scrubbedBody) Read(p []byte) (int, error) {
	for len(b.safe) == 0 && b.err == nil && len(p) > 0 {
		var n int
		n, b.err = b.source.Read(p)
		holdBack := b.holdBack
		if b.messages != nil {
			b.messages.advance(p[:n])
		}
		if errors.Is(b.err, io.EOF) || b.messages != nil && b.messages.atBoundary() {
			holdBack = holdNothing
		}
		b.safe = b.window.push(p[:n], holdBack)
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
