package image

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
)

func TestMirrorEntries(t *testing.T) {
	s := Store{Mirrors: must(ParseMirrors("docker.io=a.test", " ghcr.io = https://b.test:5000/gh/cache/ ", "index.docker.io=C.test/hub"))}
	for repo, want := range map[string]string{
		"python":           "[a.test/library/python c.test/hub/library/python]",
		"ghcr.io/acme/app": "[b.test:5000/gh/cache/acme/app]",
		"quay.io/acme/app": "[]",
	} {
		if got := fmt.Sprint(s.mirrorsOf(must(name.NewRepository(repo)))); got != want {
			t.Errorf("%s: got %s, want %s", repo, got, want)
		}
	}
	for _, entry := range []string{"", "a.test", "docker.io=", "docker.io=http://a.test", "hub=a.test", "*.io=a.test", "docker.io/x=a.test", "docker.io=a.test/../x", "docker.io=a.test:x", "docker.io=me:hunter2@a.test"} {
		if _, err := ParseMirrors(entry); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v", entry, err)
		}
	}
}

// onlyFor is the fault of wanting one user's login. Any other login fails the test.
func onlyFor(t *testing.T, user string, requests *atomic.Int32) fault {
	return func(w http.ResponseWriter, req *http.Request) bool {
		requests.Add(1)
		got, _, ok := req.BasicAuth()
		if ok && got != user {
			t.Errorf("the login of %s went to the registry of %s", got, user)
		}
		if !ok {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
		return !ok
	}
}

func TestMirror(t *testing.T) {
	home, mirror, dir := newFaultyRegistry(t, httptest.NewServer), newFaultyRegistry(t, httptest.NewServer), t.TempDir()
	img := imageOf(files{{Name: "a"}})
	ref, unmirrored := home.push(t, "app", img), home.push(t, "rare", imageOf(files{{Name: "b"}}))
	mirror.push(t, "cache/app", img)
	var atHome, atMirror atomic.Int32
	home.inject(onlyFor(t, "alice", &atHome))
	mirror.inject(onlyFor(t, "bob", &atMirror))
	const login = `%q: {"username": %q, "password": "x"}`
	useCredentials(t, fmt.Sprintf(`{"auths": {`+login+`, `+login+`}}`, home.Listener.Addr(), "alice", mirror.Listener.Addr(), "bob"))
	s := NewStore(dir)
	s.Mirrors = must(ParseMirrors(fmt.Sprintf("%s=%s/cache", home.Listener.Addr(), mirror.Listener.Addr())))

	got := mustPull(t, s, ref)
	if got.Digest != must(img.Digest()).String() || atHome.Load() != 0 {
		t.Errorf("got %s after %d requests to the registry itself", got.Digest, atHome.Load())
	}
	var said strings.Builder
	_, err := s.Pull(t.Context(), unmirrored, func(p Progress) { fmt.Fprintln(&said, p) })
	if err != nil || !strings.Contains(said.String(), "passing over mirror "+mirror.Listener.Addr().String()+": not found") {
		t.Errorf("said %q, and ended with %v", &said, err)
	}

	// A job without the registry's login does not get the mirror's either.
	anonymous := NewStore(dir)
	anonymous.Anonymous, anonymous.Mirrors = true, s.Mirrors
	_, err = anonymous.Pull(t.Context(), ref, nil)
	wantError(t, err, "registry_logins")

	// With no login of its own, the mirror gets none.
	useCredentials(t, fmt.Sprintf(`{"auths": {`+login+`}}`, home.Listener.Addr(), "alice"))
	fresh := NewStore(t.TempDir())
	fresh.Mirrors = s.Mirrors
	mustPull(t, fresh, ref)

	// The cache stands in for the source of the image, and not for another.
	home.inject(refuse("/", http.StatusServiceUnavailable))
	mirror.inject(refuse("/", http.StatusServiceUnavailable))
	wantFallback(t, s, ref, got, "503")
	mirror.inject(refuse("/", http.StatusForbidden))
	_, err = s.Pull(t.Context(), ref, nil)
	wantError(t, err, "docker login "+mirror.Listener.Addr().String())
}
