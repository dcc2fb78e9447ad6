package wire

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
)

// MaxFrame is the largest payload that either side sends or accepts.
const MaxFrame = 1 << 20

// A Kind says how to read a frame's payload.
type Kind byte

// The kinds of frame. Their values are part of the protocol.
const (
	Message Kind = iota + 1 // a JSON value
	Failure                 // an error, as EncodeError gives it, which ends the stream
	Stdin                   // bytes; an empty frame is the end of input
	Stdout                  // bytes
	Stderr                  // bytes
)

const (
	headerSize = 5 // a kind, then a big-endian length
	maxFailure = 4 << 10
)

// A Stream carries the frames of one operation. Any number of goroutines may
// write to it, and one may read.
type Stream struct {
	conn net.Conn
	buf  []byte // backs the payload of the last frame read

	mu sync.Mutex // keeps frames whole
}

// WriteFrame sends one frame.
func (s *Stream) WriteFrame(kind Kind, payload []byte) error {
	if len(payload) > MaxFrame {
		return errTooLarge(len(payload))
	}
	frame := append(make([]byte, 0, headerSize+len(payload)), byte(kind))
	frame = binary.BigEndian.AppendUint32(frame, uint32(len(payload)))
	frame = append(frame, payload...)

	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.conn.Write(frame)
	return err
}

// ReadFrame returns the next frame, whose payload is valid until the next
// read. It returns a Failure as a RemoteError, and io.EOF after the last frame.
func (s *Stream) ReadFrame() (Kind, []byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(s.conn, header[:]); err != nil {
		return 0, nil, err
	}
	kind, size := Kind(header[0]), int(binary.BigEndian.Uint32(header[1:]))
	if size > MaxFrame {
		return 0, nil, errTooLarge(size)
	}
	if size > cap(s.buf) {
		s.buf = make([]byte, size)
	}
	payload := s.buf[:size]
	if _, err := io.ReadFull(s.conn, payload); errors.Is(err, io.EOF) {
		return 0, nil, io.ErrUnexpectedEOF
	} else if err != nil {
		return 0, nil, err
	}
	if kind == Failure {
		return 0, nil, DecodeError(string(payload[:min(size, maxFailure)]))
	}
	return kind, payload, nil
}

func errTooLarge(size int) error {
	return fmt.Errorf("message of %d bytes is over the limit of %d", size, MaxFrame)
}

// Send writes v as a Message.
func (s *Stream) Send(v any) error {
	var payload bytes.Buffer
	encoder := json.NewEncoder(&payload)
	encoder.SetEscapeHTML(false) // or markup would take six times its size
	if err := encoder.Encode(v); err != nil {
		return err
	}
	return s.WriteFrame(Message, payload.Bytes())
}

// Receive reads a Message into v.
func (s *Stream) Receive(v any) error {
	kind, payload, err := s.ReadFrame()
	if err != nil {
		return err
	}
	if kind != Message {
		return fmt.Errorf("got a frame of kind %d, want a message", kind)
	}
	return json.Unmarshal(payload, v)
}

// Writer returns a writer that sends its bytes as frames of the given kind.
// Closing it sends an empty frame, and leaves the stream open.
func (s *Stream) Writer(kind Kind) io.WriteCloser { return frameWriter{s, kind} }

type frameWriter struct {
	s    *Stream
	kind Kind
}

func (w frameWriter) Write(p []byte) (n int, err error) {
	for n < len(p) {
		chunk := p[n:min(len(p), n+MaxFrame)]
		if err := w.s.WriteFrame(w.kind, chunk); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

func (w frameWriter) Close() error { return w.s.WriteFrame(w.kind, nil) }

// Reader returns a reader of the frames that a Writer of the same kind sent.
// It reaches io.EOF only if that writer was closed.
func (s *Stream) Reader(kind Kind) io.Reader { return &frameReader{s: s, kind: kind} }

type frameReader struct {
	s    *Stream
	kind Kind
	rest []byte
	done bool
}

func (r *frameReader) Read(p []byte) (int, error) {
	if len(r.rest) == 0 && !r.done {
		kind, payload, err := r.s.ReadFrame()
		switch {
		case errors.Is(err, io.EOF):
			return 0, io.ErrUnexpectedEOF
		case err != nil:
			return 0, err
		case kind != r.kind:
			return 0, fmt.Errorf("got a frame of kind %d, want %d", kind, r.kind)
		}
		r.rest, r.done = payload, len(payload) == 0
	}
	if r.done {
		return 0, io.EOF
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// Close ends the stream and unblocks its reader and writers.
func (s *Stream) Close() error {
	_ = s.conn.SetDeadline(longAgo) // a yamux stream's Close only ends the sending half
	return s.conn.Close()
}

// SendOutput sends what produce writes as Stdout frames, and ends them if it succeeds.
func (s *Stream) SendOutput(produce func(*bufio.Writer) error) error {
	frames := s.Writer(Stdout)
	buffer := bufio.NewWriterSize(frames, 64<<10)
	if err := produce(buffer); err != nil {
		return err
	}
	if err := buffer.Flush(); err != nil {
		return err
	}
	return frames.Close()
}

// AwaitHangUp discards what the peer sends until the stream ends.
func (s *Stream) AwaitHangUp() {
	for {
		if _, _, err := s.ReadFrame(); err != nil {
			return
		}
	}
}

// UntilHangUp returns a context that ends when the peer hangs up, and then closes the
// stream so that writes to it do not block. It discards whatever the peer sends.
func (s *Stream) UntilHangUp(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		s.AwaitHangUp()
		cancel()
		_ = s.Close()
	}()
	return ctx
}
