package vault

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A server is a real Vault on loopback, with TLS, that trusts the identities
// we sign. It has KV version 2 at secret/ and version 1 at team/old/.
type server struct {
	root      *api.Client
	caCert    string
	unsealKey string
	signer    ed25519.PrivateKey
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// eventually polls for what Vault announces in no other way.
func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !done(); time.Sleep(100 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

func startServer(t *testing.T) *server {
	program := testenv.NeedProgram(t, "vault")
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "VAULT_") {
			t.Setenv(name, "")
		}
	}
	dir := t.TempDir()
	t.Setenv("HOME", dir)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	address := listener.Addr().String()
	listener.Close()
	log, err := os.Create(filepath.Join(dir, "log"))
	must(t, err)
	defer log.Close()

	cmd := exec.Command(program, "server", "-dev-tls", "-dev-tls-cert-dir="+dir, "-dev-no-store-token",
		"-dev-root-token-id=root-token", "-dev-listen-address="+address)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	// The signal comes when the thread that started Vault ends, and the keyring's calls end theirs.
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	must(t, cmd.Start())
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // it is always killed
		close(exited)
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // unless it has exited
		<-exited
	})

	s := &server{caCert: filepath.Join(dir, "vault-ca.pem")}
	eventually(t, "Vault to start", func() bool {
		text, _ := os.ReadFile(log.Name())
		select {
		case <-exited:
			t.Fatalf("Vault exited:\n%s", text)
		default:
		}
		_, rest, _ := strings.Cut(string(text), "Unseal Key: ")
		key, _, ok := strings.Cut(rest, "\n")
		s.unsealKey = key
		return ok
	})
	s.root, err = newClient(Config{Address: "https://" + address, CACert: s.caCert})
	must(t, err)
	s.root.SetToken("root-token")
	s.configure(t)
	return s
}

func (s *server) configure(t *testing.T) {
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	s.signer = private
	der, err := x509.MarshalPKIXPublicKey(public)
	must(t, err)
	s.write(t, "sys/auth/jwt-paddock", map[string]any{"type": "jwt"})
	s.write(t, "auth/jwt-paddock/config", map[string]any{
		"jwt_validation_pubkeys": string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})),
		"jwt_supported_algs":     "EdDSA",
	})
	s.write(t, "sys/mounts/team/old", map[string]any{"type": "kv"})
	s.write(t, "sys/policy/agents", map[string]any{"policy": `
		path "secret/data/agents/*" { capabilities = ["read"] }
		path "team/old/*"           { capabilities = ["read"] }`})
	s.role(t, "agents", nil)
	eventually(t, "the KV engine", func() bool {
		_, err := s.root.KVv2("secret").Put(t.Context(), "agents/key", map[string]any{"value": "hunter2"})
		return err == nil
	})
}

func (s *server) write(t *testing.T, path string, data map[string]any) {
	t.Helper()
	_, err := s.root.Logical().Write(path, data)
	must(t, err)
}

func (s *server) put(t *testing.T, key string, value any) {
	t.Helper()
	s.write(t, "secret/data/"+key, map[string]any{"data": map[string]any{"value": value}})
}

func (s *server) role(t *testing.T, name string, settings map[string]any) {
	t.Helper()
	role := map[string]any{
		"role_type": "jwt", "user_claim": "sub", "bound_audiences": "paddock", "token_policies": "agents",
		"bound_claims": map[string]any{"nomad_namespace": "agents"},
	}
	maps.Copy(role, settings)
	s.write(t, "auth/jwt-paddock/role/"+name, role)
}

// task returns the configuration of a new task in a namespace.
func (s *server) task(t *testing.T, namespace string) Config {
	id, _ := writeIdentity(t, s.signer, namespace)
	return Config{Address: s.root.Address(), CACert: s.caCert, Identity: &id}
}

func (s *server) open(t *testing.T, role string, credentials ...plan.Credential) *Broker {
	t.Helper()
	b, err := Open(t.Context(), s.task(t, "agents"), role, credentials, ignore, noWait(t))
	must(t, err)
	return b
}

// token returns what Vault knows of a token, or nil if it is gone.
func (s *server) token(t *testing.T, accessor string) *api.Secret {
	t.Helper()
	token, err := s.root.Auth().Token().LookupAccessor(accessor)
	if err != nil && !strings.Contains(err.Error(), "invalid accessor") && !strings.Contains(err.Error(), "bad token") {
		t.Fatal(err)
	}
	return token
}

// tokens counts the live tokens, the root token among them.
func (s *server) tokens(t *testing.T) int {
	t.Helper()
	list, err := s.root.Logical().List("auth/token/accessors")
	must(t, err)
	return len(list.Data["keys"].([]any))
}

// writeIdentity lays out an identity as Nomad does.
func writeIdentity(t *testing.T, signer ed25519.PrivateKey, namespace string) (id Identity, jwt string) {
	id = Identity{AllocID: "alloc-1", Namespace: namespace, Task: "agent"}
	id.File = filepath.Join(t.TempDir(), id.AllocID, id.Task, "private", "paddock.jwt")
	claims, err := json.Marshal(map[string]any{
		"sub": "global:" + namespace + ":job:group:agent:paddock", "aud": "paddock",
		"nbf": time.Now().Unix(), "exp": time.Now().Add(time.Hour).Unix(),
		"nomad_allocation_id": id.AllocID, "nomad_namespace": id.Namespace, "nomad_task": id.Task,
	})
	must(t, err)
	encode := base64.RawURLEncoding.EncodeToString
	jwt = fmt.Sprintf("%s.%s", encode([]byte(`{"alg":"EdDSA"}`)), encode(claims))
	jwt += "." + encode(ed25519.Sign(signer, []byte(jwt)))
	must(t, os.MkdirAll(filepath.Dir(id.File), 0o700))
	must(t, os.WriteFile(id.File, []byte(jwt), 0o600))
	return id, jwt
}

func kv(path string) plan.Credential {
	return plan.Credential{Name: path, Vault: &plan.VaultSecret{Path: path, Fields: []string{"value"}}}
}

// wantError fails unless err has the phrase, and nothing that looks like a
// secret, a JWT or a token.
func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Fatalf("got %v, want an error with %q", err, phrase)
	}
	for _, secret := range []string{"hunter2", "eyJ", "hvs.", "hvb.", "root-token"} {
		if strings.Contains(err.Error(), secret) {
			t.Errorf("the error gives away a secret: %v", err)
		}
	}
}

func wantSecret(t *testing.T, b *Broker, name, want string) {
	t.Helper()
	if secret, err := b.Secret(t.Context(), name); err != nil || secret.Reveal() != want {
		t.Errorf("%s is %q, %v, want %q", name, secret.Reveal(), err, want)
	}
}

func ignore(TokenEvent) {}
