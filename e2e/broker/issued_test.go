//go:build e2e

package broker_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

var privateKey = regexp.MustCompile(`-----BEGIN PRIVATE KEY-----\n[\w+/=\n]+-----END PRIVATE KEY-----\n`)

// keyOf finds a certificate's key in a process's memory, and returns it as PEM has it and as a number.
func keyOf(t *testing.T, certificate *x509.Certificate, memory []byte) (line, scalar string) {
	t.Helper()
	for _, text := range privateKey.FindAll(memory, -1) {
		block, _ := pem.Decode(text)
		if block == nil {
			continue
		}
		parsed, _ := x509.ParsePKCS8PrivateKey(block.Bytes)
		if key, ok := parsed.(*ecdsa.PrivateKey); ok && key.PublicKey.Equal(certificate.PublicKey) {
			raw, err := key.Bytes()
			must(t, err)
			return strings.Split(string(text), "\n")[2], string(raw)
		}
	}
	t.Fatal("the search missed the certificate's key in the supervisor")
	return "", ""
}

func TestIssuedSecretsStayOutsideAndEndWithTheirTask(t *testing.T) {
	begin(t)
	i, accessLog := serveIssuers(t), serveBilling(t)
	for _, end := range []string{"stopped", "killed"} {
		t.Run(end, func(t *testing.T) {
			isolation := anyIsolation(t)
			if end == "killed" {
				isolation = testbed.StrongestIsolation(t, testbed.DefaultProbe)
			}
			control := "planted" + strings.ToLower(rand.Text()[:12])
			k := job{
				id: end, namespace: "issued", credentials: "crm calendar app billing", isolation: isolation, mhz: cluster.CoreMHz, task: fmt.Sprintf("env { CONTROL = %q }", control),
				script: `curl -sS https://$CONTROL.test/ https://crm.test/ https://calendar.test/ https://github.corp.test/api/v3/repos/acme/app \
					https://billing.test/invoices/1 https://billing.test/salaries https://impostor.test/invoices/2 https://login.test/token | tee /tmp/replies
					echo done; trap exit TERM; sleep 86400 & wait`,
			}.start(t)
			var out string
			eventually(t, func() error {
				out, _ = k.Output("stdout") // there is none at first
				return lacking(out, "done")
			})
			wantText(t, out, "hello client_credentials, you sent ****", "hello refresh_token, you sent ****", "hello installation, you sent ****",
				"hello CN="+end+".issued.agents.test", `is outside credential "billing"`, "not impostor.test", "login.test:443 is not in the allow list")
			certificate := certificateIn(t, out)
			if id := "[spiffe://corp.test/nomad/issued/" + end + "]"; fmt.Sprint(certificate.URIs) != id || time.Until(certificate.NotAfter) > 10*time.Minute {
				t.Errorf("the certificate is for %v, until %v", certificate.URIs, certificate.NotAfter)
			}
			if log := read(t, accessLog); !strings.Contains(log, "/invoices/1") || strings.Contains(log, "/invoices/2") || strings.Contains(log, "/salaries") {
				t.Errorf("nginx has logged:\n%s", log)
			}

			i.mu.Lock()
			// The gateway has only the tokens that it sends.
			secrets := map[string]string{"the client's secret": i.clientSecret, "the refresh token": i.refreshToken, "the app's key": strings.Split(i.appKey, "\n")[5]}
			tokens := map[string]string{}
			for token, grant := range i.live {
				tokens["a token of "+grant] = token
			}
			i.mu.Unlock()
			secrets["the certificate's key"], secrets["its scalar"] = keyOf(t, certificate, memoryOf(t, k.pid("supervisor")))
			search := func(place string, data []byte) {
				t.Helper()
				if !bytes.Contains(data, []byte(control)) {
					t.Errorf("the search missed the control in %s (%d bytes)", place, len(data))
				}
				for name, value := range secrets {
					if bytes.Contains(data, []byte(value)) {
						t.Errorf("%s is in %s", name, place)
					}
				}
			}
			search("the gateway's memory", memoryOf(t, k.pid("gateway")))
			maps.Copy(secrets, tokens)
			search("the guest's environment", []byte(k.sh("env; cat /proc/[0-9]*/environ")))
			search("the guest's files", []byte(k.sh("cd /; tar -c $(ls -A | grep -vxE 'proc|sys|dev') dev/shm")))
			search("the machine's memory", k.machineMemory())
			search("Paddock's state", filesUnder(t, filepath.Join(shared.Nomad.StateDir, "sandboxes")))

			id := k.sandbox().ID()
			if end == "stopped" {
				must(t, k.Job.Stop())
			} else {
				must(t, syscall.Kill(k.pid("supervisor"), syscall.SIGKILL))
			}
			e := k.wait()
			k.wantRevoked()
			i.wantOnlyTheSharedToken(t)
			eventually(t, func() error { // the kernel frees a key in the background
				if strings.Contains(read(t, "/proc/keys"), id) {
					return errors.New("a token is still in the keyring")
				}
				return nil
			})
			search("the record", filesUnder(t, e.Record))
			search("the logs", []byte(e.Stdout+e.Stderr+read(t, shared.Nomad.Dir, "client.log")))
			wantText(t, summaries(k.events(record.TypeCredential)), "crm: exchanged its secret at https://login.test/token", "crm: revoked its token",
				"app: revoked its token", "calendar: ", fmt.Sprintf("billing: got certificate %x", certificate.SerialNumber))
			wantText(t, summaries(k.events(record.TypeLogin)), "billing.test:443 as spiffe://corp.test/nomad/issued/"+end)
			wantText(t, summaries(k.events(record.TypeHTTP)), "billing.test:443/invoices/1 -> 200, with credential billing")
		})
	}
}

func TestAJobGetsNoOtherJobsCertificate(t *testing.T) {
	begin(t)
	for id, phrase := range map[string]string{"*": "cannot stand for {job}", "x/../payroll": "cannot stand for {job}", "payroll.issued": "could pass for another"} {
		job{id: id, namespace: "issued", credentials: "billing"}.place(t).wantRefusal(phrase)
	}

	// The script makes the same role as --apply.
	policy := writePolicy(t, read(t, "testdata/issued.hcl"))
	asAdmin(t, `vault delete pki/roles/paddock-billing; "$PADDOCK" vault init --node 127.0.0.1 --policy `+policy+` | sh`)

	// Even with a task's own token, Vault signs for no other name.
	k := job{id: "intern", namespace: "issued", credentials: "billing"}.start(t)
	client, err := shared.Vault.Clone()
	must(t, err)
	client.SetToken(auditedAs(t, "raw.audit", k.accessors()[0])[0].Auth.ClientToken)
	const own, id = "/CN=intern.issued.agents.test", "URI:spiffe://corp.test/nomad/"
	for _, c := range []struct {
		subject, names string
		signed         bool
	}{
		{own, id + "issued/intern", true}, {own, id + "issued/payroll", false}, {own, id + "other/intern", false},
		{own, id + "issued/intern," + id + "issued/payroll", false}, {own, "DNS:billing.test", false}, {"/CN=payroll.issued.agents.test", id + "issued/intern", false},
	} {
		csr := onHost(t, "sh", "-c", `openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout "$0/key" -subj "$1" -addext "subjectAltName=$2" 2>/dev/null`,
			t.TempDir(), c.subject, c.names)
		if _, err := client.Logical().Write("pki/sign/paddock-billing", map[string]any{"csr": csr}); (err == nil) != c.signed {
			t.Errorf("%s %s: %v", c.subject, c.names, err)
		}
	}
}

func TestACertificateIsRenewed(t *testing.T) {
	begin(t)
	serveBilling(t)
	k := job{namespace: "issued", credentials: "brief-billing"}.start(t)
	first := certificateIn(t, k.sh("curl -sS https://billing.test/"))
	eventually(t, func() error {
		if next := certificateIn(t, k.sh("sleep 0.5; curl -sS https://billing.test/")); next.Equal(first) {
			return errors.New("it is the same certificate")
		}
		return nil
	})
}

func TestFallbackNeedsTheProfilesPermission(t *testing.T) {
	begin(t)
	first, second := newSecret(t, "issued/first"), newSecret(t, "issued/second")
	serve(t, "api.anthropic.com", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Api-Key") == first {
			http.Error(w, `{"error": {"message": "Your credit balance is too low to access the Anthropic API."}}`, http.StatusBadRequest)
		}
	})
	serve(t, "openrouter.ai", func(w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); bearer(r) == second {
			fmt.Fprintf(w, `{"path": %q, "asked": %s, "usage": {"input_tokens": 600, "output_tokens": 1}}`, r.URL.Path, body)
		}
	})
	const script = `for _ in 1 2 3; do curl -sSi https://api.anthropic.com/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model": "claude-test", "max_tokens": 9}'; done`
	k := job{namespace: "issued", credentials: "first-model", script: script}.place(t)
	wantText(t, k.output(), `{"path": "/api/v1/messages", "asked": {"model": "anthropic/claude-test"`, `not used: the task has used 1202 tokens, and credential "second-model" permits 1000`)
	wantText(t, summaries(k.events(record.TypeHTTP)), "it is out of credit", "with credential second-model as the fallback for first-model, 600 tokens in")

	if out := (job{namespace: "no-fallback", credentials: "first-model", script: script}).place(t).output(); strings.Count(out, "credit balance") != 3 {
		t.Errorf("a profile without the fallback got:\n%s", out)
	}
}
