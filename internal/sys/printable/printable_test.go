package printable

import (
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestEscapes(t *testing.T) {
	for got, want := range map[string]string{
		String("naïve 世界 \"quoted\""):                  `naïve 世界 "quoted"`,
		String("\x1b[2J\r\n\u009b\u202e\xff"):          `\x1b[2J\r\n\u009b\u202e\xff`,
		Lines("one\n\ttwo"):                            "one\n\\ttwo",
		Command([]string{"sh", "-c", "a b", "", "\a"}): `sh -c "a b" "" "\a"`,
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func FuzzString(f *testing.F) {
	f.Add("plain \x00\x7f\xc2\x9b\xef\xbf\xbd")
	f.Fuzz(func(t *testing.T, s string) {
		got := String(s)
		if !utf8.ValidString(got) || strings.ContainsFunc(got, func(r rune) bool { return !strconv.IsPrint(r) }) {
			t.Errorf("String(%q) = %q", s, got)
		}
	})
}
