package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// A Credential is a capability: where a secret is kept, how it is sent, and for
// which requests. It never holds the secret. Exactly one of Vault, FromEnv and
// FromFile is set, or none if it is only a Certificate.
type Credential struct {
	Name     string       `json:"name"`
	Vault    *VaultSecret `json:"vault,omitempty"`
	FromEnv  string       `json:"from_env,omitempty"`
	FromFile string       `json:"from_file,omitempty"`

	Protocol Protocol `json:"protocol,omitempty"`
	// CACert is a PEM file on the host. If it is set, only its authorities may vouch for the credential's hosts.
	CACert string `json:"ca_cert,omitempty"`

	Postgres Postgres `json:"postgres,omitzero"`
	SSH      SSH      `json:"ssh,omitzero"`

	// OAuth or GitHubApp, if one is set, has the secret exchanged for the token that is sent.
	OAuth     *OAuth     `json:"oauth,omitempty"`
	GitHubApp *GitHubApp `json:"github_app,omitempty"`
	// Certificate is presented to the hosts, besides any secret.
	Certificate *Certificate `json:"certificate,omitempty"`

	// Provider is the ready-made definition that it started from, if any.
	Provider string `json:"provider,omitempty"`
	// Injections are for hosts that do not overlap.
	Injections []Injection `json:"injections"`
	// Env is a variable that holds the placeholder, if any does.
	Env string `json:"env,omitempty"`

	// Rules, unless there are none, are the only requests that its hosts get.
	Rules     []Rule     `json:"rules,omitempty"`
	Forge     *Forge     `json:"github,omitempty"` // stored under the name of the first
	Approvals []Approval `json:"approvals,omitempty"`

	// Metered says that its hosts are a model's API, whose replies report usage.
	Metered bool `json:"metered,omitempty"`
	// The budgets are for one task. Zero is no limit.
	MaxRequests          int `json:"max_requests,omitempty"`
	MaxRequestsPerMinute int `json:"max_requests_per_minute,omitempty"`
	MaxTokens            int `json:"max_tokens,omitempty"`
	// Budget is shared with other tasks.
	Budget *SharedBudget `json:"budget,omitempty"`

	Fallback *Fallback `json:"fallback,omitempty"`
	// OnlyFallback says that the task has the credential only as another's fallback.
	OnlyFallback bool `json:"only_fallback,omitempty"`
}

// Placeholder is what the workload sees in place of the secret. It depends on
// the name alone, so it survives rotation.
func (c Credential) Placeholder() string { return "paddock-placeholder-" + c.Name }

// Variables lists the workload's variables that hold the placeholder.
func (c Credential) Variables() (names []string) {
	if c.OnlyFallback {
		return nil
	}
	if c.Env != "" {
		names = append(names, c.Env)
	}
	if c.SignsForAWS() {
		names = append(names, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
	}
	return names
}

// SignsForAWS reports whether the secret signs requests to some host.
func (c Credential) SignsForAWS() bool {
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
	target := DestinationOf(to.Host)
	for _, i := range c.Injections {
		if slices.ContainsFunc(i.Hosts, func(d Destination) bool { return d.opens(target, to.Port) }) {
			return i, true
		}
	}
	return Injection{}, false
}

// InjectionAt returns how the secret is sent with one request. A forge that has git and its API on
// one host takes a bearer token for the API.
func (c Credential) InjectionAt(to Endpoint, escapedPath string) Injection {
	i, _ := c.InjectionFor(to)
	if c.Forge.IsAPI(to.Host, escapedPath) {
		return Injection{Hosts: i.Hosts, Header: "Authorization", Format: "Bearer " + SecretMark}
	}
	return i
}

// CredentialFor returns the credential bound to a host's port. A plan has at most one.
func (p Plan) CredentialFor(host Host, port uint16) (Credential, bool) {
	for _, c := range p.Credentials {
		if _, ok := c.InjectionFor(Endpoint{Host: host, Port: port}); ok && !c.OnlyFallback {
			return c, true
		}
	}
	return Credential{}, false
}

// Request judges a request to one of the credential's hosts, which must pass
// [Egress.Request] as well.
func (c Credential) Request(to Endpoint, method, escapedPath string) Verdict {
	if c.Forge != nil {
		if v := c.Forge.request(c.Name, to, method, escapedPath); !v.Allow {
			return v
		}
	}
	forgeAPI := to.Host == GitHubAPI || c.Forge.IsAPI(to.Host, escapedPath)
	ok, err := permitsForms(c.Rules, method, escapedPath, forgeAPI)
	if plain := c.Forge.withPlainProject(escapedPath); !ok && plain != escapedPath {
		ok, err = permitsForms(c.Rules, method, plain, forgeAPI)
	}
	request := describeRequest(to, method, escapedPath)
	switch {
	case err != nil:
		return ambiguousPath("%s cannot be checked against the paths of credential %q: %v", request, c.Name, err)
	case !ok && len(c.Rules) > 0:
		return Verdict{
			Code:   DenyCredentialScope,
			Reason: fmt.Sprintf("%s is outside credential %q, which permits %s", request, c.Name, message.List(c.Rules)),
			Fix:    "the operator can widen methods and paths in that credential's block",
		}
	}
	return Verdict{Allow: true}
}

// Conflict says why one task cannot have both credentials, if it cannot.
func (c Credential) Conflict(other Credential) error {
	for _, name := range c.Variables() {
		if slices.Contains(other.Variables(), name) {
			return fmt.Errorf("%q and %q both set %s: choose one", other.Name, c.Name, name)
		}
	}
	for _, host := range c.Hosts() {
		if slices.ContainsFunc(other.Hosts(), host.Overlaps) {
			return fmt.Errorf("%q and %q are both for %s: choose one", other.Name, c.Name, host)
		}
	}
	return nil
}

// An Injection says how a secret is sent to some hosts. For HTTP exactly one of Header,
// Basic, Query and AWS is set. For any other protocol it has only its hosts.
type Injection struct {
	// Hosts always have ports: the protocol's usual one where the policy gave none.
	Hosts  []Destination `json:"hosts"`
	Header string        `json:"header,omitempty"`
	// Basic sends Format, which is then USER:PASSWORD, as Basic authentication.
	Basic bool   `json:"basic,omitempty"`
	Query string `json:"query,omitempty"`
	// AWS signs requests. The secret is KEY_ID:SECRET_KEY[:SESSION_TOKEN].
	AWS bool `json:"aws_sigv4,omitempty"`
	// Format is what is sent, with {secret} standing for the secret.
	Format string `json:"format"`
}

// SecretMark stands for the secret in an injection's format.
const SecretMark = "{secret}"

// Fill returns Format with the secret filled in.
func (i Injection) Fill(secret string) string {
	return strings.ReplaceAll(i.Format, SecretMark, secret)
}

// The segments of a Vault path that stand for claims of the task's identity.
const (
	NamespaceMark = "{namespace}"
	JobMark       = "{job}"
)

// The ways to ask Vault for a dynamic secret.
const (
	DynamicRead  = "read"
	DynamicWrite = "write"
)

// A VaultSecret says where in Vault a secret is.
type VaultSecret struct {
	// Path is as the vault command takes it, with no data/ for KV version 2.
	Path string `json:"path"`
	// Fields are joined with colons. With none, the secret must have just one.
	Fields []string `json:"fields,omitempty"`
	// Dynamic is empty for a secret that is read, and has no lease.
	Dynamic string `json:"dynamic,omitempty"`
	// Updated says that tasks write the secret as well.
	Updated bool `json:"updated,omitempty"`
	// Data is the body of a write. Its values are strings, and lists and maps as JSON has them.
	Data map[string]any `json:"data,omitempty"`
}

// A VaultRole is what one profile needs of Vault.
type VaultRole struct {
	Name, Profile string
	Namespaces    []string // with the wildcard *
	Secrets       []VaultSecret
	// DatabaseUsers are the paths among those that issue users for PostgreSQL.
	DatabaseUsers []string
	// SSHSigners are those that sign keys for SSH.
	SSHSigners   []VaultSecret
	Certificates []Certificate
	// Ledger says that its tasks may count what they spend in Vault.
	Ledger bool
}
