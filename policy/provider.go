package policy

import (
	"slices"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A provider is a ready-made definition of a credential, except for its source.
type provider struct {
	inject []injectBlock
	env    string
	// inference is set for a model's API. It is all that the credential permits, unless it has paths.
	inference []plan.Rule
	// usual is the same for any other API.
	usual []plan.Rule
	// forge is set for a git host whose API is known.
	forge *plan.ForgeKind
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
		usual:  gitHubRequests("", "/graphql"),
		forge:  new(plan.GitHub),
	},
	"github-enterprise": {
		inject: []injectBlock{{Basic: "x-access-token:" + plan.SecretMark}},
		env:    "GH_ENTERPRISE_TOKEN",
		usual:  gitHubRequests(plan.EnterpriseAPI, plan.EnterpriseGraphQL),
		forge:  new(plan.GitHubEnterprise),
	},
	"gitlab": {
		inject: []injectBlock{{Hosts: []string{"gitlab.com"}, Basic: "oauth2:" + plan.SecretMark}},
		env:    "GITLAB_TOKEN",
		usual:  gitLabRequests(),
		forge:  new(plan.GitLab),
	},
	"npm": {
		inject: []injectBlock{{Hosts: []string{"registry.npmjs.org"}}},
		env:    "NPM_TOKEN",
		usual:  npmRequests,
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
		if b.Hosts != nil && p.forge == nil { // a proxy may serve the registry under any prefix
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
