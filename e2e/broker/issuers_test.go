//go:build e2e

package broker_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// The issuers are an OAuth server and GitHub Enterprise, with the APIs that take their tokens.
type issuers struct {
	clientSecret, appKey string

	mu           sync.Mutex
	refreshToken string
	// live has the grant by which each token was issued, or "" once it is revoked.
	live map[string]string
}

func serveIssuers(t *testing.T) *issuers {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	must(t, err)
	i := &issuers{clientSecret: rand.Text(), refreshToken: rand.Text(), live: map[string]string{}}
	i.appKey = string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)}))
	for path, data := range map[string]map[string]any{
		"crm": {"value": i.clientSecret}, "app": {"key": i.appKey}, "calendar": {"refresh_token": i.refreshToken, "client_secret": i.clientSecret},
	} {
		write(t, "secret/data/issued/"+path, map[string]any{"data": data})
	}
	for host, handler := range map[string]http.HandlerFunc{
		"login.test": i.oauth, "crm.test": i.api("client_credentials"), "calendar.test": i.api("refresh_token"), "github.corp.test": i.gitHub(key),
	} {
		serve(t, host, func(w http.ResponseWriter, r *http.Request) {
			i.mu.Lock()
			defer i.mu.Unlock()
			w.Header().Set("Content-Type", "application/json")
			handler(w, r)
		})
	}
	return i
}

func bearer(r *http.Request) string {
	return strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
}

func (i *issuers) issue(grant string) string {
	token := rand.Text()
	i.live[token] = grant
	return token
}

func (i *issuers) oauth(w http.ResponseWriter, r *http.Request) {
	reply := map[string]any{"token_type": "Bearer", "expires_in": 3600}
	_, password, _ := r.BasicAuth()
	switch grant := r.PostFormValue("grant_type"); {
	case password != i.clientSecret, grant == "refresh_token" && r.PostFormValue("refresh_token") != i.refreshToken:
		w.WriteHeader(http.StatusUnauthorized)
		return
	case r.URL.Path == "/revoke":
		i.live[r.PostFormValue("token")] = ""
		return
	case grant == "refresh_token":
		i.refreshToken = rand.Text()
		reply["refresh_token"] = i.refreshToken
	}
	reply["access_token"] = i.issue(r.PostFormValue("grant_type"))
	_ = json.NewEncoder(w).Encode(reply)
}

func (i *issuers) api(grant string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if i.live[bearer(r)] != grant {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		fmt.Fprintf(w, "hello %s, you sent %s\n", grant, bearer(r))
	}
}

func (i *issuers) gitHub(key *rsa.PrivateKey) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var claims jwt.Claims
		token, err := jwt.ParseSigned(bearer(r), []jose.SignatureAlgorithm{jose.RS256})
		isApp := err == nil && token.Claims(key.Public(), &claims) == nil && claims.Validate(jwt.Expected{Issuer: "12"}) == nil
		body, _ := io.ReadAll(r.Body)
		switch route := r.Method + " " + strings.TrimPrefix(r.URL.Path, "/api/v3") + string(body); {
		case isApp && route == "GET /orgs/acme/installation":
			fmt.Fprint(w, `{"id": 7}`)
		case isApp && route == `POST /app/installations/7/access_tokens{"repositories":["app"]}`:
			fmt.Fprintf(w, `{"token": %q, "expires_at": %q}`, i.issue("installation"), time.Now().Add(time.Hour).Format(time.RFC3339))
		case route == "DELETE /installation/token":
			i.live[bearer(r)] = ""
		default:
			i.api("installation")(w, r)
		}
	}
}

// wantOnlyTheSharedToken checks that each task's own tokens are revoked, and that Vault has the refresh token that works.
func (i *issuers) wantOnlyTheSharedToken(t *testing.T) {
	t.Helper()
	i.mu.Lock()
	defer i.mu.Unlock()
	live := strings.Join(slices.Collect(maps.Values(i.live)), "")
	stored, err := shared.Vault.KVv2("secret").Get(t.Context(), "issued/calendar")
	must(t, err)
	if live != "refresh_token" || len(i.live) < 3 || stored.Data["refresh_token"] != i.refreshToken {
		t.Errorf("the tokens are %v and %s, and Vault has %v", i.live, i.refreshToken, stored.Data)
	}
}

// serveBilling runs nginx at billing.test and impostor.test, with a certificate for the first. It
// requires a client certificate from Vault's PKI, and answers with that. It returns the path of its access log.
func serveBilling(t *testing.T) (log string) {
	program, dir := testenv.NeedProgram(t, "nginx"), t.TempDir()
	host, impostor := testbed.Internet.Host(t, "billing.test"), testbed.Internet.Host(t, "impostor.test")
	must(t, host.WriteKeyPair(filepath.Join(dir, "server.pem")))
	ca, err := shared.Vault.Logical().Read("pki/cert/ca")
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, "clients.pem"), fmt.Append(nil, ca.Data["certificate"]), 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, `
		daemon off; master_process off; user root; pid pid;
		events {}
		http {
			client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
			log_format clients '$server_addr $ssl_client_serial $request';
			access_log access.log clients;
			server {
				listen %s:443 ssl; listen %s:443 ssl;
				ssl_protocols TLSv1.2 TLSv1.3;
				ssl_certificate server.pem; ssl_certificate_key server.pem;
				ssl_client_certificate clients.pem; ssl_verify_client on;
				location / { return 200 "hello $ssl_client_s_dn\n$ssl_client_raw_cert"; }
			}
		}`, host.Addr, impostor.Addr), 0o600))
	cmd := exec.Command(program, "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	cmd.Stderr = t.Output()
	must(t, host.Do(cmd.Start))
	t.Cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM) // it may have failed to start
		_ = cmd.Wait()
	})
	eventually(t, func() error {
		res, err := testbed.Client().Get("https://billing.test/")
		if err != nil {
			return err
		}
		defer res.Body.Close()
		page, _ := io.ReadAll(res.Body)
		return lacking(string(page), "No required SSL certificate was sent")
	})
	return filepath.Join(dir, "access.log")
}

// certificateIn returns the certificate in a reply from billing.test.
func certificateIn(t *testing.T, reply string) *x509.Certificate {
	t.Helper()
	block, _ := pem.Decode([]byte(reply))
	if block == nil {
		t.Fatalf("there is no certificate in:\n%s", reply)
	}
	certificate, err := x509.ParseCertificate(block.Bytes)
	must(t, err)
	return certificate
}
