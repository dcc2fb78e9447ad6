package egress

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A clientCertificate is self-signed.
type clientCertificate struct {
	pem   string // with its key
	trust *x509.CertPool
	// seen counts the handshakes in which a server got any certificate.
	seen atomic.Int32
}

func newClientCertificate(key crypto.Signer) *clientCertificate {
	if key == nil {
		key = must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "task"}, NotAfter: time.Now().Add(time.Hour)}
	c := &clientCertificate{trust: x509.NewCertPool()}
	c.pem = string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))}))
	c.trust.AppendCertsFromPEM([]byte(c.pem))
	c.pem += string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))}))
	return c
}

func (c *clientCertificate) serverTLS() *tls.Config {
	config := serverTLS()
	config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, c.trust
	config.VerifyConnection = func(tls.ConnectionState) error {
		c.seen.Add(1)
		return nil
	}
	return config
}

// serveGreeting speaks first, as a mail server does, and then echoes.
func (c *clientCertificate) serveGreeting(t *testing.T, version uint16) *upstream {
	config := c.serverTLS()
	config.MaxVersion = version
	return serveTCP(t, func(conn net.Conn) {
		secure := tls.Server(conn, config)
		if _, err := io.WriteString(secure, "220 ready\n"); err == nil {
			echo(secure)
		}
	})
}

func (c *clientCertificate) serveWeb(t *testing.T) *upstream {
	u := listen(t, "127.0.0.1:0")
	server := &http.Server{Handler: http.HandlerFunc(hello), TLSConfig: c.serverTLS(), ErrorLog: log.New(io.Discard, "", 0)}
	t.Cleanup(func() { _ = server.Close() })
	go func() { _ = server.ServeTLS(u, "", "") }()
	return u
}

func (c *clientCertificate) start(t *testing.T, o options) *testSandbox {
	o.configure = func(cfg *handlerConfig) {
		cfg.Secret = func(_ context.Context, name string) (string, error) {
			if name == cfg.Plan.Credentials[0].CertificateName() {
				return c.pem, nil
			}
			return secret, nil
		}
	}
	return start(t, o)
}

func isLogin(e record.Event) bool { return e.Type == record.TypeLogin }

func TestClientCertificateForAnyProtocol(t *testing.T) {
	_, edwards, _ := ed25519.GenerateKey(nil)
	for _, key := range []crypto.Signer{nil, edwards, must(rsa.GenerateKey(rand.Reader, 2048))} {
		for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
			c := newClientCertificate(key)
			host := c.serveGreeting(t, version).as("a.test")
			s := c.start(t, withCredential(host, `protocol = "tls"`, "max_requests = 1"))
			conn := s.dialTLS(host)
			converse(t, conn, "", "220 ready\n")
			converse(t, conn, "\x00ping", "\x00ping")
			if logins := s.recorded(isLogin); len(logins) != 1 || logins[0].User != "task" || logins[0].Result != record.OK || logins[0].Credential != "key" {
				t.Errorf("recorded %+v", logins)
			}
			s.get("https://"+host).want(403, "all 1 requests")
			equal(t, "certificates seen", c.seen.Load(), 1)
		}
	}
}

func TestClientCertificateKeepsRequestRules(t *testing.T) {
	eachVersion(t, func(t *testing.T, version int) {
		c := newClientCertificate(nil)
		host := c.serveWeb(t).as("a.test")
		byJob := withCredential(host, `protocol = "tls"`)
		byJob.job += fmt.Sprintf("\negress {\nrule {\nhost = %q\npaths = [\"/open\"]\n}\n}", host)
		const certificate = "certificate {\npki = \"pki\"\ncommon_name = \"task\"\n}"
		alone := withCredential(host, `paths = ["/open"]`, certificate)
		alone.policy = strings.Replace(alone.policy, `from_env = "UNUSED"`, "", 1)
		for _, test := range []struct {
			options
			who string
		}{
			{withCredential(host, `protocol = "tls"`, `paths = ["/open"]`), "stranger"}, {byJob, "stranger"}, {alone, "stranger"},
			{withCredential(host, `paths = ["/open"]`, certificate), "friend"},
		} {
			s := c.start(t, test.options)
			s.do(s.client(version), http.MethodGet, "https://"+host+"/open").want(200, fmt.Sprintf("hello %s over HTTP/%d", test.who, version))
			s.do(s.client(version), http.MethodGet, "https://"+host+"/closed").want(403, "/closed")
			if requests := s.recorded(isRequest); len(requests) != 1 || requests[0].Credential != "key" || requests[0].Path != "/open" {
				t.Errorf("recorded %+v", requests)
			}
			conn := s.dialTLS(host)
			must(io.WriteString(conn, "\x00 not HTTP, so that no rule could apply\r\n\r\n"))
			if got, _ := io.ReadAll(conn); len(got) > 0 {
				t.Errorf("the server answered %q", got)
			}
			s.wantDenial("a.test", "only HTTP")
		}
	})
}

func TestWrongServerGetsNoCertificate(t *testing.T) {
	c := newClientCertificate(nil)
	server := c.serveWeb(t)
	otherCA, rightCA := filepath.Join(t.TempDir(), "other.pem"), filepath.Join(t.TempDir(), "right.pem")
	_ = os.WriteFile(otherCA, []byte(c.pem), 0o600)
	_ = os.WriteFile(rightCA, upstreamCert().pem, 0o600)
	for host, ca := range map[string]string{server.as("c.test"): rightCA, server.as("a.test"): otherCA} {
		s := c.start(t, withCredential(host, `protocol = "tls"`, fmt.Sprintf("ca_cert = %q", ca)))
		s.get("https://"+host).want(502, "x509", "ca_cert")
		if logins := s.recorded(isLogin); len(logins) != 1 || logins[0].Result != "" || c.seen.Load() != 0 {
			t.Errorf("the server saw %d certificates, and the record has %+v", c.seen.Load(), logins)
		}
	}
	host := server.as("a.test")
	c.start(t, withCredential(host, `protocol = "tls"`, fmt.Sprintf("ca_cert = %q", rightCA))).get("https://" + host).want(200)
	newClientCertificate(nil).start(t, withCredential(host, `protocol = "tls"`)).get("https://" + host).want(502)
}

func TestARefusedCertificateIsExplainedToAClientThatSpeaksLate(t *testing.T) {
	config, refused := newClientCertificate(nil).serverTLS(), make(chan error, 2)
	host := serveTCP(t, func(conn net.Conn) { refused <- tls.Server(conn, config).Handshake() }).as("a.test")
	conn := newClientCertificate(nil).start(t, withCredential(host, `protocol = "tls"`)).dialTLS(host)
	if ours, theirs := conn.Handshake(), <-refused; ours != nil || theirs == nil {
		t.Fatalf("the client's handshake gave %v, and the server's %v", ours, theirs)
	}
	time.Sleep(20 * time.Millisecond) // for the refusal to reach the gateway first
	converse(t, conn, "GET / HTTP/1.1\r\nHost: "+host+"\r\n\r\n", "HTTP/1.1 502")
}

func TestMalformedTLSIsRefused(t *testing.T) {
	c := newClientCertificate(nil)
	for _, junk := range []string{"220 no TLS here\r\n", "\x16\x03\x03\xff\xff" + strings.Repeat("x", 1<<16), "\x16\x03\x03\x00\x04\x02\xff\xff\xff"} {
		server := serveTCP(t, func(conn net.Conn) {
			_, _ = io.WriteString(conn, junk)
			_, _ = io.Copy(io.Discard, conn)
		})
		host := server.as("a.test")
		s := c.start(t, withCredential(host, `protocol = "tls"`))
		s.get("https://"+host).want(502, "tls:")

		conn := s.dial(host)
		_, _ = io.WriteString(conn, junk)
		_ = conn.CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
		s.wantDenial("a.test", "TLS")
		equal(t, "connections", server.conns.Load(), 1)
	}
}

func TestRevokingACertificateEndsItsSessions(t *testing.T) {
	c := newClientCertificate(nil)
	host := c.serveGreeting(t, tls.VersionTLS13).as("a.test")
	o := withCredential(host, `protocol = "tls"`)
	var access *liveAccess
	o.configure = func(cfg *handlerConfig) {
		access = newLiveAccess(plan.Access{Plan: cfg.Plan})
		cfg.Access = access
	}
	s := start(t, o)
	s.secret.Store(c.pem)
	conn := s.dialTLS(host)
	converse(t, conn, "", "220 ready\n")
	access.update(func(a *plan.Access) { a.RevokedCredentials = []string{"key"} })
	wantReset(t, conn)
	s.get("https://"+host).want(403, "revoked")
	access.update(func(a *plan.Access) { a.RevokedCredentials = nil })
	converse(t, s.dialTLS(host), "", "220 ready\n")
}

func FuzzSignHandshake(f *testing.F) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	f.Add(clientContext, uint(crypto.SHA256), false)
	f.Add(bytes.ReplaceAll(clientContext, []byte("client"), []byte("server")), uint(crypto.SHA256), false)
	f.Add([]byte("\x01\x00\x00\x10\x03\x03 the rest of a hash"), uint(0), false)
	f.Add([]byte("eyJhbGciOiJFUzI1NiJ9.e30"), uint(crypto.SHA256), true)
	f.Fuzz(func(t *testing.T, message []byte, hash uint, pss bool) {
		_, err := signHandshake(key, gateway.HandshakeStep{Sign: message, Hash: crypto.Hash(hash), PSS: pss})
		if err == nil && (hash == 0 || message[0] != 1 && !bytes.Contains(message, []byte("client CertificateVerify"))) {
			t.Errorf("signed %q with hash %d", message, hash)
		}
	})
}
