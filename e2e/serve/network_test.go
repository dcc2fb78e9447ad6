//go:build e2e

package serve_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
)

func TestANetworkChangesWithinItsTemplate(t *testing.T) {
	testbed.Paddock(t)
	s := serve(t, "--image", curlImage(t), "--allow", "one.test", "--allow", "two.test")
	for _, name := range []string{"one.test", "two.test", "three.test"} {
		must(t, testbed.Internet.Host(t, name).ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, name, " ") })))
	}
	wantOpen := func(b sandbox, want string) {
		t.Helper()
		if got := strings.TrimSpace(s.sh(b, "for h in one two three; do curl -sf http://$h.test/; done; true")); got != want {
			t.Errorf("the sandbox reaches %q, want %q", got, want)
		}
	}
	b := s.create(alice, `{"allow_internet_access": false}`)
	route := "PUT " + b.path() + "/network"
	wantOpen(b, "")
	s.as(bob, route, `{}`).want(http.StatusNotFound)
	s.as(alice, route, `{"allowOut": ["three.test"]}`).want(http.StatusBadRequest, "not within the template's allow list")
	s.as(alice, route, `{"denyOut": ["not a host"]}`).want(http.StatusBadRequest, "denyOut")
	for _, step := range [][2]string{
		{`{}`, "one.test two.test"},
		{`{"denyOut": ["one.test"]}`, "two.test"},
		{`{"denyOut": ["0.0.0.0/0"]}`, ""},
		{`{"denyOut": ["0.0.0.0/0"], "allowOut": ["one.test"]}`, "one.test"},
	} {
		s.as(alice, route, step[0]).want(http.StatusNoContent)
		wantOpen(b, step[1])
	}

	var forks []struct{ Sandbox sandbox }
	s.as(alice, "POST "+b.path()+"/fork", `{}`).want(http.StatusCreated).into(&forks)
	wantOpen(forks[0].Sandbox, "one.test")
	s.as(alice, "POST "+b.path()+"/pause", `{"memory": false}`).want(http.StatusNoContent)
	s.as(alice, route, `{}`).want(http.StatusConflict, "paused")
	wantOpen(b, "one.test")
}

func TestAKeysHolderCannotFreeAQuarantinedSandbox(t *testing.T) {
	s := serve(t, "--image", curlImage(t))
	operate := func(args ...string) {
		t.Helper()
		target.Run(t, target.Command(t, append([]string{testbed.Paddock(t), args[0], "--state-dir", local.Host().StateDir}, args[1:]...)...)).Want(0)
	}
	b := s.create(alice, `{}`)
	s.as(alice, "POST "+b.path()+"/pause", "").want(http.StatusNoContent)
	operate("quarantine", b.ID)
	for _, route := range []string{"POST /connect", "POST /fork", "POST /snapshots", "POST /timeout", "PUT /network"} {
		method, path, _ := strings.Cut(route, " ")
		body := map[string]string{"/timeout": `{"timeout": 1}`}[path]
		s.as(alice, method+" "+b.path()+path, body).want(http.StatusBadRequest, "quarantined")
	}
	operate("release", b.ID)
	s.wantOutput(b, "echo free", "free")
}
