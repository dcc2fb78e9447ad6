//go:build e2e

package serve_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

func TestAKeyNeverSeesAnothersSandboxes(t *testing.T) {
	s := serve(t)
	hers, his := s.create(alice, `{}`), s.create(bob, `{}`)
	wantIDs(t, s.list(alice), hers.ID)
	wantIDs(t, s.list(bob), his.ID)
	wantIDs(t, s.list(carol))

	unknown := s.as(bob, "GET /sandboxes/aaaaaaaaaaaaaaaaaaaa", "").want(http.StatusNotFound)
	for _, route := range []string{
		"GET ", "DELETE ", "POST /connect", "POST /resume", "POST /timeout", "POST /pause", "GET /metrics", "POST /fork",
		"POST /snapshots", "GET /patch", "POST /verify", "GET /record", "GET /record/audit.jsonl",
	} {
		body := `{"timeout": 1}`
		if route == "POST /pause" { // which takes none
			body = ""
		}
		for _, key := range []string{bob, carol} {
			s.as(key, strings.Replace(route, " ", " "+hers.path(), 1), body).want(http.StatusNotFound, string(unknown.body))
		}
	}

	health := func(header, token string) reply {
		return s.do("GET /health", "", "E2b-Sandbox-Id", hers.ID, header, token)
	}
	health("X-Access-Token", hers.AccessToken).want(http.StatusNoContent)
	health("X-Access-Token", his.AccessToken).want(http.StatusUnauthorized)
	health("X-Access-Token", "").want(http.StatusUnauthorized)
	health("E2b-Traffic-Access-Token", hers.TrafficToken).want(http.StatusUnauthorized) // which is only for ports
	s.do("GET /files?path=/etc/passwd&signature=v1_wrong", "").want(http.StatusUnauthorized)

	s.as(alice, "DELETE "+hers.path(), "").want(http.StatusNoContent)
	s.as(alice, "GET "+hers.path()+"/record", "").want(http.StatusOK, `"serve.key": "alice"`)
	s.as(bob, "GET "+hers.path()+"/record", "").want(http.StatusNotFound, string(unknown.body))
}

func TestRefusals(t *testing.T) {
	s := serve(t, "--timeout", "10m", "--allow", "example.test")
	s.do("GET /v2/sandboxes", "").want(http.StatusUnauthorized, "E2B_API_KEY")
	s.do("GET /nowhere", "").want(http.StatusUnauthorized)
	s.as(alice, "GET /nowhere", "").want(http.StatusNotImplemented, "GET /nowhere is not supported")
	s.as(alice, "GET /v2/sandboxes?colour=red", "").want(http.StatusBadRequest, "colour")
	s.as(alice, "POST /v2/sandboxes", strings.Repeat(" ", 1<<20)).want(http.StatusRequestEntityTooLarge, "512KiB")
	s.as(alice, "POST /v2/sandboxes", `{"templateID": "pyton"}`).want(http.StatusNotFound, "pyton", "(base)")

	for body, phrase := range map[string]string{
		`[]`:                                 "JSON object",
		`{"timeout": "soon"}`:                "timeout",
		`{"timeout": -1}`:                    "negative",
		`{"timeout": 601}`:                   "at most 600 seconds",
		`{"iam": {"tokens": {"a": {}}}}`:     `\"iam\" is not supported`,
		`{"network": {"httpsPorts": [1]}}`:   `\"httpsPorts\" is not supported`,
		`{"envVars": {"A=B": ""}}`:           "env",
		`{"cpuCount": 2}`:                    "only lower",
		`{"memoryMB": 513}`:                  "only lower",
		`{"network": {"allowOut": ["*"]}}`:   "not within the template's allow list",
		`{"templateID": "` + image(t) + `"}`: "a path on the host",
		`{"templateID": "localhost:1/a:b"}`:  "internal registry",

		`{"network": {"allowPublicTraffic": true}}`:                 "public_ports=true",
		`{"network": {"maskRequestHost": "a b"}}`:                   "takes a host",
		`{"metadata": {"a": "` + strings.Repeat("a", 1<<16) + `"}}`: "60KiB",
	} {
		s.as(alice, "POST /v2/sandboxes", body).want(http.StatusBadRequest, phrase)
	}
	wantIDs(t, s.running())

	b := s.create(alice, `{"timeout": 600, "memoryMB": 256, "mcp": null, "volumeMounts": [], "network": {"rules": {}}}`)
	s.as(alice, "GET "+b.path(), "").want(http.StatusOK, `"memoryMB":256`)
	s.as(alice, "POST "+b.path()+"/timeout", `{"timeout": 601}`).want(http.StatusBadRequest, "limits.timeout")
}

func TestRateLimit(t *testing.T) {
	s := serve(t)
	s.as(carol, "GET /templates/aliases/base", "").want(http.StatusOK)
	eventually(t, func() error {
		for range 100 {
			if r := s.as(carol, "GET /templates/aliases/base", ""); r.status != http.StatusOK {
				r.want(http.StatusTooManyRequests, "requests_per_second")
				return nil
			}
		}
		return errors.New("every request got through")
	})
	s.as(alice, "GET /templates/aliases/base", "").want(http.StatusOK)
}

func TestQuota(t *testing.T) {
	s := serve(t)
	first := s.create(bob, `{}`)
	s.create(bob, `{}`)
	s.as(bob, "POST /sandboxes", `{}`).want(http.StatusTooManyRequests, "maximum number of concurrent sandboxes, which is 2")
	s.stop(syscall.SIGKILL)
	s.start().as(bob, "POST /sandboxes", `{}`).want(http.StatusTooManyRequests)

	// A sandbox that ends by itself frees its place.
	s.as(bob, "POST "+first.path()+"/timeout", `{"timeout": 0}`).want(http.StatusNoContent)
	s.awaitRunning(1)
	s.as(bob, "GET "+first.path()+"/record", "").want(http.StatusOK, `"outcome": "timeout"`, "expired")
	s.create(bob, `{}`)
}

func (s *server) awaitRunning(count int) (names []string) {
	s.t.Helper()
	eventually(s.t, func() error {
		names = s.running()
		if len(names) != count {
			return fmt.Errorf("%d sandboxes are running, and not %d", len(names), count)
		}
		return nil
	})
	return names
}

// rush makes 100 creates at once, each of which must succeed or be refused with a status.
// It then kills what it got, after which nothing may be running.
func (s *server) rush(refusal int) (created int) {
	s.t.Helper()
	replies := make([]reply, 100)
	var group sync.WaitGroup
	for i := range replies {
		group.Go(func() { replies[i] = s.as(alice, "POST /v2/sandboxes", `{"timeout": 1500}`) })
	}
	group.Wait()

	var ids []string
	for _, r := range replies {
		if r.status != http.StatusCreated {
			r.want(refusal, `"message"`)
			continue
		}
		var b sandbox
		r.into(&b)
		s.wantOutput(b, "ls /tmp; touch /tmp/used", "")
		ids = append(ids, b.ID)
	}
	wantIDs(s.t, s.list(alice), ids...)
	for i, id := range ids {
		group.Go(func() { replies[i] = s.as(alice, "DELETE /sandboxes/"+id, "") })
	}
	group.Wait()
	for _, r := range replies[:len(ids)] {
		r.want(http.StatusNoContent)
	}
	s.stop(syscall.SIGTERM)
	wantIDs(s.t, s.running())
	return len(ids)
}

func TestAHundredCreatesAtOnce(t *testing.T) {
	s := serve(t, "--warm", "4", "--disk", "16MiB")
	s.awaitLog("pool is full")
	if created := s.rush(http.StatusTooManyRequests); created != 60 {
		t.Errorf("%d were created, and the quota is 60", created)
	}
}

func TestTLS(t *testing.T) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	self := &x509.Certificate{
		Subject: pkix.Name{CommonName: "serve"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
	}
	signed, err := x509.CreateCertificate(rand.Reader, self, self, private.Public(), private)
	must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	must(t, err)
	cert := write(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed})))

	s := serve(t, "--tls-cert", cert, "--tls-key", write(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))))
	s.Env = []string{"SSL_CERT_FILE=" + cert, "NODE_EXTRA_CA_CERTS=" + cert}
	s.run(t, python, "lifecycle.py")
	s.run(t, node, "lifecycle.cjs")
}

func TestThereIsNoUnauthenticatedMode(t *testing.T) {
	for _, flags := range [][]string{nil, {"--api-key-file", write(t, "keys", "# none yet\n")}} {
		output, err := exec.CommandContext(t.Context(), testbed.Paddock(t), append([]string{"serve", "--state-dir", t.TempDir()}, flags...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(output), "openssl rand") {
			t.Errorf("with %v: %v: %s", flags, err, output)
		}
	}
}
