package jail

import (
	"io"
	"strings"
	"testing"
)

func TestExcerptFindsTheCause(t *testing.T) {
	for output, want := range map[string]string{
		"":                 "",
		"1\r\n2\r\n3\r\n4": "2; 3; 4",
		"noise\npaddock-guest: no disk\nKernel panic - not syncing\ntrace\ntrace\ntrace": "paddock-guest: no disk",
		"Oops: int3\nCPU: 0\nRIP: here\ntrace\nRIP: user\nKernel panic":                  "Oops: int3; RIP: here; Kernel panic",
		"panic: forgotten\n" + strings.Repeat("x", 1<<20):                                strings.Repeat("x", 500),
	} {
		var kept tail
		_, _ = io.WriteString(&kept, output)
		if got := kept.excerpt(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
