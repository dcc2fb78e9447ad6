package mcp

import (
	"fmt"
	"regexp"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"
)

// maxOutput is how many of a sandbox's bytes one result may carry.
const maxOutput = 32 << 10

// A clipBuffer keeps the start and the end of what is written to it, which is where a long
// log says what was tried and how it went. It is safe for concurrent use.
type clipBuffer struct {
	mu         sync.Mutex
	head, tail []byte
	total      int64
}

func (c *clipBuffer) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.total += int64(len(p))
	n := min(len(p), maxOutput/2-len(c.head))
	c.head = append(c.head, p[:n]...)
	c.tail = append(c.tail, p[n:]...)
	c.tail = c.tail[max(0, len(c.tail)-maxOutput/2):]
	return len(p), nil
}

// take returns what was kept as text, and empties the buffer.
func (c *clipBuffer) take() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var gap string
	if left := c.total - int64(len(c.head)+len(c.tail)); left > 0 {
		gap = fmt.Sprintf("\n[%d bytes are left out here]\n", left)
	}
	kept := string(c.head) + gap + string(c.tail)
	c.head, c.tail, c.total = nil, nil, 0
	return plainText(kept)
}

// styling matches the sequences with which programs colour text and move the cursor.
var styling = regexp.MustCompile(`\x1b\[[0-9;?]*[a-zA-Z]`)

// plainText returns s without styling, and with a question mark for each byte that is not
// UTF-8 and each control character that does not lay text out.
func plainText(s string) string {
	return strings.Map(func(r rune) rune {
		if r == utf8.RuneError || unicode.IsControl(r) && !strings.ContainsRune("\n\t\r", r) {
			return '?'
		}
		return r
	}, styling.ReplaceAllString(s, ""))
}

// annotate puts a remark of Paddock's on a line after a sandbox's output.
func annotate(output, format string, args ...any) string {
	if output != "" && !strings.HasSuffix(output, "\n") {
		output += "\n"
	}
	return output + "[" + fmt.Sprintf(format, args...) + "]"
}
