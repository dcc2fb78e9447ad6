package policy

import (
	"reflect"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const exampleTemplate = `template "fix" {
  warm       = 8
  namespaces = ["rl-*"]
  env        = { CI = "1" }
  memory     = "2GiB"
  config {
    image = "python:3.13"
  }
}
`

func TestTemplates(t *testing.T) {
	want := []Template{{Name: "fix", Namespaces: []string{"rl-*"}, Warm: 8, Request: Request{Spec: Spec{Image: "python:3.13"}, Env: map[string]string{"CI": "1"}, Memory: 2 * plan.GiB}}}
	for _, text := range []string{exampleTemplate, "\ufeff" + strings.ReplaceAll(strings.TrimSpace(exampleTemplate), "\n", "\r\n")} {
		if got, err := appendTemplates(nil, "t.hcl", []byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	if !want[0].Serves("rl-a") || want[0].Serves("default") {
		t.Error("namespaces is not heeded")
	}

	for _, c := range [][3]string{
		{`"fix"`, `"a:b"`, "not a template's name"},
		{"8", "-1", "t.hcl:2"},
		{"CI", `"A B"`, "t.hcl:4"},
		{"2GiB", "lots", "t.hcl:5"},
		{"python:3.13", "", "t.hcl:7"},
		{"image", "imag", "t.hcl:7"},
		{"template", exampleTemplate + "template", "already a template"},
	} {
		if _, err := appendTemplates(nil, "t.hcl", []byte(strings.Replace(exampleTemplate, c[0], c[1], 1))); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("with %s for %s: got %v, want %q", c[1], c[0], err, c[2])
		}
	}
}

// Whatever list is asked for, nothing gets through that the template would have stopped.
func TestOnlyNeverWidens(t *testing.T) {
	spec := Spec{Image: "python:3.13", Egress: &EgressSpec{
		Allow: []string{"*.a.test", "b.test", "b.test:22", "@go"}, Deny: []string{"no.a.test"},
		Rules: []RuleSpec{{Host: "api.a.test", Methods: []string{"GET"}}, {Host: "*.c.test", Methods: []string{"GET"}}, {Host: "b.test", Methods: []string{"GET"}}},
	}}
	passes := func(spec Spec, host plan.Host, port uint16, method string) bool {
		p, err := new(Policy).Decide(Request{Spec: spec})
		if err != nil {
			t.Fatal(err)
		}
		v := p.Egress.Connect(host, port)
		return v.Allow && (!v.Intercept || p.Egress.Request(host, port, method, "/").Allow)
	}
	for entry, permitted := range map[string]bool{
		"x.a.test": true, "api.a.test": true, "no.a.test": true, "*.a.test": true, "b.test": true, "*.c.test": true, "@go": true,
		"storage.googleapis.com:443": true, "b.test:22": false, "api.a.test:443": false, "x.c.test": false, "*": false, "d.test": false, "x.a.test:22": false,
	} {
		narrow, err := spec.NarrowEgress([]string{entry})
		if (err == nil) != permitted {
			t.Errorf("%s: %v", entry, err)
		}
		if err != nil {
			continue
		}
		for _, host := range []plan.Host{"x.a.test", "api.a.test", "no.a.test", "b.test", "x.c.test", "d.test", "storage.googleapis.com"} {
			for _, port := range []uint16{22, 80, 443} {
				for _, method := range []string{"GET", "POST"} {
					before, after := passes(spec, host, port, method), passes(narrow, host, port, method)
					if after && !before || entry == string(host) && port == 443 && before != after {
						t.Errorf("only %s: %s %s:%d passed %v, and now %v", entry, method, host, port, before, after)
					}
				}
			}
		}
	}
}

func TestOnlyKeepsRulesAsStrictAsTheyWere(t *testing.T) {
	bucket := RuleSpec{Host: "storage.googleapis.com:443", Paths: []string{"/ours/**"}}
	narrow, err := Spec{Image: "python:3.13", Egress: &EgressSpec{Allow: []string{"*.golang.org"}, Rules: []RuleSpec{bucket}}}.NarrowEgress([]string{"@go"})
	if err != nil {
		t.Fatal(err)
	}
	p, err := new(Policy).Decide(Request{Spec: narrow})
	if err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]bool{"/ours/a": true, strings.Replace(goArchives.Paths[0], "**", "a", 1): false} {
		if v := p.Egress.Request("storage.googleapis.com", 443, "GET", path); v.Allow != want {
			t.Errorf("%s: %s", path, v.Reason)
		}
	}

	// A rule for * restricts addresses, though it allows none.
	readOnly := Spec{Egress: &EgressSpec{Allow: []string{"192.0.2.1"}, Rules: []RuleSpec{{Host: "*", Methods: []string{"GET"}}}}}
	if _, err := readOnly.NarrowEgress([]string{"192.0.2.1"}); err == nil || !strings.Contains(err.Error(), "has a rule") {
		t.Errorf("an address without its rule: %v", err)
	}
}
