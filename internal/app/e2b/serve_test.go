package e2b

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	alice = "e2b_a11ce00000000000"
	bob   = "e2b_b0b0000000000000"
)

// stalling returns a server on which every start fails, but Alice's only once release is closed.
func stalling(t *testing.T, release <-chan struct{}) *Server {
	t.Helper()
	keys, err := apikey.Parse("keys", []byte(alice+" namespace=slow max_sandboxes=10000\n"+bob+" namespace=quick"))
	if err != nil {
		t.Fatal(err)
	}
	host := sandbox.Host{StateDir: t.TempDir()}
	s, err := New(t.Context(), Config{
		Keys: keys, Snapshots: host.Snapshots(), Templates: []policy.Template{{Name: BaseTemplate}}, Log: slog.New(slog.DiscardHandler),
		Client: local.New(host, func(_ context.Context, r policy.Request) (sandbox.Config, error) {
			if r.Namespace == "slow" {
				<-release
			}
			return sandbox.Config{}, errors.New("it had its turn")
		}),
	})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

func create(t *testing.T, s *Server, key, want string) {
	t.Helper()
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/sandboxes", nil)
	r.Header.Set("X-API-Key", key)
	if s.ServeHTTP(w, r); !strings.Contains(w.Body.String(), want) {
		t.Errorf("got %s, want %q", w.Body, want)
	}
}

func TestAKeysSlowStartsHoldUpNoOtherKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		s := stalling(t, release)
		var creates sync.WaitGroup
		for range cap(s.accounts[s.Keys[0].Name].starts) {
			creates.Go(func() { create(t, s, alice, "had its turn") })
		}
		synctest.Wait()
		create(t, s, bob, "had its turn")
		close(release)
		creates.Wait()
	})
}

func TestRunOutlastsEveryStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		s := stalling(t, release)
		var group sync.WaitGroup
		group.Go(func() { create(t, s, alice, "had its turn") })
		synctest.Wait()

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		group.Go(func() {
			s.Run(ctx)
			select {
			case <-release:
			default:
				t.Error("Run returned while a sandbox was starting")
			}
		})
		for s.open.TryRLock() { // synctest cannot wait for a lock
			s.open.RUnlock()
		}
		create(t, s, bob, "shutting down")
		close(release)
		group.Wait()
	})
}
