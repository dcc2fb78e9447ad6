package policy

import (
	"cmp"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

type oauthBlock struct {
	Grant      string            `hcl:"grant,optional"`
	TokenURL   string            `hcl:"token_url"`
	RevokeURL  string            `hcl:"revoke_url,optional"`
	ClientID   string            `hcl:"client_id"`
	ClientAuth string            `hcl:"client_auth,optional"`
	Scopes     []string          `hcl:"scopes,optional"`
	Params     map[string]string `hcl:"params,optional"`
}

// ownParams are the parameters of a token request that other settings, or the secret, give.
var ownParams = []string{"grant_type", "scope", "client_id", "client_secret", "refresh_token"}

// parseExchange reads the blocks that have the secret exchanged for tokens. The rest of c is known by now.
func (b credentialBlock) parseExchange(at location, c *plan.Credential) {
	switch {
	case b.OAuth != nil && b.GitHubApp != nil:
		at.reportf("choose one of oauth and github_app")
	case b.OAuth != nil:
		c.OAuth = b.OAuth.parse(at.field("oauth"))
	case b.GitHubApp != nil:
		c.GitHubApp = b.GitHubApp.parse(at, *c)
	}
	switch {
	case c.IsExchanged() && c.SignsForAWS():
		at.reportf("an exchanged token cannot sign for AWS: remove aws_sigv4, or the exchange")
	case c.IsExchanged() && !c.HasSource():
		at.reportf("there is no secret to exchange: add a vault block or from_file")
	case !c.RefreshesToken():
	case c.FromEnv != "":
		at.field("from_env").reportf("the issuer may replace a refresh token, and a variable cannot take the new one: use a vault block or from_file")
	case c.Vault != nil && (c.Vault.Dynamic != "" || c.Vault.Fields != nil):
		at.field("vault").reportf("a refresh token is kept in a KV secret with the fields refresh_token and client_secret: give only its path")
	case c.Vault != nil:
		c.Vault.Updated = true
	}
}

func (b oauthBlock) parse(at location) *plan.OAuth {
	o := &plan.OAuth{
		Grant: cmp.Or(keyword(b.Grant), plan.GrantClientCredentials), TokenURL: parseIssuerURL(at.field("token_url"), b.TokenURL),
		ClientID: strings.TrimSpace(b.ClientID), SecretInBody: keyword(b.ClientAuth) == "body", Params: b.Params,
	}
	if o.Grant != plan.GrantClientCredentials && o.Grant != plan.GrantRefreshToken {
		at.field("grant").reportf("write %q or %q", plan.GrantClientCredentials, plan.GrantRefreshToken)
	}
	if o.ClientID == "" {
		at.field("client_id").reportf("it is empty: give the ID that the issuer knows the client by")
	}
	if !slices.Contains([]string{"", "basic", "body"}, keyword(b.ClientAuth)) {
		at.field("client_auth").reportf(`write "basic" or "body"`)
	}
	if b.RevokeURL != "" {
		o.RevokeURL = parseIssuerURL(at.field("revoke_url"), b.RevokeURL)
		if o.Grant == plan.GrantRefreshToken {
			at.field("revoke_url").reportf("tasks share a refresh token's access token, and to revoke that may revoke the refresh token too: remove it")
		}
	}
	for at, scope := range each(at.field("scopes"), b.Scopes) {
		if strings.TrimSpace(scope) == "" {
			at.reportf("a scope cannot be empty")
		}
		o.Scopes = append(o.Scopes, strings.Fields(scope)...)
	}
	for _, name := range names(b.Params) {
		if slices.Contains(ownParams, name) {
			at.field("params").reportf("%s comes from the block's other settings, or from the secret: remove it", name)
		}
	}
	return o
}

// parseIssuerURL does not quote a URL that it refuses, which may hold a password.
func parseIssuerURL(at location, text string) string {
	u, err := url.Parse(strings.TrimSpace(text))
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.User != nil || u.Fragment != "" {
		at.reportf(`the secret is sent there, so write an https URL with no user and no fragment, such as "https://login.example.com/oauth/token"`)
		return ""
	}
	return u.String()
}

type gitHubAppBlock struct {
	ID          string            `hcl:"id"`
	Permissions map[string]string `hcl:"permissions,optional"`
}

// maxAppRepos is how many repositories GitHub lets a token name.
const maxAppRepos = 500

// parse takes the location of the credential.
func (b gitHubAppBlock) parse(at location, c plan.Credential) *plan.GitHubApp {
	block := at.field("github_app")
	api, repos := gitHubAPIOf(c)
	app := &plan.GitHubApp{API: api, ID: strings.TrimSpace(b.ID), Permissions: b.Permissions}
	switch {
	case api == "":
		block.reportf(`it needs provider = "github", or "github-enterprise" with one host`)
		return app
	case len(repos) == 0 || len(repos) > maxAppRepos:
		block.reportf(`its tokens are narrowed to repos: name from 1 to %d there, or write "OWNER/*" for all that the app is installed on`, maxAppRepos)
	case !syntax.Name.MatchString(app.ID):
		block.field("id").reportf("%s is not an app's client ID or its number", message.Quote(b.ID))
	}
	for at, repo := range each(at.field("repos"), repos) {
		owner, name, _ := strings.Cut(repo, "/")
		app.Owner = cmp.Or(app.Owner, owner)
		switch {
		case strings.Contains(owner, "*") || name != "*" && strings.Contains(name, "*"):
			at.reportf(`GitHub cannot narrow a token to the pattern %s: name each repository, or write "OWNER/*"`, message.Quote(repo))
		case !strings.EqualFold(owner, app.Owner):
			at.reportf("a token is for one owner's repositories, and this one is for those of %s", app.Owner)
		}
		app.Repos = append(app.Repos, name)
	}
	if slices.Contains(app.Repos, "*") {
		app.Repos = nil
	}
	if b.Permissions != nil && len(b.Permissions) == 0 {
		block.field("permissions").reportf("GitHub takes none to mean all: name some, or leave it out")
	}
	for _, name := range names(b.Permissions) {
		if !slices.Contains([]string{"read", "write", "admin"}, b.Permissions[name]) || strings.ContainsFunc(name, unicode.IsUpper) {
			block.field("permissions").reportf(`%s needs GitHub's name for it and "read", "write" or "admin", as in { pull_requests = "write" }`, message.Quote(name))
		}
	}
	return app
}

// gitHubAPIOf returns the URL of the API and the repositories of a credential that is for GitHub.
func gitHubAPIOf(c plan.Credential) (api string, repos []string) {
	hosts := c.Endpoints()
	switch {
	case !c.Forge.IsGitHub() || len(hosts) == 0:
		return "", nil
	case c.Forge.Kind == plan.GitHub:
		return "https://" + plan.GitHubAPI, c.Forge.Repos
	case len(c.Hosts()) > 1:
		return "", nil
	}
	return "https://" + strings.TrimSuffix(hosts[0].String(), ":443") + plan.EnterpriseAPI, c.Forge.Repos
}
