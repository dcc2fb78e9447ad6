//go:build e2e

// Package conformance holds what must be true of a sandbox under every isolation.
package conformance

import (
	"archive/tar"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { local.Main(m) }

var busybox = local.Image(testimage.Busybox)

// netRaw is the extended attribute that `setcap cap_net_raw+ep` writes.
const netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"

// awkwardImage is Python, with more layers than a VM has disks, files of every awkward
// kind, and a full configuration.
var awkwardImage = local.Image(func() (v1.Image, error) {
	img, err := testimage.Python()
	if err != nil {
		return nil, err
	}
	shell, err := os.ReadFile("/bin/busybox")
	if err != nil {
		return nil, err
	}
	layers := [][]testimage.File{
		{{Name: "data/gone", Body: "1"}, {Name: "data/dir/old", Body: "1"}},
		{{Name: "data/.wh.gone"}, {Name: "data/dir/.wh..wh..opq"}},
		{{Name: "data/dir/new", Body: "3"}},
		{
			{Name: "odd/setuid", Mode: 0o4755},
			{Name: "odd/closed", Mode: testimage.NoAccess},
			{Name: "odd/owned", UID: 1234, GID: 5678},
			{Name: "capable/cat", Body: string(shell), Mode: 0o755, Xattrs: map[string]string{"security.capability": netRaw}},
			{Name: "disk", Type: tar.TypeBlock, Mode: 0o666},
			// These would divert what the agent mounts and writes.
			{Name: "proc", Type: tar.TypeSymlink, Link: "/etc"},
			{Name: "etc/resolv.conf", Type: tar.TypeSymlink, Link: "../../../proc/sysrq-trigger"},
		},
	}
	for _, name := range "abcdefghijklmnop" {
		layers = append(layers, []testimage.File{{Name: "many/" + string(name)}})
	}
	for _, files := range layers {
		layer, err := testimage.Layer(files...)
		if err != nil {
			return nil, err
		}
		img, err = mutate.AppendLayers(img, layer)
		if err != nil {
			return nil, err
		}
	}
	return mutate.Config(img, v1.Config{
		Entrypoint: []string{"sh", "-c"}, Cmd: []string{"echo ready; exec sleep 1d"},
		Env:        []string{"PATH=/usr/local/bin:/usr/bin:/bin", "FROM_IMAGE=image", "OVERRIDDEN=image"},
		WorkingDir: "/made/for/us",
	})
})

// sh prepares a run of a shell script in busybox.
func sh(t *testing.T, isolation plan.Isolation, script string, flags ...string) *local.Run {
	t.Helper()
	return local.Command(t, isolation, busybox(t), append(flags, "--", "sh", "-c", script)...)
}

// sleeper starts a run that does nothing for as long as the test lets it.
func sleeper(t *testing.T, isolation plan.Isolation, flags ...string) *local.Run {
	t.Helper()
	return sh(t, isolation, "echo ready; exec sleep 1d", flags...).Start().Await("ready")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("want %q in:\n%s", want, text)
		}
	}
}

func tempFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// needNamespace is for tests of the host's side, which is the same under every isolation.
func needNamespace(t *testing.T) plan.Isolation {
	t.Helper()
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	return plan.Namespace
}
