//go:build e2e

package nomad_test

import (
	"archive/tar"
	"crypto/rand"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

type files = []testimage.File

func stack(t *testing.T, base func() (v1.Image, error), layers ...files) v1.Image {
	t.Helper()
	img, err := base()
	must(t, err)
	for _, files := range layers {
		layer, err := testimage.Layer(files...)
		must(t, err)
		img, err = mutate.AppendLayers(img, layer)
		must(t, err)
	}
	return img
}

func TestGuestSeesWhatTheLayersLeave(t *testing.T) {
	begin(t)
	image := layout(t, "layered", stack(t, testimage.Busybox,
		files{{Name: "x/file", Body: "first"}, {Name: "x/gone"}, {Name: "x/dir", Type: tar.TypeDir}, {Name: "x/dir/old"}},
		files{{Name: "x/.wh.file"}, {Name: "x/.wh.gone"}, {Name: "x/dir/.wh..wh..opq"}},
		files{{Name: "x/file", Body: "third"}, {Name: "x/dir/new"}},
	))
	e := job{isolation: vm(t), image: image, script: "find /x | sort; cat /x/file"}.run(t)
	wantSuccess(t, e)
	if want := "/x\n/x/dir\n/x/dir/new\n/x/file\nthird"; e.Stdout != want {
		t.Errorf("the guest sees\n%s\nwant\n%s", e.Stdout, want)
	}
}

func TestGuestSeesOwnersModesAndCapabilities(t *testing.T) {
	begin(t)
	netRaw := "\x01\x00\x00\x02\x00\x20" + strings.Repeat("\x00", 14) // cap_net_raw=ep
	image := layout(t, "attributes", stack(t, testimage.Python, files{
		{Name: "x/capable", Mode: 0o755, Xattrs: map[string]string{"security.capability": netRaw}},
		{Name: "x/setuid", Mode: 0o4755},
		{Name: "x/closed", Mode: testimage.NoAccess},
		{Name: "x/owned", UID: 1234, GID: 5678},
	}))
	e := job{isolation: vm(t), image: image, script: `cd /x; stat -c '%n %a %u:%g' *
		python -Sc 'import os; print(os.getxattr("capable", "security.capability").hex())'`}.run(t)
	wantSuccess(t, e)
	if want := fmt.Sprintf("capable 755 0:0\nclosed 0 0:0\nowned 644 1234:5678\nsetuid 4755 0:0\n%x\n", netRaw); e.Stdout != want {
		t.Errorf("the guest sees\n%s\nwant\n%s", e.Stdout, want)
	}
}

func TestTwentyTasksShareOnePull(t *testing.T) {
	nomad := begin(t)
	mark := rand.Text()
	img := stack(t, testimage.Busybox, files{{Name: "mark", Body: mark}})
	layers, err := img.Layers()
	must(t, err)
	newest, err := layers[len(layers)-1].Digest()
	must(t, err)

	// The registry holds the newest layer back until it is released.
	var downloads atomic.Int64
	released := make(chan struct{})
	release := sync.OnceFunc(func() { close(released) })
	defer release()
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	must(t, testbed.Internet.Host(t, "registry.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, newest.String()) {
			downloads.Add(1)
			<-released
		}
		store.ServeHTTP(w, r)
	})))
	const ref = "registry.test/crowd:v1"
	must(t, remote.Write(name.MustParseReference(ref), img, remote.WithTransport(testbed.Client().Transport)))

	first := job{image: ref, script: idle, mhz: cluster.CoreMHz / 25}.start(t)
	first.awaitEvent("pulling " + ref)
	crowd := tasksOf(t, job{image: ref, script: "cat /mark", count: 19}.submit(t), 19)
	for _, k := range crowd {
		k.awaitEvent("Task Setup")
	}
	must(t, first.Job.Stop())
	first.awaitEvent("Killing")
	release()

	for _, k := range crowd {
		e := k.wait()
		wantSuccess(t, e)
		wantText(t, e.Stdout, mark)
	}
	first.wait()
	if n := downloads.Load(); n != 1 {
		t.Errorf("the layer was downloaded %d times", n)
	}
	if partial, err := os.ReadDir(filepath.Join(nomad.StateDir, "images", "work")); err != nil || len(partial) > 0 {
		t.Errorf("unfinished work in the image cache: %v, %v", partial, err)
	}
}

func TestMirrorAndItsRateLimit(t *testing.T) {
	begin(t)
	var limited atomic.Bool
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	must(t, testbed.Internet.Host(t, "mirrored.test").ServeHTTPS(443, http.NotFoundHandler()))
	must(t, testbed.Internet.Host(t, "mirror.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if limited.Load() && r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/manifests/") {
			http.Error(w, "slow down", http.StatusTooManyRequests)
			return
		}
		store.ServeHTTP(w, r)
	})))
	const ref, atMirror = "mirrored.test/app:v1", "mirror.test/cache/app:v1"
	push := func(mark string) {
		img := stack(t, testimage.Busybox, files{{Name: "mark", Body: mark}})
		must(t, remote.Write(name.MustParseReference(atMirror), img, remote.WithTransport(testbed.Client().Transport)))
	}
	push("first")
	e := job{image: ref, script: "cat /mark"}.run(t)
	wantSuccess(t, e)
	wantText(t, e.Stdout, "first")

	// The policy permits the original name, and not the mirror's.
	wantText(t, job{image: atMirror, script: "true"}.run(t).String(), atMirror, `profile "tests"`)

	push("second")
	limited.Store(true)
	e = job{image: ref, script: "cat /mark"}.run(t)
	wantSuccess(t, e)
	wantText(t, e.Stdout, "first")
	wantText(t, e.String(), "using the cached "+ref, "429")
}
