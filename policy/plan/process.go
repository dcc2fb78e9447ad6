package plan

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
)

// maxText is the longest string that Linux passes to a new program.
const maxText = 128*KiB - 1

// CheckText refuses what would not reach the workload intact. It never quotes
// the text, which may be a secret.
func CheckText(s string) error {
	switch {
	case Size(len(s)) > maxText:
		return fmt.Errorf("it is longer than the limit of %s: pass large input in a file", maxText+1)
	case strings.ContainsRune(s, 0):
		return errors.New("it has a NUL byte, which no program can receive")
	case !utf8.ValidString(s):
		return errors.New("it is not valid UTF-8: pass binary data in a file, or encode it")
	}
	return nil
}
