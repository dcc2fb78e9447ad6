package bom

import (
	"io"
	"strings"
	"testing"
)

func TestMarksAreRemoved(t *testing.T) {
	for _, c := range []struct{ text, decoded, trimmed string }{
		{"", "", ""},
		{"a\xff", "a\xff", "a\xff"},
		{"\ufeffa\ufeff", "a\ufeff", "a\ufeff"},
		{"\xff\xfea\x00", "a", "\xff\xfea\x00"},
		{"\xfe\xff\x00a", "a", "\xfe\xff\x00a"},
		{"\xff\xfea\x00b", "a\ufffd", "\xff\xfea\x00b"},
	} {
		if got := Decode([]byte(c.text)); string(got) != c.decoded {
			t.Errorf("Decode(%q) = %q, want %q", c.text, got, c.decoded)
		}
		if got, err := io.ReadAll(NewReader(strings.NewReader(c.text))); err != nil || string(got) != c.decoded {
			t.Errorf("NewReader(%q) gave %q, %v, want %q", c.text, got, err, c.decoded)
		}
		if got := Trim([]byte(c.text)); string(got) != c.trimmed {
			t.Errorf("Trim(%q) = %q, want %q", c.text, got, c.trimmed)
		}
	}
}
