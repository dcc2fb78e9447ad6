package policy

import (
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestGitHubNamesWithEscapes(t *testing.T) {
	const rules = `provider = "github"
		repos = ["acme/app", "tools/*-public"]
		push_branches = ["agent/**"]`
	p := planWith(t, rules)
	p.Egress.Rules = []plan.Rule{{Host: plan.DestinationOf(plan.GitHubAPI).WithDefaultHTTPSPort(), Paths: []string{"/repos/**"}}}
	for _, c := range []struct{ method, path, refusal string }{
		{"GET", "/repos/acme/app/labels/c%23", ""},
		{"GET", "/repos/acme/app/labels/%23urgent", ""},
		{"GET", "/repos/acme/app/labels/why%3F", ""},
		{"GET", "/repos/acme/app/labels/good%20first%20issue", ""},
		{"GET", "/repos/acme/app/labels/100%25", ""},
		{"GET", "/repos/acme/app/branches/fix%2F%2312", ""},
		{"GET", "/repos/acme/app/compare/main...fix%2312", ""},
		{"GET", "/repos/acme/app/contents/C%23/a%2520b%3f.md", ""},
		{"POST", "/repos/acme/app/issues/1/labels/f%23", ""},
		{"GET", "/repos/tools/lint-public/labels/c%23", ""},

		{"GET", "/repos/acme/payroll/labels/c%23", "matching acme/app"},
		{"GET", "/repos/acme/app%23/labels", "matching acme/app"},
		{"GET", "/repos/tools/secret%23-public/labels", "matching acme/app"},
		{"GET", "/repos/tools/secret%3F-public/labels", "matching acme/app"},
		{"GET", "/repos/tools/secret%2523-public/labels", "matching acme/app"},
		{"GET", "/repos/tools/secret%252Fx-public/labels", "matching acme/app"},
		{"GET", "/repos/acme/%2561pp/labels", "matching acme/app"},
		{"GET", "/repos/acme/app/..%23", "dot segment"},
		{"GET", "/repos/acme/app/x%23/../../payroll", "dot segment"},
		{"GET", "/repos/acme/app/%252e%252e/payroll", "dot segment"},
		{"GET", "/repos/acme/app/%25252e%25252e/payroll", "escaped twice"},
		{"GET", "/repos/acme/app/%25%32%65%25%32%65/payroll", "escaped twice"},
		{"GET", "/repos/acme/app/..%255cpayroll", "backslash"},
		{"GET", "/repos/acme/app/x%2500", "control character"},
		{"GET", "/repos/acme/app/x#y", "? or #"},
		{"POST", "/repos/acme/app/pulls/1%252Fmerge", "may not merge"},
		{"POST", "/repos/acme/app/merges%23/issues/1", "may not merge"},
		{"GET", "/repositories/42/labels", "an ID could stand for any"},
	} {
		v := p.Credentials[0].Request(plan.Endpoint{Host: plan.GitHubAPI, Port: 443}, c.method, c.path)
		if c.refusal != "" {
			wantVerdict(t, v, false, c.refusal)
		} else if byJob := p.Egress.Request(plan.GitHubAPI, 443, c.method, c.path); !v.Allow || !byJob.Allow {
			t.Errorf("%s: the credential says %+v, and the job's rule %+v", c.path, v, byJob)
		}
	}
	wantVerdict(t, p.Credentials[0].Request(plan.Endpoint{Host: plan.GitHubGit, Port: 443}, "GET", "/acme/app.git/info/lfs/a%23b"), false, "? or #")
}
