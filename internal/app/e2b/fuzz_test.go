package e2b

import (
	"errors"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/client"
)

func FuzzCreateRequest(f *testing.F) {
	f.Add([]byte(`{"templateID": "base", "timeout": 60, "envVars": {"A": "b"}, "network": {"allowOut": ["a.test"], "rules": null}, "mcp": {}}`))
	f.Add([]byte(`{"cpuCount": 1e99, "autoResume": {"other": 1}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		err := decode(body, new(createRequest))
		if refused, ok := errors.AsType[*apiError](err); err != nil && (!ok || refused.Status != http.StatusBadRequest) {
			t.Errorf("the caller is not blamed for %v", err)
		}
		if rest, ok := strings.CutPrefix(string(body), "{"); ok && !strings.Contains(rest, "unheard") && !strings.Contains(rest, `\u`) {
			if decode([]byte(`{"unheard": 1,`+rest), new(createRequest)) == nil {
				t.Error("an unknown field was overlooked")
			}
		}
	})
}

func FuzzSnapshotID(f *testing.F) {
	f.Add("e2b.owner.source.base.my-name.nonce:3f2a-91c0")
	f.Add("e2b.owner.source.base..nonce")
	f.Fuzz(func(t *testing.T, id string) {
		if s, ok := parseSnapshotID(id); ok && (s.id() != id || strings.ContainsAny(s.storeName(), "/:\n")) {
			t.Errorf("it is read as %+v", s)
		}
	})
}

func FuzzTarget(f *testing.F) {
	f.Add("8080-" + strings.Repeat("a", client.NameLength) + ".sandboxes.test:443")
	f.Add("1-a")
	f.Fuzz(func(t *testing.T, host string) {
		to, ok := targetOf(&http.Request{Host: host, URL: &url.URL{Path: "/"}})
		if ok && (!strings.HasPrefix(host+".", to.port+"-"+to.id) || len(to.id) != client.NameLength) {
			t.Errorf("got %+v", to)
		}
	})
}
