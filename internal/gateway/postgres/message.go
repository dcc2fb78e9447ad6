package postgres

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// pgproto3's own readers hold each message whole, and a row or a parameter may have a gigabyte.
// So messages are framed here and streamed, and pgproto3 decodes the few that the gateway acts on.

const (
	// maxMessage is PostgreSQL's own limit.
	maxMessage = plan.GiB
	// maxQuery bounds the messages that hold SQL, which are read whole.
	maxQuery = 16 * plan.MiB
	// maxLoginMessage bounds what the server sends before the session begins.
	maxLoginMessage = 16 * plan.KiB
	// bufferSize is a TLS record's.
	bufferSize = 16 << 10
	// peekSize is how much is looked at of a message that is streamed.
	peekSize = 512
)

// The types of message that each side may send once it has logged in.
const (
	clientTypes = "BCDEFHPQSXcdf"
	serverTypes = "123ACDEGHIKNRSTVZcdnstv"
)

var errMalformed = errors.New("malformed message")

// A header precedes each message but the first. The size is that of the body.
type header struct {
	kind byte
	size plan.Size
}

// readHeader reads the header of a message, which must have one of the types.
func readHeader(r io.Reader, types string) (header, error) {
	var b [5]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return header{}, err
	}
	h := header{b[0], plan.Size(binary.BigEndian.Uint32(b[1:])) - 4}
	switch {
	case strings.IndexByte(types, h.kind) < 0:
		return h, fmt.Errorf("%w: its type is %q", errMalformed, h.kind)
	case h.size < 0 || h.size > maxMessage:
		return h, fmt.Errorf("%w: its length is %d bytes, and must be from 4 bytes to %s", errMalformed, int64(h.size)+4, maxMessage)
	}
	return h, nil
}

func (h header) readBody(r io.Reader) ([]byte, error) {
	body := make([]byte, h.size)
	_, err := io.ReadFull(r, body)
	return body, err
}

// peekBody returns how the body starts, which is valid until the next read.
func (h header) peekBody(r *bufio.Reader) ([]byte, error) { return r.Peek(int(min(h.size, peekSize))) }

// copyTo writes the header, and then the body as it arrives.
func (h header) copyTo(w *bufio.Writer, body *bufio.Reader) error {
	if err := h.writeTo(w); err != nil {
		return err
	}
	for left := int(h.size); left > 0; {
		if _, err := body.Peek(1); err != nil {
			return err
		}
		piece, _ := body.Peek(min(left, body.Buffered())) // it is there
		if _, err := w.Write(piece); err != nil {
			return err
		}
		left -= len(piece)
		_, _ = body.Discard(len(piece))
	}
	return nil
}

func (h header) writeTo(w *bufio.Writer) error {
	_, err := w.Write(binary.BigEndian.AppendUint32(append(w.AvailableBuffer(), h.kind), uint32(h.size+4)))
	return err
}

// send writes messages at once.
func send(w io.Writer, messages ...pgproto3.Message) (err error) {
	var encoded []byte
	for _, m := range messages {
		encoded, err = m.Encode(encoded)
		if err != nil {
			return err
		}
	}
	_, err = w.Write(encoded)
	return err
}

// buffer returns the ends of one direction of a relay. What was written goes out before a read waits.
func buffer(dst io.Writer, src io.Reader) (*bufio.Writer, *bufio.Reader) {
	w := bufio.NewWriterSize(dst, bufferSize)
	return w, bufio.NewReaderSize(flushingReader{src, w}, bufferSize)
}

type flushingReader struct {
	src io.Reader
	dst *bufio.Writer
}

func (r flushingReader) Read(p []byte) (int, error) {
	if err := r.dst.Flush(); err != nil {
		return 0, err
	}
	return r.src.Read(p)
}
