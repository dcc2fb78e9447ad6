package vault

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cenkalti/backoff/v4"
	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// accessorMark stands in a policy for the accessor that Vault will give the mount.
const accessorMark = "@MOUNT_ACCESSOR@"

// staticRolePath matches where the database and LDAP engines have the password of a static role.
var staticRolePath = lazy.Regexp(`/static-creds?/[^/]+$`)

// A Cluster is what Vault must be told about Nomad.
type Cluster struct {
	// JWKSURL is where Vault finds the keys that sign workload identities, and
	// JWKSCA the PEM certificates that it needs for that, if any.
	JWKSURL, JWKSCA string
	// Nodes are the only addresses from which a task's token can be got or used.
	Nodes []netip.Prefix
}

// A Setup is all that Vault needs for a Paddock policy, except the secrets.
type Setup struct {
	client *api.Client // nil if there is no Vault to ask
	mount  string
	ledger bool // some role needs the ledger's engine
	writes []write
}

// A write is one call to Vault, which can be repeated.
type write struct {
	path string
	data map[string]any
	acl  string // in place of data, for a policy
	// unlessRevocable leaves alone a database role that has revocation statements.
	unlessRevocable bool
	// unlessPresent leaves alone whatever is at the path.
	unlessPresent bool
}

// NewSetup works out a JWT mount, and a role and a policy for each profile. If the
// caller's variables name a Vault, it is asked about each engine. Otherwise a secret that is neither
// dynamic nor a static role's is taken for one in KV version 2, mounted at the first segment of its path.
func NewSetup(ctx context.Context, config Config, cluster Cluster, roles []plan.VaultRole) (*Setup, error) {
	if len(roles) == 0 {
		return nil, errors.New("no profile of the policy has a credential or a budget that is kept in Vault")
	}
	s := &Setup{mount: config.mount()}
	if config.address() != "" {
		var err error
		s.client, err = newClient(config)
		if err != nil {
			return nil, err
		}
		if err := useCallersToken(s.client); err != nil {
			return nil, errors.New("VAULT_ADDR is set, and there is no token: set VAULT_TOKEN, or run `vault login`")
		}
	}
	s.writes = []write{{path: "auth/" + s.mount + "/config", data: map[string]any{
		"jwks_url": cluster.JWKSURL, "jwks_ca_pem": cluster.JWKSCA, "jwt_supported_algs": []string{"RS256", "EdDSA"},
	}}}
	for i, role := range roles {
		if j := slices.IndexFunc(roles, func(r plan.VaultRole) bool { return strings.EqualFold(r.Name, role.Name) }); j < i {
			return nil, fmt.Errorf("profiles %q and %q share the role %q, and would share its secrets: give each its own vault_role", roles[j].Profile, role.Profile, role.Name)
		}
		if j := slices.IndexFunc(roles, func(r plan.VaultRole) bool { return strings.EqualFold(r.Profile, role.Profile) }); j < i {
			return nil, fmt.Errorf("profiles %q and %q differ only in case, so Vault would give them one policy: rename one", roles[j].Profile, role.Profile)
		}
		acl, err := s.acl(ctx, role)
		if err != nil {
			return nil, fmt.Errorf("profile %q: %w", role.Profile, err)
		}
		s.ledger = s.ledger || role.Ledger
		for _, c := range role.Certificates {
			path := c.Mount + "/roles/" + c.Role
			if !c.OwnRole && !slices.ContainsFunc(s.writes, func(w write) bool { return w.path == path }) {
				s.writes = append(s.writes, write{path: path, data: pkiRole(c)})
			}
		}
		// The prefix keeps a role from overwriting a policy that is not Paddock's.
		name := "paddock-" + role.Profile
		s.writes = append(s.writes,
			write{path: "sys/policies/acl/" + name, acl: acl},
			write{path: "auth/" + s.mount + "/role/" + role.Name, data: roleData(role, name, cluster.Nodes)})
	}
	s.writes = append(s.writes, sshWrites(roles)...)
	if s.ledger {
		s.writes = append(s.writes, write{path: ledgerMount + "/config", data: map[string]any{"max_versions": 1, "cas_required": true}})
	}
	return s, nil
}

func roleData(role plan.VaultRole, policyName string, nodes []netip.Prefix) map[string]any {
	mappings := map[string]string{}
	for _, claim := range markedClaims {
		mappings[claim] = claim
	}
	maxTTL := "1h"
	if len(role.DatabaseUsers) > 0 {
		maxTTL = "0" // Vault's own limit, since a lease ends with its token, and a user's sessions with its lease
	}
	return map[string]any{
		"role_type":         "jwt",
		"bound_audiences":   []string{"paddock"},
		"bound_claims_type": "glob",
		"bound_claims":      map[string]any{"nomad_namespace": role.Namespaces},
		// Vault's policies see the claims of a user's latest login, so all logins of one user must have the same.
		"user_claim":              "sub",
		"claim_mappings":          mappings,
		"token_bound_cidrs":       nodes,
		"token_type":              "service",
		"token_policies":          []string{policyName},
		"token_no_default_policy": true,
		"token_ttl":               "5m",
		"token_max_ttl":           maxTTL,
	}
}

// acl writes the least that a role's tasks need.
func (s *Setup) acl(ctx context.Context, role plan.VaultRole) (string, error) {
	grants := map[string][]string{"auth/token/renew-self": {"update"}, "auth/token/revoke-self": {"update"}}
	if role.Ledger {
		grants[templated(ledgerPath(plan.NamespaceMark, "*"))] = []string{"create", "read", "update"}
	}
	for _, secret := range role.Secrets {
		if strings.ContainsAny(secret.Path, "*+") {
			return "", fmt.Errorf("a Vault policy would take the * or + in %q for a wildcard: rename the secret", secret.Path)
		}
		path, err := s.apiPath(ctx, secret)
		if err != nil {
			return "", fmt.Errorf("find the engine of %s: %w", secret.Path, err)
		}
		path = templated(path)
		if !slices.Contains(grants[path], capability(secret)) {
			grants[path] = append(grants[path], capability(secret))
		}
		if secret.Updated && !slices.Contains(grants[path], "update") {
			grants[path] = append(grants[path], "update")
		}
		signsKeys := slices.ContainsFunc(role.SSHSigners, func(s plan.VaultSecret) bool { return s.Path == secret.Path })
		if secret.Dynamic != "" && !signsKeys {
			grants["sys/leases/lookup"], grants["sys/leases/renew"] = []string{"update"}, []string{"update"}
			grants["sys/leases/revoke/"+path+"/*"] = []string{"update"}
		}
	}
	for _, c := range role.Certificates {
		grants[c.SignPath()] = []string{"update"}
	}
	var acl strings.Builder
	for _, path := range slices.Sorted(maps.Keys(grants)) {
		fmt.Fprintf(&acl, "path %s { capabilities = [\"%s\"] }\n", strconv.Quote(path), strings.Join(grants[path], `", "`))
	}
	return acl.String(), nil
}

// templated replaces the marks in a path with what stands for their claims in a Vault policy.
func templated(path string) string {
	for mark, claim := range markedClaims {
		path = strings.ReplaceAll(path, mark, "{{identity.entity.aliases."+accessorMark+".metadata."+claim+"}}")
	}
	return path
}

func (s *Setup) apiPath(ctx context.Context, secret plan.VaultSecret) (string, error) {
	if secret.Dynamic != "" {
		return secret.Path, nil
	}
	if s.client == nil && staticRolePath.MatchString(secret.Path) {
		return secret.Path, nil
	}
	if s.client == nil {
		return strings.Replace(secret.Path, "/", "/data/", 1), nil
	}
	mount, err := s.client.Logical().ReadWithContext(ctx, mountsPath+secret.Path)
	if err != nil || mount == nil {
		return "", errors.Join(errors.New("mount it first, and use a token that can see it"), sanitize(err, s.client.Token()))
	}
	path, _, err := kvPath(mount.Data, secret.Path)
	return path, err
}

// Apply writes the set-up to Vault. It leaves alone the roles of profiles that are gone.
func (s *Setup) Apply(ctx context.Context) error {
	if s.client == nil {
		return errors.New("set VAULT_ADDR and VAULT_TOKEN to those of Vault's administrator")
	}
	accessor, err := s.enable(ctx)
	if err != nil {
		return fmt.Errorf("enable JWT auth at %s: %w", s.mount, err)
	}
	if s.ledger {
		if err := s.enableLedger(ctx); err != nil {
			return fmt.Errorf("enable a KV engine at %s: %w", ledgerMount, sanitize(err, s.client.Token()))
		}
	}
	for _, w := range s.writes {
		if w.unlessRevocable {
			revocable, err := s.hasRevocationStatements(ctx, w.path)
			if err != nil {
				return fmt.Errorf("read %s: %w", w.path, err)
			}
			if revocable {
				continue
			}
		}
		if w.unlessPresent {
			present, err := s.client.Logical().ReadWithContext(ctx, w.path)
			err = sanitize(err, s.client.Token())
			if err != nil && !hasStatus(err, http.StatusBadRequest) { // which is the answer for a missing mount or CA
				return fmt.Errorf("read %s: %w", w.path, err)
			}
			if present != nil {
				continue
			}
		}
		if w.acl != "" {
			w.data = map[string]any{"policy": w.acl}
		}
		data, _ := json.Marshal(w.data) // text, lists and addresses
		data = bytes.ReplaceAll(data, []byte(accessorMark), []byte(accessor))
		if _, err := s.client.Logical().WriteBytesWithContext(ctx, w.path, data); err != nil {
			return fmt.Errorf("write %s: %w", w.path, sanitize(err, s.client.Token()))
		}
	}
	return nil
}

// enable makes the mount unless it exists, and returns its accessor.
func (s *Setup) enable(ctx context.Context) (string, error) {
	sys := s.client.Sys()
	mounts, err := sys.ListAuthWithContext(ctx)
	if err == nil && mounts[s.mount+"/"] == nil {
		err = sys.EnableAuthWithOptionsWithContext(ctx, s.mount, &api.EnableAuthOptions{Type: "jwt"})
		if err == nil {
			mounts, err = sys.ListAuthWithContext(ctx)
		}
	}
	if err != nil {
		return "", sanitize(err, s.client.Token())
	}
	if mount := mounts[s.mount+"/"]; mount != nil && mount.Type == "jwt" {
		return mount.Accessor, nil
	}
	return "", errors.New("another auth method is there: choose another mount")
}

// enableLedger mounts the ledger's engine unless it exists, and waits until that answers. A new
// engine of version 2 refuses requests for a moment.
func (s *Setup) enableLedger(ctx context.Context) error {
	mounts, err := s.client.Sys().ListMountsWithContext(ctx)
	if err == nil && mounts[ledgerMount+"/"] == nil {
		err = s.client.Sys().MountWithContext(ctx, ledgerMount, &api.MountInput{Type: "kv-v2"})
	}
	if err != nil {
		return err
	}
	return backoff.Retry(func() error {
		_, err := s.client.Logical().ReadWithContext(ctx, ledgerMount+"/config")
		return err
	}, backoff.WithContext(backoff.NewExponentialBackOff(backoff.WithMaxElapsedTime(requestTimeout)), ctx))
}

// Script returns a shell script that does what Apply does.
func (s *Setup) Script() string {
	var b strings.Builder
	b.WriteString("#!/bin/sh\n# Prepares Vault for a Paddock policy. Run it as Vault's administrator, as often as you like.\n")
	if s.client == nil {
		b.WriteString("# VAULT_ADDR was not set, so each engine of stored secrets is taken for version 2 of KV, at the first segment of its path.\n")
	}
	fmt.Fprintf(&b, `set -eu

mount=%s
vault read "sys/auth/$mount" >/dev/null 2>&1 || vault auth enable -path="$mount" jwt
accessor=$(vault read -field=accessor "sys/auth/$mount")
`, shellQuote(s.mount))
	if s.ledger {
		fmt.Fprintf(&b, `
vault read sys/mounts/%[1]s >/dev/null 2>&1 || vault secrets enable -path=%[1]s kv-v2
for _ in 1 2 3 4 5 6 7 8 9 10; do vault read %[1]s/config >/dev/null 2>&1 && break; sleep 1; done
`, ledgerMount)
	}
	for _, w := range s.writes {
		if w.acl != "" {
			fmt.Fprintf(&b, "\nsed \"s/%s/$accessor/g\" <<'EOF' | vault write %s policy=-\n%sEOF\n", accessorMark, shellQuote(w.path), w.acl)
			continue
		}
		data, _ := json.MarshalIndent(w.data, "", "  ") // text, lists and addresses
		if bytes.Contains(data, []byte(accessorMark)) {
			fmt.Fprintf(&b, "\nsed \"s/%s/$accessor/g\" <<'EOF' | vault write %s -\n%s\nEOF\n", accessorMark, shellQuote(w.path), data)
			continue
		}
		b.WriteString("\n")
		if w.unlessPresent {
			fmt.Fprintf(&b, "vault read %s >/dev/null 2>&1 || ", shellQuote(w.path))
		}
		if w.unlessRevocable {
			fmt.Fprintf(&b, "statements=$(vault read -field=%s %s)\n[ \"$statements\" != '[]' ] || ", revocationField, shellQuote(w.path))
		}
		fmt.Fprintf(&b, "vault write %s - <<'EOF'\n%s\nEOF\n", shellQuote(w.path), data)
	}
	return b.String()
}

func shellQuote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }
