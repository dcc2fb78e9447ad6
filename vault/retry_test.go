package vault

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A fault answers a request in place of Vault, to which it may pass the request on.
type fault func(w http.ResponseWriter, r *http.Request, vault http.Handler)

func answer(status int, body string) fault {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.WriteHeader(status)
		fmt.Fprint(w, body)
	}
}

func hangUp(http.ResponseWriter, *http.Request, http.Handler) { panic(http.ErrAbortHandler) }

func loseReply(_ http.ResponseWriter, r *http.Request, vault http.Handler) {
	vault.ServeHTTP(httptest.NewRecorder(), r)
	panic(http.ErrAbortHandler)
}

// proxy returns the address of a proxy for Vault that fails the first times requests
// whose path has part in it. It counts all of those requests.
func (s *server) proxy(t *testing.T, part string, times int32, fail fault) (string, *atomic.Int32) {
	target, err := url.Parse(s.root.Address())
	must(t, err)
	vault := httputil.NewSingleHostReverseProxy(target)
	vault.Transport = s.root.CloneConfig().HttpClient.Transport
	var seen atomic.Int32
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, part) && seen.Add(1) <= times {
			fail(w, r, vault)
		} else {
			vault.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(proxy.Close)
	return proxy.URL, &seen
}

func (s *server) taskAt(t *testing.T, address string) Config {
	config := s.task(t, "agents")
	config.Address = address
	return config
}

func testStartOutlastsFaults(t *testing.T, s *server) {
	for name, fail := range map[string]fault{
		"no leader":    answer(http.StatusInternalServerError, `{"errors": ["local node not active but active cluster node not found"]}`),
		"no backend":   answer(http.StatusBadGateway, "<html>"),
		"rate limit":   answer(http.StatusTooManyRequests, `{"errors": ["rate limit quota exceeded"]}`),
		"stale":        answer(http.StatusPreconditionFailed, `{"errors": ["required index state not postLogin"]}`),
		"disconnected": hangUp,
		"cut short": func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
			w.Header().Set("Content-Length", "100")
			fmt.Fprint(w, "{")
		},
	} {
		for part, times := range map[string]int32{"/login": 2, "/secret/data/": 4} { // the client tries a read three times
			address, _ := s.proxy(t, part, times, fail)
			waits := 0
			b, err := Open(t.Context(), s.taskAt(t, address), "agents", []plan.Credential{kv(key)}, ignore, func(error) { waits++ })
			if err != nil {
				t.Fatalf("%s at %s: %v", name, part, err)
			}
			wantSecret(t, b, key, "hunter2")
			if tokens := s.tokens(t) - 1; tokens != 1 || waits > 1 {
				t.Errorf("%s at %s: the start made %d tokens, and announced %d waits", name, part, tokens, waits)
			}
			must(t, b.Close(t.Context()))
		}
	}
}

// A new token would end the leases of the old one, and with them a database's sessions.
func testAFailedRenewalKeepsTheToken(t *testing.T, s *server) {
	s.role(t, "renewed", map[string]any{"token_ttl": "10s"})
	address, renewals := s.proxy(t, "/renew-self", 3, answer(http.StatusBadGateway, "<html>"))
	config := s.taskAt(t, address)
	var events atomic.Int32
	b, err := Open(t.Context(), config, "renewed", []plan.Credential{kv(key)}, func(TokenEvent) { events.Add(1) }, nil)
	must(t, err)
	eventually(t, "a renewal after the failure", func() bool { return renewals.Load() > 3 })
	if n := events.Load(); n != 1 {
		t.Errorf("%d tokens were made or revoked, want only the first", n)
	}
	must(t, b.Close(t.Context()))
}

func testStartOutlastsSeal(t *testing.T, s *server) {
	must(t, s.root.Sys().Seal())
	b, err := Open(t.Context(), s.task(t, "agents"), "agents", []plan.Credential{kv(key)}, ignore, func(err error) {
		wantError(t, err, "sealed")
		_, err = s.root.Sys().Unseal(s.unsealKey)
		must(t, err)
	})
	must(t, err)
	wantSecret(t, b, key, "hunter2")
	must(t, b.Close(t.Context()))
}

func testWaitEnds(t *testing.T, s *server) {
	address, _ := s.proxy(t, "/secret/data/", 1000, answer(http.StatusServiceUnavailable, `{"errors": ["Vault is sealed"]}`))
	credentials := []plan.Credential{kv(key)}

	_, err := open(t.Context(), s.taskAt(t, address), "agents", credentials, ignore, nil, time.Second)
	wantError(t, err, "waited 1s for Vault")
	wantError(t, err, "sealed")

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	if _, err := Open(ctx, s.taskAt(t, address), "agents", credentials, ignore, func(error) { stop() }); !errors.Is(err, context.Canceled) {
		t.Errorf("after a stop: %v", err)
	}

	// One refusal decides, whatever Vault would say of the other secrets.
	_, err = Open(t.Context(), s.taskAt(t, address), "agents", []plan.Credential{kv("team/old/absent"), kv(key)}, ignore, noWait(t))
	wantError(t, err, "no such secret")
}

func testRetriedLeases(t *testing.T, s *server) {
	s.write(t, "sys/mounts/ssh", map[string]any{"type": "ssh"})
	s.write(t, "ssh/roles/otp", map[string]any{"key_type": "otp", "default_user": "agent", "cidr_list": "127.0.0.0/8"})
	s.write(t, "sys/policy/ssh", map[string]any{"policy": `path "ssh/creds/otp" { capabilities = ["update"] }`})
	s.role(t, "ssh", map[string]any{"token_policies": "ssh"})
	credentials := []plan.Credential{{Name: "otp", Vault: &plan.VaultSecret{
		Path: "ssh/creds/otp", Dynamic: plan.DynamicWrite, Data: map[string]any{"ip": "127.0.0.1"}, Fields: []string{"key"},
	}}}
	leases := func() int {
		list, err := s.root.Logical().List("sys/leases/lookup/ssh/creds/otp")
		must(t, err)
		if list == nil {
			return 0
		}
		return len(list.Data["keys"].([]any))
	}

	// A lease whose reply was lost ends with the task's token.
	address, _ := s.proxy(t, "/ssh/creds/", 1, loseReply)
	b, err := Open(t.Context(), s.taskAt(t, address), "ssh", credentials, ignore, nil)
	must(t, err)
	if n := leases(); n != 2 {
		t.Errorf("there are %d leases, want the lost one and its replacement", n)
	}
	must(t, b.Close(t.Context()))
	eventually(t, "the leases to end", func() bool { return leases() == 0 })

	// The caller's token lives on, so a request is repeated only if Vault did not carry it out.
	t.Setenv("VAULT_TOKEN", "root-token")
	address, _ = s.proxy(t, "/ssh/creds/", 2, answer(http.StatusServiceUnavailable, `{"errors": ["Vault is sealed"]}`))
	b, err = Open(t.Context(), Config{Address: address}, "", credentials, ignore, nil)
	must(t, err)
	must(t, b.Close(t.Context()))
	eventually(t, "the lease to end", func() bool { return leases() == 0 })

	address, requests := s.proxy(t, "/ssh/creds/", 1, loseReply)
	_, err = Open(t.Context(), Config{Address: address}, "", credentials, ignore, noWait(t))
	wantError(t, err, "may have issued a lease")
	if n := requests.Load(); n != 1 {
		t.Errorf("the secret was asked for %d times", n)
	}
}

func TestWhichConnectionFailuresPass(t *testing.T) {
	plain := httptest.NewServer(http.NotFoundHandler())
	defer plain.Close()
	closed := httptest.NewServer(http.NotFoundHandler())
	closed.Close()
	id, _ := writeIdentity(t, anySigner, "agents")
	for address, want := range map[string]bool{closed.URL: true, strings.Replace(plain.URL, "http", "https", 1): false} {
		ctx, stop := context.WithCancel(t.Context())
		waited := false
		_, err := Open(ctx, Config{Address: address, Identity: &id}, "agents", []plan.Credential{kv(key)}, ignore, func(error) {
			waited = true
			stop()
		})
		stop()
		if err == nil || waited != want {
			t.Errorf("%s: waited is %t, and the error %v", address, waited, err)
		}
	}
}

// noWait fails the test if a start waits for Vault.
func noWait(t *testing.T) func(error) {
	return func(err error) { t.Fatalf("the start waits after: %v", err) }
}
