package vault

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"sync/atomic"
	"testing"
	"time"
)

// A failed renewal is injected, since it is renewal that shortens a token.
func TestRetiredTokenThatStayedLongIsRevoked(t *testing.T) {
	var logins atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch path.Base(r.URL.Path) {
		case "login":
			fmt.Fprintf(w, `{"auth": {"client_token": "t%d", "accessor": "a%[1]d", "lease_duration": 86400}}`, logins.Add(1))
		case "revoke-self":
			w.WriteHeader(http.StatusNoContent)
		default:
			w.WriteHeader(http.StatusForbidden)
		}
	}))
	defer server.Close()

	alive := map[string]bool{}
	id, _ := writeIdentity(t, anySigner, "agents")
	s, err := openSession(t.Context(), Config{Address: server.URL, Identity: &id}, "agents", func(e TokenEvent) { alive[e.Accessor] = !e.Revoked })
	must(t, err)
	s.leases = []string{"database/creds/agent/1"}
	must(t, s.login(t.Context()))
	s.retired[0].expires = s.retired[0].expires.Add(-time.Hour) // an hour passes
	must(t, s.login(t.Context()))
	must(t, s.close(t.Context()))
	if got, want := fmt.Sprint(alive), "map[a1:false a2:false a3:false]"; got != want {
		t.Errorf("tokens alive: got %s, want %s", got, want)
	}
}
