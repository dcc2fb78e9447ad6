package policy

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestExplainNamesEachOrigin(t *testing.T) {
	p := mustParse(t, credentialFor("model", "api.test", "KEY")+profileWith(`
		isolation   = ["qemu"]
		credentials = ["model"]
		exec        = false
		egress {
		  allow = ["@go", "a.test"]
		  deny  = ["b.test"]
		}
		defaults { disk = "2G" }
		max {
		  timeout = "1d"
		  pids    = 100
		}`))
	settings, err := p.Explain(Request{Namespace: "default", Env: map[string]string{"TOKEN": "hunter2"}, Spec: Spec{
		Image: "alpine", Credentials: []string{"model"},
		Egress: &EgressSpec{Allow: []string{"@go", "A.test"}}, Limits: &LimitsSpec{Timeout: "90m"},
	}})
	if err != nil {
		t.Fatal(err)
	}
	for _, want := range []Setting{
		{"isolation", "qemu", "profile"},
		{"limits.timeout", "1h30m", "job, at most 24h"},
		{"limits.disk", "2GiB", "profile default"},
		{"limits.pids", "100", "profile ceiling"},
		{"limits.output", "64MiB", "built-in default"},
		{"limits.cpu_time", "none", "built-in default"},
		{"egress.allow", "a.test", "job"},
		{"egress.allow", "sum.golang.org", "preset @go"},
		{"egress.rule", "storage.googleapis.com:443 GET|HEAD /proxy-golang-org-prod/**", "preset @go"},
		{"egress.allow", "api.test:443", "credential model"},
		{"egress.deny", "b.test", "profile"},
		{"env.KEY", "paddock-placeholder-model", "credential model"},
		{"exec", "false", "profile"},
		{"control", "true", "built-in default"},
	} {
		if !slices.Contains(settings, want) {
			t.Errorf("%q is missing from %q", want, settings)
		}
	}
	if strings.Contains(fmt.Sprint(settings), "hunter2") {
		t.Error("a variable's value is shown")
	}
}

func TestProbes(t *testing.T) {
	p := mustDecide(t, `credential "c" {
		  from_env = "K"
		  hosts    = ["api.test"]
		  paths    = ["/v1/**"]
		}`+"\n"+profileWith("credentials = [\"c\"]\negress { allow = [\"*.test:*\"] }"), alpine+`
		credentials = ["c"]
		egress {
		  allow = ["db.test:5432"]
		  rule {
		    host    = "web.test"
		    methods = ["GET"]
		    paths   = ["/", "/a/**"]
		  }
		}`, Request{})
	for text, want := range map[string]string{
		"HTTPS://Web.Test.":              "true \"GET /\" on web.test:443 is allowed by a rule of the job",
		" get  http://web.test/a/b?c#d ": "true \"GET /a/b\" on web.test:80",
		"POST https://web.test/a":        "false \"POST /a\" on web.test:443 matches no rule",
		"https://web.test/a/../b":        "false \"GET /a/../b\" on web.test:443 cannot be checked",
		"web.test:443":                   "it must carry HTTP",
		"db.test:5432":                   "true db.test:5432 is allowed",
		"postgres://db.test:5432/app":    "true db.test:5432 is allowed",
		"https://db.test":                "false db.test:443 is not in the allow list",
		"[2001:db8::1]:22":               "false [2001:db8::1]:22",
		"https://api.test/v1/x":          `it gets credential "c"`,
		"https://api.test/admin":         `false "GET /admin" on api.test:443 is outside credential`,

		"web.test":               "needs a port",
		"https://web.test:0":     "needs a port",
		"web.test/a":             "needs http://",
		"GET web.test:443":       "needs http://",
		"https://*.test":         "only letters",
		"https://a.test/%zz":     "not a valid URL",
		"https://a.test, b.test": "not one URL",
		"":                       "not one URL",
	} {
		testRequest, err := plan.ParseTestRequest(text)
		got := fmt.Sprint(err)
		if err == nil {
			v := p.Try(testRequest)
			got = fmt.Sprint(v.Allow, " ", v.Reason)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q: got %s", text, got)
		}
	}
}

func TestACaseThatWouldTestNothingIsRefused(t *testing.T) {
	for body, want := range map[string]string{
		`expect = "admitted"`:                           "exactly one of",
		"expect = \"admitted\"\njob = \"a\"\nconfig {}": "exactly one of",
		"config {}":                  `"expect" is required`,
		"config {}\nexpect = \"ok\"": "not a verdict",
		"config {}\nexpect = \"admitted\"\nbecause = \"x\"":      "only a refusal",
		"config {}\nexpect = \"Refused\"\ndeny = [\"a.test:1\"]": "a refused job has no",
		"config {}\nexpect = \"admitted\"\ndeny = [\"a.test\"]":  "cases.hcl:4:9: case.deny",
		"config {}\nexpect = \"admitted\"\nvars = { a = 1 }":     "only a job file",
		"config { imgae = \"a\" }\nexpect = \"refused\"":         `Did you mean "image"`,
	} {
		_, err := ParseCases("cases.hcl", []byte("case \"c\" {\n"+body+"\n}"))
		wantError(t, err, want)
	}
	_, err := ParseCases("cases.hcl", nil)
	wantError(t, err, "no case block")
}

func TestPoliciesAsPeopleWriteThem(t *testing.T) {
	const form = "egress { allow = [%q] }\nmax {\nmemory = %q\ntimeout = %q\n}"
	want := mustParse(t, profileWith(fmt.Sprintf(form, "pypi.org", "2GiB", "24h"))).Hash()
	for _, words := range [][]any{{"PyPI.ORG", "2G", "1d"}, {"pypi.org.", "2GB", "23h60m"}, {" pypi.org ", "2 gib", "86400s"}} {
		text := "\ufeff" + strings.ReplaceAll(profileWith(fmt.Sprintf(form, words...)), "\n", "\r\n")
		if mustParse(t, text).Hash() != want {
			t.Errorf("%q gives another policy", words)
		}
	}
}
