package policy

import (
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"
)

func FuzzParseHost(f *testing.F) {
	for _, seed := range []string{"API.test.", "bücher.example", "xn--a.test", "[::ffff:1.2.3.4]", "１.2.3.4"} {
		f.Add(seed)
	}
	plain := regexp.MustCompile(`^[a-z0-9_.:-]{1,253}$`)
	f.Fuzz(func(t *testing.T, s string) {
		host, err := ParseHost(s)
		if err != nil {
			return
		}
		if again, err := ParseHost(string(host)); again != host || !plain.MatchString(string(host)) {
			t.Errorf("%q became %q, then %q, %v", s, host, again, err)
		}
	})
}

func FuzzParseDestination(f *testing.F) {
	for _, seed := range []string{"*.a.test:1-2", "https://a.test/", "[2001:db8::/32]:*", "10.0.0.0/8:22", "*"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, s string) {
		d, err := parseDestination(s)
		if err != nil {
			return
		}
		if again, err := parseDestination(d.String()); again != d || !d.within([]Destination{d}) {
			t.Errorf("%q became %q, then %q, %v", s, d, again, err)
		}
	})
}

// Whatever a path rule permits stays under its prefix on a server that decodes
// and cleans as eagerly as any does.
func FuzzPathRule(f *testing.F) {
	for _, seed := range []string{"/ok/a", "/ok/%2e%2e/no", "/ok/..;/no", "/ok/a%2Fb", `/ok/..\no`, "/ok/%25"} {
		f.Add(seed)
	}
	rules, parameters := []Rule{{Paths: []string{"/ok/**"}}}, regexp.MustCompile(`;[^/]*`)
	f.Fuzz(func(t *testing.T, sent string) {
		if ok, _ := permits(rules, "GET", sent); !ok {
			return
		}
		seen := sent
		for range 3 {
			if decoded, err := url.PathUnescape(seen); err == nil {
				seen = decoded
			}
		}
		seen = path.Clean(parameters.ReplaceAllString(strings.ReplaceAll(seen, `\`, "/"), ""))
		if !strings.HasPrefix(seen+"/", "/ok/") {
			t.Errorf("%q is permitted, and a server sees %q", sent, seen)
		}
	})
}

func FuzzFiles(f *testing.F) {
	f.Add(testdata(f, "policy.hcl"), testdata(f, "job.hcl"))
	f.Fuzz(func(t *testing.T, policy, job string) {
		p, policyErr := Parse("policy.hcl", []byte(policy))
		spec, specErr := ParseSpec("job.hcl", []byte(job))
		errs := []error{policyErr, specErr}
		if p != nil {
			_, err := p.Decide(Request{Spec: spec, Namespace: "agents"})
			errs = append(errs, err)
		}
		for _, err := range errs {
			if err != nil && strings.ContainsAny(err.Error(), "\x00\x1b\r") {
				t.Errorf("a control character reached the message %q", err)
			}
		}
	})
}
