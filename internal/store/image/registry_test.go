package image

import (
	"bufio"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	memory "github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

// A fault answers a request in the registry's place, or returns false.
type fault func(http.ResponseWriter, *http.Request) bool

// A faultyRegistry is a registry in memory with a fault that tests can switch.
type faultyRegistry struct {
	*httptest.Server
	fault atomic.Pointer[fault]
}

func newFaultyRegistry(t *testing.T, start func(http.Handler) *httptest.Server) *faultyRegistry {
	useCredentials(t, "{}")
	r, sound := new(faultyRegistry), memory.New(memory.Logger(log.New(io.Discard, "", 0)))
	r.Server = start(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if f := r.fault.Load(); f == nil || !(*f)(w, req) {
			sound.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(r.Close)
	return r
}

func (r *faultyRegistry) inject(f fault) { r.fault.Store(&f) }

// push returns the reference under which it stored an image or an index.
func (r *faultyRegistry) push(t *testing.T, repo string, img remote.Taggable) string {
	ref := r.Listener.Addr().String() + "/" + repo
	check(t, remote.Push(must(name.ParseReference(ref)), img, remote.WithTransport(r.Client().Transport)))
	return ref
}

// refuse is the fault of answering with a status every path that has a part.
func refuse(part string, status int) fault {
	return func(w http.ResponseWriter, req *http.Request) bool {
		if strings.Contains(req.URL.Path, part) {
			http.Error(w, "no\x1b[2J", status)
		}
		return strings.Contains(req.URL.Path, part)
	}
}

func useCredentials(t *testing.T, config string) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o600))
	t.Setenv("DOCKER_CONFIG", dir)
}

// startRegistry runs the real registry, for the user alice, and returns its address.
func startRegistry(t *testing.T) string {
	dir := t.TempDir()
	check(t, os.WriteFile(dir+"/htpasswd", []byte("alice:$2b$04$abcdefghijklmnopqrstuujZkTwHUiJ9XdZPwKfcfDo7dMp5DjlTu\n"), 0o600))
	check(t, os.WriteFile(dir+"/config.yml", fmt.Appendf(nil, `
version: 0.1
storage: {filesystem: {rootdirectory: %[1]s/data}}
http: {addr: "127.0.0.1:0"}
auth: {htpasswd: {realm: test, path: %[1]s/htpasswd}}
`, dir), 0o600))
	cmd := exec.CommandContext(t.Context(), testenv.NeedProgram(t, "docker-registry"), "serve", dir+"/config.yml")
	cmd.Env = []string{"OTEL_TRACES_EXPORTER=none"}
	logs := must(cmd.StderrPipe())
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	listening := regexp.MustCompile(`listening on ([\d.:]+)`)
	for lines := bufio.NewScanner(logs); lines.Scan(); {
		if m := listening.FindStringSubmatch(lines.Text()); m != nil {
			go func() { _, _ = io.Copy(io.Discard, logs) }()
			return m[1]
		}
		t.Log(lines.Text())
	}
	t.Fatal("docker-registry ended before it listened")
	return ""
}

func TestRealRegistry(t *testing.T) {
	host, s := startRegistry(t), NewStore(t.TempDir())
	img := imageOf(files{{Name: "a", Body: "1"}}, files{{Name: "b"}})
	ref := host + "/team/app:v1"
	check(t, remote.Write(must(name.ParseReference(ref)), img, remote.WithAuth(&authn.Basic{Username: "alice", Password: "wonderland"})))
	login := func(password string) {
		useCredentials(t, fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, host, base64.StdEncoding.EncodeToString([]byte("alice:"+password))))
	}

	login("wonderland")
	got := mustPull(t, s, ref)
	if want := must(img.Digest()).String(); got.Digest != want {
		t.Errorf("digest %s, want %s", got.Digest, want)
	}
	wantTree(t, got, listing{"a": plainFile + " 1", "b": plainFile})
	wantCached(t, s, ref, got)
	_, err := s.Pull(t.Context(), host+"/team/app:v2", nil)
	wantError(t, err, "not found in "+host+"/team/app")

	login("wrong") // which a cached tag does not forgive
	_, err = s.Pull(t.Context(), ref, nil)
	wantError(t, err, "docker login "+host)
}

// Docker Hub and its like want a token, and send clients elsewhere for blobs.
func TestTokensAndRedirects(t *testing.T) {
	r, storage := newFaultyRegistry(t, httptest.NewServer), newFaultyRegistry(t, httptest.NewServer)
	img := imageOf(files{{Name: "a"}})
	ref := r.push(t, "app", img)
	storage.push(t, "app", img)
	storage.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		if req.Header.Get("Authorization") != "" {
			t.Error("the token followed a redirect")
		}
		return false
	})
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		switch {
		case req.URL.Path == "/token":
			fmt.Fprintf(w, `{"token": %q}`, req.FormValue("scope"))
		case req.Header.Get("Authorization") != "Bearer repository:app:pull":
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token",service="test"`, r.URL))
			w.WriteHeader(http.StatusUnauthorized)
		case strings.Contains(req.URL.Path, "/blobs/"):
			http.Redirect(w, req, storage.URL+req.URL.Path, http.StatusTemporaryRedirect)
		default:
			return false
		}
		return true
	})
	wantTree(t, mustPull(t, NewStore(t.TempDir()), ref), listing{"a": plainFile})
}

func TestTagsAndDigests(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
	ref := r.push(t, "app", imageOf(files{{Name: "old"}}))
	old := mustPull(t, s, ref)
	r.push(t, "app", imageOf(files{{Name: "new"}}))
	moved := mustPull(t, s, ref)
	if moved.Digest == old.Digest {
		t.Fatal("the tag was not looked up again")
	}

	r.inject(refuse("/manifests/", http.StatusNotFound))
	_, err := s.Pull(t.Context(), ref, nil)
	wantError(t, err, "not found")
	if strings.ContainsAny(err.Error(), "\x1b\n") {
		t.Errorf("the registry's control characters are in %q", err)
	}
	// The store has now forgotten the tag, and the outages below need it cached.
	r.fault.Store(nil)
	mustPull(t, s, ref)

	r.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		t.Errorf("a cached digest asked for %s", req.URL)
		return false
	})
	wantCached(t, s, ref+"@"+old.Digest, old)

	for _, outage := range []func(){func() { r.inject(refuse("/", http.StatusServiceUnavailable)) }, r.Close} {
		outage()
		var last Progress
		got, err := s.Pull(t.Context(), ref, func(p Progress) { last = p })
		if err != nil || got.Digest != moved.Digest || last.Stage != Offline {
			t.Errorf("with the registry down, got %s, %q, %v", got.Digest, last, err)
		}
	}
	_, err = s.Pull(t.Context(), ref+":unseen", nil)
	wantError(t, err, "connection refused")
}

func TestAConfigurationThatWasCachedInPartIsReadAgain(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
	ref := r.push(t, "app", must(mutate.Config(imageOf(files{{Name: "a"}}), v1.Config{Shell: []string{"bash"}, OnBuild: []string{"RUN true"}})))
	whole := mustPull(t, s, ref)
	p, repo, partial := &pull{Store: s}, must(name.ParseReference(ref)).Context(), whole
	partial.Config = Config{}
	check(t, os.Remove(s.imagePath(p.digestKey(repo, whole.Digest))))
	for _, identifier := range []string{"latest", whole.Digest} {
		check(t, s.storeImage(t.Context(), p.keyIn(repo, identifier), partial))
	}

	r.inject(func(_ http.ResponseWriter, req *http.Request) bool {
		if req.Method == http.MethodGet && strings.HasSuffix(req.URL.Path, must(must(imageOf(files{{Name: "a"}}).Layers())[0].Digest()).Hex) {
			t.Error("the layer was fetched again")
		}
		return false
	})
	got := []Image{mustPull(t, s, ref+"@"+whole.Digest), mustPull(t, s, ref)}
	r.Close()
	for _, img := range append(got, mustPull(t, s, ref)) {
		if len(img.Config.Shell) != 1 || len(img.Config.OnBuild) != 1 {
			t.Errorf("the configuration is %+v", img.Config)
		}
	}
}

func TestPlatforms(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
	index := func(platforms ...string) v1.ImageIndex {
		var entries []mutate.IndexAddendum
		for _, p := range platforms {
			entries = append(entries, mutate.IndexAddendum{
				Add: imageOf(files{{Name: "for", Body: p}}), Descriptor: v1.Descriptor{Platform: must(v1.ParsePlatform(p))},
			})
		}
		return mutate.AppendManifests(empty.Index, entries...)
	}
	host := "linux/" + runtime.GOARCH
	multi := index("linux/s390x", "windows/"+runtime.GOARCH, host+"/v3", host)
	got := mustPull(t, s, r.push(t, "multi", multi))
	wantTree(t, got, listing{"for": plainFile + " " + host})
	if got.Digest != must(multi.Digest()).String() {
		t.Errorf("%s is not the index's digest", got.Digest)
	}

	_, err := s.Pull(t.Context(), r.push(t, "others", index("linux/s390x", "unknown/unknown", "linux/arm/v7")), nil)
	wantError(t, err, `offered are ["linux/s390x" "linux/arm/v7"]`)
	mainframe := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: "s390x"}))
	_, err = s.Pull(t.Context(), r.push(t, "single", mainframe), nil)
	wantError(t, err, "is for linux/s390x")
}

func TestForeignLayer(t *testing.T) {
	r := newFaultyRegistry(t, httptest.NewServer)
	img := must(mutate.Append(imageOf(), mutate.Addendum{Layer: must(testimage.Layer()), URLs: []string{r.URL + "/elsewhere"}}))
	_, err := NewStore(t.TempDir()).Pull(t.Context(), r.push(t, "app", img), nil)
	wantError(t, err, "foreign layer")
}

func TestClaimingAPrivateLayerDoesNotGetIt(t *testing.T) {
	home, hostile := newFaultyRegistry(t, httptest.NewServer), newFaultyRegistry(t, httptest.NewServer)
	img := imageOf(files{{Name: "secret"}})
	layer := must(must(img.Layers())[0].Digest()).String()
	s := NewStore(t.TempDir())
	private := mustPull(t, s, home.push(t, "private", img))

	// Another repository has the manifest, but the registry knows that it lacks the layer.
	thief, friend := home.push(t, "thief", img), home.push(t, "friend", img)
	home.inject(func(w http.ResponseWriter, req *http.Request) bool {
		if req.Method == http.MethodGet && strings.HasSuffix(req.URL.Path, layer) {
			t.Error("a cached layer was downloaded again")
		}
		return refuse("/thief/blobs/"+layer, http.StatusNotFound)(w, req)
	})
	for _, ref := range []string{thief, thief + "@" + private.Digest} {
		_, err := s.Pull(t.Context(), ref, nil)
		wantError(t, err, "not found")
	}
	if mustPull(t, s, friend).Layers[0] != private.Layers[0] {
		t.Error("a repository that has the layer does not share it")
	}

	// Another registry says that it has the layer, but cannot deliver it.
	ref := hostile.push(t, "private", img)
	hostile.inject(func(w http.ResponseWriter, req *http.Request) bool {
		if strings.HasSuffix(req.URL.Path, layer) {
			_, _ = w.Write(make([]byte, must(must(img.Layers())[0].Size())))
		}
		return strings.HasSuffix(req.URL.Path, layer)
	})
	_, err := s.Pull(t.Context(), ref, nil)
	wantError(t, err, "but the manifest says")
}

func TestRegistryCertificate(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewTLSServer), NewStore(t.TempDir())
	ref := r.push(t, "app", imageOf())
	s.RootCAs = x509.NewCertPool()
	s.RootCAs.AddCert(r.Certificate())
	mustPull(t, s, ref)
	s.RootCAs = nil // and a bad certificate is no outage
	_, err := s.Pull(t.Context(), ref, nil)
	wantError(t, err, "upstream_ca")
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestGuard(t *testing.T) {
	noNetwork := roundTripFunc(func(*http.Request) (*http.Response, error) { return &http.Response{Body: http.NoBody}, nil })
	for _, c := range []struct {
		url   string
		local bool
		want  string
	}{
		{"https://registry.test", false, ""},
		{"http://localhost:5000", true, ""},
		{"http://[::1]:5000", true, ""},
		{"http://registry.test", true, "plain HTTP"},
		{"http://192.0.2.1:5000", false, "plain HTTP"},
		{"http://localhost.registry.test", false, "plain HTTP"},
		{"http://127.0.0.1:4646", false, "on this host"},
	} {
		resp, err := safeTransport{noNetwork, c.local, time.Minute}.RoundTrip(httptest.NewRequest(http.MethodGet, c.url, nil))
		if c.want != "" {
			wantError(t, err, c.want)
			continue
		}
		check(t, err)
		resp.Body.Close()
	}
}

func TestAnonymousPullGetsNothingFromTheLogin(t *testing.T) {
	r, dir := newFaultyRegistry(t, httptest.NewServer), t.TempDir()
	img := imageOf(files{{Name: "a"}})
	private, public := r.push(t, "private:v1", img), r.push(t, "public:v1", img)
	pinned := private + "@" + must(img.Digest()).String()
	useCredentials(t, fmt.Sprintf(`{"auths": {%q: {"username": "alice", "password": "x"}}}`, r.Listener.Addr()))
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		if _, _, ok := req.BasicAuth(); ok || strings.Contains(req.URL.Path, "/public/") {
			return false
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
	anonymous := NewStore(dir)
	anonymous.Anonymous = true
	mustPull(t, anonymous, public)
	for _, ref := range []string{private, pinned} {
		mustPull(t, NewStore(dir), ref)
		_, err := anonymous.Pull(t.Context(), ref, nil)
		wantError(t, err, "registry_logins")
	}

	// Nor does an outage open the cache.
	r.inject(refuse("/", http.StatusTooManyRequests))
	mustPull(t, anonymous, public)
	_, err := anonymous.Pull(t.Context(), private, nil)
	wantError(t, err, "429")
}
