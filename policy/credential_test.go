package policy

import (
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const aliceKey = `approvers = { alice = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDtqJ7zOtqQtYqOo0CpvDXNlMhV3HeJDpjrASKGLWdop alice@example" }`

func credentialBlockWith(body string) string { return "credential \"c\" {\n" + body + "\n}\n" }

// planWith also checks that the credential reaches a supervisor as it was.
func planWith(t *testing.T, body string) plan.Plan {
	t.Helper()
	p := mustDecide(t, credentialBlockWith("from_env = \"K\"\n"+body), alpine+`credentials = ["c"]`, Request{Operator: true})
	var stored plan.Plan
	text, err := json.Marshal(p)
	if err != nil || json.Unmarshal(text, &stored) != nil || !reflect.DeepEqual(stored.Credentials, p.Credentials) {
		t.Fatalf("%+v came back from %s as %+v (%v)", p.Credentials, text, stored.Credentials, err)
	}
	return stored
}

func TestProviders(t *testing.T) {
	for _, c := range []struct{ body, host, env, want string }{
		{`provider = "anthropic"`, "api.anthropic.com", "ANTHROPIC_API_KEY", "x-api-key false k"},
		{`provider = "OpenAI"`, "api.openai.com", "OPENAI_API_KEY", "Authorization false Bearer k"},
		{`provider = "openrouter"`, "openrouter.ai", "OPENROUTER_API_KEY", "Authorization false Bearer k"},
		{`provider = "npm"`, "registry.npmjs.org", "NPM_TOKEN", "Authorization false Bearer k"},
		{`provider = "github"`, "api.github.com", "GITHUB_TOKEN", "Authorization false Bearer k"},
		{`provider = "github"`, "github.com", "GITHUB_TOKEN", " true x-access-token:k"},
		{"provider = \"anthropic\"\nhosts = [\"proxy.test\"]\nenv = \"KEY\"", "proxy.test", "KEY", "x-api-key false k"},
		{"hosts = [\"api.test\"]\nenv = \"KEY\"\ninject {\nhosts = [\"git.test\"]\nbasic = \"me:{secret}\"\n}", "git.test", "KEY", " true me:k"},
	} {
		p := planWith(t, c.body)
		i, _ := p.Credentials[0].InjectionFor(plan.Endpoint{Host: plan.Host(c.host), Port: 443})
		if got := fmt.Sprint(i.Header, " ", i.Basic, " ", i.Fill("k")); got != c.want || p.Env[c.env] != "paddock-placeholder-c" {
			t.Errorf("%s: %s gets %q, and the workload %v", c.body, c.host, got, p.Env)
		}
		if v := p.Egress.Connect(plan.Host(c.host), 443); !v.Allow || !v.Intercept {
			t.Errorf("%s: %+v", c.body, v)
		}
	}
}

func TestNPMProxyPermitsOnlyPackageReads(t *testing.T) {
	c := planWith(t, "provider = \"npm\"\nhosts = [\"a.test\"]").Credentials[0]
	for request, want := range map[string]bool{
		"GET /left-pad": true, "GET /left-pad/1.3.0": true, "GET /left-pad/-/left-pad-1.3.0.tgz": true, "GET /@acme%2fapp": true,
		"GET /@acme/app/-/app-1.0.0.tgz": true, "GET /@acme/app/-/@acme/app-1.0.0.tgz": true, "GET /-/package/@acme%2fapp/dist-tags": true,
		"GET /-/v1/search": true, "POST /-/npm/v1/security/advisories/bulk": true, "GET /groups/7/-/packages/npm/@acme%2fapp": true,

		"PUT /left-pad": false, "GET /-/npm/v1/tokens": false, "HEAD /-/npm/v1/tokens/": false, "GET /-/npm/v1/user": false, "GET /-/whoami": false,
		"GET /%2d/npm/v1/tokens": false, "GET /-%2fnpm%2fv1%2ftokens": false, "GET /-;x/npm/v1/tokens": false, "GET /-/org/acme/user": false,
		"GET /-/npm/v1/tokens/-/a.tgz": false, "GET /groups/7/-/packages/npm/-/npm/v1/tokens": false, "POST /-/npm/v1/tokens/-/npm/v1/security/x": false,
	} {
		method, path, _ := strings.Cut(request, " ")
		for _, prefix := range []string{"", "/npm", "/api/npm/all", "/@acme"} {
			if v := c.Request(plan.Endpoint{Host: "a.test", Port: 443}, method, prefix+path); v.Allow != want {
				t.Errorf("%s %s: %+v", method, prefix+path, v)
			}
		}
	}
}

func TestCredentialRequests(t *testing.T) {
	const (
		github    = "provider = \"github\"\n"
		npm       = "provider = \"npm\"\n"
		registry  = "registry.npmjs.org"
		narrow    = github + "repos = [\"acme/app.git\", \"tools/*\"]\npush_branches = [\"agent/**\"]"
		anthropic = "provider = \"anthropic\"\n"
		openai    = `provider = "openai"`
		bedrock   = "provider = \"bedrock\"\nhosts = [\"a.test\"]"
		own       = "hosts = [\"a.test\"]\nmethods = [\"get\"]\npaths = [\"/v1/**\"]"
	)
	for _, c := range []struct{ body, method, host, path, refusal string }{
		{own, "GET", "a.test", "/v1/x", ""},
		{own, "POST", "a.test", "/v1/x", "permits GET /v1/**"},
		{own, "GET", "a.test", "/v1/../admin", "dot segment"},

		{anthropic, "POST", "api.anthropic.com", "/v1/messages", ""},
		{anthropic, "GET", "api.anthropic.com", "/v1/models", ""},
		{anthropic, "POST", "api.anthropic.com", "/v1/messages/batches", "is outside"},
		{anthropic, "GET", "api.anthropic.com", "/v1/files", "widen methods and paths"},
		{anthropic + `hosts = ["a.test"]`, "POST", "a.test", "/v1/messages", ""},
		{anthropic + `hosts = ["a.test"]`, "GET", "a.test", "/v1/files", "is outside"},
		{anthropic + `hosts = ["a.test"]`, "GET", "a.test", "/v1/files/v1/models", "is outside"},
		{anthropic + `paths = ["/v1/files"]`, "GET", "api.anthropic.com", "/v1/files", ""},
		{anthropic + `methods = ["post"]`, "POST", "api.anthropic.com", "/v1/messages", ""},
		{anthropic + `methods = ["post"]`, "POST", "api.anthropic.com", "/v1/files", "is outside"},
		{anthropic + `methods = ["post"]`, "GET", "api.anthropic.com", "/v1/models", "is outside"},
		{openai, "POST", "api.openai.com", "/v1/responses/compact", ""},
		{openai, "POST", "api.openai.com", "/v1/responses/input_tokens", ""},
		{openai, "GET", "api.openai.com", "/v1/responses/resp_1", ""},
		{openai, "DELETE", "api.openai.com", "/v1/responses/resp_1", "is outside"},
		{openai, "GET", "api.openai.com", "/v1/responses/resp_1/input_items", "is outside"},
		{openai, "GET", "api.openai.com", "/v1/chat/completions", "is outside"},
		{openai, "DELETE", "api.openai.com", "/v1/models/ft:mine", "is outside"},
		{openai, "POST", "api.openai.com", "/v1/realtime/client_secrets", "is outside"},
		{`provider = "openrouter"`, "POST", "openrouter.ai", "/api/v1/keys", "is outside"},
		{`provider = "gemini"`, "POST", "generativelanguage.googleapis.com", "/v1beta/models/gemini-3:generateContent", ""},
		{`provider = "gemini"`, "POST", "generativelanguage.googleapis.com", "/v1beta/models/gemini-3:batchGenerateContent", "is outside"},
		{`provider = "gemini"`, "GET", "generativelanguage.googleapis.com", "/v1beta/files", "is outside"},
		{bedrock, "POST", "a.test", "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A1%3Ainference-profile%2Fm/converse", ""},
		{bedrock, "POST", "a.test", "/async-invoke", "is outside"},

		{github, "PUT", plan.GitHubAPI, "/repos/any/one/contents/x", ""},
		{github, "GET", plan.GitHubAPI, "/search/code", ""},
		{github, "POST", plan.GitHubAPI, "/user/keys", "is outside"},
		{github, "POST", plan.GitHubGit, "/any/one.git/git-receive-pack", ""},
		{github, "POST", plan.GitHubGit, "/any/one.git/info/lfs/objects/batch", ""},
		{github, "POST", plan.GitHubAPI, "/repos/any/one/pulls", ""},
		{github, "PUT", plan.GitHubAPI, "/repos/any/one/pulls/1/merge", ""},
		{github, "DELETE", plan.GitHubAPI, "/repos/any/one/issues/1/labels/c%23", ""},
		{github, "DELETE", plan.GitHubAPI, "/repos/any/one", "widen methods and paths"},
		{github, "PATCH", plan.GitHubAPI, "/repos/any/one", "is outside"},
		{github, "POST", plan.GitHubAPI, "/repos/any/one/keys", "is outside"},
		{github, "POST", plan.GitHubAPI, "/repos/any/one/releases", "is outside"},
		{github, "PUT", plan.GitHubAPI, "/repos/any/one/collaborators/eve", "is outside"},
		{github + `repos = ["any/one"]`, "DELETE", plan.GitHubAPI, "/repos/any/one", "is outside"},
		{github + `methods = ["DELETE"]`, "DELETE", plan.GitHubAPI, "/repos/any/one", "is outside"},
		{github + `paths = ["/repos/*/*/keys"]`, "POST", plan.GitHubAPI, "/repos/any/one/keys", ""},
		{github, "POST", plan.GitHubAPI, "/graphql", ""},
		{narrow, "POST", plan.GitHubAPI, "/graphql", "cannot narrow GraphQL"},
		{github + `paths = ["/**"]`, "POST", plan.GitHubAPI, "/graphql", "cannot narrow GraphQL"},
		{narrow + "\ngraphql = true", "POST", plan.GitHubAPI, "/graphql", ""},

		{npm, "GET", registry, "/left-pad", ""},
		{npm, "GET", registry, "/left-pad/-/left-pad-1.3.0.tgz", ""},
		{npm, "GET", registry, "/@acme%2fapp", ""},
		{npm, "GET", registry, "/@acme/app/-/app-1.0.0.tgz", ""},
		{npm, "GET", registry, "/-/package/@acme%2fapp/dist-tags", ""},
		{npm, "POST", registry, "/-/npm/v1/security/advisories/bulk", ""},
		{npm, "PUT", registry, "/left-pad", "widen methods and paths"},
		{npm, "DELETE", registry, "/left-pad/-rev/1", "is outside"},
		{npm, "GET", registry, "/-/npm/v1/tokens", "is outside"},
		{npm, "POST", registry, "/-/npm/v1/tokens", "is outside"},
		{npm + `paths = ["/**"]`, "PUT", registry, "/left-pad", ""},
		{npm, "GET", registry, "/-/whoami", "is outside"},

		{narrow, "POST", plan.GitHubGit, "/acme/app.git/git-receive-pack", ""},
		{narrow, "GET", plan.GitHubGit, "/tools/lint/info/refs", ""},
		{narrow, "GET", plan.GitHubAPI, "/repos/acme/app", ""},
		{narrow, "POST", plan.GitHubAPI, "/repos/acme/app/issues/1/comments", ""},
		{narrow, "POST", plan.GitHubAPI, "/repos/acme/app/pulls/1/reviews", ""},
		{narrow, "GET", plan.GitHubGit, "/acme/apple/info/refs", "matching acme/app, tools/*"},
		{narrow, "GET", plan.GitHubGit, "/repos/acme/app", "is outside"},
		{narrow, "POST", plan.GitHubGit, "/acme/app/git-receive-pack;x", "is outside"},
		{narrow, "GET", plan.GitHubAPI, "/repos/acme/app/..%2Fpayroll", "is outside"},
		{narrow, "GET", plan.GitHubAPI, "/repositories/42/contents", "is outside"},
		{narrow, "GET", plan.GitHubAPI, "/search/code", "is outside"},
		{narrow, "POST", plan.GitHubAPI, "/repos/acme/app/merges", "may not merge"},
		{narrow, "POST", plan.GitHubAPI, "/repos/acme/app/pulls/1%2Fmerge", "may not merge"},
		{narrow, "POST", plan.GitHubAPI, "/repos/acme/app/git/refs", "may not merge"},
	} {
		v := planWith(t, c.body).Credentials[0].Request(plan.Endpoint{Host: plan.Host(c.host), Port: 443}, c.method, c.path)
		if c.refusal != "" {
			wantVerdict(t, v, false, c.refusal)
		} else if !v.Allow {
			t.Errorf("%s: %+v", c.body, v)
		}
	}
}

func TestPushBranches(t *testing.T) {
	c := planWith(t, "provider = \"github\"\npush_branches = [\"agent/*\", \"refs/heads/docs\"]").Credentials[0]
	for ref, want := range map[string]bool{
		"refs/heads/agent/x": true, "refs/heads/docs": true,
		"refs/heads/main": false, "refs/heads/agent/x/y": false, "refs/heads/agent/..": false, "refs/tags/docs": false, "docs": false,
	} {
		if c.Push(ref).Allow != want {
			t.Errorf("%s: %+v", ref, c.Push(ref))
		}
	}
	if !c.ChecksPush("/a/b/git%2Dreceive-pack") || c.ChecksPush("/a/b/git-upload-pack") {
		t.Error("pushes, however spelt, and only they are checked")
	}
	none := planWith(t, "provider = \"github\"\npush_branches = []").Credentials[0]
	if !none.ChecksPush("/a/b/git-receive-pack") || none.Push("refs/heads/x").Allow {
		t.Error("an empty list permits a push")
	}
}

func TestApprovalMarksEverySpelling(t *testing.T) {
	c := planWith(t, "hosts = [\"a.test\"]\napproval {\nmethods = [\"POST\"]\npaths = [\"/repos/*/*/releases\"]\n"+aliceKey+"\n}").Credentials[0]
	for path, want := range map[string]bool{
		"/repos/a/b/releases": true, "/repos/a/b/releases/": true, "/repos/a/b/RELEASES": true, "/repos/a/b/%72eleases": true,
		"/repos/a/b/releases;x": true, "/repos/a%2Fb/releases": true, "/repos/a/b//releases": true, "/x/../repos/a/b/releases": true,
		"/repos/a/b/releases.": true, "/repos/a/b/issues": false, "/repos/a/b/releases/1": false,
	} {
		if _, got := c.ApprovalFor([]string{"GET", "post"}, path); got != want {
			t.Errorf("%s is marked: %t", path, got)
		}
	}
	if _, marked := c.ApprovalFor([]string{"GET"}, "/repos/a/b/releases"); marked {
		t.Error("another method is marked")
	}
}

func TestBadCredentialsSayWhy(t *testing.T) {
	const local, host = "from_env = \"K\"\n", "hosts = [\"a.test\"]\n"
	vault := func(body string) string { return host + "vault {\n" + body + "\n}" }
	for body, want := range map[string]string{
		local:                                                  "name at least one host",
		local + `provider = "gitlub"`:                          "choose from anthropic, bedrock",
		local + host + `provider = "github"`:                   "github fixes its hosts",
		local + "provider = \"npm\"\nquery = \"k\"":            "a provider says how",
		local + host + "query = \"k\"\naws_sigv4 = true":       "choose one of",
		local + host + `query = "k=v"`:                         "name alone",
		local + host + `basic = "me"`:                          "must contain {secret}",
		local + host + "inject {\n" + host + "}":               "already says how",
		local + "provider = \"github\"\nrepos = [\"app\"]":     "write OWNER/NAME",
		local + "provider = \"github\"\nrepos = [\"a/**\"]":    "write OWNER/NAME",
		local + `provider = "bedrock"`:                         "a host in each region",
		local + "provider = \"openai\"\nmethods = [\"PUT\"]":   "add paths",
		local + host + budget("team", "1h", 1):                 `write "job" or "namespace"`,
		local + host + budget("job", "0s", 1):                  "from 1s to",
		local + host + budget("job", "1h", 0):                  "leave the budget block out",
		local + host + "max_tokens = 0":                        "at least 1",
		local + host + "approval {\napprovers = {}\n}":         "name at least one",
		local + host + "approval {\napprovers = {a = \"\"}\n}": "public Ed25519 key",

		local + host + "approval {\ntimeout = \"2d\"\n" + aliceKey + "\n}": "from 1s to 24h",

		vault(`path = "secret/{namespace}-{job}"`):              "alone between slashes",
		vault(`path = "{namespace}/key"`):                       "after the mount",
		vault(`path = "secret/{task}"`):                         "only {namespace} and {job}",
		vault("path = \"a/b\"\ndynamic = \"yes\""):              `write "read" or "write"`,
		vault("path = \"a/b\"\ndata = { ttl = \"1h\" }"):        "only a write has data",
		vault("path = \"a/b\"\nfield = \"a\"\nfields = [\"\"]"): "not both",
	} {
		_, err := Parse("policy.hcl", []byte(credentialBlockWith(body)))
		wantError(t, err, want)
	}
}

func TestCredentialsManual(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile("../" + path)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	examples := regexp.MustCompile("(?s)```hcl\n(.*?)```").FindAllStringSubmatch(read("docs/credentials.md"), -1)
	for _, example := range examples {
		mustParse(t, example[1])
	}
	const config = "image = \"node:22\"\ncredentials = [\"anthropic\", \"github\"]\negress { allow = [\"@npm\"] }"
	if p := mustDecide(t, read("jobs/coding-policy.hcl"), config, Request{Namespace: "coding"}); len(p.Credentials) != 2 {
		t.Errorf("got %+v", p)
	}
}

func budget(scope, per string, tokens int) string {
	return fmt.Sprintf("budget {\nscope = %q\nper = %q\nmax_tokens = %d\n}", scope, per, tokens)
}
