package policy

import (
	"encoding/json"
	"path"
	"slices"
	"strings"
	"unicode"

	"github.com/zclconf/go-cty/cty"
	"github.com/zclconf/go-cty/cty/convert"
	ctyjson "github.com/zclconf/go-cty/cty/json"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// VaultRoles returns a role for each profile that has a credential or a budget in Vault.
func (p *Policy) VaultRoles() (roles []plan.VaultRole) {
	for _, name := range names(p.profiles) {
		profile := p.profiles[name]
		role := plan.VaultRole{Name: profile.VaultRole, Profile: name, Namespaces: profile.Namespaces}
		for _, credential := range profile.Credentials {
			c := p.credentials[credential]
			if c.Vault != nil {
				role.Secrets = append(role.Secrets, *c.Vault)
			}
			if c.SignsSSHKeys() {
				role.SSHSigners = append(role.SSHSigners, *c.Vault)
			}
			if c.HasOwnUser() {
				role.DatabaseUsers = append(role.DatabaseUsers, c.Vault.Path)
			}
			if c.Certificate != nil {
				role.Certificates = append(role.Certificates, *c.Certificate)
			}
			role.Ledger = role.Ledger || c.NeedsVault() && c.NeedsLedger()
		}
		if role.Secrets != nil || role.Certificates != nil || role.Ledger {
			roles = append(roles, role)
		}
	}
	return roles
}

type vaultBlock struct {
	Path    string    `hcl:"path"`
	Field   *string   `hcl:"field,optional"`
	Fields  []string  `hcl:"fields,optional"`
	Dynamic string    `hcl:"dynamic,optional"`
	Data    cty.Value `hcl:"data,optional"`
}

func (b vaultBlock) parse(at location, c plan.Credential) *plan.VaultSecret {
	v := &plan.VaultSecret{Path: strings.Trim(strings.TrimSpace(b.Path), "/"), Dynamic: keyword(b.Dynamic)}
	mount, rest, _ := strings.Cut(v.Path, "/")
	// A mark must be a whole segment, or a job's name could spell part of another namespace's path.
	literal := slices.DeleteFunc(strings.Split(rest, "/"), func(s string) bool { return s == plan.NamespaceMark || s == plan.JobMark })
	switch {
	case rest == "" || path.Clean("/"+v.Path) != "/"+v.Path || strings.ContainsFunc(v.Path, unicode.IsControl):
		at.field("path").reportf(`%s is not a secret's path: write it as "vault kv get" takes it, such as "secret/agents/key"`, message.Quote(v.Path))
	case strings.ContainsAny(mount+strings.Join(literal, "/"), "{}"):
		at.field("path").reportf("%s is not a secret's path: only %s and %s are filled in, each alone between slashes and after the mount", message.Quote(v.Path), plan.NamespaceMark, plan.JobMark)
	}

	switch {
	case b.Field != nil && b.Fields != nil:
		at.field("fields").reportf("set field or fields, not both")
	case b.Field != nil:
		v.Fields = []string{*b.Field}
	case len(b.Fields) > 0:
		v.Fields = b.Fields
	case c.Protocol == plan.ProtocolPostgres:
		v.Fields = []string{"username", "password"} // as Vault's database engine names them
	case c.SignsForAWS():
		v.Fields = []string{"access_key", "secret_key", "session_token"} // as Vault's AWS engine names them
	}
	if slices.Contains(v.Fields, "") {
		at.field("field").reportf("name the field that holds the secret")
	}

	if !slices.Contains([]string{"", plan.DynamicRead, plan.DynamicWrite}, v.Dynamic) {
		at.field("dynamic").reportf("write %q or %q, after the vault command that issues the secret", plan.DynamicRead, plan.DynamicWrite)
	}
	v.Data = parseVaultData(at.field("data"), b.Data)
	if v.Data != nil && v.Dynamic != plan.DynamicWrite {
		at.field("data").reportf("only a write has data: add dynamic = %q", plan.DynamicWrite)
	}
	return v
}

// parseVaultData returns the body of a write. A number or a boolean that is not in a list or a
// map becomes text, as with "vault write".
func parseVaultData(at location, value cty.Value) map[string]any {
	if value.IsNull() || !value.IsWhollyKnown() { // HCL has reported what it could not evaluate
		return nil
	}
	if !value.Type().IsObjectType() {
		at.reportf(`write it as a map, such as { ttl = "5m", scopes = ["read"] }`)
		return nil
	}
	if value.LengthInt() == 0 {
		return nil
	}
	data := map[string]any{}
	for name, item := range value.AsValueMap() {
		if text, err := convert.Convert(item, cty.String); err == nil {
			item = text
		}
		encoded, err := ctyjson.SimpleJSONValue{Value: item}.MarshalJSON()
		var decoded any
		if err == nil {
			err = json.Unmarshal(encoded, &decoded)
		}
		at.report(err)
		data[name] = decoded
	}
	return data
}
