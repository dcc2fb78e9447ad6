package trial

import (
	"errors"
	"io/fs"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

func FuzzInbox(f *testing.F) {
	f.Add("5 a\n0 a/b/c 100\n2 l 0 a\n0 l/d 4000", true)
	f.Add("2 l 0 ..\n0 l/secret 1", true)
	f.Add("2 l 0 ../secret\n0 l 1\n0 ../x 1", false)
	f.Add("5 refund -100000\n0 a 4000\n0 b 4000\n0 c 4000\n0 d 4000\n0 e 4000", false)
	f.Fuzz(func(t *testing.T, script string, links bool) {
		in := Inbox{Dir: fuzztest.Pen(t), Limit: 8 * entryCost, Links: links}
		_ = deliver(t, in, func(s *wire.Stream) error {
			frames := s.Writer(wire.Stdin)
			_, err := frames.Write(fuzztest.Archive(script))
			return errors.Join(err, frames.Close())
		})
		files := fuzztest.Files(t, in.Dir)
		if size := fuzztest.Bytes(files) + int64(len(files))*entryCost; size > int64(in.Limit) {
			t.Errorf("%d files count for %d bytes, and the limit is %d", len(files), size, in.Limit)
		}
		for name, info := range files {
			if kind := info.Mode() &^ (fs.ModeDir | fs.ModePerm); kind != 0 && (kind != fs.ModeSymlink || !links) {
				t.Errorf("%q has the mode %v", name, info.Mode())
			}
		}
	})
}
