package filecopy

import (
	"archive/tar"
	"bytes"
	"flag"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// TestMain fixes the seed. Pass -rapid.seed=0 for a random one.
func TestMain(m *testing.M) {
	_, _ = flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")
	m.Run()
}

func dir(name string) tar.Header  { return tar.Header{Name: name, Typeflag: tar.TypeDir} }
func file(name string) tar.Header { return tar.Header{Name: name, Size: 4, Mode: 0o644} }

func link(name, target string) tar.Header {
	return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}
}

func archiveOf(headers ...tar.Header) []byte {
	var data bytes.Buffer
	w := tar.NewWriter(&data)
	for _, h := range headers {
		if w.WriteHeader(&h) == nil {
			_, _ = w.Write([]byte("evil")[:h.Size])
		}
	}
	_ = w.Close()
	return data.Bytes()
}

func extractTo(dest string, archive []byte) error {
	return Copier{MaxBytes: 100, LeftOut: func(_, _ string) {}}.extract(bytes.NewReader(archive), dest)
}

// A guest whose agent has been replaced can send what no filesystem could hold.
func TestForgedArchivesAreRefused(t *testing.T) {
	for name, rest := range map[string][]tar.Header{
		"a sibling":          {file(".bashrc")},
		"a parent":           {file("top/../../x")},
		"an absolute name":   {file("/top/x")},
		"through a link":     {dir("top/d"), link("top/l", "d"), file("top/l/x")},
		"a link as a folder": {link("top/l", "."), dir("top/l")},
		"a folder as a link": {dir("top/d"), link("top/d", ".")},
		"a hard link":        {{Name: "top/x", Typeflag: tar.TypeLink, Linkname: "../secret"}},
		"a device":           {{Name: "top/x", Typeflag: tar.TypeChar}},
	} {
		if extractTo(t.TempDir(), archiveOf(append([]tar.Header{dir("top")}, rest...)...)) == nil {
			t.Errorf("%s was accepted", name)
		}
	}
	if err := extractTo(t.TempDir(), archiveOf(dir("top"), dir("top/d"), file("top/d/x"), link("top/l", "d"))); err != nil {
		t.Errorf("an honest archive: %v", err)
	}
}

func TestFailedCopyKeepsTheOldFile(t *testing.T) {
	home := t.TempDir()
	dest := filepath.Join(home, "report")
	if err := os.WriteFile(dest, []byte("mine"), 0o600); err != nil {
		t.Fatal(err)
	}
	err := extractTo(dest, archiveOf(file(".bashrc"))[:514])
	kept, _ := os.ReadFile(dest)
	if entries, _ := os.ReadDir(home); err == nil || string(kept) != "mine" || len(entries) != 1 {
		t.Errorf("got %v, with %q in the file and %v beside it", err, kept, entries)
	}
}

func TestNothingLeavesTheCopy(t *testing.T) {
	path := rapid.Map(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "a", "b", ".", ".."}), 1, 3), func(steps []string) string {
		return strings.Join(steps, "/")
	})
	entry := rapid.Custom(func(t *rapid.T) tar.Header {
		name := "top/" + path.Draw(t, "name")
		return rapid.SampledFrom([]tar.Header{dir(name), file(name), link(name, path.Draw(t, "target"))}).Draw(t, "entry")
	})
	rapid.Check(t, func(r *rapid.T) {
		home, _ := filepath.EvalSymlinks(t.TempDir())
		dest := filepath.Join(home, "copy")
		_ = extractTo(dest, archiveOf(append([]tar.Header{dir("top")}, rapid.SliceOfN(entry, 1, 6).Draw(r, "entries")...)...))
		_ = filepath.WalkDir(home, func(path string, _ fs.DirEntry, _ error) error {
			if leadsTo, err := filepath.EvalSymlinks(path); err == nil && path != home && !strings.HasPrefix(leadsTo+"/", dest+"/") {
				r.Fatalf("%s leads to %s", path, leadsTo)
			}
			return nil
		})
	})
}
