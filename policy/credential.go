package policy

import (
	"cmp"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"
)

// A Credential says where a secret is kept, and to which hosts it is sent and
// how. It never holds the secret. Exactly one of Vault, FromEnv and FromFile is set.
type Credential struct {
	Name     string       `json:"name"`
	Vault    *VaultSecret `json:"vault,omitempty"`
	FromEnv  string       `json:"from_env,omitempty"`
	FromFile string       `json:"from_file,omitempty"`

	// Hosts always have ports: 443 where the policy gave none.
	Hosts  []Destination `json:"hosts"`
	Header string        `json:"header"`
	// Format is the header's value, with {secret} standing for the secret.
	Format string `json:"format"`
	// Env is the variable that holds the placeholder, if any does.
	Env string `json:"env,omitempty"`
	// MaxRequests bounds the task's uses of the secret, unless it is zero.
	MaxRequests int `json:"max_requests,omitempty"`
}

// A VaultSecret is one field of a secret in a KV engine.
type VaultSecret struct {
	// Path is as `vault kv get` takes it, with no data/ for version 2.
	Path  string `json:"path" hcl:"path"`
	Field string `json:"field" hcl:"field"`
}

const secretMark = "{secret}"

// Placeholder is what the workload sees in place of the secret. It depends on
// the name alone, so it survives rotation.
func (c Credential) Placeholder() string { return "paddock-placeholder-" + c.Name }

// HeaderValue returns Format with the secret filled in.
func (c Credential) HeaderValue(secret string) string {
	return strings.ReplaceAll(c.Format, secretMark, secret)
}

// CredentialFor returns the credential bound to a host's port. A plan has at most one.
func (p Plan) CredentialFor(host Host, port uint16) (Credential, bool) {
	target := only(host)
	for _, c := range p.Credentials {
		if slices.ContainsFunc(c.Hosts, func(d Destination) bool { return d.opens(target, port) }) {
			return c, true
		}
	}
	return Credential{}, false
}

// conflict says why one task cannot have both credentials, if it cannot.
func (c Credential) conflict(other Credential) error {
	if c.Env != "" && c.Env == other.Env {
		return fmt.Errorf("%q and %q both set %s: choose one", other.Name, c.Name, c.Env)
	}
	for _, host := range c.Hosts {
		if slices.ContainsFunc(other.Hosts, host.overlaps) {
			return fmt.Errorf("%q and %q are both for %s: choose one", other.Name, c.Name, host)
		}
	}
	return nil
}

type credentialBlock struct {
	Name        string       `hcl:"name,label"`
	Vault       *VaultSecret `hcl:"vault,block"`
	FromEnv     string       `hcl:"from_env,optional"`
	FromFile    string       `hcl:"from_file,optional"`
	Hosts       []string     `hcl:"hosts"`
	Header      string       `hcl:"header,optional"`
	Format      string       `hcl:"format,optional"`
	Env         string       `hcl:"env,optional"`
	MaxRequests *int         `hcl:"max_requests,optional"`
}

// framingHeaders route or delimit a request, and do not reach a server as written.
var framingHeaders = []string{
	"Connection", "Content-Length", "Expect", "Host", "Keep-Alive", "Proxy-Authorization",
	"Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

func (b credentialBlock) parse(at report) Credential {
	c := Credential{
		Name:        b.Name,
		FromEnv:     b.FromEnv,
		FromFile:    b.FromFile,
		Hosts:       parseCredentialHosts(at.field("hosts"), b.Hosts),
		Header:      cmp.Or(strings.TrimSpace(b.Header), "Authorization"),
		Format:      cmp.Or(strings.TrimSpace(b.Format), "Bearer "+secretMark),
		Env:         b.Env,
		MaxRequests: orZero(b.MaxRequests),
	}
	sources := 0
	if b.Vault != nil {
		sources++
		c.Vault = b.Vault.parse(at.field("vault"))
	}
	if b.FromEnv != "" {
		sources++
		at.field("from_env").add(checkEnvName(b.FromEnv))
	}
	if b.FromFile != "" {
		sources++
		if !path.IsAbs(b.FromFile) {
			at.field("from_file").addf("%s is relative: write an absolute path on the host", quote(b.FromFile))
		}
	}
	if sources != 1 {
		at.addf("%s needs exactly one of a vault block, from_env and from_file", quote(b.Name))
	}

	if !httpguts.ValidHeaderFieldName(c.Header) {
		at.field("header").addf(`write the header's name alone, such as "x-api-key", and put its value in format`)
	} else if slices.Contains(framingHeaders, http.CanonicalHeaderKey(c.Header)) {
		at.field("header").addf("%s belongs to HTTP itself and cannot carry a credential", c.Header)
	}
	if strings.ContainsFunc(c.Format, unicode.IsControl) {
		at.field("format").addf("a header's value cannot have a line break or other control character")
	} else if !strings.Contains(c.Format, secretMark) {
		at.field("format").addf(`it must contain %s, as in "Bearer %[1]s"`, secretMark)
	}
	if b.Env != "" {
		at.field("env").add(checkEnvName(b.Env))
	}
	if b.MaxRequests != nil && *b.MaxRequests < 1 {
		at.field("max_requests").addf("it must be at least 1; leave it out for no limit")
	}
	return c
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

func (v VaultSecret) parse(at report) *VaultSecret {
	v.Path = strings.Trim(strings.TrimSpace(v.Path), "/")
	plain := path.Clean("/"+v.Path) == "/"+v.Path && !strings.ContainsAny(v.Path, "{}") && !strings.ContainsFunc(v.Path, unicode.IsControl)
	if !plain || !strings.Contains(v.Path, "/") {
		at.field("path").addf(`%s is not a secret's path: write it as "vault kv get" takes it, such as "secret/agents/key"`, quote(v.Path))
	}
	if v.Field == "" {
		at.field("field").addf("name the field that holds the secret")
	}
	return &v
}
