package policy

import (
	"path"
	"slices"
	"strings"
	"unicode"
)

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
	// Dynamic is empty for a KV engine.
	Dynamic string `json:"dynamic,omitempty"`
	// Data is the body of a write.
	Data map[string]string `json:"data,omitempty"`
}

// A VaultRole is what one profile needs of Vault.
type VaultRole struct {
	Name, Profile string
	Namespaces    []string // with the wildcard *
	Secrets       []VaultSecret
}

// VaultRoles returns a role for each profile that has a credential in Vault.
func (p *Policy) VaultRoles() (roles []VaultRole) {
	for _, name := range names(p.profiles) {
		profile := p.profiles[name]
		role := VaultRole{Name: profile.VaultRole, Profile: name, Namespaces: profile.Namespaces}
		for _, credential := range profile.Credentials {
			if secret := p.credentials[credential].Vault; secret != nil {
				role.Secrets = append(role.Secrets, *secret)
			}
		}
		if role.Secrets != nil {
			roles = append(roles, role)
		}
	}
	return roles
}

type vaultBlock struct {
	Path    string            `hcl:"path"`
	Field   *string           `hcl:"field,optional"`
	Fields  []string          `hcl:"fields,optional"`
	Dynamic string            `hcl:"dynamic,optional"`
	Data    map[string]string `hcl:"data,optional"`
}

func (b vaultBlock) parse(at report, forAWS bool) *VaultSecret {
	v := &VaultSecret{Path: strings.Trim(strings.TrimSpace(b.Path), "/"), Dynamic: strings.ToLower(strings.TrimSpace(b.Dynamic))}
	mount, rest, _ := strings.Cut(v.Path, "/")
	// In part of a segment, a job's name could complete another namespace's.
	literal := slices.DeleteFunc(strings.Split(rest, "/"), func(s string) bool { return s == NamespaceMark || s == JobMark })
	switch {
	case rest == "" || path.Clean("/"+v.Path) != "/"+v.Path || strings.ContainsFunc(v.Path, unicode.IsControl):
		at.field("path").addf(`%s is not a secret's path: write it as "vault kv get" takes it, such as "secret/agents/key"`, quote(v.Path))
	case strings.ContainsAny(mount+strings.Join(literal, "/"), "{}"):
		at.field("path").addf("%s is not a secret's path: only %s and %s are filled in, each alone between slashes and after the mount", quote(v.Path), NamespaceMark, JobMark)
	}

	switch {
	case b.Field != nil && b.Fields != nil:
		at.field("fields").addf("set field or fields, not both")
	case b.Field != nil:
		v.Fields = []string{*b.Field}
	case len(b.Fields) > 0:
		v.Fields = b.Fields
	case forAWS:
		v.Fields = []string{"access_key", "secret_key", "session_token"} // as Vault's AWS engine names them
	}
	if slices.Contains(v.Fields, "") {
		at.field("field").addf("name the field that holds the secret")
	}

	if !slices.Contains([]string{"", DynamicRead, DynamicWrite}, v.Dynamic) {
		at.field("dynamic").addf("write %q or %q, after the vault command that issues the secret", DynamicRead, DynamicWrite)
	}
	if len(b.Data) > 0 {
		if v.Data = b.Data; v.Dynamic != DynamicWrite {
			at.field("data").addf("only a write has data: add dynamic = %q", DynamicWrite)
		}
	}
	return v
}
