package policy

import (
	"reflect"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestGitHubAppIsNarrowedToRepos(t *testing.T) {
	for body, want := range map[string]plan.GitHubApp{
		"provider = \"github\"\nrepos = [\"acme/app.git\", \"Acme/lib\"]":                     {API: "https://api.github.com", Repos: []string{"app", "lib"}},
		"provider = \"github-enterprise\"\nhosts = [\"git.test:8443\"]\nrepos = [\"acme/*\"]": {API: "https://git.test:8443/api/v3"},
	} {
		want.ID, want.Owner = "12", "acme"
		if got := planWith(t, body+"\ngithub_app { id = 12 }").Credentials[0].GitHubApp; !reflect.DeepEqual(*got, want) {
			t.Errorf("%s gives %+v", body, got)
		}
	}
}

func TestMistakesInExchangesCertificatesAndFallbacks(t *testing.T) {
	const (
		api     = "from_env = \"K\"\nhosts = [\"a.test\"]\n"
		oauth   = "oauth {\nclient_id = \"a\"\ntoken_url = \"https://a.test/token\"\n"
		app     = "from_env = \"K\"\nprovider = \"github\"\ngithub_app { id = 1 }\n"
		mutual  = "protocol = \"tls\"\nhosts = [\"a.test\"]\ncertificate {\npki = \"pki\"\n"
		model   = "from_env = \"K\"\nprovider = \"openai\"\n"
		another = "}\ncredential \"d\" {\n"
	)
	for body, want := range map[string]string{
		api + "oauth {\nclient_id = \"a\"\ntoken_url = \"http://a.test\"\n}":                 "https URL",
		api + oauth + "grant = \"refresh_token\"\n}":                                         "a variable cannot take the new one",
		api + oauth + "grant = \"password\"\n}":                                              "client_credentials",
		api + oauth + "params = { client_secret = \"x\" }\n}":                                "remove it",
		api + oauth + "grant = \"refresh_token\"\nrevoke_url = \"https://a.test/revoke\"\n}": "may revoke the refresh token",
		api + "github_app { id = 1 }":                                                        `provider = "github"`,
		app:                                                                                  "narrowed to repos",
		app + `repos = ["acme/app-*"]`:                                                       "cannot narrow",
		app + `repos = ["acme/app", "other/app"]`:                                            "one owner",

		mutual + "}": "name nobody",
		mutual + "spiffe_id = \"spiffe://a.test/{job}\"\n}":             "any other namespace",
		mutual + "spiffe_id = \"spiffe://a.test/{namespace}-{job}\"\n}": "alone",
		mutual + "spiffe_id = \"spiffe://a.test/../{namespace}\"\n}":    "each part",
		mutual + "spiffe_id = \"spiffe://{namespace}/a\"\n}":            "trust domain",
		mutual + "common_name = \"*.a.test\"\n}":                        "each part",
		mutual + "common_name = \"a\"\nttl = \"24h\"\n}":                "to 1h",
		mutual + "common_name = \"a\"\n}\nfrom_env = \"K\"":             "or else one of",

		model + `fallback { credential = "none" }`:                                                                "no credential block",
		model + `fallback { credential = "c" }`:                                                                   "a fallback of its own",
		model + "fallback { credential = \"d\" }\n" + another + api:                                               "for models",
		model + "fallback { credential = \"d\" }\n" + another + model + `hosts = ["*.a.test"]`:                    "only wildcards",
		model + "fallback {\ncredential = \"d\"\nmodels = { a = \"b\\\", \\\"n\\\": 9\" }\n}\n" + another + model: "two models' names",
		model + "fallback {\ncredential = \"d\"\nbase_path = \"/../\"\n}\n" + another + model:                     "not a path",
	} {
		if _, err := Parse("policy.hcl", []byte(credentialBlockWith(body))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s\ngives %v, want %q", body, err, want)
		}
	}
}

func TestAFallbackGivesTheWorkloadNothing(t *testing.T) {
	const text = `
		credential "first" {
		  provider = "anthropic"
		  from_env = "A"
		  fallback { credential = "second" }
		}
		credential "second" {
		  provider = "openrouter"
		  from_env = "B"
		}
		profile "p" {
		  namespaces  = ["*"]
		  images      = ["*"]
		  credentials = ["first", "second"]
		}`
	p := mustDecide(t, text, alpine+`credentials = ["first"]`, Request{Namespace: "default"})
	to, access := plan.Endpoint{Host: "openrouter.ai", Port: 443}, plan.Access{Plan: p}
	_, bound := p.CredentialFor(to.Host, to.Port)
	opened := plan.Network{Allow: p.Credentials[1].Hosts()}
	if bound || p.Env["OPENROUTER_API_KEY"] != "" || !access.Connect(to).Intercept || access.WithoutFallbacks().Connect(to).Allow || access.CheckNetwork(opened) == nil {
		t.Errorf("the plan is %+v", p)
	}
	if again := RequestFor(p).Spec.Credentials; !reflect.DeepEqual(again, []string{"first"}) {
		t.Errorf("a fork would ask for %v", again)
	}

	for edit, allowed := range map[[2]string]bool{
		{`["*"]`, `["*", "**"]`}: true, {`, "second"]`, `]`}: false, {`fallback { credential = "second" }`, ``}: false, {`"B"`, `"C"`}: false,
	} {
		changed, err := Parse("policy.hcl", []byte(strings.Replace(text, edit[0], edit[1], 1)))
		if err != nil {
			t.Fatal(err)
		}
		access.Permission = new(changed.Permission("default", "job", p))
		if v := access.Fallback(p.Credentials[0]); v.Allow != allowed {
			t.Errorf("after the edit %q: %+v", edit, v)
		}
	}
}
