package tarfile

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func archiveOf(t *testing.T, headers ...tar.Header) io.Reader {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	for _, header := range headers {
		must(t, WriteEntry(archive, &header, strings.NewReader("evil")))
	}
	must(t, archive.Close())
	return &data
}

func extractAll(t *testing.T, e Extractor, dir string, r io.Reader) error {
	root, err := os.OpenRoot(dir)
	must(t, err)
	defer root.Close()
	e.Root = root
	return Each(r, 5, func(header *tar.Header, content io.Reader) error { return e.Extract(header.Name, header, content) })
}

func TestATreeArrives(t *testing.T) {
	from, to := t.TempDir(), t.TempDir()
	t.Chdir(from)
	must(t, os.Mkdir("bin", 0o755))
	must(t, os.WriteFile("bin/run", []byte("text"), 0o600))
	must(t, os.Chmod("bin/run", 0o777|fs.ModeSetuid))
	must(t, os.Chtimes("bin/run", time.Time{}, time.Unix(1e9, 0)))
	must(t, os.Symlink("bin/run", "link"))
	must(t, os.WriteFile("skipped", nil, 0o600))
	must(t, syscall.Mkfifo("pipe", 0o600))

	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	must(t, Packer{Skip: func(_ string, info fs.FileInfo) bool { return info.Name() == "skipped" }}.Pack(archive, from, "."))
	must(t, archive.Close())
	must(t, extractAll(t, Extractor{Symlinks: true, IgnoreUmask: true}, to, &data))

	info, err := os.Stat(filepath.Join(to, "link"))
	must(t, err)
	if info.Mode() != 0o777 || info.Size() != 4 || info.ModTime().Unix() != 1e9 {
		t.Errorf("the file is %s", fs.FormatFileInfo(info))
	}
	if entries, _ := os.ReadDir(to); len(entries) != 2 {
		t.Errorf("got %v, want only bin and link", entries)
	}
}

func TestNothingOutsideTheRootChanges(t *testing.T) {
	outside := t.TempDir()
	secret := filepath.Join(outside, "secret")
	must(t, os.WriteFile(secret, []byte("mine"), 0o600))
	link := func(target string) tar.Header {
		return tar.Header{Name: "link", Typeflag: tar.TypeSymlink, Linkname: target}
	}
	links := Extractor{Symlinks: true, HardLinks: true}
	for name, c := range map[string]struct {
		extractor Extractor
		headers   []tar.Header
		accepted  bool
	}{
		"a file in place of a link": {links, []tar.Header{link(secret), {Name: "link", Size: 4}}, true},
		"a file through a link":     {links, []tar.Header{link(outside), {Name: "link/secret", Size: 4}}, false},
		"a parent":                  {links, []tar.Header{{Name: "../" + filepath.Base(outside) + "/secret"}}, false},
		"an absolute name":          {links, []tar.Header{{Name: secret}}, false},
		"a hard link out":           {links, []tar.Header{{Name: "x", Typeflag: tar.TypeLink, Linkname: "../" + filepath.Base(outside) + "/secret"}}, false},
		"a device":                  {links, []tar.Header{{Name: "x", Typeflag: tar.TypeChar}}, false},
		"a file over a directory":   {links, []tar.Header{{Name: "x", Typeflag: tar.TypeDir}, {Name: "x"}}, false},
		"too many entries":          {links, []tar.Header{{Name: "x"}, {Name: "x"}, {Name: "x"}, {Name: "x"}, {Name: "x"}, {Name: "x"}}, false},
		"a link unasked":            {Extractor{}, []tar.Header{link("x")}, false},
		"a hard link unasked":       {Extractor{}, []tar.Header{{Name: "x"}, {Name: "y", Typeflag: tar.TypeLink, Linkname: "x"}}, false},
	} {
		err := extractAll(t, c.extractor, t.TempDir(), archiveOf(t, c.headers...))
		if kept, _ := os.ReadFile(secret); (err == nil) != c.accepted || string(kept) != "mine" {
			t.Errorf("%s gave %v, and left %q outside", name, err, kept)
		}
	}
}

func TestRubbishIsInvalid(t *testing.T) {
	err := extractAll(t, Extractor{}, t.TempDir(), strings.NewReader("not an archive"))
	if _, ok := errors.AsType[InvalidError](err); !ok {
		t.Errorf("got %v", err)
	}
}
