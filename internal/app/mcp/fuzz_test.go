package mcp

import (
	"bytes"
	"strings"
	"testing"
	"unicode/utf8"
)

// FuzzClip shows that whatever a command prints, a result is short and plain text.
func FuzzClip(f *testing.F) {
	f.Add([]byte("\x1b[31mred\x1b[0m é\xff\n"), uint16(5000))
	f.Add([]byte("\x1b\x1b[m[2J\u009b"), uint16(1))
	f.Fuzz(func(t *testing.T, piece []byte, times uint16) {
		var c clipBuffer
		output := bytes.Repeat(piece, min(int(times), 2*maxOutput/(len(piece)+1)+1))
		_, _ = c.Write(output[:len(output)/3])
		_, _ = c.Write(output[len(output)/3:])
		text := c.take()
		if len(text) > maxOutput+100 || !utf8.ValidString(text) || strings.ContainsAny(text, "\x00\a\x1b\u009b") {
			t.Errorf("%d bytes became %d: %.200q", len(output), len(text), text)
		}
		if len(output) <= maxOutput && text != plainText(string(output)) {
			t.Errorf("%d bytes were not kept whole", len(output))
		}
	})
}

// FuzzCells shows that it does not matter where an interpreter's output is cut into writes.
func FuzzCells(f *testing.F) {
	f.Add([]byte("one<end>{\"type\": \"end\"}\ntwo<end>{}\n<en"), uint8(5))
	f.Add([]byte("<en<end>"), uint8(7))
	f.Fuzz(func(t *testing.T, output []byte, cut uint8) {
		read := func(pieces ...[]byte) (string, int) {
			c := cellWriter{marker: []byte("<end>"), ends: make(chan bool, len(output))}
			for _, piece := range pieces {
				_, _ = c.Write(piece)
			}
			c.flush()
			return c.take(), len(c.ends)
		}
		at := min(int(cut), len(output))
		want, wantEnds := read(output)
		if got, ends := read(output[:at], output[at:]); got != want || ends != wantEnds {
			t.Errorf("got %q in %d cells, want %q in %d", got, ends, want, wantEnds)
		}
	})
}
