// Package printable makes untrusted text safe to show on a terminal.
package printable

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// String returns s as one line, with whatever is not a visible character or a
// space spelt as a Go escape.
func String(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if strconv.IsPrint(r) && (r != utf8.RuneError || size > 1) {
			b.WriteString(s[:size])
		} else {
			quoted := strconv.Quote(s[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		s = s[size:]
	}
	return b.String()
}

// Lines is like String, but keeps line breaks.
func Lines(s string) string {
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		lines[i] = String(line)
	}
	return strings.Join(lines, "\n")
}

// Command joins arguments with spaces, quoting those that would be ambiguous. It is for
// reading: see [Shell] for a line to run.
func Command(argv []string) string {
	words := make([]string, len(argv))
	for i, arg := range argv {
		words[i] = arg
		if arg == "" || strings.ContainsAny(arg, ` "`) || String(arg) != arg {
			words[i] = strconv.Quote(arg)
		}
	}
	return strings.Join(words, " ")
}

// Shell joins arguments as one visible line, from which a shell reads exactly those arguments.
func Shell(argv []string) string {
	words := make([]string, len(argv))
	for i, arg := range argv {
		words[i] = Word(arg)
	}
	return strings.Join(words, " ")
}

// Word quotes one argument as [Shell] does.
func Word(arg string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:,+"
	if arg != "" && strings.Trim(arg, plain) == "" {
		return arg
	}
	if String(arg) == arg { // fish reads a backslash within single quotes, so that goes outside too
		return "'" + strings.NewReplacer(`'`, `'\''`, `\`, `'\\'`).Replace(arg) + "'"
	}
	word := []byte("$'")
	for _, b := range []byte(arg) {
		if strings.IndexByte(plain, b) >= 0 {
			word = append(word, b)
		} else {
			word = fmt.Appendf(word, `\%03o`, b)
		}
	}
	return string(word) + "'"
}

// JSON returns valid JSON as one line with the same meaning, and with whatever is
// not a visible character or a space escaped. Encoders leave some controls raw.
func JSON(text []byte) []byte {
	out := make([]byte, 0, len(text))
	for _, r := range string(text) {
		switch {
		case strconv.IsPrint(r):
			out = append(out, string(r)...)
		case r < ' ': // only between tokens
			out = append(out, ' ')
		default:
			for _, unit := range utf16.AppendRune(nil, r) {
				out = fmt.Appendf(out, `\u%04x`, unit)
			}
		}
	}
	return out
}
