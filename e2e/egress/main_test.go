//go:build e2e

// Package egress_test shows, in real sandboxes, that ordinary tools work through the
// allow list and that nothing else gets out. The tests take turns: they share a
// state directory, a name server and a network.
package egress_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// scratch holds the images, and the state directory that caches them.
var scratch string

func stateDir() string { return filepath.Join(scratch, "state") }

func TestMain(m *testing.M) {
	if targets := os.Getenv(rogueVariable); targets != "" {
		rogue(targets)
		return
	}
	testbed.Main(suite{m})
}

type suite struct{ *testing.M }

func (s suite) Run() int {
	var err error
	// Unlike /tmp, this is seldom a tmpfs, whose pages would count as a task's memory.
	scratch, err = os.MkdirTemp("/var/tmp", "paddock-egress-")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(scratch)
	return s.M.Run()
}

// eachIsolation runs test under each isolation, and checks for leaks after it.
func eachIsolation(t *testing.T, test func(*testing.T, plan.Isolation)) {
	testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
		testbed.CheckLeaks(t, stateDir())
		test(t, isolation)
	})
}

// hostSide begins a test of what happens outside the sandbox. That is the same under
// every isolation, so any will do.
func hostSide(t *testing.T) plan.Isolation {
	isolation := testbed.AnyIsolation(t, testbed.DefaultProbe)
	testbed.CheckLeaks(t, stateDir())
	return isolation
}

// built names the images that exist.
var built = map[string]bool{}

// image builds an image when it is first asked for, and returns its reference.
func image(t *testing.T, name string, build func() (v1.Image, error)) string {
	t.Helper()
	dir := filepath.Join(scratch, "images", name)
	if !built[name] {
		img, err := build()
		must(t, err)
		must(t, testimage.WriteLayout(dir, img))
		built[name] = true
	}
	return "oci:" + dir
}

// website serves a page that names its host, on ports 80 and 443.
func website(t *testing.T, network testbed.Network, name string) *testbed.Host {
	t.Helper()
	return serve(t, network, name, greeting(name))
}

func greeting(name string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		n, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprintf(w, "hello from %s, got %d bytes\n", name, n)
	})
}

func serve(t *testing.T, network testbed.Network, name string, handler http.Handler) *testbed.Host {
	t.Helper()
	h := network.Host(t, name)
	must(t, h.ServeHTTP(80, handler))
	must(t, h.ServeHTTPS(443, handler))
	return h
}

// wantUntouched checks that a website has seen no connection, and then that it
// would have noticed one.
func wantUntouched(t *testing.T, h *testbed.Host) {
	t.Helper()
	// The kernel accepts in order, so the answer to this comes after all others are counted.
	for _, scheme := range []string{"http", "https"} {
		reply, err := testbed.Client().Get(scheme + "://" + h.Name)
		must(t, err)
		must(t, reply.Body.Close())
	}
	if n := h.Connections(); n != 2 {
		t.Errorf("%s saw %d connections, want only the test's own 2", h.Name, n)
	}
}

// onHost runs a program outside any sandbox, and returns its output.
func onHost(t *testing.T, dir string, argv ...string) string {
	t.Helper()
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

func writeTemp(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file.hcl")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eventually also works in a cleanup, where the test's context has ended.
func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(context.Background(), time.Minute, try))
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
}
