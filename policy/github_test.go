package policy

import "testing"

func TestGitHubNamesWithEscapes(t *testing.T) {
	const rules = `provider = "github"
		repos = ["acme/app", "tools/*-public"]
		push_branches = ["agent/**"]`
	plan := planWith(t, rules)
	plan.Egress.Rules = []Rule{{Host: only(GitHubAPI).orHTTPS(), Paths: []string{"/repos/**"}}}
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
		v := plan.Credentials[0].Request(Endpoint{GitHubAPI, 443}, c.method, c.path)
		if c.refusal != "" {
			wantVerdict(t, v, false, c.refusal)
		} else if byJob := plan.Egress.Request(GitHubAPI, 443, c.method, c.path); !v.Allow || !byJob.Allow {
			t.Errorf("%s: the credential says %+v, and the job's rule %+v", c.path, v, byJob)
		}
	}
	wantVerdict(t, plan.Credentials[0].Request(Endpoint{githubGit, 443}, "GET", "/acme/app.git/info/lfs/a%23b"), false, "? or #")
}

func TestGitHubApprovalsSeeThroughEscapes(t *testing.T) {
	c := Credential{GitHub: new(GitHub), Approvals: []Approval{{Requests: Rule{Paths: []string{"/repos/*/*/releases"}}}}}
	for path, want := range map[string]bool{
		"/repos/acme/app/releases%23x":   true,
		"/repos/acme/app/releases%253Fx": true,
		"/repos/acme/app/%2572eleases":   true,
		"/repos/acme/app/labels/c%23":    false,
	} {
		if _, marked := c.ApprovalFor([]string{"POST"}, path); marked != want {
			t.Errorf("%s: marked is %t", path, marked)
		}
	}
}
