package fetch

import (
	"strings"
	"testing"
)

func FuzzParseRef(f *testing.F) {
	f.Add("3F2a91c0/agent/2/")
	f.Add("./3f2a")
	f.Fuzz(func(t *testing.T, text string) {
		ref, ok := ParseRef(text)
		if !ok {
			return
		}
		again := strings.TrimRight(ref.alloc+"/"+ref.task+"/"+ref.attempt, "/")
		if !strings.EqualFold(again, strings.TrimSuffix(text, "/")) || strings.Trim(ref.alloc, "0123456789abcdef-") != "" {
			t.Errorf("got %+v", ref)
		}
	})
}
