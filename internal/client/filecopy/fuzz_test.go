package filecopy

import (
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

func FuzzCopyOut(f *testing.F) {
	f.Add("5 top\n5 top/d\n0 top/d/x 60\n2 top/d/up 0 ..\n2 top/l 0 d/up/d\n0 top/y 60")
	f.Add("5 top\n2 top/l 0 ..\n0 top/l/secret 1")
	f.Add("5 top\n2 top/a 0 .\n2 top/b 0 a/../secret\n1 top/c 0 ../secret")
	f.Add("5 .\n5 d -1000\n0 d/x 200\n0 ../secret 1")
	f.Add("0 ../secret 5")
	f.Fuzz(func(t *testing.T, script string) {
		pen := fuzztest.Pen(t)
		dest := filepath.Join(pen, "copy")
		_ = extractTo(dest, fuzztest.Archive(script))
		files := fuzztest.Files(t, pen)
		if size := fuzztest.Bytes(files); size > 100 {
			t.Errorf("the copy has %d bytes", size)
		}
		realDest, _ := filepath.EvalSymlinks(dest)
		for name, info := range files {
			switch mode := info.Mode(); {
			case !strings.HasPrefix(name+"/", "copy/"):
				t.Errorf("%q is beside the copy", name)
			case mode.Type() == fs.ModeSymlink:
				if to, err := filepath.EvalSymlinks(filepath.Join(pen, name)); err == nil && !strings.HasPrefix(to+"/", realDest+"/") {
					t.Errorf("%q leads to %q", name, to)
				}
			case mode&^(fs.ModeDir|0o755) != 0:
				t.Errorf("%q has the mode %v", name, mode)
			}
		}
	})
}
