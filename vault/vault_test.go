package vault

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const key = "secret/agents/key"

// forget empties a broker's cache, as the passing of time would.
func forget(b *Broker) {
	for _, e := range b.entries {
		e.expires = time.Time{}
	}
}

func TestWithVault(t *testing.T) {
	s := startServer(t)
	for name, test := range map[string]func(*testing.T, *server){
		"reads both KV versions and revokes": testReadAndRevoke,
		"reads and writes any path":          testAnyPath,
		"refuses to start":                   testRefusals,
		"follows rotation and deletion":      testRotation,
		"outlives its tokens":                testTokenLifetimes,
		"recovers from sealing":              testSealing,
		"ignores the agent's variables":      testAgentsVariables,
		"borrows the caller's token":         testCallersToken,
		"starts despite faults":              testStartOutlastsFaults,
		"starts despite a seal":              testStartOutlastsSeal,
		"keeps its token through a fault":    testAFailedRenewalKeepsTheToken,
		"gives up waiting":                   testWaitEnds,
		"leaves no retried lease":            testRetriedLeases,
		"shares a refresh token":             testSharedRefreshToken,
		"loses no refresh token":             testRefreshOutlastsOutage,
	} {
		t.Run(name, func(t *testing.T) {
			test(t, s)
			eventually(t, "every task's token to be gone", func() bool { return s.tokens(t) == 1 })
		})
	}
}

func testReadAndRevoke(t *testing.T, s *server) {
	s.write(t, "team/old/key", map[string]any{"value": "one\n"})
	s.put(t, "agents/odd name?#%", 12345)
	ctx, cancel := context.WithCancel(t.Context())
	b, err := Open(ctx, s.task(t, "agents"), "agents", []plan.Credential{kv(key), kv("team/old/key"), kv("secret/agents/odd name?#%")}, ignore, noWait(t))
	must(t, err)
	cancel()

	forget(b)
	var readers sync.WaitGroup
	for range 8 {
		readers.Go(func() {
			wantSecret(t, b, key, "hunter2")
			wantSecret(t, b, "team/old/key", "one")
			wantSecret(t, b, "secret/agents/odd name?#%", "12345")
		})
	}
	readers.Wait()
	if ttl, _ := s.token(t, b.Accessor()).TokenTTL(); ttl <= 0 || ttl > maxTokenTTL {
		t.Errorf("under a role with no TTL, the token has %v left", ttl)
	}

	must(t, b.Close(t.Context()))
	must(t, b.Close(t.Context()))
	if s.token(t, b.Accessor()) != nil {
		t.Error("the token outlived its broker")
	}
	_, err = b.Secret(t.Context(), key)
	wantError(t, err, "revoked")
}

// e2e/broker has a database's static role.
func testAnyPath(t *testing.T, s *server) {
	s.write(t, "sys/mounts/any", map[string]any{"type": "ssh"})
	s.write(t, "any/roles/a", map[string]any{"key_type": "otp", "default_user": "agent", "cidr_list": "127.0.0.1/32"})
	s.write(t, "sys/policy/any", map[string]any{"policy": `
		path "any/*"           { capabilities = ["read", "update"] }
		path "identity/entity" { capabilities = ["update"] }`})
	s.role(t, "any", map[string]any{"token_policies": "any"})
	at := func(path, field, dynamic string, data map[string]any) plan.Credential {
		return plan.Credential{Name: path, Vault: &plan.VaultSecret{Path: path, Fields: []string{field}, Dynamic: dynamic, Data: data}}
	}

	entity := map[string]any{"policies": []any{"a", "b"}, "metadata": map[string]any{"c": "d"}}
	b := s.open(t, "any", at("any/roles/a", "default_user", "", nil), at("identity/entity", "id", plan.DynamicWrite, entity))
	wantSecret(t, b, "any/roles/a", "agent")
	first, err := b.Secret(t.Context(), "identity/entity")
	must(t, err)
	made, err := s.root.Logical().Read("identity/entity/id/" + first.Reveal())
	must(t, err)
	if got := fmt.Sprint(made.Data["policies"], made.Data["metadata"]); got != "[a b] map[c:d]" {
		t.Errorf("Vault got %s", got)
	}
	forget(b)
	if second, err := b.Secret(t.Context(), "identity/entity"); err != nil || second.Reveal() == first.Reveal() {
		t.Errorf("a write with no lease was not repeated (%v)", err)
	}
	must(t, b.Close(t.Context()))

	for want, c := range map[string]plan.Credential{
		"remove dynamic":        at("any/roles/a", "default_user", plan.DynamicRead, nil),
		`add dynamic = "write"`: at("any/creds/a", "key", "", nil),
	} {
		_, err := Open(t.Context(), s.task(t, "agents"), "any", []plan.Credential{c}, ignore, noWait(t))
		wantError(t, err, want)
	}
}

func testRefusals(t *testing.T, s *server) {
	s.put(t, "other/key", "hunter2")
	s.put(t, "agents/lines", "hunter2\r\nHost: evil.test")
	s.put(t, "agents/object", map[string]any{"a": "hunter2"})
	s.role(t, "batch", map[string]any{"token_type": "batch"})
	s.role(t, "elsewhere", map[string]any{"token_bound_cidrs": "192.0.2.0/24"})
	misnamed := kv(key)
	misnamed.Name, misnamed.Vault.Fields = "misnamed", []string{"api_key"}
	for want, c := range map[string]plan.Credential{
		`Grant read on secret/data/other/key to role "agents"`: kv("secret/other/key"),
		"no such secret":         kv("secret/agents/absent"),
		"without data/":          kv("secret/data/agents/key"),
		"must be mounted there":  kv("nowhere/key"),
		"has been deleted":       kv("cubbyhole/key"),
		"line break":             kv("secret/agents/lines"),
		"is not text":            kv("secret/agents/object"),
		`has no field "api_key"`: misnamed,
	} {
		_, err := Open(t.Context(), s.task(t, "agents"), "agents", []plan.Credential{kv(key), c}, ignore, noWait(t))
		wantError(t, err, want)
		if n := s.tokens(t); n != 1 {
			t.Errorf("a failed start left %d tokens", n-1)
		}
	}

	login := func(role string, config Config) error {
		_, err := Open(t.Context(), config, role, []plan.Credential{kv(key)}, ignore, noWait(t))
		return err
	}
	wantError(t, login("agents", s.task(t, "strangers")), "nomad_namespace")
	wantError(t, login("absent", s.task(t, "agents")), `role "absent"`)
	wantError(t, login("batch", s.task(t, "agents")), "token_type=service")
	wantError(t, login("elsewhere", s.task(t, "agents")), "this node's address")
	config := s.task(t, "agents")
	config.Mount = "absent"
	wantError(t, login("agents", config), "auth/absent")
	config.Mount, config.CACert = "", ""
	wantError(t, login("agents", config), "unknown authority")
	config = s.task(t, "agents")
	*config.Identity, _ = writeIdentity(t, ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), "agents")
	wantError(t, login("agents", config), "signature")
}

func testRotation(t *testing.T, s *server) {
	const name = "secret/agents/rotating"
	s.put(t, "agents/rotating", "first")
	b := s.open(t, "agents", kv(name))
	s.put(t, "agents/rotating", "second")
	forget(b)
	wantSecret(t, b, name, "second")

	must(t, s.root.KVv2("secret").Delete(t.Context(), "agents/rotating"))
	forget(b)
	_, err := b.Secret(t.Context(), name)
	wantError(t, err, "has been deleted")
	must(t, b.Close(t.Context()))
}

// No secret is read while it waits, so the broker must act unprompted.
func testTokenLifetimes(t *testing.T, s *server) {
	s.role(t, "brief", map[string]any{"token_ttl": "4s", "token_max_ttl": "7s"})
	b := s.open(t, "brief", kv(key))
	var renewed bool
	seen := map[string]bool{}
	eventually(t, "a renewal and two replacements", func() bool {
		accessor := b.Accessor()
		seen[accessor] = true
		if token := s.token(t, accessor); token != nil && token.Data["last_renewal"] != nil {
			renewed = true
		}
		return renewed && len(seen) > 2
	})
	forget(b)
	wantSecret(t, b, key, "hunter2")
	must(t, b.Close(t.Context()))
	for accessor := range seen {
		if s.token(t, accessor) != nil {
			t.Errorf("token %s is still alive", accessor)
		}
	}
}

func testSealing(t *testing.T, s *server) {
	b, ended := s.open(t, "agents", kv(key)), s.open(t, "agents", kv(key))
	must(t, s.root.Sys().Seal())
	forget(b)
	_, err := b.Secret(t.Context(), key)
	wantError(t, err, "sealed")
	wantError(t, ended.Close(t.Context()), "left to expire")

	_, err = s.root.Sys().Unseal(s.unsealKey)
	must(t, err)
	// As if the token had expired meanwhile.
	eventually(t, "Vault to unseal", func() bool { return s.root.Auth().Token().RevokeAccessor(b.Accessor()) == nil })
	forget(b)
	wantSecret(t, b, key, "hunter2")
	must(t, ended.Close(t.Context()))

	must(t, s.root.Auth().Token().RevokeAccessor(b.Accessor()))
	must(t, b.Close(t.Context())) // a token that is gone needs no revoking
}

func testAgentsVariables(t *testing.T, s *server) {
	for name, value := range map[string]string{
		"VAULT_TOKEN": "root-token", "VAULT_AGENT_ADDR": "http://127.0.0.1:1", "VAULT_CACERT": "/absent",
		"VAULT_SKIP_VERIFY": "true", "VAULT_WRAP_TTL": "1m", "VAULT_HEADERS": "{",
	} {
		t.Setenv(name, value)
	}
	b := s.open(t, "agents", kv(key))
	wantSecret(t, b, key, "hunter2")
	must(t, b.Close(t.Context()))

	config := s.task(t, "agents")
	config.CACert = ""
	_, err := Open(t.Context(), config, "agents", []plan.Credential{kv(key)}, ignore, noWait(t))
	wantError(t, err, "unknown authority")
	config.Address = ""
	_, err = Open(t.Context(), config, "agents", []plan.Credential{kv(key)}, ignore, noWait(t))
	wantError(t, err, "this node has no Vault")
	if os.Getenv("VAULT_TOKEN") != "root-token" {
		t.Error("the variables were not restored")
	}
}

func testCallersToken(t *testing.T, s *server) {
	run := func() error {
		b, err := Open(t.Context(), Config{}, "", []plan.Credential{kv(key)}, ignore, noWait(t))
		if err != nil {
			return err
		}
		wantSecret(t, b, key, "hunter2")
		return b.Close(t.Context())
	}
	t.Setenv("HOME", t.TempDir())
	wantError(t, run(), "VAULT_ADDR is not set")
	t.Setenv("VAULT_ADDR", s.root.Address())
	t.Setenv("VAULT_CACERT", s.caCert)
	wantError(t, run(), "set VAULT_TOKEN")
	must(t, os.WriteFile(filepath.Join(os.Getenv("HOME"), ".vault-token"), []byte("root-token\n"), 0o600))
	must(t, run())
	t.Setenv("VAULT_TOKEN", "hunter2")
	wantError(t, run(), "your token must be valid")
	t.Setenv("VAULT_TOKEN", "root-token")
	must(t, run()) // and the first run did not revoke it
}
