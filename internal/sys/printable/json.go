package printable

import (
	"fmt"
	"strconv"
	"unicode/utf16"
)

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
