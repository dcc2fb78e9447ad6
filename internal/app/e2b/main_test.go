package e2b

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/testutil/memnode"
	"github.com/paddock-sandbox/paddock/policy"
)

// Alice and Bob share a namespace, in which Bob may have two sandboxes.
const (
	alice = "e2b_a11ce00000000000"
	bob   = "e2b_b0b0000000000000"
	carol = "e2b_ca20100000000000"

	keyFile = alice + " name=alice namespace=team max_sandboxes=10000\n" +
		bob + " name=bob namespace=team max_sandboxes=2 max_snapshots=1\n" +
		carol + " name=carol namespace=other\n"
)

type testServer struct {
	*Server
	t *testing.T
}

// newServer returns a server whose base template keeps warm sandboxes in the namespace "team".
func newServer(t *testing.T, node *memnode.Node, warm int) testServer {
	t.Helper()
	keys, err := apikey.Parse("keys", []byte(keyFile))
	if err != nil {
		t.Fatal(err)
	}
	request := policy.Request{Spec: policy.Spec{Image: memnode.Image}}
	s, err := New(t.Context(), Config{
		Client: node.Client(), Keys: keys, Log: slog.New(slog.DiscardHandler),
		Templates: []policy.Template{{Name: BaseTemplate, Namespaces: []string{"team"}, Warm: warm, Request: request}},
	})
	if err != nil {
		t.Fatal(err)
	}
	return testServer{s, t}
}

// run fills the server's pools, and returns a function that shuts it down.
func (s testServer) run() (stop func()) {
	ctx, cancel := context.WithCancel(s.t.Context())
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	s.t.Cleanup(stop)
	synctest.Wait()
	return stop
}

type response struct {
	*httptest.ResponseRecorder
	t     *testing.T
	route string
}

// send makes a request, such as "GET /sandboxes". Headers are pairs of a name and a value.
func (s testServer) send(key, route, body string, headers ...string) response {
	method, target, _ := strings.Cut(route, " ")
	r := httptest.NewRequestWithContext(s.t.Context(), method, target, strings.NewReader(body))
	r.Header.Set("X-API-Key", key)
	for pair := range slices.Chunk(headers, 2) {
		r.Header.Set(pair[0], pair[1])
	}
	w := httptest.NewRecorder()
	s.ServeHTTP(w, r)
	return response{w, s.t, route}
}

func (r response) want(status int, phrase string) response {
	r.t.Helper()
	if r.Code != status || !strings.Contains(r.Body.String(), phrase) {
		r.t.Errorf("%s: got %d %s, want %d with %q", r.route, r.Code, r.Body, status, phrase)
	}
	return r
}

func parse[T any](r response) (v T) {
	r.t.Helper()
	if err := json.Unmarshal(r.Body.Bytes(), &v); err != nil {
		r.t.Fatalf("%s: %v", r.route, err)
	}
	return v
}

func (s testServer) newSandbox(key, body string, headers ...string) (id string) {
	s.t.Helper()
	return parse[access](s.send(key, "POST /sandboxes", body, headers...).want(http.StatusCreated, "")).SandboxID
}

func (s testServer) wantListed(key, query string, want ...string) response {
	s.t.Helper()
	r := s.send(key, "GET /v2/sandboxes"+query, "").want(http.StatusOK, "")
	var got []string
	for _, d := range parse[[]detail](r) {
		got = append(got, d.SandboxID)
	}
	if !slices.Equal(got, want) {
		s.t.Errorf("%q lists %v, want %v", query, got, want)
	}
	return r
}

func wantRunning(t *testing.T, node *memnode.Node, want ...string) {
	t.Helper()
	synctest.Wait()
	if got := node.Running(); !slices.Equal(got, want) {
		t.Errorf("%v are running, want %v", got, want)
	}
}

// advance moves the clock on, and lets everything that was due finish.
func advance(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}
