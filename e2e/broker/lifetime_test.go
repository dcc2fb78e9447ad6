//go:build e2e

package broker_test

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A killed VMM is in TestNoSecretIsAnywhere, which has booted one.
func TestTokenAndLeasesEndWithTheTask(t *testing.T) {
	const use = "curl -sS https://queue.test/ 'https://otp.test/?a=b&otp=mine'"
	for name, c := range map[string]struct {
		job
		outcome record.Outcome
	}{
		"exit":    {job{script: use}, record.Exited},
		"timeout": {job{script: use + "; sleep 86400", config: `limits { timeout = "3s" }`}, record.Timeout},
		"stop":    {job{script: "trap '' TERM; " + use + "; sleep 86400", task: `kill_timeout = "1s"`}, record.Killed},
	} {
		t.Run(name, func(t *testing.T) {
			begin(t)
			queue := serveQueue(t, "1h")
			serve(t, "otp.test", func(w http.ResponseWriter, r *http.Request) {
				if verified, _ := shared.Vault.Logical().Write("ssh/verify", map[string]any{"otp": r.FormValue("otp")}); verified != nil {
					fmt.Fprintln(w, "verified", verified.Data["username"], "with", r.URL.RawQuery)
				}
			})
			c.credentials = "queue otp"
			k := c.place(t)
			if name == "stop" {
				eventually(t, func() error {
					out, _ := k.Output("stdout") // there is none at first
					return lacking(out, "verified")
				})
				if !tokenLives(t, k.accessors()[0]) || len(leases(t, "rabbitmq/creds/agent")) != 1 || len(leases(t, "ssh/creds/agent")) != 1 {
					t.Error("a running task should have a token and two leases")
				}
				must(t, k.Job.Stop())
			}
			e := k.wait()
			if e.Result.Outcome != c.outcome {
				t.Errorf("the outcome is %s", e.Result.Outcome)
			}
			if name != "timeout" { // which does not wait for a busy machine
				wantText(t, e.Stdout, "welcome", "your password is ****", "verified agent with a=b&otp=****")
			}
			k.wantRevoked()
			queue.wantNothingLeft(t)
		})
	}
}

func TestATaskOutlivesItsTokensAndASeal(t *testing.T) {
	begin(t)
	serveAPI(t).issue(t, "brief/team", "brief")
	queue := serveQueue(t, "1h")
	write(t, "auth/jwt-paddock/role/paddock-brief", map[string]any{"role_type": "jwt", "token_ttl": "4s", "token_max_ttl": "6s"})
	k := job{namespace: "brief", credentials: "team queue"}.start(t)
	doomed := job{namespace: "brief", credentials: "queue"}.start(t)
	must(t, syscall.Kill(doomed.pid("supervisor"), syscall.SIGKILL))

	users := map[string]bool{}
	eventually(t, func() error {
		replies := k.sh("sleep 0.2; " + ask + " https://queue.test/")
		must(t, lacking(replies, "hello brief"))
		// On a busy machine a lease this short can end under a request.
		if user := regexp.MustCompile(`welcome \S+`).FindString(replies); user != "" {
			users[user] = true
		}
		if len(users) < 4 {
			return errors.New("fewer than four tokens have had a lease")
		}
		return nil
	})
	// Vault's log has each token's requests under the accessor that ours gives.
	for _, accessor := range k.accessors()[:3] {
		if !slices.ContainsFunc(auditedAs(t, "vault.audit", accessor), func(e audited) bool { return strings.Contains(e.Request.Path, "/renew-self") }) {
			t.Errorf("Vault logged no renewal by %s", accessor)
		}
	}
	if tokenLives(t, doomed.accessors()[0]) {
		t.Error("a killed supervisor's token did not expire")
	}

	must(t, shared.Vault.Sys().Seal())
	key := regexp.MustCompile(`Unseal Key: (\S+)`).FindStringSubmatch(read(t, shared.Nomad.Dir, "vault.log"))[1]
	unseal := func() {
		_, err := shared.Vault.Sys().Unseal(key)
		must(t, err)
	}
	defer unseal() // for the other tests, should this one end early
	k.awaitReply("https://api.test/", `credential "team" is not available`, "Vault is sealed")
	k.awaitReply("https://queue.test/", `credential "queue" is not available`, "Vault is sealed")
	// A start waits for Vault, and can be stopped meanwhile.
	late, stopped := job{namespace: "brief", credentials: "team"}.start(t), job{namespace: "brief", credentials: "team"}.start(t)
	_, err := stopped.Await(t.Context(), func(s cluster.State) bool { return strings.Contains(s.String(), "Vault is sealed") })
	must(t, err)
	must(t, stopped.Job.Stop())
	if r := stopped.wait().Result; r.Outcome != record.Killed || !r.StartedAt.IsZero() {
		t.Errorf("a task that was stopped as it waited ended as %s: %s", r.Outcome, r.Message)
	}
	wantText(t, summaries(k.events(record.TypeHTTP)), "Vault is sealed")

	unseal()
	late.awaitReply("https://api.test/", "hello brief")
	must(t, late.Job.Stop())
	if e := late.wait(); e.Restarts > 0 {
		t.Errorf("the task that waited is %s", e.State)
	}
	late.wantRevoked()
	k.awaitReply("https://api.test/", "hello brief")
	k.awaitReply("https://queue.test/", "welcome")
	must(t, k.Job.Stop())
	if e := k.wait(); e.Restarts > 0 {
		t.Errorf("the task is %s", e.State)
	}
	k.wantRevoked()
	queue.wantNothingLeft(t)
}

// poll prints a reply five times a second, all over one connection.
const poll = `
import http.client, os, time
api = http.client.HTTPSConnection("api.test")
api.connect()
api.auto_open = False
while True:
    api.request("GET", "/", headers={"Authorization": "Bearer " + os.environ["API_KEY"]})
    print(os.environ["API_KEY"], api.getresponse().read().decode().strip(), flush=True)
    time.sleep(0.2)
`

func TestRotationAndDeletionNeedNoRestart(t *testing.T) {
	begin(t)
	api, queue := serveAPI(t), serveQueue(t, "10s")
	api.issue(t, "default/team", "first")
	k := job{credentials: "team queue", image: toolsImage(t), script: "exec python -c '" + poll + "'", task: `kill_signal = "SIGKILL"`}.start(t)
	var printed string
	await := func(phrases ...string) {
		t.Helper()
		eventually(t, func() error {
			k.sh("sleep 0.2; curl -sS https://queue.test/") // keeps the lease in use
			printed, _ = k.Output("stdout")                 // there is none at first
			return lacking(printed, phrases...)
		})
	}
	await("hello first")
	api.issue(t, "default/team", "second")
	await("paddock-placeholder-team hello second")
	if peers := regexp.MustCompile(`from \S+`).FindAllString(printed, -1); len(slices.Compact(peers)) != 1 {
		t.Errorf("the upstream saw several connections: %s", slices.Compact(peers))
	}

	// A lease that is in use is renewed, and one that is revoked is replaced.
	var lease string
	eventually(t, func() error {
		await()
		for _, lease = range leases(t, "rabbitmq/creds/agent") {
			if info, err := shared.Vault.Sys().Lookup(lease); err == nil && info.Data["last_renewal"] != nil {
				return nil
			}
		}
		return errors.New("no lease has been renewed")
	})
	must(t, shared.Vault.Sys().Revoke(lease))
	must(t, shared.Vault.KVv2("secret").Delete(t.Context(), "default/team"))
	eventually(t, func() error {
		if slices.Contains(leases(t, "rabbitmq/creds/agent"), lease) {
			return errors.New("the lease has not ended")
		}
		return lacking(k.sh("sleep 0.2; curl -sS https://queue.test/"), "welcome")
	})
	await(`credential "team" is not available`, "it has been deleted")

	must(t, k.Job.Stop())
	k.wait()
	queue.wantNothingLeft(t)
}
