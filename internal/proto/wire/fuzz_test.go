package wire_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

// FuzzDownload shows that content which was cut short never passes for whole.
func FuzzDownload(f *testing.F) {
	f.Add("1{}\n4some\n4more\n4\n17")
	f.Add("1{}\n4some\n17")
	f.Add("1{}\n4some\n4\n2failed")
	f.Fuzz(func(t *testing.T, frames string) {
		const download wire.Download[wire.None, int] = "download"
		var got bytes.Buffer
		if _, err := download.Call(t.Context(), fuzztest.Peer(t, frames, string(download)), wire.None{}, wire.CopyTo(&got)); err != nil {
			return
		}
		_, afterResponse, _ := strings.Cut(frames, "\n")
		content, _, ended := strings.Cut("\n"+afterResponse, "\n4\n1")
		if want := strings.ReplaceAll(content, "\n4", ""); !ended || got.String() != want {
			t.Errorf("got %q, want %q", &got, want)
		}
	})
}
