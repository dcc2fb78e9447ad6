package egress

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestAnOwnersHeadersAreOnlyForInspectedHostsWithNoCredential(t *testing.T) {
	hosts := func(entry string) []plan.Destination {
		d, err := plan.ParseDestination(entry)
		if err != nil {
			t.Fatal(err)
		}
		return []plan.Destination{d.WithDefaultHTTPSPort()}
	}
	p := plan.Plan{
		Credentials: []plan.Credential{{Name: "operators", Injections: []plan.Injection{{Hosts: hosts("api.corp.test")}}}},
		Egress:      plan.Egress{Passthrough: hosts("pinned.test")},
	}
	for host, want := range map[string]string{
		"www.corp.test": "", "api.corp.test": "operator's credential", "*.corp.test": "operator's credential",
		"pinned.test": "not inspected", "192.0.2.1": "not inspected",
	} {
		err := new(HeaderRules).Set(p, []control.HeaderRule{{Host: hosts(host)[0], Header: map[string]string{"X-Key": "k"}}})
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", host, err, want)
		}
	}
}
