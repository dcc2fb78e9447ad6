package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	ocilayout "github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

// wantCached pulls ref, and fails unless that gives want without a word of progress.
func wantCached(t *testing.T, s *Store, ref string, want Image) {
	t.Helper()
	got, err := s.Pull(t.Context(), ref, func(p Progress) { t.Errorf("a cached image reported %q", p) })
	check(t, err)
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestEveryFormGivesTheSameImage(t *testing.T) {
	want := Config{Entrypoint: []string{"init"}, Cmd: []string{"a b"}, Env: []string{"A=1"}, User: "agent", WorkingDir: "/work", StopSignal: "SIGINT"}
	plain := must(mutate.Config(imageOf(files{{Name: "a", Body: "1"}}), v1.Config{
		Entrypoint: want.Entrypoint, Cmd: want.Cmd, Env: want.Env, User: "agent", WorkingDir: "/work", StopSignal: "SIGINT",
	}))
	refs := []string{layoutOf(t, plain)}
	for _, c := range []compression.Compression{compression.GZip, compression.ZStd} {
		l := must(tarball.LayerFromOpener(must(plain.Layers())[0].Uncompressed, tarball.WithCompression(c)))
		img := must(mutate.Config(must(mutate.AppendLayers(imageOf(), l)), must(plain.ConfigFile()).Config))
		refs = append(refs, layoutOf(t, img))
	}
	var saved, zipped bytes.Buffer
	zip := gzip.NewWriter(&zipped)
	check(t, errors.Join(tarball.Write(name.MustParseReference("a:b"), plain, io.MultiWriter(&saved, zip)), zip.Close()))
	for _, data := range [][]byte{saved.Bytes(), zipped.Bytes()} {
		path := filepath.Join(t.TempDir(), "saved")
		check(t, os.WriteFile(path, data, 0o600))
		refs = append(refs, "docker-archive:"+path)
	}

	s := NewStore(t.TempDir())
	for _, ref := range refs {
		img := mustPull(t, s, ref)
		if !reflect.DeepEqual(img.Config, want) {
			t.Errorf("%s has config %+v", ref, img.Config)
		}
		wantTree(t, img, listing{"a": plainFile + " 1"})
		wantCached(t, s, ref, img)
	}
	if layers := stored(s, layersDir, "*.ext4"); len(layers) != 1 {
		t.Errorf("one layer is stored as %q", layers)
	}
}

func TestLayoutTags(t *testing.T) {
	dir, s := t.TempDir(), NewStore(t.TempDir())
	path := must(ocilayout.Write(dir, empty.Index))
	digests := map[string]string{}
	for _, tag := range []string{"one", "example.test/app:two"} {
		img := imageOf(files{{Name: tag}})
		check(t, path.AppendImage(img, ocilayout.WithAnnotations(map[string]string{refName: tag})))
		digests[strings.TrimPrefix(tag, "example.test/app:")] = must(img.Digest()).String()
	}
	for tag, want := range digests {
		if got := mustPull(t, s, "oci:"+dir+":"+tag).Digest; got != want {
			t.Errorf("tag %s gave %s, want %s", tag, got, want)
		}
	}
	_, err := s.Pull(t.Context(), "oci:"+dir, nil)
	wantError(t, err, "several images")
	_, err = s.Pull(t.Context(), "oci:"+dir+":three", nil)
	wantError(t, err, `its tags are ["one"`)
}

func TestDamagedLayouts(t *testing.T) {
	img := imageOf(files{{Name: "a", Body: "secret"}})
	layer := must(must(img.Layers())[0].Digest())
	alter := func(path string) error {
		return os.WriteFile(path, bytes.Replace(must(os.ReadFile(path)), []byte("secret"), []byte("SECRET"), 1), 0o600)
	}
	for want, c := range map[string]struct {
		blob   v1.Hash
		damage func(path string) error
	}{
		"but the manifest says": {layer, alter},
		"no such file":          {layer, os.Remove},
		"not a regular file":    {layer, func(p string) error { return errors.Join(os.Remove(p), unix.Mkfifo(p, 0o600)) }},
		"a different digest":    {must(img.ConfigName()), func(p string) error { return os.WriteFile(p, []byte("{}"), 0o600) }},
		"limit of 8 MiB":        {must(img.Digest()), func(p string) error { return os.Truncate(p, 9<<20) }},
		"escapes": {layer, func(p string) error {
			outside := filepath.Join(t.TempDir(), "blob")
			return errors.Join(os.Rename(p, outside), os.Symlink(outside, p))
		}},
	} {
		t.Run(want, func(t *testing.T) {
			// Having the layer already must not let a layout off.
			s := NewStore(t.TempDir())
			mustPull(t, s, layoutOf(t, img))
			ref := layoutOf(t, img)
			check(t, c.damage(filepath.Join(strings.TrimPrefix(ref, "oci:"), "blobs/sha256", c.blob.Hex)))
			_, err := s.Pull(t.Context(), ref, nil)
			wantError(t, err, want)
		})
	}
}

func TestArchives(t *testing.T) {
	layer := must(testimage.Layer(file{Name: "a"}))
	contents := string(must(io.ReadAll(must(layer.Uncompressed()))))
	config := string(must(json.Marshal(v1.ConfigFile{RootFS: v1.RootFS{DiffIDs: []v1.Hash{must(layer.DiffID()), must(layer.DiffID())}}})))
	save := func(manifest string) string {
		archive := must(testimage.Layer(
			file{Name: "./manifest.json", Body: manifest}, file{Name: "c.json", Body: config}, file{Name: "1/layer.tar", Body: contents},
			symlink("2/layer.tar", "../1/layer.tar"), symlink("loop", "loop"), file{Name: "empty"},
		))
		path := filepath.Join(t.TempDir(), "saved.tar")
		check(t, os.WriteFile(path, must(io.ReadAll(must(archive.Uncompressed()))), 0o600))
		return "docker-archive:" + path
	}
	s := NewStore(t.TempDir())
	wantTree(t, mustPull(t, s, save(`[{"Config": "c.json", "Layers": ["1/layer.tar", "2/layer.tar"]}]`)), listing{"a": plainFile})
	for want, manifest := range map[string]string{
		`no file "loop"`:       `[{"Config": "c.json", "Layers": ["1/layer.tar", "loop"]}]`,
		"has diff ID":          `[{"Config": "c.json", "Layers": ["empty", "empty"]}]`,
		"lists 1 layers":       `[{"Config": "c.json", "Layers": ["1/layer.tar"]}]`,
		`2 images ["a:1" "b"]`: `[{"RepoTags": ["a:1"]}, {"RepoTags": ["b"]}]`,
		"`docker save`":        `nonsense`,
	} {
		_, err := s.Pull(t.Context(), save(manifest), nil)
		wantError(t, err, want)
	}
}

func TestDirectory(t *testing.T) {
	testenv.NeedRoot(t)
	src, outside, s := must(filepath.EvalSymlinks(t.TempDir())), t.TempDir(), NewStore(t.TempDir())
	t.Chdir(src)
	check(t, errors.Join(
		os.WriteFile(outside+"/secret", nil, 0o600), os.Symlink(outside, "out"), os.Mkdir("d", 0o700),
		os.WriteFile("d/a", []byte("one"), 0o600), os.Chown("d/a", 1234, 5), unix.Chmod("d/a", 0o4711), os.Link("d/a", "b"),
		unix.Setxattr("d/a", "security.capability", []byte(netRaw), 0), unix.Mkfifo("pipe", 0o600),
		unix.Mknod("null", unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))), unix.Lsetxattr("out", "trusted.x", []byte("y"), 0),
	))
	want := must(list(src))
	defer must(net.Listen("unix", "socket")).Close()

	img := mustPull(t, s, "dir:"+src)
	wantTree(t, img, want)
	mounted(t, img, func(root string) error {
		a, b := must(os.Stat(root+"/d/a")), must(os.Stat(root+"/b"))
		if !os.SameFile(a, b) || !a.ModTime().Equal(must(os.Stat(src+"/b")).ModTime()) {
			return errors.New("a hard link or its time was lost")
		}
		return nil
	})
	wantCached(t, s, "dir:"+src, img)

	// A change that keeps the size and the time of modification is noticed.
	modified := must(os.Stat("b")).ModTime()
	check(t, errors.Join(os.WriteFile("b", []byte("two"), 0), os.Chtimes("b", time.Time{}, modified), os.Remove("socket")))
	wantTree(t, mustPull(t, s, "dir:"+src), must(list(src)))

	_, err := s.Pull(t.Context(), "dir:"+src+"/out", nil)
	wantError(t, err, "symbolic link")

	check(t, unix.Mount(outside, "d", "", unix.MS_BIND, ""))
	t.Cleanup(func() { check(t, unix.Unmount(src+"/d", unix.MNT_DETACH)) })
	want = must(list(src))
	delete(want, "d/secret")
	wantTree(t, mustPull(t, s, "dir:"+src), want)
}

func TestPrune(t *testing.T) {
	s := NewStore(filepath.Join(t.TempDir(), "images"))
	if pruned := must(s.Prune(t.Context(), 0)); pruned != (Pruned{}) {
		t.Errorf("pruned %+v from no store", pruned)
	}
	base := files{{Name: "base"}}
	idle, busy := layoutOf(t, imageOf(base, files{{Name: "idle"}})), layoutOf(t, imageOf(base, files{{Name: "busy"}}))
	mustPull(t, s, idle)
	kept := mustPull(t, s, busy)
	for _, path := range stored(s, "*", "*") {
		check(t, os.Chtimes(path, time.Time{}, time.Now().Add(-48*time.Hour)))
	}
	mustPull(t, s, busy)
	if pruned := must(s.Prune(t.Context(), 24*time.Hour)); pruned.Layers != 1 || pruned.Bytes == 0 {
		t.Errorf("pruned %+v, want one layer", pruned)
	}
	wantCached(t, s, busy, kept)
	wantTree(t, mustPull(t, s, idle), listing{"base": plainFile, "idle": plainFile})
	must(s.Prune(t.Context(), 0))
	wantNothingStored(t, s)
}

// FuzzLayer checks that any archive is either refused or made a sound filesystem.
func FuzzLayer(f *testing.F) {
	f.Add("a/b", "a", "user.x", "a/.wh.b", byte(tar.TypeSymlink), byte(tar.TypeLink))
	f.Add("lost+found", "/", "trusted.é", ".wh..wh.+found", byte(tar.TypeReg), byte(tar.TypeDir))
	f.Add("../", "x", "security."+strings.Repeat("n", 240), "lost+found/", byte(tar.TypeDir), byte(tar.TypeDir))
	f.Fuzz(func(t *testing.T, first, link, xattr, second string, type1, type2 byte) {
		attrs := map[string]string{xattr: link}
		l, err := testimage.Layer(
			file{Name: first, Link: link, Type: type1, Xattrs: attrs}, file{Name: second, Link: first, Type: type2, Xattrs: attrs},
			file{Name: fmt.Sprint(first, "x"), Body: link},
		)
		if err != nil {
			return
		}
		s := NewStore(t.TempDir())
		if img, err := s.Pull(t.Context(), layoutOf(t, must(mutate.AppendLayers(imageOf(), l))), nil); err == nil {
			checkLayers(t, img)
		} else {
			wantNothingStored(t, s)
		}
	})
}

func BenchmarkPull(b *testing.B) {
	ref := layoutOf(b, must(testimage.Python()))
	b.Run("first", func(b *testing.B) {
		for b.Loop() {
			mustPull(b, NewStore(b.TempDir()), ref)
		}
	})
	b.Run("cached", func(b *testing.B) {
		s := NewStore(b.TempDir())
		mustPull(b, s, ref)
		for b.Loop() {
			mustPull(b, s, ref)
		}
	})
}
