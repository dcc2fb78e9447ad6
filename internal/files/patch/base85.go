package patch

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"strings"
)

// A line of binary data is a letter for its length, and then git's own base 85.
const (
	lengths = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	digits  = "0123456789" + lengths + "!#$%&()*+-;<=>?@^_`{|}~"
)

var errBinary = errors.New("binary data is malformed")

// A lineEncoder writes such lines, and an empty one when it is closed.
type lineEncoder struct {
	w       io.Writer
	pending [len(lengths)]byte
	n       int
	line    []byte
}

func (e *lineEncoder) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		n := copy(e.pending[e.n:], p[written:])
		written += n
		e.n += n
		if e.n == len(e.pending) {
			err = e.flush()
		}
	}
	return written, err
}

func (e *lineEncoder) flush() error {
	clear(e.pending[e.n:])
	e.line = append(e.line[:0], lengths[e.n-1])
	for i := 0; i < e.n; i += 4 {
		v := binary.BigEndian.Uint32(e.pending[i:])
		e.line = append(e.line, digits[v/(85*85*85*85)], digits[v/(85*85*85)%85], digits[v/(85*85)%85], digits[v/85%85], digits[v%85])
	}
	e.n, e.line = 0, append(e.line, '\n')
	_, err := e.w.Write(e.line)
	return err
}

func (e *lineEncoder) Close() error {
	if e.n > 0 {
		if err := e.flush(); err != nil {
			return err
		}
	}
	_, err := io.WriteString(e.w, "\n")
	return err
}

// A lineDecoder reads up to the empty line.
type lineDecoder struct {
	r    *Reader
	rest []byte
	done bool
}

func (d *lineDecoder) Read(p []byte) (n int, err error) {
	if d.done {
		return 0, io.EOF
	}
	if len(d.rest) == 0 {
		line := d.r.nextLine()
		if line == "\n" {
			d.done = true
			return 0, io.EOF
		}
		d.rest, err = decodeLine(line)
	}
	n = copy(p, d.rest)
	d.rest = d.rest[n:]
	return n, err
}

func decodeLine(line string) ([]byte, error) {
	if line == "" {
		return nil, errBinary
	}
	size := strings.IndexByte(lengths, line[0]) + 1
	if size == 0 || len(line) != 1+(size+3)/4*5+1 {
		return nil, errBinary
	}
	data := make([]byte, 0, len(lengths))
	for text := line[1 : len(line)-1]; text != ""; text = text[5:] {
		var v int64
		for i := range 5 {
			digit := strings.IndexByte(digits, text[i])
			v = v*85 + int64(digit)
			if digit < 0 || v > math.MaxUint32 {
				return nil, errBinary
			}
		}
		data = binary.BigEndian.AppendUint32(data, uint32(v))
	}
	return data[:size], nil
}
