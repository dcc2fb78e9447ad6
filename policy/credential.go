package policy

import (
	"cmp"
	"fmt"
	"path"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

type credentialBlock struct {
	Name     string      `hcl:"name,label"`
	Protocol string      `hcl:"protocol,optional"`
	Provider string      `hcl:"provider,optional"`
	Vault    *vaultBlock `hcl:"vault,block"`
	FromEnv  string      `hcl:"from_env,optional"`
	FromFile string      `hcl:"from_file,optional"`
	Env      string      `hcl:"env,optional"`
	CACert   string      `hcl:"ca_cert,optional"`

	// These six are an inject block, written without its braces.
	Hosts  []string      `hcl:"hosts,optional"`
	Header string        `hcl:"header,optional"`
	Format string        `hcl:"format,optional"`
	Basic  string        `hcl:"basic,optional"`
	Query  string        `hcl:"query,optional"`
	AWS    bool          `hcl:"aws_sigv4,optional"`
	Inject []injectBlock `hcl:"inject,block"`

	Methods   []string        `hcl:"methods,optional"`
	Paths     []string        `hcl:"paths,optional"`
	Approvals []approvalBlock `hcl:"approval,block"`

	Repos        []string `hcl:"repos,optional"`
	PushBranches []string `hcl:"push_branches,optional"`
	GraphQL      bool     `hcl:"graphql,optional"`

	User     string   `hcl:"user,optional"`
	HostKeys []string `hcl:"host_keys,optional"`
	HostCAs  []string `hcl:"host_cas,optional"`
	Commands []string `hcl:"commands,optional"`

	Database     string `hcl:"database,optional"`
	MayAlterRole bool   `hcl:"may_alter_role,optional"`

	MaxRequests          *int `hcl:"max_requests,optional"`
	MaxRequestsPerMinute *int `hcl:"max_requests_per_minute,optional"`
	MaxTokens            *int `hcl:"max_tokens,optional"`

	Budget *sharedBudgetBlock `hcl:"budget,block"`

	OAuth       *oauthBlock       `hcl:"oauth,block"`
	GitHubApp   *gitHubAppBlock   `hcl:"github_app,block"`
	Certificate *certificateBlock `hcl:"certificate,block"`
	Fallback    *fallbackBlock    `hcl:"fallback,block"`
}

// Credentials returns all that the policy defines, in the order of their names.
func (p *Policy) Credentials() (all []plan.Credential) {
	for _, name := range names(p.credentials) {
		all = append(all, p.credentials[name])
	}
	return all
}

// WhyUnusable returns the reasons for which every job with a credential is refused, if there are any.
func (p *Policy) WhyUnusable(credential string) []string { return p.unusable[credential] }

func (b credentialBlock) parse(at location) plan.Credential {
	protocol := b.parseProtocol(at)
	provider := lookUpProvider(at.field("provider"), b.Provider)
	c := plan.Credential{
		Name:                 b.Name,
		Protocol:             protocol.value,
		CACert:               b.CACert,
		Provider:             keyword(b.Provider),
		Env:                  cmp.Or(b.Env, provider.env),
		Forge:                b.parseForge(at, provider, protocol.value),
		Metered:              provider.inference != nil || b.MaxTokens != nil || b.Budget != nil,
		MaxRequests:          parseBudget(at.field("max_requests"), b.MaxRequests),
		MaxRequestsPerMinute: parseBudget(at.field("max_requests_per_minute"), b.MaxRequestsPerMinute),
		MaxTokens:            parseBudget(at.field("max_tokens"), b.MaxTokens),
	}
	if c.Protocol == plan.ProtocolHTTP {
		c.Injections = b.parseInjections(at, provider)
	} else {
		c.Injections = []plan.Injection{{Hosts: parseCredentialHosts(at.field("hosts"), b.Hosts, protocol.port)}}
	}
	b.parseSource(at, &c)
	b.parseExchange(at, &c)
	if b.Fallback != nil {
		c.Fallback = new(plan.Fallback) // until [Policy.linkFallbacks] knows the other credential
	}
	checkHostPath(at.field("ca_cert"), b.CACert)
	c.Postgres = b.parsePostgres(at)
	if c.Protocol == plan.ProtocolSSH {
		b.parseSSH(at, &c)
	}
	if b.Env != "" {
		at.field("env").report(checkEnvName(b.Env))
	}
	asked := parseRequests(at, b.Methods, b.Paths)
	switch {
	case b.Paths == nil && provider.inference != nil:
		c.Rules = narrowInference(at, provider.inference, asked.Methods)
	case b.Paths == nil && provider.usual != nil:
		c.Rules = b.usualRequests(at, provider, asked.Methods)
	case b.Methods != nil || b.Paths != nil:
		c.Rules = []plan.Rule{asked}
	}
	if b.Budget != nil {
		c.Budget = b.Budget.parse(at.field("budget"))
	}
	for at, approval := range each(at.field("approval"), b.Approvals) {
		c.Approvals = append(c.Approvals, approval.parse(at))
	}
	return c
}

func (b credentialBlock) parseSource(at location, c *plan.Credential) {
	c.FromEnv, c.FromFile = b.FromEnv, b.FromFile
	if b.Vault != nil {
		c.Vault = b.Vault.parse(at.field("vault"), *c)
	}
	if b.FromEnv != "" {
		at.field("from_env").report(checkEnvName(b.FromEnv))
	}
	checkHostPath(at.field("from_file"), b.FromFile)
	if b.Certificate != nil {
		c.Certificate = b.Certificate.parse(at.field("certificate"), b.Name)
	}
	switch sources := countTrue(b.Vault != nil, b.FromEnv != "", b.FromFile != ""); {
	case c.Protocol == plan.ProtocolTLS && sources+countTrue(b.Certificate != nil) != 1:
		at.reportf("%s needs a certificate block, or else one of a vault block, from_env and from_file that holds a certificate and its key", message.Quote(b.Name))
	case c.Protocol == plan.ProtocolHTTP && b.CACert != "" && b.Certificate == nil:
		at.field("ca_cert").reportf("for HTTP it needs a certificate block: trust other private CAs with upstream_ca")
	case sources > 1 || sources == 0 && b.Certificate == nil:
		at.reportf("%s needs exactly one of a vault block, from_env and from_file", message.Quote(b.Name))
	}
}

func checkHostPath(at location, file string) {
	if file != "" && !path.IsAbs(file) {
		at.reportf("%s is relative: write an absolute path on the host", message.Quote(file))
	}
}

func parseBudget(at location, limit *int) int {
	if limit != nil && *limit < 1 {
		at.reportf("it must be at least 1; leave it out for no limit")
	}
	return orZero(limit)
}

func parseCredentialHosts(at location, entries []string, defaultPort uint16) []plan.Destination {
	if len(entries) == 0 {
		at.reportf("name at least one host that may receive the secret")
	}
	hosts := parseDestinations(at, entries, func(d plan.Destination) error {
		if d.IsTopLevelWildcard() || d.Prefix().IsValid() && !d.Prefix().IsSingleIP() {
			return fmt.Errorf("%q is too wide for a secret: name a host, or the subdomains of one", d)
		}
		return nil
	})
	for i, d := range hosts {
		hosts[i] = d.WithDefaultPort(defaultPort)
	}
	return hosts
}

const (
	defaultApprovalTimeout = 10 * time.Minute
	maxApprovalTimeout     = plan.Day
)

type approvalBlock struct {
	Methods   []string          `hcl:"methods,optional"`
	Paths     []string          `hcl:"paths,optional"`
	Approvers map[string]string `hcl:"approvers"`
	Timeout   string            `hcl:"timeout,optional"`
}

func (b approvalBlock) parse(at location) plan.Approval {
	a := plan.Approval{Requests: parseRequests(at, b.Methods, b.Paths)}
	var err error
	a.Timeout, err = plan.ParseDuration(cmp.Or(b.Timeout, plan.FormatDuration(defaultApprovalTimeout)))
	at.field("timeout").report(err)
	if err == nil && (a.Timeout < time.Second || a.Timeout > maxApprovalTimeout) {
		at.field("timeout").reportf("it must be from 1s to %s", plan.FormatDuration(maxApprovalTimeout))
	}

	at = at.field("approvers")
	if len(b.Approvers) == 0 {
		at.reportf(`name at least one, as in { alice = "ssh-ed25519 AAAA..." }`)
	}
	a.Approvers = parseKeys(at, b.Approvers)
	return a
}

// parseKeys reads people's names and their public SSH keys.
func parseKeys(at location, written map[string]string) map[string]string {
	keys := map[string]string{}
	for _, name := range names(written) {
		key, _, _, _, err := ssh.ParseAuthorizedKey([]byte(written[name]))
		switch {
		case !syntax.Name.MatchString(name):
			at.reportf("%s is not a name: use letters, digits, -, _ and .", message.Quote(name))
		case err != nil || key.Type() != ssh.KeyAlgoED25519:
			at.reportf("%s needs a public Ed25519 key: paste the .pub file that `ssh-keygen -t ed25519` writes", name)
		default:
			keys[name] = strings.TrimSpace(string(ssh.MarshalAuthorizedKey(key)))
		}
	}
	return keys
}
