//go:build e2e

package records_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	rolesPolicy = `profile "teams" {
	  namespaces = ["agents", "other"]
	  isolation  = ["namespace"]
	  images     = [%q]
	  egress { allow = ["site.test", "docs.test"] }
	}
	operators {
	  namespaces = ["paddock-ops"]
	  auditors   = ["paddock-audit"]
	  keys       = { alice = %q }
	}`
	labelledJob = `job %[1]q {
	  type      = "batch"
	  namespace = %[2]q
	  meta = { team = %[1]q, "nomad.namespace" = "other", api_token = "hunter2hunter2" }
	  constraint {
	    attribute = "${node.unique.name}"
	    operator  = "regexp"
	    value     = %[3]q
	  }
	  group "group" {
	    restart { attempts = 0 }
	    reschedule { attempts = 0 }
	    task "agent" {
	      driver = "paddock"
	      env { NOMAD_META_pasted = "hunter3hunter3" }
	      config {
	        image   = %[4]q
	        command = "sh"
	        args    = ["-c", %[5]q]
	        egress {
	          allow           = ["site.test"]
	          max_connections = 1
	        }
	      }
	    }
	  }
	}`
)

// askForDocs is a script that asks for a host, and waits for the answer.
const askForDocs = "wget -q --post-data '<b>please</b>' http://" + string(plan.RequestHost) + plan.RequestPath + "docs.test"

func startRoles(t *testing.T, options cluster.Options) *cluster.Cluster {
	begin(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	public, _, err := ed25519.GenerateKey(nil)
	must(t, err)
	key, err := ssh.NewPublicKey(public) // without an operator, no agent can ask for a host
	must(t, err)
	c, err := options.Start(t.Context(), map[string]string{"roles.hcl": fmt.Sprintf(rolesPolicy, busybox(t), bytes.TrimSpace(ssh.MarshalAuthorizedKey(key)))})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

// runLabelled runs a script as a job whose team is its name, until the script has printed "ready".
func runLabelled(t *testing.T, c *cluster.Cluster, name, namespace, node, script string) *cluster.Task {
	job, err := c.Nomad.Submit(fmt.Sprintf(labelledJob, name, namespace, node, busybox(t), script), nil)
	must(t, err)
	tasks, err := job.Tasks(t.Context(), 1)
	must(t, err)
	_, err = tasks[0].Await(t.Context(), func(s cluster.State) bool { return s.Running() || s.Dead() })
	must(t, err)
	eventually(t, name+" to be ready", func() bool {
		output, _ := tasks[0].Output("stdout")
		return strings.Contains(output, "ready")
	})
	return tasks[0]
}

// decodeOutput reads the first line of a command's output as JSON.
func decodeOutput[T any](t *testing.T, output string) (v T) {
	t.Helper()
	line, _, _ := strings.Cut(output, "\n")
	must(t, json.Unmarshal([]byte(line), &v))
	return v
}

func TestTheShippedRolesSearchWhatIsTheirs(t *testing.T) {
	c := startRoles(t, cluster.Options{ACLs: true, Nodes: 2})
	n := c.Nomad
	serve := func(namespace string) {
		job, err := n.Submit(strings.Replace(jobs.Records, `type      = "system"`, fmt.Sprintf("type = \"system\"\nnamespace = %q", namespace), 1), nil)
		must(t, err)
		servers, err := job.Tasks(t.Context(), 2)
		must(t, err)
		for _, server := range servers {
			_, err := server.Await(t.Context(), cluster.State.Running)
			must(t, err)
		}
	}
	tokens := map[string]string{}
	role := func(name string) func(...string) *command {
		rules, err := os.ReadFile("../../jobs/acl/" + name + ".hcl")
		must(t, err)
		_, err = n.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: name, Rules: string(rules)}, nil)
		must(t, err)
		token, _, err := n.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{name}}, nil)
		must(t, err)
		tokens[name] = token.SecretID
		return func(args ...string) *command {
			return paddock(t, append([]string{"NOMAD_ADDR=" + n.Address(), "NOMAD_TOKEN=" + token.SecretID}, args...)...)
		}
	}
	author, auditor, operator, dispatcher := role("author"), role("auditor"), role("operator"), role("dispatcher")
	wantJobs := func(as func(...string) *command, status int, want string, flags ...string) string {
		t.Helper()
		output := as(append([]string{"audit", "search", "--nomad", "--json"}, flags...)...).want(status)
		var got []string
		for _, m := range decodeOutput[[]client.Match](t, output) {
			got = append(got, fmt.Sprintf("%s:%d", m.Job, m.Denied))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("%q: got %q, want %q", flags, got, want)
		}
		return output
	}

	const deny = "wget -q http://a.evil.test:8080/; echo ready"
	ended := runLabelled(t, c, "ended", "agents", "node1", deny)
	_, err := ended.Wait(t.Context())
	must(t, err)
	running := runLabelled(t, c, "running", "agents", "node2", deny+"; "+askForDocs+"; sleep 1d")
	foreign := runLabelled(t, c, "foreign", "other", "node1", deny+"; sleep 1d")
	author("audit", "search", "--nomad").want(2, "jobs/records.nomad.hcl")
	author("ls", "--nomad").want(0, "running/agent", "team=running")
	serve("agents")

	t.Log("a namespace that nothing serves is named")
	wantText(t, wantJobs(auditor, 3, ""), "node node1", "node node2", "alloc-exec")
	both := user(t, n, "both", `namespace "*" { capabilities = ["read-job", "alloc-exec"] }`)
	both("NOMAD_ADDR="+n.Address(), "audit", "search", "--nomad").want(3, "running", "node1", "for namespace other")
	serve("paddock-ops")
	serve("paddock-audit")

	t.Log("each role finds its own, running or ended, once")
	must(t, ended.Job.Purge())
	wantJobs(author, 0, "ended:1 running:1", "--host", "*.EVIL.test", "--verdict", "deny", "--since", "1h")
	wantJobs(author, 0, "", "--host", "a.evil.test:443")
	wantJobs(author, 0, "", "--label", "nomad.namespace=other")
	wantJobs(author, 3, "", "--namespace", "other")
	wantJobs(dispatcher, 3, "")
	wantJobs(auditor, 0, "foreign:1", "--label", "team=foreign")
	if output := wantJobs(operator, 0, "ended:1 running:1 foreign:1"); strings.Contains(output, "hunter") {
		t.Errorf("a secret has become a label: %s", output)
	}
	auditor("audit", "search", "--nomad", "--sum-by", "namespace").want(0, "agents     2", "other      1")

	t.Log("and reads them")
	for _, task := range []*cluster.Task{ended, running, foreign} {
		auditor("audit", "show", task.Alloc.ID).want(0, "deny a.evil.test:8080")
		operator("audit", "show", task.Alloc.ID).want(0, "deny a.evil.test:8080")
		dispatcher("audit", "show", task.Alloc.ID).want(2)
	}
	author("audit", "show", ended.Alloc.ID).want(0, "deny a.evil.test:8080")
	author("audit", "show", running.Alloc.ID).want(0, "deny a.evil.test:8080")
	author("audit", "show", foreign.Alloc.ID).want(2, "no node keeps such a record")

	t.Log("the listing needs no access to the sandboxes")
	for _, as := range []func(...string) *command{operator, auditor} {
		listed := decodeOutput[[]client.Status](t, as("ls", "--nomad", "--json").want(0))
		if len(listed) != 2 || slices.ContainsFunc(listed, func(s client.Status) bool {
			return s.Status != control.Running || s.Denied != 1 || s.Usage.CPU == 0 || s.Labels["meta.team"] != s.Name || s.Image == "" || s.NodePool == ""
		}) {
			t.Errorf("got %+v", listed)
		}
	}
	for name, as := range map[string]func(...string) *command{"author": author, "operator": operator, "auditor": auditor} {
		asker := decodeOutput[[]client.Status](t, as("ls", "--nomad", "--json").want(0))[0]
		if asker.Waiting != 1 || (len(asker.HostRequests) == 0) != (name == "auditor") {
			t.Errorf("the %s got %+v", name, asker)
		}
	}
	if listed := decodeOutput[[]client.Status](t, author("ls", "--nomad", "--json").want(0)); len(listed) != 1 {
		t.Errorf("the author got %+v", listed)
	}

	t.Log("and asks Nomad nothing about each")
	var streams atomic.Int32
	address, err := url.Parse(n.Address())
	must(t, err)
	counter := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, running.Alloc.ID) || strings.Contains(r.URL.Path, foreign.Alloc.ID) {
			t.Errorf("the listing asked for %s", r.URL.Path)
		}
		if strings.HasSuffix(r.URL.Path, "/exec") && r.URL.Query().Get("namespace") == "paddock-ops" {
			streams.Add(1)
		}
		httputil.NewSingleHostReverseProxy(address).ServeHTTP(w, r)
	}))
	defer counter.Close()
	operator("NOMAD_ADDR="+counter.URL, "ls", "--nomad", "--json").want(0, `"status":"running"`)
	if got := int(streams.Load()); got != len(c.Nodes) {
		t.Errorf("the listing opened %d streams to %d nodes", got, len(c.Nodes))
	}

	t.Log("an auditor only reads")
	t.Setenv("NOMAD_ADDR", n.Address())
	for name, want := range map[string]error{"auditor": wire.Denied, "operator": wire.NotFound} {
		t.Setenv("NOMAD_TOKEN", tokens[name])
		survey, err := client.AskRecordServers(t.Context(), func(_ client.RecordServer, conn *wire.Client) error {
			_, err := records.RemoveSaved.Call(t.Context(), conn, records.SavedRef{Namespace: "agents", Snapshot: "absent"})
			return err
		})
		if err != nil || !errors.Is(survey.Unanswered, want) || name == "operator" && strings.Contains(survey.Unanswered.Error(), "auditors") {
			t.Errorf("the %s got %v, %v", name, survey.Unanswered, err)
		}
	}

	t.Log("a node that does not answer is named")
	c.Nodes[1].StopClient(syscall.SIGKILL)
	asAuthor := author("audit", "search", "--nomad")
	wantText(t, wantJobs(operator, 3, "ended:1 foreign:1"), "incomplete", "node node2")
	asAuthor.want(3, "ended", "node node2")
	must(t, c.Nodes[1].StartClient(t.Context()))
}

func TestSearchOnThisMachine(t *testing.T) {
	begin(t)
	stateDir := "--state-dir=" + local.Host().StateDir
	name := "searched-" + client.NewName()
	host := name + ".test"
	search := func(flags ...string) *command {
		return paddock(t, append([]string{"audit", "search", stateDir}, flags...)...)
	}
	paddock(t, "run", stateDir, "--detach", "--name", name, "--isolation", string(plan.Namespace), "--image", busybox(t), "--", "sleep", "1d").want(0)
	paddock(t, "exec", stateDir, name, "--", "wget", "-q", "http://"+host+"/").want(1)
	search("--host", host).want(0, name, "running")
	paddock(t, "ls", stateDir, "--json").want(0, `"denied":1`)
	paddock(t, "stop", stateDir, name).want(0)

	found := decodeOutput[[]client.Match](t, search("--host", host, "--json").want(0))
	if len(found) != 1 || found[0].Running || found[0].Denied != 1 {
		t.Fatalf("got %+v", found)
	}
	paddock(t, "audit", "verify", stateDir, found[0].Record).want(0, "intact")
	search("--verdict", "denied").want(2, "neither allow nor deny")
	search("--sum-by", "team").want(2, "label:KEY")
	paddock(t, "audit", "search", "--state-dir", t.TempDir()+"/absent").want(2, "state directory")
}

func TestAWebhookIsDeliveredFromTheNode(t *testing.T) {
	key := []byte("thirty-two bytes for the webhook")
	keyFile := filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(keyFile, []byte(base64.StdEncoding.EncodeToString(key)), 0o600))
	var isUp atomic.Bool
	var attempts atomic.Int32
	var delivered atomic.Value
	must(t, testbed.Local.Host(t, "hook.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		mac := hmac.New(sha256.New, key)
		fmt.Fprintf(mac, "%s.%s.%s", r.Header.Get("webhook-id"), r.Header.Get("webhook-timestamp"), body)
		attempts.Add(1)
		if !isUp.Load() || r.Header.Get("webhook-signature") != "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)) {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		delivered.Store(string(body))
	})))
	c := startRoles(t, cluster.Options{PluginConfig: fmt.Sprintf("records {\nwebhook {\nurl = \"https://hook.test/paddock\"\nsecret_file = %q\n}\n}", keyFile)})

	task := runLabelled(t, c, "greedy", "agents", ".", "wget -q http://site.test/; wget -q http://site.test/; echo ready")
	_, err := task.Wait(t.Context()) // although the receiver is down
	must(t, err)
	eventually(t, "an attempt", func() bool { return attempts.Load() > 0 })
	isUp.Store(true)
	eventually(t, "the delivery", func() bool { return delivered.Load() != nil })
	wantText(t, delivered.Load().(string), `"type":"budget.exhausted"`, `"code":"connection_budget"`, task.Alloc.ID)

	runLabelled(t, c, "asker", "agents", ".", "echo ready; "+askForDocs)
	eventually(t, "the request", func() bool { return strings.Contains(delivered.Load().(string), `"type":"request.waiting"`) })
	wantText(t, delivered.Load().(string), `"host":"docs.test"`, `\u003cb\u003eplease`)
}
