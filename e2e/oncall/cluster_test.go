//go:build e2e

package oncall_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/manual"
	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

const (
	checkout = "../.."

	// The tracker's secret has a lease, which Vault issues with no server behind it.
	teamPolicy = `
credential "tracker" {
  vault {
    path    = "ssh/creds/agent"
    dynamic = "write"
    data    = { ip = "192.0.2.1" }
    field   = "key"
  }
  hosts = ["tracker.example.com"]
}

credential "model" {
  vault { path = "secret/model" }
  hosts = ["model.example.com"]
}

profile "agents" {
  namespaces  = ["agents"]
  isolation   = [%q]
  images      = ["oci:/run/images/*"]
  credentials = ["tracker", "model"]

  egress {
    allow   = ["paste.example.com", "docs.example.com"]
    private = ["10.99.0.0/16"]
  }
}
`
	// The job takes its ID, its node, its image, the hosts that it allows and its script.
	agentJob = `
job %q {
  namespace = "agents"
  constraint {
    attribute = "${node.unique.name}"
    value     = %q
  }
  update { max_parallel = 0 }

  group "agent" {
    reschedule {
      attempts  = 0
      unlimited = false
    }
    network {
      port "web" {}
    }
    service {
      name     = "agent"
      provider = "nomad"
      port     = "web"
      check {
        type     = "tcp"
        interval = "1s"
        timeout  = "1s"
      }
    }
    task "agent" {
      driver = "paddock"
      identity {
        name     = "paddock"
        aud      = ["paddock"]
        ttl      = "1h"
        file     = true
        filepath = "private/paddock.jwt"
      }
      template {
        destination = "src/README"
        data        = "a workspace"
      }
      config {
        image       = %q
        credentials = ["tracker", "model"]
        ports       = ["web"]
        egress { allow = [%s] }
        workspace { local = "src" }
        command = "sh"
        args    = ["-c", %q]
      }
      resources {
        cpu    = 2000
        memory = 320
      }
    }
  }
}`
)

// A world is two nodes with ACLs and TLS, and the people who use them. Only its set-up has the management token.
type world struct {
	*cluster.Cluster
	t           *testing.T
	dir         string
	pages       manual.Manual
	policy      string
	paste, docs *site
	// Alice is on call. Mallory is an author, whose key the policy does not list.
	alice, mallory person
}

// A person runs commands with a Nomad token and an SSH key.
type person struct {
	*world
	token, key string
}

func newWorld(t *testing.T) *world {
	for _, program := range []string{"nomad", "vault", "ssh-keygen"} {
		testenv.NeedProgram(t, program)
	}
	w := &world{t: t, dir: t.TempDir(), policy: fmt.Sprintf(teamPolicy, testbed.AnyIsolation(t, testbed.DefaultProbe))}
	var err error
	w.pages, err = manual.Read(checkout)
	must(t, err)
	root, err := filepath.Abs(checkout)
	must(t, err)
	must(t, os.Symlink(filepath.Join(root, "jobs"), filepath.Join(w.dir, "jobs")))
	for _, name := range []string{"alice", "mallory"} {
		target.Run(t, target.Command(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", filepath.Join(w.dir, name))).Want(0)
	}
	public, err := os.ReadFile(filepath.Join(w.dir, "alice.pub"))
	must(t, err)
	operators, err := w.block(`namespaces = ["paddock-ops"]`).Edit("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl", strings.TrimSpace(string(public)))
	must(t, err)

	w.paste, w.docs = serve(t, testbed.Local, "paste.example.com"), serve(t, testbed.Local, "docs.example.com")
	sites := []*testbed.Host{w.paste.Host, w.docs.Host, serve(t, testbed.Local, "tracker.example.com").Host, serve(t, testbed.Local, "model.example.com").Host}
	w.Cluster, err = cluster.Options{Nodes: 2, ACLs: true, TLS: true}.Start(t.Context(), map[string]string{"team.hcl": w.policy, "operators.hcl": operators.Text})
	must(t, err)
	t.Cleanup(func() { must(t, w.Close()) })
	for _, node := range w.Nodes {
		must(t, node.Resolve(t, sites...))
	}
	w.setUpVault()
	w.setUpNomad()
	return w
}

func (w *world) setUpVault() {
	// Vault has no certificate to show Nomad, so it gets Nomad's keys from a copy.
	keys := httptest.NewServer(http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
		if body, err := w.Nomad.Raw().Response("/.well-known/jwks.json", nil); err == nil {
			defer body.Close()
			_, _ = io.Copy(rw, body)
		}
	}))
	w.t.Cleanup(keys.Close)
	must(w.t, w.Vault.Run(w.t.Context(), `set -eu
		vault kv put secret/model key=the-models-own-secret
		vault secrets enable ssh
		vault write ssh/roles/agent key_type=otp default_user=agent cidr_list=192.0.2.0/24
		"$PADDOCK" vault init --policy "$POLICY" --nomad-addr "$KEYS" --node "$NODES" --apply`,
		"PADDOCK="+testbed.Paddock(w.t), "POLICY="+w.Nomad.Policy, "KEYS="+keys.URL, "NODES="+string(testbed.Machines)))
}

func (w *world) setUpNomad() {
	self, _, err := w.Nomad.ACLTokens().Self(nil)
	must(w.t, err)
	admin := person{w, self.SecretID, ""}
	admin.follow("nomad namespace apply paddock-ops")
	admin.run("nomad namespace apply agents && nomad acl policy apply author jobs/acl/author.hcl").Want(0)
	hire := func(name, role string) person {
		token, _, err := w.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{role}}, nil)
		must(w.t, err)
		return person{w, token.SecretID, filepath.Join(w.dir, name)}
	}
	w.alice, w.mallory = hire("alice", "operator"), hire("mallory", "author")
	w.mallory.run("nomad job run -detach -namespace agents jobs/records.nomad.hcl").Want(0)
	for _, namespace := range []string{"paddock-ops", "agents"} {
		servers, err := w.Nomad.Job(namespace, "paddock-records").Tasks(w.t.Context(), len(w.Nodes))
		must(w.t, err)
		for _, server := range servers {
			_, err := server.Await(w.t.Context(), cluster.State.Running)
			must(w.t, err)
		}
	}
}

func (w *world) block(phrase string) manual.Block {
	w.t.Helper()
	block, err := w.pages.Find("oncall", phrase)
	must(w.t, err)
	return block
}

func (p person) environment() []string {
	tls := p.Nomad.TLS()
	return []string{
		"NOMAD_ADDR=" + p.Nomad.Address(), "NOMAD_CACERT=" + tls.CACert, "NOMAD_CLIENT_CERT=" + tls.ClientCert, "NOMAD_CLIENT_KEY=" + tls.ClientKey,
		"NOMAD_TOKEN=" + p.token, "PADDOCK_OPERATOR_KEY=" + p.key, "PATH=" + filepath.Dir(testbed.Paddock(p.t)) + ":" + os.Getenv("PATH"),
	}
}

func (p person) withoutKey() person { return person{p.world, p.token, ""} }

func (p person) command(argv ...string) target.Result {
	p.t.Helper()
	cmd := target.Command(p.t, argv...)
	cmd.Dir, cmd.Env = p.dir, append(os.Environ(), p.environment()...)
	return target.Run(p.t, cmd)
}

func (p person) run(format string, args ...any) target.Result {
	p.t.Helper()
	return p.command("bash", "-c", fmt.Sprintf(format, args...))
}

// follow runs the manual's block that has a phrase, and expects what that shows.
func (p person) follow(phrase string) {
	p.t.Helper()
	block := p.block(phrase)
	result := p.command(block.Argv()...).Want(0)
	if err := block.Shows(result.Stdout + result.Stderr); err != nil {
		p.t.Fatalf("%v:\n%s%s", err, result.Stdout, result.Stderr)
	}
}

// submit has the author run a job, and returns its new task.
func (w *world) submit(id, node, allow, script string) *cluster.Task {
	w.t.Helper()
	earlier, _, err := w.Nomad.Jobs().Allocations(id, false, &nomad.QueryOptions{Namespace: "agents"})
	must(w.t, err)
	must(w.t, os.WriteFile(filepath.Join(w.dir, "job.hcl"), fmt.Appendf(nil, agentJob, id, node, curlImage(w.t), allow, script), 0o644))
	w.mallory.run("nomad job run -detach job.hcl").Want(0)
	var newest *cluster.Task
	tasks, err := w.Nomad.Job("agents", id).Tasks(w.t.Context(), len(earlier)+1)
	must(w.t, err)
	for _, task := range tasks {
		if newest == nil || task.Alloc.CreateIndex > newest.Alloc.CreateIndex {
			newest = task
		}
	}
	return newest
}

func (w *world) awaitEvents(task *cluster.Task, phrases ...string) {
	w.t.Helper()
	_, err := task.Await(w.t.Context(), func(s cluster.State) bool { return lacking(s.String(), phrases...) == nil })
	must(w.t, err)
}

// awaitReply waits until the author's request from inside a job's sandbox gets a reply with a phrase.
func (w *world) awaitReply(job, host, phrase string) {
	w.t.Helper()
	eventually(w.t, func() error {
		result := w.mallory.run("paddock exec --nomad %s -- curl -sS https://%s/", job, host)
		return lacking(result.Stdout+result.Stderr, phrase)
	})
}

// awaitVault waits until Vault has so many of the tracker's leases, and of the tasks' tokens.
func (w *world) awaitVault(leases, tokens int) {
	w.t.Helper()
	count := func(path string) int {
		list, err := w.Vault.Logical().List(path)
		must(w.t, err)
		if list == nil {
			return 0
		}
		return len(list.Data["keys"].([]any))
	}
	eventually(w.t, func() error {
		gotLeases, gotTokens := count("sys/leases/lookup/ssh/creds/agent"), count("auth/token/accessors")-1 // but the root token
		if gotLeases != leases || gotTokens != tokens {
			return fmt.Errorf("there are %d leases and %d tokens, want %d and %d", gotLeases, gotTokens, leases, tokens)
		}
		return nil
	})
}

func (w *world) editPolicy(old, replacement string) {
	must(w.t, os.WriteFile(filepath.Join(w.Nomad.Policy, "team.hcl"), []byte(strings.ReplaceAll(w.policy, old, replacement)), 0o644))
}
