package vault

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSetupWithNoVaultToAsk(t *testing.T) {
	t.Setenv("VAULT_ADDR", "")
	t.Setenv("VAULT_AGENT_ADDR", "")
	role := func(profile, path string) plan.VaultRole {
		return plan.VaultRole{Name: "agents", Profile: profile, Secrets: []plan.VaultSecret{{Path: path}}}
	}
	setup, err := NewSetup(t.Context(), Config{Mount: "it's"}, Cluster{}, []plan.VaultRole{role("a", "secret/{job}/$HOME")})
	must(t, err)
	for _, want := range []string{
		"taken for version 2", `mount='it'\''s'`, "<<'EOF'", `"token_max_ttl": "1h"`,
		`path "secret/data/{{identity.entity.aliases.@MOUNT_ACCESSOR@.metadata.nomad_job_id}}/$HOME" { capabilities = ["read"] }`,
	} {
		if !strings.Contains(setup.Script(), want) {
			t.Errorf("%q is missing from:\n%s", want, setup.Script())
		}
	}
	wantError(t, setup.Apply(t.Context()), "set VAULT_ADDR")

	for want, roles := range map[string][]plan.VaultRole{
		"no profile":     nil,
		"for a wildcard": {role("a", "secret/*")},
		"share the role": {role("a", "secret/a"), role("b", "secret/b")},
		"only in case":   {role("a", "secret/a"), {Name: "other", Profile: "A"}},
	} {
		_, err := NewSetup(t.Context(), Config{}, Cluster{}, roles)
		wantError(t, err, want)
	}
}

func TestSetupOfDatabaseRoles(t *testing.T) {
	t.Setenv("VAULT_ADDR", "")
	t.Setenv("VAULT_AGENT_ADDR", "")
	profiles := []plan.VaultRole{{
		Name: "a", Profile: "a", Secrets: []plan.VaultSecret{{Path: "db/static-creds/app"}}, DatabaseUsers: []string{"db/creds/{namespace}", "team/db/creds/own"},
	}}
	setup, err := NewSetup(t.Context(), Config{}, Cluster{}, profiles)
	must(t, err)
	role, err := ParseDatabaseRole("db/creds/red=orders:readers")
	must(t, err)
	must(t, setup.AddDatabaseRoles(profiles, []DatabaseRole{role}))
	for _, want := range []string{`path "db/static-creds/app"`, "\nvault write 'db/roles/red'", `IN ROLE \"readers\"`, "|| vault write 'team/db/roles/own'", `"token_max_ttl": "0"`} {
		if !strings.Contains(setup.Script(), want) {
			t.Errorf("%q is missing from:\n%s", want, setup.Script())
		}
	}

	role.Path = "other/creds/red"
	wantError(t, setup.AddDatabaseRoles(profiles, []DatabaseRole{role}), "no profile has")
	for _, text := range []string{"db/creds/red", "db/roles/red=orders:readers", `db/creds/red=orders:a";b`} {
		_, err := ParseDatabaseRole(text)
		wantError(t, err, "is not PATH=CONNECTION:GROUP")
	}
}

func TestPick(t *testing.T) {
	aws := []string{"id", "key", "token"}
	for _, c := range []struct {
		data   map[string]any
		fields []string
		want   string
	}{
		{map[string]any{"only": "a"}, nil, "a"},
		{map[string]any{"id": "a", "key": "b", "token": "c"}, aws, "a:b:c"},
		{map[string]any{"id": "a", "key": "b", "token": nil}, aws, "a:b"},
		{map[string]any{"id": "a", "key": "b"}, nil, "it has 2 fields"},
		{map[string]any{"id": "a:b", "key": "c"}, aws, `"id" has a colon`},
		{map[string]any{"id": "a"}, aws, `it has no field "key"`},
	} {
		if secret, err := secretFromFields(c.data, c.fields); secret.Reveal() != c.want {
			wantError(t, err, c.want)
		}
	}
}
