//go:build e2e

package broker_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"testing"
)

// An api knows some bearer tokens, and greets each by name.
type api struct {
	names sync.Map
}

func serveAPI(t *testing.T) *api {
	a := new(api)
	serve(t, "api.test", func(w http.ResponseWriter, r *http.Request) {
		name, ok := a.names.Load(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		if !ok {
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		fmt.Fprintf(w, "hello %s from %s, you sent %s\n", name, r.RemoteAddr, r.Header.Get("Authorization"))
	})
	return a
}

// issue stores a new token in Vault, and returns it.
func (a *api) issue(t *testing.T, key, name string) string {
	t.Helper()
	token := newSecret(t, key)
	a.names.Store(token, name)
	return token
}

// A queue is as much of RabbitMQ as Vault's engine needs to make and delete users,
// and an API at queue.test that admits them.
type queue struct {
	passwords sync.Map
}

func serveQueue(t *testing.T, lease string) *queue {
	q := new(queue)
	management := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var user struct{ Password string }
		if r.Method == http.MethodDelete {
			q.passwords.Delete(path.Base(r.URL.Path))
		} else if json.NewDecoder(r.Body).Decode(&user) == nil {
			q.passwords.Store(path.Base(r.URL.Path), user.Password)
		}
		w.WriteHeader(http.StatusNoContent)
	}))
	t.Cleanup(management.Close)
	write(t, "rabbitmq/config/connection", map[string]any{
		"connection_uri": management.URL, "username": "admin", "password": "admin", "verify_connection": false, "username_template": "{{uuid}}",
	})
	write(t, "rabbitmq/config/lease", map[string]any{"ttl": lease, "max_ttl": "1h"})

	serve(t, "queue.test", func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		if want, _ := q.passwords.Load(user); want != password {
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		fmt.Fprintf(w, "welcome %s, your password is %s\n", user, password)
	})
	return q
}

// leases lists the live leases that a path has issued.
func leases(t *testing.T, path string) (ids []string) {
	t.Helper()
	list, err := shared.Vault.Logical().List("sys/leases/lookup/" + path)
	must(t, err)
	if list != nil {
		for _, key := range list.Data["keys"].([]any) {
			ids = append(ids, fmt.Sprint(path, "/", key))
		}
	}
	return ids
}

// wantNothingLeft waits for Vault to end every lease, which it does in the background.
func (q *queue) wantNothingLeft(t *testing.T) {
	t.Helper()
	eventually(t, func() (err error) {
		for user := range q.passwords.Range {
			err = fmt.Errorf("the user %s still exists", user)
		}
		if left := append(leases(t, "rabbitmq/creds/agent"), leases(t, "ssh/creds/agent")...); len(left) > 0 {
			err = fmt.Errorf("leases are left: %s", left)
		}
		return err
	})
}

func tokenLives(t *testing.T, accessor string) bool {
	t.Helper()
	_, err := shared.Vault.Auth().Token().LookupAccessor(accessor)
	if err != nil && !strings.Contains(err.Error(), "invalid accessor") && !strings.Contains(err.Error(), "bad token") {
		t.Fatal(err)
	}
	return err == nil
}

// wantRevoked checks an ended task's tokens, at once: they go before its exit is reported.
func (k task) wantRevoked() {
	k.t.Helper()
	log := summaries(k.events("credential"))
	wantText(k.t, log, "logged in")
	for _, accessor := range k.accessors() {
		if tokenLives(k.t, accessor) {
			k.t.Errorf("the token %s is alive:\n%s", accessor, log)
		}
		wantText(k.t, log, accessor+": revoked")
	}
}

// An audited is a reply in one of Vault's audit logs.
type audited struct {
	Type string
	Auth struct {
		Accessor    string
		ClientToken string `json:"client_token"`
	}
	Request struct{ Path string }
}

// auditedAs returns what Vault has logged of one token's requests.
func auditedAs(t *testing.T, file, accessor string) (entries []audited) {
	t.Helper()
	for line := range strings.Lines(read(t, shared.Nomad.Dir, file)) {
		var entry audited
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Type == "response" && entry.Auth.Accessor == accessor {
			entries = append(entries, entry)
		}
	}
	return entries
}
