package link

import (
	"bytes"
	"encoding/binary"
	"io"
	"testing"
	"testing/iotest"
)

// A recording is a connection that says what it was given, and hears nothing.
type recording struct{ io.Reader }

func (recording) Write(p []byte) (int, error) { return len(p), nil }
func (recording) Close() error                { return nil }

// FuzzHostileGuest lets the guest send anything, with or without having been asked to park.
func FuzzHostileGuest(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x02ab\x00\x00\x00\x00\x00\x00\x00\x01c"), true)
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x01c"), true)
	f.Add([]byte("\x00\x00\x00\x00\x00\x00\x00\x01c"), false)
	f.Add([]byte("\xff\xff\xff\xffcut"), false)
	f.Fuzz(func(t *testing.T, sent []byte, asked bool) {
		var want []byte
		for rest, mayPark := sent, asked; len(rest) >= headerSize; {
			size := int(binary.BigEndian.Uint32(rest))
			if size == 0 && !mayPark {
				break
			}
			end := min(headerSize+size, len(rest))
			want, rest, mayPark = append(want, rest[headerSize:end]...), rest[end:], mayPark && size > 0
		}

		host := NewHost(recording{iotest.HalfReader(bytes.NewReader(sent))})
		host.parking.Store(asked)
		host.resumed <- struct{}{}
		if got, _ := io.ReadAll(host); !bytes.Equal(got, want) {
			t.Errorf("read %q, want %q", got, want)
		}
	})
}
