package policy

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestForgeRequests(t *testing.T) {
	const (
		host       = "hosts = [\"a.test\"]\n"
		branches   = "push_branches = [\"agent/**\"]\n"
		enterprise = host + "provider = \"github-enterprise\"\n"
		gitlab     = host + "provider = \"gitlab\"\n"
		project    = "/api/v4/projects/acme%2Fteam%2Fapp"
	)
	// Each request is followed by a part of its refusal, if it has one.
	for body, requests := range map[string][]string{
		host + branches + `repos = ["acme/app.git", "/scm/tools/*", "~ann/*"]`: {
			"GET /acme/app/info/refs", "POST /acme/app.git/git-receive-pack", "POST /scm/tools/lint.git/git-upload-pack", "GET /~ann/x/info/refs",
			"POST /acme/app.git/info/lfs/objects/batch", "PUT /acme/app.git/info/lfs/objects/ab12/7",
			"GET /acme/payroll/info/refs matching acme/app", "GET /scm/tools/a/b/info/refs matching", "GET /scm/tools/a%2Fb/info/refs matching",
			"POST /acme/app/git-receive-pack/ only for git", "POST /acme/app/git-receive-pack;x only for git", "POST /acme/app/GIT-RECEIVE-PACK only for git",
			"PUT /acme/app.git/refs/heads/main only for git", "PUT /acme/app.git/info/refs only for git", "GET /acme/app/../payroll/info/refs dot segment",
			"POST /api/v1/repos/acme/app/pulls/1/merge only for git",
		},
		host + branches: {
			"POST /app.git/git-receive-pack", "GET /any/one/info/refs", "GET / only for git",
			"POST /api/v1/repos/acme/app/contents/git-upload-pack matching *", "POST /api/v1/repos/a/b/contents/x.git/info/lfs/objects/batch matching *",
		},
		enterprise: {
			"POST /api/graphql", "PUT /api/v3/repos/a/b/contents/x", "GET /api/v3/search/code", "GET /api/v3/meta", "POST /a/b.git/git-receive-pack",
			"DELETE /api/v3/repos/a/b widen", "POST /api/v3/repos/a/b/keys/repos/a/b/pulls widen", "POST /graphql is outside", "GET /settings is outside",
			"GET /api/v3/repos/a/b/actions/runs", "GET /api/v3/repos/a/b/contents/hooks/x", "GET /api/v3/repos/a/hooks", "GET /hooks/hooks.git/info/refs",
			"GET /api/v3/repos/a/b/hooks widen", "GET /api/v3/repos/a/b/hooks/ widen", "GET /api/v3/repos/a/b/%68ooks/1/config widen",
			"GET /api/v3/orgs/a/actions/variables widen", "GET /api/v3/repos/a/b/actions/organization-variables widen",
			"GET /api/v3/repos/a/b/environments/eu%2Flive/variables/A widen", "GET /api/v3/repos/a/b/secret-scanning/alerts widen",
		},
		enterprise + `paths = ["/**"]`: {"GET /api/v3/repos/a/b/hooks"},
		enterprise + branches + `repos = ["acme/app"]`: {
			"GET /acme/app/info/refs", "POST /api/v3/repos/acme/app/pulls", "GET /api/v3/repos/acme/app/labels/c%23",
			"GET /acme/payroll/info/refs matching", "GET /repos/acme/app matching", "GET /api/v3/repositories/4 an ID", "POST /api/graphql cannot narrow GraphQL",
			"PUT /api/v3/repos/acme/app/pulls/1/merge may not merge", "PATCH /api/v3/repos/acme/app/git/refs/heads/main may not merge",
		},
		gitlab: {
			"POST /a/b/c/d.git/git-receive-pack", "PUT /api/v4/projects/7/merge_requests/1/merge", "POST " + project + "/repository/commits", "GET /api/v4/projects",
			"GET " + project + "/variables widen", "GET " + project + "/variables/issues widen", "GET /api/v4/groups/7/variables widen", "DELETE " + project + " widen",
			"POST /api/v4/user/keys is outside", "POST /api/graphql is outside", "GET /a/b/-/raw/main/x is outside",
		},
		gitlab + branches: {
			"POST /api/v4/projects/7/merge_requests", "POST /api/v4/projects/7%2Frepository%2Ffiles/issues may not merge",
			"POST /gitlab/api/v4/projects/7/repository/files/git-upload-pack is outside", "POST /%61pi/v4/projects/7/repository/files/git-upload-pack is outside",
		},
		gitlab + branches + `repos = ["acme/team/**", "tools/*"]`: {
			"GET /acme/team/deep/app.git/info/refs", "PUT /tools/lint.git/gitlab-lfs/objects/ab12/7", "GET /api/v4/user", "GET " + project,
			"GET " + project + "/repository/files/src%2FC%23.md/raw", "POST " + project + "/merge_requests", "PUT " + project + "/merge_requests/1",
			"POST " + project + "/merge_requests/1/notes", "POST /api/v4/projects/tools%2flint/issues",

			"GET /tools/sub/lint.git/info/refs matching", "GET /api/v4/projects/tools%2Fsub%2Flint matching", "GET /api/v4/projects/acme%2Fpayroll matching",
			"GET /api/v4/projects/7 an ID", "GET /api/v4/projects matching", "GET /api/v4/search matching", "GET /api/v4/projects/tools%2Fa%252Fb matching",
			"PUT " + project + "/merge_requests/1/merge may not merge", "PUT " + project + "/merge_requests/1%2Fmerge may not merge",
			"PUT " + project + "/merge_requests/1/rebase may not merge", "POST " + project + "/repository/commits may not merge",
			"POST " + project + "/repository/files/issues may not merge", "DELETE " + project + "/repository/branches/main may not merge",
		},
		gitlab + branches + `paths = ["/**"]`:                 {"GET " + project + "/variables", "POST " + project + "/repository/branches may not merge", "POST /api/graphql is outside"},
		gitlab + `paths = ["/api/v4/projects/*/releases/**"]`: {"POST " + project + "/releases", "POST " + project + "/issues widen"},
	} {
		c := planWith(t, body).Credentials[0]
		for _, request := range requests {
			words := strings.SplitN(request, " ", 3)
			v := c.Request(plan.Endpoint{Host: "a.test", Port: 443}, words[0], words[1])
			if v.Allow != (len(words) == 2) || !v.Allow && !strings.Contains(v.Reason+v.Fix, words[2]) {
				t.Errorf("%s\n%s: %+v", body, request, v)
			}
		}
	}
}

func TestGitLabApprovalsMatchNestedProjects(t *testing.T) {
	c := planWith(t, "provider = \"gitlab\"\napproval {\npaths = [\"/api/v4/projects/*/issues\"]\n"+aliceKey+"\n}").Credentials[0]
	for path, want := range map[string]bool{"/api/v4/projects/a%2Fb%2Fc/issues": true, "/api/v4/projects/a%2Fb/labels": false} {
		if _, marked := c.ApprovalFor([]string{"POST"}, path); marked != want {
			t.Errorf("%s: marked is %t", path, marked)
		}
	}
}

func TestForgeSettingsThatCannotHoldAreRefused(t *testing.T) {
	const host, repos = "hosts = [\"a.test\"]\n", "repos = [\"a/b\"]\n"
	for body, want := range map[string]string{
		repos + `provider = "npm"`:                           "not a git host",
		repos + host + `paths = ["/api/**"]`:                 "only git's own requests",
		host + `repos = ["acme/**"]`:                         "a * for each level",
		host + `repos = ["a/../b"]`:                          "not a repository",
		host + `repos = ["git@a.test:a/b"]`:                  "not a repository",
		host + "graphql = true":                              "only GitHub's GraphQL",
		"provider = \"gitlab\"\ngraphql = true":              "only GitHub's GraphQL",
		"provider = \"gitlab\"\nrepos = [\"acme\"]":          "GROUP/**",
		"provider = \"gitlab\"\ninject {\n" + host + "}":     "a credential of its own",
		`provider = "github-enterprise"`:                     "name your server",
		host + `provider = "github"`:                         `"github-enterprise"`,
		"provider = \"github\"\nrepos = [\"acme/team/app\"]": "OWNER/NAME",
	} {
		_, err := Parse("policy.hcl", []byte(credentialBlockWith("from_env = \"K\"\n"+body)))
		wantError(t, err, want)
	}
}
