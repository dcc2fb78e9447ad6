package policy

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
)

// A Credential is a capability: where a secret is kept, how it is sent, and for
// which requests. It never holds the secret. Exactly one of Vault, FromEnv and
// FromFile is set.
type Credential struct {
	Name     string       `json:"name"`
	Vault    *VaultSecret `json:"vault,omitempty"`
	FromEnv  string       `json:"from_env,omitempty"`
	FromFile string       `json:"from_file,omitempty"`

	// Injections are for hosts that do not overlap.
	Injections []Injection `json:"injections"`
	// Env is a variable that holds the placeholder, if any does.
	Env string `json:"env,omitempty"`

	// Rules, unless there are none, are the only requests that its hosts get.
	Rules     []Rule     `json:"rules,omitempty"`
	GitHub    *GitHub    `json:"github,omitempty"`
	Approvals []Approval `json:"approvals,omitempty"`

	// Metered says that its hosts are a model's API, whose replies report usage.
	Metered bool `json:"metered,omitempty"`
	// The budgets are for one task. Zero is no limit.
	MaxRequests          int `json:"max_requests,omitempty"`
	MaxRequestsPerMinute int `json:"max_requests_per_minute,omitempty"`
	MaxTokens            int `json:"max_tokens,omitempty"`
}

// Placeholder is what the workload sees in place of the secret. It depends on
// the name alone, so it survives rotation.
func (c Credential) Placeholder() string { return "paddock-placeholder-" + c.Name }

// Variables lists the workload's variables that hold the placeholder.
func (c Credential) Variables() (names []string) {
	if c.Env != "" {
		names = append(names, c.Env)
	}
	if c.signsForAWS() {
		names = append(names, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
	}
	return names
}

func (c Credential) signsForAWS() bool {
	return slices.ContainsFunc(c.Injections, func(i Injection) bool { return i.AWS })
}

// Hosts lists where the secret may go. They always have ports.
func (c Credential) Hosts() (hosts []Destination) {
	for _, i := range c.Injections {
		hosts = append(hosts, i.Hosts...)
	}
	return hosts
}

// InjectionFor returns how the secret is sent to an endpoint, if it is.
func (c Credential) InjectionFor(to Endpoint) (Injection, bool) {
	target := only(to.Host)
	for _, i := range c.Injections {
		if slices.ContainsFunc(i.Hosts, func(d Destination) bool { return d.opens(target, to.Port) }) {
			return i, true
		}
	}
	return Injection{}, false
}

// CredentialFor returns the credential bound to a host's port. A plan has at most one.
func (p Plan) CredentialFor(host Host, port uint16) (Credential, bool) {
	for _, c := range p.Credentials {
		if _, ok := c.InjectionFor(Endpoint{host, port}); ok {
			return c, true
		}
	}
	return Credential{}, false
}

// Request judges a request to one of the credential's hosts, which must pass
// [Egress.Request] as well.
func (c Credential) Request(to Endpoint, method, escapedPath string) Verdict {
	request := fmt.Sprintf("%s on %s", quote(method+" "+escapedPath), to)
	if c.GitHub != nil {
		if ok, err := permitsOn(to.Host, layer{Rules: c.GitHub.rules()}.rulesFor(to), method, escapedPath); !ok {
			return c.GitHub.refuse(c.Name, request, escapedPath, err)
		}
	}
	switch ok, err := permitsOn(to.Host, c.Rules, method, escapedPath); {
	case err != nil:
		return Verdict{
			Reason: fmt.Sprintf("%s cannot be checked against the paths of credential %q: %v", request, c.Name, err),
			Fix:    "send the path in its plain form",
		}
	case !ok && len(c.Rules) > 0:
		return Verdict{
			Reason: fmt.Sprintf("%s is outside credential %q, which permits %s", request, c.Name, list(c.Rules)),
			Fix:    "the operator can widen methods and paths in that credential's block",
		}
	}
	return Verdict{Allow: true}
}

// conflict says why one task cannot have both credentials, if it cannot.
func (c Credential) conflict(other Credential) error {
	for _, name := range c.Variables() {
		if slices.Contains(other.Variables(), name) {
			return fmt.Errorf("%q and %q both set %s: choose one", other.Name, c.Name, name)
		}
	}
	for _, host := range c.Hosts() {
		if slices.ContainsFunc(other.Hosts(), host.overlaps) {
			return fmt.Errorf("%q and %q are both for %s: choose one", other.Name, c.Name, host)
		}
	}
	return nil
}

type credentialBlock struct {
	Name     string      `hcl:"name,label"`
	Provider string      `hcl:"provider,optional"`
	Vault    *vaultBlock `hcl:"vault,block"`
	FromEnv  string      `hcl:"from_env,optional"`
	FromFile string      `hcl:"from_file,optional"`
	Env      string      `hcl:"env,optional"`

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

	MaxRequests          *int `hcl:"max_requests,optional"`
	MaxRequestsPerMinute *int `hcl:"max_requests_per_minute,optional"`
	MaxTokens            *int `hcl:"max_tokens,optional"`
}

func (b credentialBlock) parse(at report) Credential {
	provider := lookUpProvider(at.field("provider"), b.Provider)
	c := Credential{
		Name:                 b.Name,
		Injections:           b.parseInjections(at, provider),
		Env:                  cmp.Or(b.Env, provider.env),
		GitHub:               b.parseGitHub(at, provider),
		Metered:              provider.metered != nil || b.MaxTokens != nil,
		MaxRequests:          parseBudget(at.field("max_requests"), b.MaxRequests),
		MaxRequestsPerMinute: parseBudget(at.field("max_requests_per_minute"), b.MaxRequestsPerMinute),
		MaxTokens:            parseBudget(at.field("max_tokens"), b.MaxTokens),
	}
	b.parseSource(at, &c)
	if b.Env != "" {
		at.field("env").add(checkEnvName(b.Env))
	}
	if b.Methods != nil || b.Paths != nil {
		c.Rules = []Rule{parseRequests(at, b.Methods, b.Paths)}
	}
	if b.MaxTokens != nil && b.Paths == nil && provider.metered != nil {
		// Batches and the like spend tokens that no reply reports.
		c.Rules = []Rule{parseRequests(at, b.Methods, provider.metered)}
	}
	for at, approval := range each(at.field("approval"), b.Approvals) {
		c.Approvals = append(c.Approvals, approval.parse(at))
	}
	return c
}

func (b credentialBlock) parseSource(at report, c *Credential) {
	sources := 0
	if b.Vault != nil {
		sources++
		c.Vault = b.Vault.parse(at.field("vault"), c.signsForAWS())
	}
	if c.FromEnv = b.FromEnv; b.FromEnv != "" {
		sources++
		at.field("from_env").add(checkEnvName(b.FromEnv))
	}
	if c.FromFile = b.FromFile; b.FromFile != "" {
		sources++
		if !path.IsAbs(b.FromFile) {
			at.field("from_file").addf("%s is relative: write an absolute path on the host", quote(b.FromFile))
		}
	}
	if sources != 1 {
		at.addf("%s needs exactly one of a vault block, from_env and from_file", quote(b.Name))
	}
}

func parseBudget(at report, limit *int) int {
	if limit != nil && *limit < 1 {
		at.addf("it must be at least 1; leave it out for no limit")
	}
	return orZero(limit)
}

func parseCredentialHosts(at report, entries []string) []Destination {
	if len(entries) == 0 {
		at.addf("name at least one host that may receive the secret")
	}
	hosts := parseDestinations(at, entries, func(d Destination) error {
		topLevel := d.wildcard && !strings.Contains(string(d.name), ".")
		if topLevel || d.prefix.IsValid() && !d.prefix.IsSingleIP() {
			return fmt.Errorf("%q is too wide for a secret: name a host, or the subdomains of one", d)
		}
		return nil
	})
	for i, d := range hosts {
		hosts[i] = d.orHTTPS() // a secret travels only over TLS
	}
	return hosts
}
