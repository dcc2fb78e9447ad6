package image

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/testutil/fuzztest"
)

// FuzzSnapshotLayer gives a snapshot any layer that a guest could send.
func FuzzSnapshotLayer(f *testing.F) {
	f.Add("5 d\n0 d/a 10\n1 b 0 d/a\n2 l 0 d\n0 l/c 1\n0 d/.wh.a\n0 d/.wh..wh..opq")
	f.Add("5 d -99999999\n2 l -1 /\n6 pipe 5\n3 null\n0 ../../secret 1")
	f.Add("0 a 1\n1 b 7 a\n5 a\n1 c 0 a\n0 big 99999999999")
	f.Fuzz(func(t *testing.T, script string) {
		if img, err := (Image{}).Extend(t.Context(), fuzztest.Pen(t), bytes.NewReader(fuzztest.Archive(script)), 1<<20); err == nil {
			checkLayers(t, img)
		}
	})
}

func FuzzDockerArchive(f *testing.F) {
	f.Add("0 a/layer.tar 10\n2 b/layer.tar 0 ../a/layer.tar\n1 c 0 b/layer.tar", "c")
	f.Add("2 a 0 b\n2 b 0 a\n2 c 0 ../../secret", "a")
	f.Fuzz(func(t *testing.T, script, name string) {
		path, content := filepath.Join(t.TempDir(), "image.tar"), fuzztest.Archive(script)
		check(t, os.WriteFile(path, content, 0o600))
		file := must(os.Open(path))
		defer file.Close()
		members, _ := indexArchive(file)
		member, err := members.open(name)
		if err != nil {
			return
		}
		got := must(io.ReadAll(member))
		for r := tar.NewReader(bytes.NewReader(content)); ; {
			if header, err := r.Next(); err != nil {
				t.Fatalf("no file of the archive holds %q", got)
			} else if header.Typeflag == tar.TypeReg && bytes.Equal(must(io.ReadAll(r)), got) {
				return
			}
		}
	})
}

// FuzzManifests chains three documents into a layout. In each, BELOW is the next one's digest.
func FuzzManifests(f *testing.F) {
	const index = `{"schemaVersion": 2, "manifests": [{"platform": {"os": "unknown"}}, {"digest": "BELOW"}]}`
	f.Add(index, index, index)
	f.Add(index, `{"schemaVersion": 2, "config": {"mediaType": "application/octet-stream", "digest": "BELOW"}, "layers": [{"digest": "EMPTY"}]}`,
		`{"os": "linux", "architecture": "`+runtime.GOARCH+`", "rootfs": {"type": "layers", "diff_ids": ["EMPTY"]}, "config": {"Env": ["A"]}}`)
	f.Fuzz(func(t *testing.T, index, manifest, config string) {
		dir := t.TempDir()
		check(t, os.MkdirAll(filepath.Join(dir, "blobs", "sha256"), 0o755))
		add := func(content string) string {
			sum := fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
			check(t, os.WriteFile(filepath.Join(dir, "blobs", "sha256", sum), []byte(content), 0o600))
			return "sha256:" + sum
		}
		empty := add(string(fuzztest.Archive("")))
		link := func(text, below string) string {
			return strings.NewReplacer("BELOW", below, "EMPTY", empty).Replace(text)
		}
		index = link(index, add(link(manifest, add(link(config, empty)))))
		check(t, os.WriteFile(filepath.Join(dir, "index.json"), []byte(index), 0o600))

		if img, err := NewStore(fuzztest.Pen(t)).Pull(t.Context(), "oci:"+dir, nil); err == nil {
			checkLayers(t, img)
		} else if strings.ContainsAny(err.Error(), "\x00\x1b\r") {
			t.Errorf("a control character reached the message %q", err)
		}
	})
}
