package policy

import (
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A provider is a ready-made definition of a credential, except for its source.
type provider struct {
	inject []injectBlock
	env    string
	// inference is set for a model's API. It is all that the credential permits, unless it has paths.
	inference []plan.Rule
	// usual is the same for any other API.
	usual  []plan.Rule
	github bool
}

var providers = map[string]provider{
	"anthropic": {
		inject:    []injectBlock{{Hosts: []string{"api.anthropic.com"}, Header: "x-api-key", Format: plan.SecretMark}},
		env:       "ANTHROPIC_API_KEY",
		inference: anthropicInference,
	},
	"openai": {
		inject:    []injectBlock{{Hosts: []string{"api.openai.com"}}},
		env:       "OPENAI_API_KEY",
		inference: openAIInference,
	},
	"openrouter": {
		inject:    []injectBlock{{Hosts: []string{"openrouter.ai"}}},
		env:       "OPENROUTER_API_KEY",
		inference: openRouterInference,
	},
	"gemini": {
		inject:    []injectBlock{{Hosts: []string{"generativelanguage.googleapis.com"}, Header: "x-goog-api-key", Format: plan.SecretMark}},
		env:       "GEMINI_API_KEY",
		inference: geminiInference,
	},
	// Bedrock has a host in each region, so the credential must name its own.
	"bedrock": {
		inject:    []injectBlock{{AWS: true}},
		inference: bedrockInference,
	},
	"bedrock-api-key": {
		inject:    []injectBlock{{}},
		env:       "AWS_BEARER_TOKEN_BEDROCK",
		inference: bedrockInference,
	},
	"github": {
		inject: []injectBlock{{Hosts: []string{plan.GitHubGit}, Basic: "x-access-token:" + plan.SecretMark}, {Hosts: []string{plan.GitHubAPI}}},
		env:    "GITHUB_TOKEN",
		usual:  gitHubRequests,
		github: true,
	},
	"npm": {
		inject: []injectBlock{{Hosts: []string{"registry.npmjs.org"}}},
		env:    "NPM_TOKEN",
		usual:  npmRequests,
	},
}

// gitHubRequests are git, pull requests, issues and reads, of which [plan.Forge] may permit fewer.
var gitHubRequests = []plan.Rule{
	{Methods: []string{"GET", "HEAD"}},
	{Methods: []string{"POST"}, Paths: []string{"/*/*/git-upload-pack", "/*/*/git-receive-pack", "/*/*.git/info/lfs/**", "/graphql"}},
	{
		Methods: []string{"POST", "PUT", "PATCH", "DELETE"},
		Paths:   []string{"/repos/*/*/pulls/**", "/repos/*/*/issues/**", "/repos/*/*/git/**", "/repos/*/*/contents/**", "/repos/*/*/merges"},
	},
}

// npmRequests read packages and their advisories. The segment "-" is no package's name: it begins the
// registry's own routes, such as the account's tokens, so each path that has it must be listed.
var npmRequests = []plan.Rule{
	{Methods: []string{"GET", "HEAD"}, Paths: []string{"/*", "/*/*", "/@*/*/*"}, Except: []string{"/**/-/**"}},
	{
		Methods: []string{"GET", "HEAD"},
		Paths: []string{
			"/*/-/*.tgz", "/@*/*/-/**/*.tgz", "/-/v1/search", "/-/package/**/dist-tags", "/-/npm/v1/keys", "/-/npm/v1/attestations/**",
			"/-/packages/npm/**", // where GitLab serves a group's registry
		},
		Except: []string{"/**/-/**/-/**"},
	},
	{Methods: []string{"POST"}, Paths: []string{"/-/npm/v1/security/**"}, Except: []string{"/**/-/**/-/**"}},
}

// usualRequests returns what a credential permits of a provider that is not a model's, if it has no paths.
func (b credentialBlock) usualRequests(at location, p provider, methods []string) (rules []plan.Rule) {
	for _, rule := range p.usual {
		rule.Methods = slices.DeleteFunc(slices.Clone(rule.Methods), func(m string) bool { return methods != nil && !slices.Contains(methods, m) })
		if b.Hosts != nil { // a proxy may serve the registry under any prefix
			rule.Paths = slices.Clone(rule.Paths)
			for i, path := range rule.Paths {
				rule.Paths[i] = "/**" + path
			}
		}
		if len(rule.Methods) > 0 {
			rules = append(rules, rule)
		}
	}
	if rules == nil {
		at.field("methods").reportf("the provider's usual requests have none of these methods: add paths to say which are meant")
	}
	return rules
}

// lookUpProvider returns the zero provider for no name.
func lookUpProvider(at location, name string) provider {
	p, ok := providers[keyword(name)]
	if !ok && name != "" {
		at.reportf("%s is not a provider: choose from %s, or leave it out and name hosts", message.Quote(name), message.List(names(providers)))
	}
	return p
}

func (b credentialBlock) parseForge(at location, p provider) *plan.Forge {
	if !p.github {
		if b.Repos != nil || b.PushBranches != nil || b.GraphQL {
			at.reportf(`repos, push_branches and graphql need provider = "github"`)
		}
		return nil
	}
	// GraphQL gets around whatever goes by a request's path, so with any of that it must be asked for.
	narrowed := b.Repos != nil || b.PushBranches != nil || b.Paths != nil || b.Approvals != nil
	g := &plan.Forge{GraphQL: b.GraphQL || !narrowed, AnyMutation: b.GraphQL && b.Paths != nil}
	if b.Repos != nil && len(b.Repos) == 0 {
		at.field("repos").reportf("the list is empty: name some repositories, or leave it out to permit all")
	}
	for at, repo := range each(at.field("repos"), b.Repos) {
		repo = strings.TrimSuffix(strings.TrimSpace(repo), ".git")
		owner, name, _ := strings.Cut(strings.ReplaceAll(repo, "*", "x"), "/")
		// A name, unlike an owner, may start with a dot.
		if !syntax.Name.MatchString(owner) || !syntax.Name.MatchString(strings.TrimLeft(name, "._-")) || strings.Contains(repo, "**") {
			at.reportf(`%s is not a repository: write OWNER/NAME, such as "acme/app" or "acme/*"`, message.Quote(repo))
		}
		g.Repos = append(g.Repos, repo)
	}
	if b.PushBranches != nil {
		g.PushBranches = []string{}
	}
	for at, branch := range each(at.field("push_branches"), b.PushBranches) {
		branch = strings.TrimPrefix(strings.TrimSpace(branch), "refs/heads/")
		if branch == "" || strings.HasPrefix(branch, "refs/") {
			at.reportf(`%s is not a branch: write a name or a pattern, such as "agent/**"`, message.Quote(branch))
		}
		at.report(glob.Check(branch))
		g.PushBranches = append(g.PushBranches, branch)
	}
	return g
}
