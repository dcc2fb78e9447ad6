package image

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// withTokens makes a registry want a token, as Docker Hub does, and then applies a fault.
func (r *faultyRegistry) withTokens(f fault) {
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		switch {
		case f(w, req):
		case req.URL.Path == "/token":
			fmt.Fprint(w, `{"token": "granted"}`)
		case req.Header.Get("Authorization") != "Bearer granted":
			w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="%s/token",service="test"`, r.URL))
			w.WriteHeader(http.StatusUnauthorized)
		default:
			return false
		}
		return true
	})
}

func noFault(http.ResponseWriter, *http.Request) bool { return false }

// refuseRequest answers with a status each request whose method and path start as given.
func refuseRequest(start string, status int) fault {
	return func(w http.ResponseWriter, req *http.Request) bool {
		return strings.HasPrefix(req.Method+" "+req.URL.Path, start) && refuse("/", status)(w, req)
	}
}

// wantFallback checks that a pull gives a cached image, and says why.
func wantFallback(t *testing.T, s *Store, ref string, want Image, reason string) {
	t.Helper()
	var last Progress
	got, err := s.Pull(t.Context(), ref, func(p Progress) { last = p })
	if err != nil || got.Digest != want.Digest || last.Stage != Offline || !strings.Contains(last.String(), reason) {
		t.Errorf("got %s, %q, %v; want %s because of %q", got.Digest, last, err, want.Digest, reason)
	}
}

func TestACachedTagOutlastsAnOutageAtAnyStep(t *testing.T) {
	r := newFaultyRegistry(t, httptest.NewServer)
	moved := imageOf(files{{Name: "base"}}, files{{Name: "new"}})
	blob := func(i int) string { return " /v2/app/blobs/" + must(must(moved.Layers())[i].Digest()).String() }
	for i, step := range []string{
		"GET /v2/", "GET /token", "HEAD /v2/app/manifests/", "GET /v2/app/manifests/",
		"GET /v2/app/blobs/" + must(moved.ConfigName()).String(), "HEAD" + blob(0), "GET" + blob(1),
	} {
		r.inject(noFault)
		s, ref := NewStore(t.TempDir()), r.push(t, "app", imageOf(files{{Name: "base"}}))
		old := mustPull(t, s, ref)
		r.push(t, "app", moved)
		status := []int{http.StatusBadGateway, http.StatusTooManyRequests}[i%2]
		r.withTokens(refuseRequest(step, status))
		wantFallback(t, s, ref, old, fmt.Sprint(status))

		r.withTokens(noFault)
		if mustPull(t, s, ref).Digest != must(moved.Digest()).String() {
			t.Errorf("after an outage at %s, the tag did not move", step)
		}
	}
}

func TestAnOutageDoesNotUndoADenial(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
	ref := r.push(t, "app", imageOf(files{{Name: "secret"}}))
	img := mustPull(t, s, ref)
	overloaded := refuse("/manifests/", http.StatusTooManyRequests)
	r.inject(overloaded)
	wantFallback(t, s, ref, img, "429")

	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		return refuseRequest("HEAD", http.StatusForbidden)(w, req) || overloaded(w, req)
	})
	_, err := s.Pull(t.Context(), ref, nil)
	wantError(t, err, "access denied")
	r.inject(overloaded)
	_, err = s.Pull(t.Context(), ref, nil)
	wantError(t, err, "429")
}

func TestAnOutageDoesNotBringBackADeletedTag(t *testing.T) {
	r, s := newFaultyRegistry(t, httptest.NewServer), NewStore(t.TempDir())
	ref := r.push(t, "app", imageOf(files{{Name: "withdrawn"}}))
	mustPull(t, s, ref)
	for _, status := range []int{http.StatusNotFound, http.StatusTooManyRequests} {
		r.inject(refuse("/manifests/", status))
		if _, err := s.Pull(t.Context(), ref, nil); err == nil {
			t.Errorf("at a %d, the deleted tag was used", status)
		}
	}
}

func TestAProxyThatCannotReachTheRegistryIsAnOutage(t *testing.T) {
	for status, want := range map[int]bool{502: true, 503: true, 429: true, 403: false, 407: false} {
		proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		through := NewStore(t.TempDir()).transport()
		through.Proxy = http.ProxyURL(must(url.Parse(proxy.URL)))
		_, err := transport.Ping(t.Context(), must(name.NewRegistry("registry.test")), through)
		if err == nil || Unavailable(err) != want {
			t.Errorf("for %d, Unavailable(%v) is not %t", status, err, want)
		}
		proxy.Close()
	}
}

func TestRetryAfterValues(t *testing.T) {
	now := time.Date(2026, 3, 2, 10, 0, 0, 0, time.UTC)
	for _, c := range []struct {
		status      int
		value, date string
		want        time.Duration
	}{
		{429, "7", "", 7 * time.Second},
		{503, "0", "", time.Second},
		{429, "99999999999999999999999", "", maxRetryAfter},
		{429, "Mon, 02 Mar 2026 10:00:30 GMT", "", 30 * time.Second},
		{429, "Monday, 02-Mar-26 10:00:30 GMT", "", 30 * time.Second},
		{503, "Mon, 02 Mar 2026 08:00:05 GMT", "Mon, 02 Mar 2026 08:00:00 GMT", 5 * time.Second},
		{429, "Mon, 02 Mar 2026 09:00:00 GMT", "", time.Second},
		{429, "", "", 0},
		{429, "-1", "", 0},
		{429, "soon", "", 0},
		{200, "7", "", 0},
	} {
		got, ok := retryAfter(&http.Response{StatusCode: c.status, Header: http.Header{"Retry-After": {c.value}, "Date": {c.date}}}, now)
		if got != c.want || ok != (c.want > 0) {
			t.Errorf("%+v: got %s, %t", c, got, ok)
		}
	}
}

func TestAPullWaitsAsLongAsItIsAsked(t *testing.T) {
	r := newFaultyRegistry(t, httptest.NewServer)
	ref := r.push(t, "app", imageOf(files{{Name: "a"}}))
	var until atomic.Pointer[time.Time]
	r.withTokens(func(w http.ResponseWriter, req *http.Request) bool {
		if req.URL.Path == "/token" && until.CompareAndSwap(nil, new(time.Now().Add(time.Second))) {
			w.Header().Set("Retry-After", "1")
			w.WriteHeader(http.StatusTooManyRequests)
			return true
		}
		if at := until.Load(); at != nil && time.Now().Before(*at) {
			t.Errorf("%s came during the pause", req.URL)
		}
		return false
	})
	var said strings.Builder
	_, err := NewStore(t.TempDir()).Pull(t.Context(), ref, func(p Progress) { fmt.Fprintln(&said, p) })
	if err != nil || !strings.Contains(said.String(), "waiting, since the registry asks for a pause") {
		t.Errorf("said %q, and ended with %v", &said, err)
	}
}

func TestALongPauseHoldsForLaterPulls(t *testing.T) {
	r, dir := newFaultyRegistry(t, httptest.NewServer), t.TempDir()
	ref, other := r.push(t, "app", imageOf(files{{Name: "a"}})), r.push(t, "other", imageOf())
	img := mustPull(t, NewStore(dir), ref)
	var requests atomic.Int32
	r.inject(func(w http.ResponseWriter, req *http.Request) bool {
		if !strings.HasPrefix(req.URL.Path, "/v2/app/") {
			return false
		}
		requests.Add(1)
		w.Header().Set("Retry-After", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	})
	wantFallback(t, NewStore(dir), ref, img, "a pause of 10m0s (503")
	wantFallback(t, NewStore(dir), ref, img, "a pause of")
	_, err := NewStore(dir).Pull(t.Context(), ref+":unseen", nil)
	wantError(t, err, "asks for a pause")
	if !Unavailable(err) || requests.Load() != 1 {
		t.Errorf("after %d requests, got %v", requests.Load(), err)
	}
	mustPull(t, NewStore(dir), other)
}
