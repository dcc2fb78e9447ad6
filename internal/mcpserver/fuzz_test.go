package mcpserver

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
		var c clip
		output := bytes.Repeat(piece, min(int(times), 2*maxOutput/(len(piece)+1)+1))
		_, _ = c.Write(output[:len(output)/3])
		_, _ = c.Write(output[len(output)/3:])
		text := c.take()
		if len(text) > maxOutput+100 || !utf8.ValidString(text) || strings.ContainsAny(text, "\x00\a\x1b\u009b") {
			t.Errorf("%d bytes became %d: %.200q", len(output), len(text), text)
		}
		if len(output) <= maxOutput && text != plain(string(output)) {
			t.Errorf("%d bytes were not kept whole", len(output))
		}
	})
}
