//go:build e2e

package serve_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestACallersImageIsPulledAnonymously(t *testing.T) {
	testbed.Paddock(t)
	store := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	must(t, testbed.Internet.Host(t, "images.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "opensesame" && !strings.HasPrefix(r.URL.Path, "/v2/public/") {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		store.ServeHTTP(w, r)
	})))
	img, err := testimage.Busybox()
	must(t, err)
	const public, private = "images.test/public:v1", "images.test/private:v1"
	for _, ref := range []name.Reference{name.MustParseReference(public), name.MustParseReference(private)} {
		must(t, remote.Write(ref, img, remote.WithTransport(testbed.Client().Transport), remote.WithAuth(&authn.Basic{Username: "node", Password: "opensesame"})))
	}
	t.Setenv("DOCKER_CONFIG", filepath.Dir(write(t, "config.json", `{"auths": {"images.test": {"username": "node", "password": "opensesame"}}}`)))

	s := serve(t, "--image", private)
	s.create(alice, `{}`) // the operator chose that one, which is now cached
	s.create(alice, fmt.Sprintf(`{"templateID": %q}`, public))
	if r := s.as(alice, "POST /v2/sandboxes", fmt.Sprintf(`{"templateID": %q}`, private)); !strings.Contains(string(r.body), "without a login") {
		t.Errorf("the private image gave %d: %s", r.status, r.body)
	}
}

// profile returns a policy that permits the isolation of the tests' servers.
func profile(t *testing.T, more string) string {
	return fmt.Sprintf("profile \"p\" {\nnamespaces = [\"*\"]\nisolation = [%q]\n%s\n}", testbed.AnyIsolation(t, local.Probe), more)
}

func TestEachKeyHasItsOwnVolumes(t *testing.T) {
	for volume, flags := range map[string][]string{
		"plain":  nil,
		"listed": {"--policy", write(t, "policy.hcl", profile(t, `storage { volumes = ["listed"] }`))},
	} {
		t.Run(volume, func(t *testing.T) {
			s := serve(t, append(flags, "--volume", volume+":/data:32MiB")...)
			hers := s.create(alice, `{}`)
			s.sh(hers, "echo private >/data/note")
			s.as(alice, "DELETE "+hers.path(), "").want(http.StatusNoContent)
			s.wantOutput(s.create(bob, `{}`), "cat /data/note 2>/dev/null || echo none", "none")
			s.wantOutput(s.create(alice, `{}`), "cat /data/note", "private")
		})
	}
}

func TestNoWarmSandboxOutlivesItsPolicy(t *testing.T) {
	path := write(t, "policy.hcl", profile(t, ""))
	s := serve(t, "--policy", path, "--warm", "1", "--api-key-file", write(t, "keys", alice))
	s.awaitLog("pool is full")
	first := s.awaitRunning(1)[0]
	wantIDs(t, []string{s.create(alice, `{}`).ID}, first)
	s.awaitLog("(?s)pool is full.*pool is full")

	must(t, os.WriteFile(path, []byte(profile(t, `defaults { pids = "classified" }`)), 0o600))
	if r := s.as(alice, "POST /v2/sandboxes", `{}`).want(http.StatusServiceUnavailable, "policy"); strings.Contains(string(r.body), "classified") {
		t.Errorf("the caller is shown the policy: %s", r.body)
	}

	must(t, os.WriteFile(path, []byte(profile(t, `defaults { pids = 77 }`)), 0o600))
	box, err := s.fleet.Find(t.Context(), "", s.create(alice, `{}`).ID)
	must(t, err)
	if d, err := box.Describe(t.Context()); err != nil || d.Plan.Limits.Pids != 77 {
		t.Errorf("the sandbox has the limits %+v (%v)", d.Plan.Limits, err)
	}
	s.stop(syscall.SIGTERM)
}
