//go:build e2e

package scale_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/policy"
)

func TestTwoServersAgreeAcrossARestartOfNomad(t *testing.T) {
	w := newWorld(t)
	w.growTo(2, 2)
	a, b := w.serve(), w.serve()
	wantListed := func(want ...sandbox) {
		t.Helper()
		for _, server := range []*program{b, a} {
			if got := server.list(bob, ""); !slices.Equal(got, want) {
				t.Fatalf("got %v, want %v", got, want)
			}
		}
	}
	lifecycle := func() {
		box := a.create(bob)
		wantListed(sandbox{ID: box.ID, State: "running"})
		b.as(bob, http.StatusTooManyRequests, "POST /sandboxes", "{}")
		a.as(bob, http.StatusNoContent, "DELETE "+box.path(), "")

		// The other server never sees this one running.
		box = b.create(bob)
		b.as(bob, http.StatusNoContent, "POST "+box.path()+"/pause", `{"memory": false}`)
		wantListed(sandbox{ID: box.ID, State: "paused"})
		a.as(bob, http.StatusTooManyRequests, "POST /sandboxes", "{}")
		b.as(bob, http.StatusNoContent, "DELETE "+box.path(), "") // of which Nomad hears nothing
		wantListed()
		a.as(bob, http.StatusNotFound, "GET "+box.path(), "")
	}
	lifecycle()
	kept := a.create(alice)
	w.restartServer()
	if got := b.list(alice, ""); len(got) != 1 || got[0].ID != kept.ID {
		t.Errorf("after the restart got %v, want %s", got, kept.ID)
	}
	lifecycle()
}

func TestAWatchShowsOnlyWhatItsTokenMayReadNow(t *testing.T) {
	w := newWorld(t)
	w.growTo(1, 4)
	_, err := w.Namespaces().Register(&nomad.Namespace{Name: "other"}, nil)
	must(t, err)
	rights := func(namespaces ...string) (rules string) {
		for _, namespace := range namespaces {
			rules += fmt.Sprintf("namespace %q { policy = \"write\" }\n", namespace)
		}
		return rules
	}
	t.Setenv("NOMAD_ADDR", w.Address())
	token := w.grant("viewer", rights("default"))
	admin, viewer := watching(t, w.grant("admin", rights("*"))), watching(t, token)
	start := func(namespace, name string) *client.Sandbox {
		box, err := admin.Start(t.Context(), client.Spec{Name: name, Request: policy.Request{Namespace: namespace, Spec: policy.Spec{Image: image}}})
		must(t, err)
		return box
	}
	want := func(c *client.Client, want string) {
		t.Helper()
		if got := strings.Join(names(t, c, ""), " "); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	want(viewer, "")
	oldest := start("default", "a")
	id := start("other", "b").ID
	start("default", "c")
	want(admin, "a b c")
	want(viewer, "a c")
	must(t, oldest.Stop(t.Context(), 0))
	want(admin, "b c")

	for ref, want := range map[string]string{"b": "b", "c/sandbox": "c", "a": "", id[:4]: "b", id[:3]: "", "b/other": "", "../b": "", `"`: ""} {
		box, err := admin.Find(t.Context(), "", ref)
		if want == "" && err == nil || want != "" && (err != nil || box.Name != want) {
			t.Errorf("find %q: got %v and %v, want %q", ref, box, err, want)
		}
	}

	w.grant("viewer", rights("other"))
	want(viewer, "b")
	if _, err := viewer.List(t.Context(), "default"); err == nil {
		t.Error("a namespace is listed that the token has lost")
	}
	self, _, err := w.ACLTokens().Self(&nomad.QueryOptions{AuthToken: token})
	must(t, err)
	_, err = w.ACLTokens().Delete(self.AccessorID, nil)
	must(t, err)
	if boxes, err := viewer.List(t.Context(), ""); err == nil || len(boxes) > 0 {
		t.Errorf("a deleted token lists %v (%v)", boxes, err)
	}
}
