package interact

import (
	"io"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

// FuzzHostileReplies shows that each call ends, and that no error can drive a terminal.
func FuzzHostileReplies(f *testing.F) {
	f.Add("1{}\n1[{\"path\": \"/a\", \"mode\": 2147483648, \"modified\": \"2026-01-01T00:00:00Z\"}]\n1[]")
	f.Add("1{\"pid\": 7, \"size\": -1}\n4content\n4\n1{\"code\": 1}")
	f.Add("1\"id\"\n1[{\"name\": \"a\", \"action\": \"write\"}]")
	f.Add("1{}\n2[not_found] \x1b[2J")
	f.Add("1{\"modified\": \"\u009b2J\"}")
	f.Fuzz(func(t *testing.T, frames string) {
		c := NewClient(fuzztest.Peer(t, frames, string(Stat), string(List), string(Read), string(Write), string(Start), string(Watch)))
		ctx, path := t.Context(), Path{Path: "/a"}
		check := func(_ any, err error) {
			if err != nil && strings.ContainsAny(err.Error(), "\x00\a\x1b\r\n\u009b") {
				t.Errorf("the error is %q", err)
			}
		}
		check(c.Stat(ctx, path))
		check(c.List(ctx, path, 1))
		check(c.Write(ctx, path, strings.NewReader("content")))
		check(c.Run(ctx, Command{Argv: []string{"true"}}, process.IO{}))
		if content, _, err := c.Read(ctx, path, 0); err == nil {
			check(io.ReadAll(content))
		}
		if watcher, err := c.Watch(ctx, WatchRequest{Path: path}); err == nil {
			check(watcher.Next())
		}
	})
}
