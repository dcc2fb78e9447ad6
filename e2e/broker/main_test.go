//go:build e2e

// Package broker_test uses credentials under a real Nomad and a real Vault, which
// the tests share. Third parties' APIs are stand-ins that check what they are sent.
package broker_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/jobs"
)

// keys holds the SSH keys of alice, who is an approver, and mallory, who is not.
const keys = "/run/keys/"

// shared is nil until a test needs it.
var shared *cluster.Cluster

func TestMain(m *testing.M) {
	if program, _ := os.Executable(); program == pgxProgram {
		if err := usePgx(context.Background()); err != nil {
			log.Fatal(err)
		}
		return
	}
	testbed.Main(runFunc(func() int {
		code := m.Run()
		if shared == nil {
			return code
		}
		if err := shared.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
		return code
	}))
}

type runFunc func() int

func (f runFunc) Run() int { return f() }

// begin starts every test, and checks for leaks once its jobs have stopped.
func begin(t *testing.T) {
	t.Helper()
	testbed.Paddock(t)
	for _, program := range []string{"nomad", "vault", "ssh-keygen"} {
		testenv.NeedProgram(t, program)
	}
	if shared == nil {
		startCluster(t)
	}
	testbed.CheckLeaks(t, shared.Nomad.StateDir)
}

func startCluster(t *testing.T) {
	must(t, os.MkdirAll(keys, 0o700))
	for _, name := range []string{"alice", "mallory"} {
		onHost(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys+name)
	}
	var err error
	shared, err = cluster.Start(context.Background(), map[string]string{
		"coding.hcl":   strings.Replace(jobs.CodingPolicy, `"qemu"]`, `"qemu", "namespace"]`, 1),
		"issued.hcl":   read(t, "testdata/issued.hcl"),
		"postgres.hcl": read(t, "testdata/postgres.hcl"),
		"ssh.hcl":      sshPolicy(t),
		"spending.hcl": spendingPolicy(t),
		"tests.hcl":    strings.ReplaceAll(read(t, "testdata/policy.hcl"), "ALICE", strings.TrimSpace(read(t, keys+"alice.pub"))),
	})
	must(t, err)
	asAdmin(t, `
		vault audit enable -path=raw file file_path="$DIR/raw.audit" log_raw=true
		vault audit enable file file_path="$DIR/vault.audit" hmac_accessor=false
		vault secrets enable -path=old kv
		vault secrets enable rabbitmq
		vault write rabbitmq/roles/agent tags=management
		vault secrets enable ssh
		vault write ssh/roles/agent key_type=otp default_user=agent cidr_list=192.0.2.0/24
		vault secrets enable pki
		vault write -field=serial_number pki/root/generate/internal common_name=agents key_type=ec ttl=24h
		vault secrets enable database
		`+writeBriefRole+`
		"$PADDOCK" vault init --policy "$POLICY" --node 127.0.0.1 --database-role database/creds/agents=orders:writers --apply`)
}

// asAdmin runs a script with Vault's root token.
func asAdmin(t *testing.T, script string) {
	t.Helper()
	must(t, shared.Vault.Run(t.Context(), "set -eu\n"+script, "DIR="+shared.Nomad.Dir, "POLICY="+shared.Nomad.Policy, "PADDOCK="+testbed.Paddock(t)))
}

func write(t *testing.T, path string, data map[string]any) {
	t.Helper()
	_, err := shared.Vault.Logical().Write(path, data)
	must(t, err)
}

// newSecret stores a new value in the KV engine at secret/, and returns it.
func newSecret(t *testing.T, key string) string {
	t.Helper()
	value := "s3cr3t+/" + rand.Text()
	write(t, "secret/data/"+key, map[string]any{"data": map[string]any{"key": value}})
	return value
}

// toolsImage has a shell, curl, git and Python.
func toolsImage(t *testing.T) string {
	return image(t, "tools", func() (v1.Image, error) {
		base, err := testimage.Python()
		must(t, err)
		return testimage.WithPrograms(base, "/usr/bin/curl", "/usr/bin/git", "/usr/lib/git-core/git-remote-https")
	})
}

// curlImage is small enough to read whole from an emulated guest.
func curlImage(t *testing.T) string {
	return image(t, "curl", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(t, err)
		return testimage.WithPrograms(base, "/usr/bin/curl")
	})
}

// image builds an image once, where the policy admits it.
func image(t *testing.T, name string, build func() (v1.Image, error)) string {
	t.Helper()
	dir := "/run/images/" + name
	if _, err := os.Stat(dir); err != nil {
		img, err := build()
		must(t, err)
		must(t, testimage.WriteLayout(dir, img))
	}
	return "oci:" + dir
}

// serve puts an HTTPS server on the testbed's internet.
func serve(t *testing.T, name string, handler http.HandlerFunc) {
	t.Helper()
	must(t, testbed.Internet.Host(t, name).ServeHTTPS(443, handler))
}

func onHost(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s", program, args, err, out)
	}
	return string(out)
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), time.Minute, try))
}

func lacking(got string, phrases ...string) error {
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			return fmt.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
	return nil
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	if err := lacking(got, phrases...); err != nil {
		t.Error(err)
	}
}
