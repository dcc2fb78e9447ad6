//go:build e2e

package broker_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// wantDiagnosis runs doctor on a policy, checks its exit status and that it prints the phrases, and returns what it printed.
func wantDiagnosis(t *testing.T, policy, flags string, status int, phrases ...string) string {
	t.Helper()
	cmd := paddock(t, append([]string{"doctor", "--policy", policy, "--upstream-ca", testbed.CAFile}, strings.Fields(flags)...)...)
	printed, _ := cmd.CombinedOutput() // the status is checked
	if got := cmd.ProcessState.ExitCode(); got != status {
		t.Errorf("doctor %s exited with %d, want %d:\n%s", flags, got, status, printed)
	}
	out := strings.Join(strings.Fields(string(printed)), " ")
	wantText(t, out, phrases...)
	return out
}

func writePolicy(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestDoctorProbesTokensAndCertificates(t *testing.T) {
	begin(t)
	i := serveIssuers(t)
	serveBilling(t)
	wantDiagnosis(t, shared.Nomad.Policy, "--credential crm,calendar,app,billing,brief-billing", 0,
		"ok crm the issuer accepted", "ok crm crm.test:443 accepted it", "ok calendar calendar.test:443 accepted it",
		"ok app github.corp.test:443 accepted it for GET /api/v3/installation/repositories",
		"ok brief-billing billing.test:443 accepted it for GET / (200 OK), and refused no certificate", "skip billing not checked: it is made from a job's identity")
	i.wantOnlyTheSharedToken(t)
	wantDiagnosis(t, shared.Nomad.Policy, "--credential billing", 1, "Nothing could be checked")
	wantDiagnosis(t, writePolicy(t, ""), "", 1, "Nothing could be checked")
	wantDiagnosis(t, writePolicy(t, "credential \"db\" {\nhosts = [\"db.test:5432\"]\nfrom_env = \"HOME\"\n}"), "", 1, "FAIL db", `add protocol = "postgres"`)

	stranger := filepath.Join(t.TempDir(), "pair.pem")
	must(t, testbed.Internet.Host(t, "stranger.test").WriteKeyPair(stranger))
	serveAPI(t).issue(t, "issued/good", "good")
	newSecret(t, "issued/bad")
	serve(t, "open.test", func(http.ResponseWriter, *http.Request) {})
	var policy strings.Builder
	for name, host := range map[string]string{"good": "api.test", "bad": "api.test", "missing": "api.test", "first": "open.test", "second": "*.api.test"} {
		fmt.Fprintf(&policy, "credential %q {\nhosts = [%q]\nvault { path = \"secret/issued/%[1]s\" }\n}\n", name, host)
	}
	newSecret(t, "issued/first")
	newSecret(t, "issued/second")
	fmt.Fprintf(&policy, "credential \"stranger\" {\nprotocol = \"tls\"\nhosts = [\"billing.test\"]\nfrom_file = %q\n}\n", stranger)
	wantDiagnosis(t, writePolicy(t, policy.String()), "", 1,
		"ok good", "FAIL bad api.test:443: GET / was answered with 401", "FAIL missing", "no such secret", "FAIL stranger",
		"skip first not checked: its secret can be read, but open.test:443 does not refuse", "skip second", "1 passed, 3 failed, and 2 could not be checked")
}

func TestDoctorWantsAToolCall(t *testing.T) {
	begin(t)
	key := newSecret(t, "issued/first")
	replies := map[string]string{
		"api.anthropic.com":                 `{"content": [{"type": "tool_use", "id": "t", "name": "report", "input": {}}], "stop_reason": "tool_use"}`,
		"api.openai.com":                    `{"choices": [{"message": {"tool_calls": [{"id": "t", "type": "function", "function": {"name": "report"}}]}}]}`,
		"generativelanguage.googleapis.com": `{"candidates": [{"content": {"parts": [{"functionCall": {"name": "report", "args": {}}}]}}]}`,
		"bedrock-runtime.eu-west-1.test":    `{"output": {"message": {"content": [{"toolUse": {"toolUseId": "t", "name": "report"}}]}}}`,
	}
	for host, reply := range replies {
		serve(t, host, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			switch body, _ := io.ReadAll(r.Body); {
			case !strings.Contains(fmt.Sprint(r.Header), key) || !json.Valid(body) || !strings.Contains(string(body), `"report"`):
				w.WriteHeader(http.StatusUnauthorized)
			case strings.Contains(string(body), "chatty"):
				fmt.Fprint(w, `{"content": [{"type": "text", "text": "report(ready)"}]}`)
			case strings.Contains(string(body), "costly"):
				http.Error(w, `{"error": {"code": "insufficient_quota", "message": "No credit for `+key+`"}}`, http.StatusTooManyRequests)
			default:
				fmt.Fprint(w, reply)
			}
		})
	}
	var text strings.Builder
	for provider, more := range map[string]string{"anthropic": "", "openai": "", "gemini": "", "bedrock-api-key": `hosts = ["bedrock-runtime.eu-west-1.test"]`} {
		fmt.Fprintf(&text, "credential %q {\nprovider = %[1]q\nvault { path = \"secret/issued/first\" }\n%s\n}\n", provider, more)
	}
	policy := writePolicy(t, text.String())
	wantDiagnosis(t, policy, "--probe bedrock-api-key=amazon.nova", 0, "claude-haiku-4-5 made a tool call", "4 passed, 0 failed")
	out := wantDiagnosis(t, policy, "--probe anthropic=chatty --probe openai=costly", 1, "chatty answered, but made no tool call", "it is out of credit", "No credit for", "skip bedrock-api-key")
	if strings.Contains(out, key) {
		t.Errorf("doctor printed the key: %s", out)
	}
}

func TestDoctorLogsInToPostgres(t *testing.T) {
	begin(t)
	db := serveDatabase(t)
	write(t, "secret/data/databases/app", map[string]any{"data": map[string]any{"username": "vault", "password": "wrong"}})
	wantDiagnosis(t, shared.Nomad.Policy, "--credential leased,stored", 1, "ok leased db.test:5432 let v-", "FAIL stored", "password authentication failed")
	db.wantNothingLeft()
}

func TestDoctorLogsInOverSSH(t *testing.T) {
	begin(t)
	for hostKey, status := range map[string]int{"host": 0, "mallory": 1} {
		t.Run(hostKey, func(t *testing.T) {
			server := newGitServer(t).overSSH(testbed.Internet.Host(t, "forge.test"), hostKey)
			wantDiagnosis(t, shared.Nomad.Policy, "--credential forge", status, []string{"let git log in", "not among the credential's host_keys"}[status])
			if log := server.Log(); strings.Contains(log, "Accepted") != (status == 0) {
				t.Errorf("the server has logged:\n%s", log)
			}
		})
	}
}

func TestDoctorShakesHandsWithAServerThatIsNotForHTTP(t *testing.T) {
	begin(t)
	host, file := testbed.Internet.Host(t, "queue.test"), filepath.Join(t.TempDir(), "pair.pem")
	must(t, host.WriteKeyPair(file))
	pair, err := tls.LoadX509KeyPair(file, file)
	must(t, err)
	// The second takes anybody, and the third trusts no issuer.
	for port, auth := range map[uint16]tls.ClientAuthType{1: tls.RequireAnyClientCert, 2: tls.RequestClientCert, 3: tls.RequireAndVerifyClientCert} {
		listener, err := host.Listen(port)
		must(t, err)
		go func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					return
				}
				secure := tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{pair}, ClientAuth: auth, ClientCAs: x509.NewCertPool()})
				fmt.Fprintln(secure, "ready")
				_, _ = io.Copy(io.Discard, conn)
				_ = conn.Close()
			}
		}()
	}
	policy := fmt.Sprintf("credential \"q\" {\nprotocol = \"tls\"\nhosts = [\"queue.test:1\", \"queue.test:2\", \"queue.test:3\"]\nfrom_file = %q\n}", file)
	wantDiagnosis(t, writePolicy(t, policy), "", 1, "ok q queue.test:1 accepted its certificate", "queue.test:2 does not refuse", "FAIL q queue.test:3")
}
