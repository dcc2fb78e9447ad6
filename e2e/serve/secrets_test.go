//go:build e2e

package serve_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

var curlImage = local.Image(func() (v1.Image, error) {
	base, err := testimage.Busybox()
	if err != nil {
		return nil, err
	}
	return testimage.WithPrograms(base, "/bin/bash", "curl")
})

func TestAKeysOwnSecretsGoOnlyToTheTemplatesHosts(t *testing.T) {
	testbed.Paddock(t)
	s := serve(t, "--image", curlImage(t), "--allow", "*.echo.test")
	var received atomic.Value
	for _, name := range []string{"a.echo.test", "b.echo.test"} {
		must(t, testbed.Internet.Host(t, name).ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			received.Store(r.Header.Get("Authorization"))
			fmt.Fprint(w, "got ", r.Header.Get("Authorization"))
		})))
	}
	rules := func(host, header string) string {
		return fmt.Sprintf(`{"network": {"rules": {%q: [{"transform": {"headers": {%q: "Bearer ${e2b.secrets.api}"}}}],
			"*.echo.test": [{"transform": {"headers": {"Authorization": "plain"}}}]}}}`, host, header)
	}
	const first, second = "first-0123456789", "second-0123456789"
	made := s.as(alice, "POST /secrets", `{"name": "API", "value": "`+first+`"}`).want(http.StatusCreated, `"name":"api"`)
	s.as(alice, "POST /secrets", `{"name": "api", "value": "x"}`).want(http.StatusConflict)
	s.as(alice, "POST /secrets", `{"name": "lines", "value": "a\r\nB: c"}`).want(http.StatusBadRequest, "control character")
	s.as(bob, "GET /secrets/api", "").want(http.StatusNotFound)
	s.as(bob, "POST /v2/sandboxes", rules("a.echo.test", "Authorization")).want(http.StatusBadRequest, "not one of this key's secrets")
	s.as(alice, "POST /v2/sandboxes", rules("elsewhere.test", "Authorization")).want(http.StatusBadRequest, "not within the template's allow list")
	s.as(alice, "POST /v2/sandboxes", rules("a.echo.test", "X-HTTP-Method-Override")).want(http.StatusBadRequest, "cannot set the header")

	b := s.create(alice, rules("a.echo.test", "Authorization"))
	shown := string(made.body)
	wantSent := func(host, want string) {
		t.Helper()
		answer := s.sh(b, "curl -sS -H 'Authorization: own' https://"+host+"/")
		shown += answer
		if got := received.Load(); got != want || !strings.HasPrefix(answer, "got ") {
			t.Errorf("%s received %q, want %q, and the sandbox saw %q", host, got, want, answer)
		}
	}
	wantSent("a.echo.test", "Bearer "+first)
	wantSent("b.echo.test", "plain")
	s.as(alice, "POST /secrets/api", `{"value": "`+second+`"}`).want(http.StatusOK, `"currentVersion":2`)
	wantSent("a.echo.test", "Bearer "+second)
	s.as(alice, "POST "+b.path()+"/pause", `{"memory": false}`).want(http.StatusNoContent)
	wantSent("a.echo.test", "Bearer "+second)
	s.as(alice, "PUT "+b.path()+"/network", `{}`).want(http.StatusNoContent)
	wantSent("a.echo.test", "own")
	s.as(alice, "PUT "+b.path()+"/network", `{"rules": {"a.echo.test": [{"transform": {"headers": {"Authorization": "${e2b.secrets.api}"}}}]}}`).want(http.StatusNoContent)
	wantSent("a.echo.test", second)
	shown += string(s.as(alice, "GET /secrets", "").want(http.StatusOK, `"api"`).body)
	s.as(alice, "DELETE /secrets/api", "").want(http.StatusNoContent)
	wantSent("a.echo.test", "own")

	s.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)
	shown += string(s.as(alice, "GET "+b.path()+"/record/audit.jsonl", "").want(http.StatusOK, "owner's secrets: api").body)
	shown += string(s.as(alice, "GET "+b.path()+"/record", "").want(http.StatusOK).body)
	if strings.Contains(shown, "0123456789") {
		t.Errorf("a secret was shown:\n%s", shown)
	}
}
