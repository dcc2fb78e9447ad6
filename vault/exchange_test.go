package vault

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/paddock-sandbox/paddock/internal/sys/keyring"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// clientSecret needs the escapes of RFC 6749, section 2.3.1.
const clientSecret = "hunter2+/ %:"

func writeFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "secret")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// serveIssuer returns the URL of an HTTPS server, and the settings that trust it.
func serveIssuer(t *testing.T, handler http.HandlerFunc) (string, Outbound) {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	t.Cleanup(server.Close)
	return server.URL, Outbound{CA: writeFile(t, pemOf("CERTIFICATE", server.Certificate().Raw))}
}

// A strictIssuer replaces the refresh token at each use, ends the earlier access
// token, and revokes the grant if it sees a spent refresh token.
type strictIssuer struct {
	url      string
	outbound Outbound
	// onRefresh is called once a refresh token is spent, and before the reply.
	onRefresh func()

	mu           sync.Mutex
	refreshToken string
	live         map[string]bool
	issued       int
}

func serveStrictIssuer(t *testing.T) *strictIssuer {
	i := &strictIssuer{refreshToken: rand.Text(), live: map[string]bool{}, onRefresh: func() {}}
	i.url, i.outbound = serveIssuer(t, func(w http.ResponseWriter, r *http.Request) {
		i.mu.Lock()
		defer i.mu.Unlock()
		w.Header().Set("Content-Type", "application/json")
		_, password, _ := r.BasicAuth()
		password, _ = url.QueryUnescape(password)
		reply := map[string]any{"access_token": rand.Text(), "token_type": "Bearer", "expires_in": 3600}
		switch {
		case password != clientSecret && r.PostFormValue("client_secret") != clientSecret:
			w.WriteHeader(http.StatusUnauthorized)
			fmt.Fprint(w, `{"error": "invalid_client"}`)
			return
		case r.URL.Path == "/revoke":
			delete(i.live, r.PostFormValue("token"))
			return
		case r.PostFormValue("scope") != "read write" || r.PostFormValue("audience") != "crm":
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, `{"error": "invalid_scope"}`)
			return
		case r.PostFormValue("grant_type") == plan.GrantClientCredentials:
		case r.PostFormValue("refresh_token") != i.refreshToken:
			i.refreshToken = "revoked"
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, `{"error": "invalid_grant"}`)
			return
		default:
			clear(i.live)
			i.refreshToken = rand.Text()
			reply["refresh_token"] = i.refreshToken
			i.onRefresh()
		}
		i.issued++
		i.live[reply["access_token"].(string)] = true
		_ = json.NewEncoder(w).Encode(reply)
	})
	return i
}

func (i *strictIssuer) oauth(grant string) *plan.OAuth {
	return &plan.OAuth{Grant: grant, TokenURL: i.url + "/token", ClientID: "agents", Scopes: []string{"read", "write"}, Params: map[string]string{"audience": "crm"}}
}

// want checks how many tokens have been issued and are live, and that each broker serves a live one.
func (i *strictIssuer) want(t *testing.T, issued, live int, brokers ...*Broker) {
	t.Helper()
	var served []string
	for _, b := range brokers {
		forget(b)
		token, err := b.Secret(t.Context(), "c")
		must(t, err)
		served = append(served, token.Reveal())
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	for _, token := range served {
		if !i.live[token] {
			t.Error("a broker serves a token that is not live")
		}
	}
	if i.issued != issued || len(i.live) != live {
		t.Fatalf("%d tokens were issued and %d are live, want %d and %d", i.issued, len(i.live), issued, live)
	}
}

func openWith(t *testing.T, config Config, c plan.Credential) *Broker {
	t.Helper()
	b, err := Open(t.Context(), config, "agents", []plan.Credential{c}, ignore, noWait(t))
	must(t, err)
	return b
}

func needKeyring(t *testing.T) {
	name := "paddock:test:" + rand.Text()
	_ = keyring.Store(name, []byte("x"))
	_, err := keyring.Take(name)
	testenv.Need(t, err == nil, "the kernel's keyring")
}

func TestClientCredentials(t *testing.T) {
	for _, inBody := range []bool{false, true} {
		i := serveStrictIssuer(t)
		c := plan.Credential{Name: "c", FromFile: writeFile(t, clientSecret+"\n"), OAuth: i.oauth(plan.GrantClientCredentials)}
		c.OAuth.RevokeURL, c.OAuth.SecretInBody = i.url+"/revoke", inBody
		var events []string
		b, err := Open(t.Context(), Config{Outbound: i.outbound}, "", []plan.Credential{c}, func(e TokenEvent) { events = append(events, e.What) }, nil)
		must(t, err)
		i.want(t, 1, 1, b, b)

		x := b.entries["c"].exchanger.(*exchangedSecret)
		b.Reject(t.Context(), "c", x.token.Value) // too soon
		i.want(t, 1, 1, b)
		x.token.Issued = x.token.Issued.Add(-minRejectedAge)
		b.Reject(t.Context(), "c", x.token.Value)
		i.want(t, 2, 2, b)
		x.token.Issued, x.token.Expires = time.Now().Add(-time.Hour), time.Now().Add(time.Minute)
		i.want(t, 3, 3, b)

		must(t, b.Withhold(t.Context(), []string{"c"}))
		i.want(t, 3, 0)
		must(t, b.Withhold(t.Context(), nil))
		i.want(t, 4, 1, b)

		must(t, os.WriteFile(c.FromFile, []byte("hunter2 is wrong"), 0o600))
		forget(b)
		_, err = b.Secret(t.Context(), "c")
		wantError(t, err, "401 Unauthorized: invalid_client")
		must(t, b.Close(t.Context()))
		i.want(t, 4, 0)
		if log := strings.Join(events, "\n"); strings.Count(log, "exchanged its secret at "+i.url) != 4 || strings.Count(log, "revoked its token") != 4 {
			t.Errorf("the events are:\n%s", log)
		}
	}
}

func TestIssuersBadAnswers(t *testing.T) {
	var elsewhere atomic.Int32
	other, _ := serveIssuer(t, func(http.ResponseWriter, *http.Request) { elsewhere.Add(1) })
	for _, c := range []struct {
		status     int
		body, want string
	}{
		{200, `hunter2 is not JSON`, "is not a token"},
		{200, `{"access_token": ""}`, "is not a token"},
		{200, `{"access_token": "a\r\nb"}`, "not printable"},
		{200, `{"access_token": "` + strings.Repeat("a", 20<<10) + `"}`, "over 16384 bytes"},
		{200, `{"access_token": "` + strings.Repeat("a", 2<<20) + `"}`, "over 1 MiB"},
		{200, `{"access_token": "a", "expires_in": 1}`, "lasts less than"},
		{400, `{"error": "invalid_request", "error_description": "you sent hunter2+/ %:"}`, "400 Bad Request"},
		{400, `{"error": "invalid_scope", "error_description": "no such\u001b scope"}`, "invalid_scope no such scope"},
		{500, `hunter2`, "500"},
		{307, ``, "307"},
	} {
		address, outbound := serveIssuer(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			w.Header().Set("Location", other)
			w.WriteHeader(c.status)
			_, _ = io.WriteString(w, c.body)
		})
		credential := plan.Credential{Name: "c", FromFile: writeFile(t, clientSecret), OAuth: &plan.OAuth{Grant: plan.GrantClientCredentials, TokenURL: address, ClientID: "a"}}
		_, err := Open(t.Context(), Config{Outbound: outbound}, "", []plan.Credential{credential}, ignore, nil)
		wantError(t, err, c.want)
	}
	untrusted := plan.Credential{Name: "c", FromFile: writeFile(t, clientSecret), OAuth: &plan.OAuth{TokenURL: other}}
	_, err := Open(t.Context(), Config{}, "", []plan.Credential{untrusted}, ignore, nil)
	wantError(t, err, "unknown authority")
	if elsewhere.Load() != 0 {
		t.Error("the secret followed a redirect, or went to a server that is not trusted")
	}
}

func TestGitHubApp(t *testing.T) {
	needKeyring(t)
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	must(t, err)
	var live atomic.Bool
	address, outbound := serveIssuer(t, func(w http.ResponseWriter, r *http.Request) {
		bearer := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
		route := r.Method + " " + strings.TrimPrefix(r.URL.Path, "/api/v3")
		if route == "DELETE /installation/token" && bearer == "ghs_token" {
			live.Store(false)
			w.WriteHeader(http.StatusNoContent)
			return
		}
		var claims jwt.Claims
		token, err := jwt.ParseSigned(bearer, []jose.SignatureAlgorithm{jose.RS256})
		if err != nil || token.Claims(key.Public(), &claims) != nil || claims.ValidateWithLeeway(jwt.Expected{Issuer: "Iv1"}, 0) != nil || time.Until(claims.Expiry.Time()) > 10*time.Minute {
			http.Error(w, `{"message": "Bad credentials"}`, http.StatusUnauthorized)
			return
		}
		body, _ := io.ReadAll(r.Body)
		switch route + string(body) {
		case "GET /users/acme/installation":
			fmt.Fprint(w, `{"id": 7}`)
		case `POST /app/installations/7/access_tokens{"repositories":["app"],"permissions":{"contents":"read"}}`:
			live.Store(true)
			w.WriteHeader(http.StatusCreated)
			fmt.Fprintf(w, `{"token": "ghs_token", "expires_at": %q}`, time.Now().Add(time.Hour).Format(time.RFC3339))
		default:
			http.Error(w, `{"message": "Not Found"}`, http.StatusNotFound)
		}
	})
	app := plan.GitHubApp{API: address + "/api/v3", ID: "Iv1", Owner: "acme", Repos: []string{"app"}, Permissions: map[string]string{"contents": "read"}}
	c := plan.Credential{Name: "c", FromFile: writeFile(t, pemOf("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(key))), GitHubApp: &app}
	config := Config{Outbound: outbound, Journal: filepath.Join(t.TempDir(), "vault.json")}
	for name, end := range map[string]func(*Broker) error{
		"closed":    func(b *Broker) error { return b.Close(t.Context()) },
		"abandoned": func(*Broker) error { return RevokeAbandoned(t.Context(), config.Journal, ignore) },
	} {
		b := openWith(t, config, c)
		wantSecret(t, b, "c", "ghs_token")
		if journal, err := os.ReadFile(issuedJournalPath(config.Journal)); err != nil || strings.Contains(string(journal), "ghs_") {
			t.Errorf("the journal is %s, %v", journal, err)
		}
		must(t, end(b))
		if left, _ := os.ReadDir(filepath.Dir(config.Journal)); live.Load() || len(left) > 0 {
			t.Errorf("once %s, the token is live (%v), or there is %v", name, live.Load(), left)
		}
	}

	app.Owner = "other"
	_, err = Open(t.Context(), config, "", []plan.Credential{c}, ignore, nil)
	wantError(t, err, "no installation of app Iv1 on other")
	app.ID = "Iv2"
	_, err = Open(t.Context(), config, "", []plan.Credential{c}, ignore, nil)
	wantError(t, err, "Bad credentials")
	c.FromFile = writeFile(t, "hunter2")
	_, err = Open(t.Context(), config, "", []plan.Credential{c}, ignore, nil)
	wantError(t, err, "not an RSA private key")
}

// expire makes a grant's access tokens due for a refresh.
func expire(t *testing.T, b *Broker) {
	t.Helper()
	must(t, b.entries["c"].exchanger.(*sharedGrant).store.update(t.Context(), func(g *grant) bool {
		clear(g.Tokens)
		return true
	}))
}

// wantSharing starts several tasks at once, and has them all meet the token's end at once.
func wantSharing(t *testing.T, i *strictIssuer, c plan.Credential, config func() Config) {
	brokers := make([]*Broker, 6)
	var tasks sync.WaitGroup
	for n := range brokers {
		config := config()
		config.Outbound = i.outbound
		tasks.Go(func() { brokers[n] = openWith(t, config, c) })
	}
	tasks.Wait()
	i.want(t, 1, 1, brokers...)
	for round := range 3 {
		expire(t, brokers[0])
		for _, b := range brokers {
			tasks.Go(func() { i.want(t, round+2, 1, b) })
		}
		tasks.Wait()
	}
	for _, b := range brokers {
		must(t, b.Close(t.Context()))
	}
}

func TestTasksShareARefreshTokenInAFile(t *testing.T) {
	i := serveStrictIssuer(t)
	file := writeFile(t, fmt.Sprintf("\ufeff"+`{"refresh_token": %q, "client_secret": %q, "note": "kept"}`+"\r\n", i.refreshToken, clientSecret))
	link := filepath.Join(t.TempDir(), "link")
	must(t, os.Symlink(file, link))
	wantSharing(t, i, plan.Credential{Name: "c", FromFile: link, OAuth: i.oauth(plan.GrantRefreshToken)}, func() Config { return Config{} })
	if text, _ := os.ReadFile(file); !strings.Contains(string(text), i.refreshToken) || !strings.Contains(string(text), "kept") {
		t.Errorf("the file has %s", text)
	}
}

func TestARefreshTokenIsKeptFromAnAnswerOfNoOtherUse(t *testing.T) {
	for _, rest := range []string{`"access_token": "a", "expires_in": 3599.5`, `"access_token": "a\nb"`, `"id_token": "a"`} {
		address, outbound := serveIssuer(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"refresh_token": "next", %s}`, rest)
		})
		c := plan.Credential{Name: "c", FromFile: writeFile(t, `{"refresh_token": "hunter2"}`), OAuth: &plan.OAuth{Grant: plan.GrantRefreshToken, TokenURL: address}}
		_, err := Open(t.Context(), Config{Outbound: outbound}, "", []plan.Credential{c}, ignore, nil)
		wantError(t, err, "the issuer's")
		if text, _ := os.ReadFile(c.FromFile); !strings.Contains(string(text), `"refresh_token": "next"`) {
			t.Errorf("after %s, the file has %s", rest, text)
		}
	}
}

func (s *server) storeGrant(t *testing.T, i *strictIssuer, capabilities string) plan.Credential {
	s.write(t, "sys/policy/grant", map[string]any{"policy": `path "secret/data/grant" { capabilities = [` + capabilities + `] }`})
	s.role(t, "agents", map[string]any{"token_policies": "agents,grant"})
	t.Cleanup(func() { s.role(t, "agents", nil) })
	s.write(t, "secret/data/grant", map[string]any{"data": map[string]any{"refresh_token": i.refreshToken, "client_secret": clientSecret}})
	return plan.Credential{Name: "c", Vault: &plan.VaultSecret{Path: "secret/grant"}, OAuth: i.oauth(plan.GrantRefreshToken)}
}

func (s *server) storedRefreshToken(t *testing.T) any {
	stored, err := s.root.KVv2("secret").Get(t.Context(), "grant")
	must(t, err)
	return stored.Data["refresh_token"]
}

func testSharedRefreshToken(t *testing.T, s *server) {
	i := serveStrictIssuer(t)
	config := s.task(t, "agents")
	config.Outbound = i.outbound
	_, err := Open(t.Context(), config, "agents", []plan.Credential{s.storeGrant(t, i, `"read"`)}, ignore, nil)
	wantError(t, err, "needs read and update")
	i.want(t, 0, 0) // what could not have been stored was not spent

	c := s.storeGrant(t, i, `"read", "update"`)
	wantSharing(t, i, c, func() Config { return s.task(t, "agents") })

	// A task has died with the lock, before it spent the token.
	b := openWith(t, config, c)
	grants := b.entries["c"].exchanger.(*sharedGrant)
	grants.staleAfter = time.Second
	must(t, grants.store.update(t.Context(), func(g *grant) bool {
		g.Holder, g.HolderAt, g.Tokens = "dead", grants.pending.owner(), nil
		return true
	}))
	i.want(t, 5, 1, b)

	// The operator stores another grant while a task refreshes.
	i.onRefresh = func() {
		s.write(t, "secret/data/grant", map[string]any{"data": map[string]any{"refresh_token": "the operator's"}})
	}
	expire(t, b)
	i.want(t, 6, 1, b)
	if got := s.storedRefreshToken(t); got != "the operator's" {
		t.Errorf("the operator's token was replaced with %v", got)
	}
	must(t, b.Close(t.Context()))
}

// Vault fails just after the issuer has replaced the refresh token.
func testRefreshOutlastsOutage(t *testing.T, s *server) {
	needKeyring(t)
	var down atomic.Bool
	target, err := url.Parse(s.root.Address())
	must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = s.root.CloneConfig().HttpClient.Transport
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if down.Load() && r.Method != http.MethodGet && strings.HasPrefix(r.URL.Path, "/v1/secret/") {
			http.Error(w, "down", http.StatusServiceUnavailable)
			return
		}
		proxy.ServeHTTP(w, r)
	}))
	defer front.Close()

	for name, finish := range map[string]func(*Broker, Config, plan.Credential){
		"the task stores it": func(b *Broker, _ Config, _ plan.Credential) {
			down.Store(false)
			eventually(t, "the token to be stored", func() bool { return b.entries["c"].exchanger.(*sharedGrant).isStored() })
			must(t, b.Close(t.Context()))
		},
		"the next task does": func(b *Broker, config Config, c plan.Credential) {
			b.entries["c"].exchanger.(*sharedGrant).stop() // or Close would wait for Vault
			wantError(t, b.Close(t.Context()), "which this host keeps")
			down.Store(false)
			must(t, openWith(t, config, c).Close(t.Context()))
		},
		"another host leaves it to this one, even after a crash": func(b *Broker, config Config, c plan.Credential) {
			grants := b.entries["c"].exchanger.(*sharedGrant)
			grants.stop()
			grants.storing.Wait()
			must(t, b.session.close(t.Context())) // so that nothing but the disk is left
			down.Store(false)
			if text, _ := os.ReadFile(grants.pending.path(grants.unstored.Spent)); len(text) == 0 || bytes.Contains(text, []byte(grants.unstored.RefreshToken)) {
				t.Errorf("the disk has %q", text)
			}

			elsewhere := openWith(t, s.task(t, "agents"), plan.Credential{Name: "c", Vault: &plan.VaultSecret{Path: "secret/grant", Fields: []string{"client_secret"}}})
			defer elsewhere.Close(t.Context())
			elsewhere.issued.Outbound, elsewhere.pending = config.Outbound, pendingDir(t.TempDir())
			other := elsewhere.newSharedGrant(c)
			other.staleAfter = 0
			_, err := other.read(t.Context())
			wantError(t, err, "may be waiting in "+grants.pending.owner())

			must(t, openWith(t, config, c).Close(t.Context()))
			_, err = other.read(t.Context())
			must(t, err)
		},
		"whoever cleans up does": func(b *Broker, config Config, _ plan.Credential) {
			grants := b.entries["c"].exchanger.(*sharedGrant)
			grants.stop()
			grants.storing.Wait()
			b.session.stop()
			down.Store(false)
			must(t, RevokeAbandoned(t.Context(), config.Journal, ignore))
		},
	} {
		i := serveStrictIssuer(t)
		i.onRefresh = func() { down.Store(true) }
		c, config := s.storeGrant(t, i, `"read", "update"`), s.task(t, "agents")
		config.Address, config.Outbound, config.Journal = front.URL, i.outbound, filepath.Join(t.TempDir(), "vault.json")
		config.PendingDir = filepath.Join(t.TempDir(), "refreshes")
		b := openWith(t, config, c)
		spent := s.storedRefreshToken(t)
		finish(b, config, c)
		pending, _ := os.ReadDir(config.PendingDir)
		if got := s.storedRefreshToken(t); got != i.refreshToken || got == spent || len(pending) > 0 {
			t.Errorf("%s: Vault has %v, the issuer %v, and the disk %v", name, got, i.refreshToken, pending)
		}
		i.want(t, 1, 1)
	}
}

func (s *sharedGrant) isStored() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.unstored == nil
}

func FuzzGrant(f *testing.F) {
	f.Add(`{"refresh_token": "a", "paddock": "{\"holder\": \"b\", \"tokens\": {\"c\": {\"value\": \"d\"}}, \"of\": \"` + digest("a") + `\"}"}`)
	f.Add(`{"refresh_token": " a\n", "client_secret": 1, "paddock": "null"}`)
	f.Fuzz(func(t *testing.T, text string) {
		var fields map[string]any
		if json.Unmarshal([]byte(text), &fields) != nil {
			return
		}
		written, _ := changeFields(fields, func(g *grant) bool {
			g.Holder, g.Tokens["terms"] = "holder", accessToken{Value: "token"}
			return true
		})
		if g, err := parseGrant(fields); written && (err != nil || g.Holder != "holder" || g.Tokens["terms"].Value != "token") {
			t.Errorf("read back %+v, %v", g, err)
		}
	})
}

func FuzzIssuerWords(f *testing.F) {
	f.Add("you sent ", "0123456789abcdef", "\n")
	f.Fuzz(func(t *testing.T, before, secret, after string) {
		if words := issuerWords(before+secret+after, []string{secret}); secret != "" && strings.Contains(words, secret) {
			t.Errorf("%q gives away %q", words, secret)
		}
	})
}
