// Package bom reads text that an editor may have saved with a byte order mark.
package bom

import (
	"bytes"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns text without its mark, converted to UTF-8 if the mark says UTF-16.
// Text without a mark is returned unchanged, even if it is not valid UTF-8.
func Decode(text []byte) []byte {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), text) // bad UTF-16 becomes U+FFFD
	return decoded
}

// NewReader is [Decode] for a stream.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// Trim removes only a UTF-8 mark. It is for formats that are never UTF-16, such as
// JSON and .gitignore.
func Trim(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\ufeff")) }
