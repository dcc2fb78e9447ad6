//go:build e2e

package console_test

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/uuid"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// The policy takes the isolation and the operator's key.
const clusterPolicy = `
profile "agents" {
  namespaces = ["agents"]
  isolation  = [%q]
  images     = ["oci:/run/images/*"]
  egress { allow = ["docs.test"] }
}

operators {
  namespaces = ["paddock-ops"]
  keys       = { alice = %q }
}`

// The job takes its image. Its task has a name that a shell would act on.
const job = `
job "triage" {
  namespace = "agents"
  type      = "batch"
  group "g" {
    task "a;b $(c)" {
      driver = "paddock"
      template {
        destination = "src/README"
        data        = "a workspace"
      }
      config {
        image   = %q
        command = "sh"
        args    = ["-c", "echo loot > /workspace/loot; curl -s -d please http://paddock.internal/request/docs.test; exec sleep 1000"]
        workspace { local = "src" }
      }
      resources {
        cpu    = 2000
        memory = 320
      }
    }
  }
}`

func startCluster(t *testing.T, options cluster.Options, key string) *cluster.Cluster {
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	rules := fmt.Sprintf(clusterPolicy, testbed.AnyIsolation(t, testbed.DefaultProbe), key)
	c, err := options.Start(t.Context(), map[string]string{"team.hcl": rules})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	t.Setenv("NOMAD_ADDR", c.Nomad.Address())
	t.Setenv("PATH", filepath.Dir(testbed.Paddock(t))+":"+os.Getenv("PATH"))
	return c
}

func startNomadConsole(t *testing.T, args ...string) string {
	return background(t, target.Command(t, append([]string{testbed.Paddock(t), "console", "--nomad", "--listen", "127.0.0.1:0"}, args...)...))
}

func shell(t *testing.T, script string) target.Result {
	t.Helper()
	return target.Run(t, target.Command(t, "bash", "-ec", script))
}

func TestConsoleOnNomad(t *testing.T) {
	keyFile, key := keyInAgent(t)
	c := startCluster(t, cluster.Options{ACLs: true}, key)
	admin, _, err := c.Nomad.ACLTokens().Self(nil)
	must(t, err)
	t.Setenv("NOMAD_TOKEN", admin.SecretID)
	jobFile := filepath.Join(t.TempDir(), "job.hcl")
	must(t, os.WriteFile(jobFile, fmt.Appendf(nil, job, image(t)), 0o644))
	shell(t, `cd ../../jobs
		for namespace in agents paddock-ops; do nomad namespace apply $namespace; nomad job run -detach -namespace $namespace records.nomad.hcl; done
		for role in operator author; do nomad acl policy apply $role acl/$role.hcl; done
		echo 'namespace "default" { policy = "read" }' | nomad acl policy apply stranger -
		nomad job run -detach `+jobFile).Want(0)
	for _, id := range [][2]string{{"agents", "paddock-records"}, {"paddock-ops", "paddock-records"}, {"agents", "triage"}} {
		tasks, err := c.Nomad.Job(id[0], id[1]).Tasks(t.Context(), 1)
		must(t, err)
		_, err = tasks[0].Await(t.Context(), cluster.State.Running)
		must(t, err)
	}
	tokens := map[string]*nomad.ACLToken{}
	for _, role := range []string{"operator", "author", "stranger"} {
		tokens[role], _, err = c.Nomad.ACLTokens().Create(&nomad.ACLToken{Name: "the " + role, Type: "client", Policies: []string{role}}, nil)
		must(t, err)
	}
	t.Setenv("NOMAD_TOKEN", tokens["operator"].SecretID)
	link := startNomadConsole(t, "--key", keyFile)
	if got := statusWith(t, link, uuid.NewString()); got != http.StatusUnauthorized {
		t.Errorf("an unknown token got %d", got)
	}

	// The owner signs through her agent.
	b := openTab(t, link)
	signInAs := func(role string) {
		b.Click("#sign-out")
		b.TypeIn("[name=secret]", tokens[role].SecretID)
		b.Press("Enter")
		b.Await("#nav", "the "+role)
	}
	b.follow("#nav", "Inbox")
	b.Await("#list", "triage asks for docs.test")
	b.Click("[value=grant]")
	b.Await("#notice", "grant docs.test")
	b.follow("#nav", "Sandboxes")
	b.follow("#list", "triage")
	b.Await("#list", "by alice")
	b.control("quarantine", "INC-42")
	b.Await("#state", "quarantined")
	b.follow("main .tabs", "Diff")
	b.Await("#diff", "+loot")

	// Others get neither her token nor her key.
	signInAs("stranger")
	b.Await("main", "you cannot see it")
	signInAs("author")
	b.Await("#diff", "quarantined")
	signInAs("operator")
	b.Click("#standing [name=hold]")
	b.Await("#notice", "Nothing is done yet", "paddock release")
	b.look("command")
	t.Setenv("PADDOCK_OPERATOR_KEY", keyFile)
	shell(t, b.Text("#notice pre")).Want(0, "release of quarantine")
	b.Await("#state", "running")
	b.control("revoke", "docs.test")
	b.Await("#notice", "paddock revoke")
	shell(t, b.Text("#notice pre")).Want(0, "a;b $(c)", "revoke docs.test")
	b.follow("main .tabs", "Terminal")
	b.Click("#connect")
	b.Await("#terminal output", "alloc-exec")
	b.follow("#nav", "Search")
	b.Click(".search button")
	b.Await("#matches", "1 found")

	signInAs("author")
	b.follow("#matches", "triage")
	b.follow("main .tabs", "Terminal")
	b.Click("#connect")
	b.Await(".terminal pre", "#")
	b.run("httpd -p 3000 -h /workspace; tr a-z A-Z < /workspace/loot")
	b.Await(".terminal pre", "LOOT")
	b.follow("main .tabs", "Preview")
	b.TypeIn("#preview [name=port]", "3000")
	b.Press("Enter")
	b.Await("#notice", "is ready")
	entry, err := url.Parse(b.Eval(`document.querySelector("#notice a").href`))
	must(t, err)
	fetch := func(secret string) target.Result {
		return target.Run(t, target.Command(t, "curl", "-s", "--noproxy", "*", "--resolve", entry.Host+":127.0.0.1", "-b", "paddock-preview="+secret, "http://"+entry.Host+"/loot"))
	}
	fetch(entry.RawQuery).Want(0, "loot")
	fetch("guess").Want(0, "Open this preview from the console")
	_, err = c.Nomad.ACLTokens().Delete(tokens["author"].AccessorID, nil)
	must(t, err)
	b.Await("#refusal", "no such token")
	fetch(entry.RawQuery).Want(0, "no such token")
	b.wantQuiet()
}

func TestASharedConsoleOverTLS(t *testing.T) {
	testenv.NeedProgram(t, "openssl")
	_, key := keyInAgent(t)
	c := startCluster(t, cluster.Options{ACLs: true}, key)
	admin, _, err := c.Nomad.ACLTokens().Self(nil)
	must(t, err)
	t.Setenv("NOMAD_TOKEN", admin.SecretID)
	dir := t.TempDir()
	shell(t, `cd `+dir+`
		nomad namespace apply agents
		openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=console -keyout key.pem -out cert.pem
		paddock run --nomad --namespace agents --detach --name site --image `+image(t)+` -- sh -c 'echo "<h1>Over TLS</h1>" > /tmp/index.html; httpd -f -p 3000 -h /tmp'`).Want(0)

	// Chromium takes every name under localhost to be loopback.
	link := startNomadConsole(t, "--domain", "console.localhost", "--tls-cert", filepath.Join(dir, "cert.pem"), "--tls-key", filepath.Join(dir, "key.pem"))
	b := openTab(t, "about:blank")
	b.Call("Security.setIgnoreCertificateErrors", map[string]any{"ignore": true})
	b.Open(link)
	b.Await("#sign-in", "Nomad token")
	b.Call("Input.insertText", map[string]any{"text": admin.SecretID})
	b.Press("Enter")
	b.Await("#problems", "the records job")
	b.look("uncounted")
	b.follow("#list", "site")
	b.follow("main .tabs", "Terminal")
	b.Click("#connect")
	b.Await(".terminal pre", "#")
	b.run("echo $((6 * 7))")
	b.Await(".terminal pre", "42")
	b.follow("main .tabs", "Preview")
	b.TypeIn("#preview [name=port]", "3000")
	b.Press("Enter")
	b.Await("#notice", "is ready")
	b.Open(b.Eval(`document.querySelector("#notice a").href`))
	b.Await("h1", "Over TLS")
	b.want("[location.protocol, location.hostname.endsWith('.console.localhost'), sessionStorage.length]", "https:,true,0")
	shell(t, "paddock pause --nomad --namespace agents site").Want(0)
	b.Open(b.Eval("location.href"))
	b.Await("body", "would wake it")
}

func TestABatchOnNomad(t *testing.T) {
	_, key := keyInAgent(t)
	c := startCluster(t, cluster.Options{}, key)
	shell(t, "nomad namespace apply agents; nomad job run -detach -namespace agents ../../jobs/records.nomad.hcl").Want(0)
	servers, err := c.Nomad.Job("agents", "paddock-records").Tasks(t.Context(), 1)
	must(t, err)
	_, err = servers[0].Await(t.Context(), cluster.State.Running)
	must(t, err)
	dir := t.TempDir()
	tasks, results := filepath.Join(dir, "tasks.jsonl"), filepath.Join(dir, "nightly")
	t.Setenv("XDG_CACHE_HOME", dir) // where batches are remembered
	b := openTab(t, startNomadConsole(t))
	b.follow("#nav", "Batches")
	b.Await("#list", "No batch")

	must(t, os.WriteFile(tasks, []byte(`{"id": "easy", "command": "true"}`+"\n"+`{"id": "slow", "command": "sleep 1000"}`), 0o600))
	run := target.Command(t, testbed.Paddock(t), "batch", "--nomad", "--namespace", "agents", "--image", image(t), "--parallel", "1", "--tasks", tasks, "--out", results)
	run.Stderr = t.Output()
	must(t, run.Start())
	t.Cleanup(func() {
		_ = run.Process.Signal(os.Interrupt)
		_ = run.Wait()
	})
	b.Await("#list", "nightly", "1 of 2 done", "1 running")
	b.look("batches")
	b.follow("#list", "nightly")
	b.follow("#list", "easy")
	b.Await("#ended", "seal holds")
}

func TestWithoutACLsOnlyTheOwnerGetsIn(t *testing.T) {
	_, key := keyInAgent(t)
	startCluster(t, cluster.Options{}, key)
	link := startNomadConsole(t)
	_, secret, _ := strings.Cut(link, "#secret=")
	for given, want := range map[string]int{secret: http.StatusOK, "": http.StatusUnauthorized, uuid.NewString(): http.StatusUnauthorized} {
		if got := statusWith(t, link, given); got != want {
			t.Errorf("the secret %q got %d, want %d", given, got, want)
		}
	}
	if shared := startNomadConsole(t, "--domain", "console.test"); strings.Contains(shared, "secret") {
		t.Errorf("a shared console printed %s", shared)
	}
	shell(t, "paddock console --nomad --listen :0").Want(2, "--tls-cert")
}
