//go:build e2e

// Package drain_test shares snapshots between two Nomad clients through a real registry, and
// moves sandboxes from one to the other.
package drain_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/thread"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/internal/testutil/testregistry"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { target.Main(m) }

const (
	// policyText takes the operator's key, the file of a secret and the isolation.
	policyText = `
operators {
  namespaces = ["paddock-ops"]
  keys       = { alice = %q }
}

credential "model" {
  from_file    = %[2]q
  hosts        = ["model.example.com"]
  max_requests = 3
}

credential "metered" {
  from_file  = %[2]q
  hosts      = ["metered.example.com"]
  max_tokens = 1000000
}

profile "all" {
  namespaces  = ["default", "other"]
  isolation   = [%[3]q]
  images      = ["oci:/run/images/*"]
  credentials = ["model", "metered"]
  storage { volumes = ["*"] }
  egress {
    allow   = ["docs.example.com"]
    private = ["10.99.0.0/16"]
  }
}`
	// jobText takes the job's ID, its namespace, the rest of its config and its script.
	jobText = `
job %q {
  namespace = %q
  type      = "batch"
  group "g" {
    restart { attempts = 0 }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    task "t" {
      driver = "paddock"
      template {
        destination = "src/README"
        data        = "first\n"
      }
      config {
        %s
        command = "sh"
        args    = ["-c", %q]
      }
      resources {
        cpu    = 3000
        memory = 320
      }
    }
  }
}`
	// registryAddress is on each node's own loopback.
	registryAddress = "127.0.0.1:5000"
	modelSecret     = "the-models-own-secret"
)

// A world is two nodes that share snapshots. At first only node1 takes work.
type world struct {
	*cluster.Cluster
	t         *testing.T
	dir       string
	image     string
	registry  string // its storage
	admin     string // a management token
	drainer   string // a token with the shipped roles
	intercept atomic.Pointer[func(http.ResponseWriter, *http.Request) (handled bool)]
}

func newWorld(t *testing.T, isolation plan.Isolation) *world {
	for _, program := range []string{"nomad", "vault", "ssh-keygen"} {
		testenv.NeedProgram(t, program)
	}
	w := &world{t: t, dir: t.TempDir()}
	w.image = target.Image(t, "curl", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(t, err)
		return testimage.WithPrograms(base, "/usr/bin/curl")
	})
	target.Run(t, target.Command(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", filepath.Join(w.dir, "alice"))).Want(0)
	public, err := os.ReadFile(filepath.Join(w.dir, "alice.pub"))
	must(t, err)

	options := cluster.Options{Nodes: 2, ACLs: true, PluginConfig: fmt.Sprintf("sharing {\nrepository = %q\nkey_file = %q\n}",
		registryAddress+"/paddock/snapshots", w.write("sharing.key", rand.Text()+rand.Text()))}
	rules := fmt.Sprintf(policyText, strings.TrimSpace(string(public)), w.write("model.secret", modelSecret), isolation)
	metered := testbed.Local.Host(t, "metered.example.com")
	must(t, metered.ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"type": "message", "model": "m", "usage": {"input_tokens": 70, "output_tokens": 30}}`)
	})))
	sites := []*testbed.Host{serve(t, "model.example.com"), serve(t, "docs.example.com"), metered}
	w.Cluster, err = options.Start(t.Context(), map[string]string{"policy.hcl": rules})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("node1:\n%s\nnode2:\n%s", w.Nodes[0].Log(), w.Nodes[1].Log())
		}
		must(t, w.Close())
	})
	var address string
	address, w.registry = testregistry.Start(t)
	for _, node := range w.Nodes {
		must(t, node.Resolve(t, sites...))
		w.serveRegistry(node, address)
	}
	w.setUpNomad()
	w.open("node1")
	return w
}

func serve(t *testing.T, name string) *testbed.Host {
	host := testbed.Local.Host(t, name)
	must(t, host.ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello from", name) })))
	return host
}

// serveRegistry gives a node the registry, through a proxy that can inject faults.
func (w *world) serveRegistry(node *cluster.Node, address string) {
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: address})
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if intercept := w.intercept.Load(); intercept == nil || !(*intercept)(rw, r) {
			proxy.ServeHTTP(rw, r)
		}
	})}
	w.t.Cleanup(func() { _ = server.Close() })
	must(w.t, thread.InNetwork(node.Network, func() error {
		listener, err := net.Listen("tcp", registryAddress)
		if err == nil {
			go server.Serve(listener) //nolint:errcheck // it ends with the test
		}
		return err
	}))
}

func (w *world) setUpNomad() {
	self, _, err := w.Nomad.ACLTokens().Self(nil)
	must(w.t, err)
	w.admin = self.SecretID
	jobs, err := filepath.Abs("../../jobs")
	must(w.t, err)
	w.run(`set -e; cd %s; nomad namespace apply paddock-ops
		for role in operator drainer; do nomad acl policy apply $role acl/$role.hcl; done
		nomad job run -detach -namespace paddock-ops records.nomad.hcl`, jobs).Want(0)
	token, _, err := w.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{"operator", "drainer"}}, nil)
	must(w.t, err)
	w.drainer = token.SecretID
	servers, err := w.Nomad.Job("paddock-ops", "paddock-records").Tasks(w.t.Context(), len(w.Nodes))
	must(w.t, err)
	for _, server := range servers {
		_, err := server.Await(w.t.Context(), cluster.State.Running)
		must(w.t, err)
	}
}

func (w *world) write(name, content string) string {
	path := filepath.Join(w.dir, name)
	must(w.t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(w.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

// open makes the named nodes the only ones that take new work.
func (w *world) open(names ...string) {
	w.t.Helper()
	nodes, _, err := w.Nomad.Nodes().List(nil)
	must(w.t, err)
	for _, node := range nodes {
		_, err := w.Nomad.Nodes().UpdateDrain(node.ID, nil, false, nil)
		must(w.t, err)
		_, err = w.Nomad.Nodes().ToggleEligibility(node.ID, slices.Contains(names, node.Name), nil)
		must(w.t, err)
	}
}

func (w *world) command(token string, argv ...string) *exec.Cmd {
	cmd := target.Command(w.t, argv...)
	cmd.Dir, cmd.Env = w.dir, append(os.Environ(), "NOMAD_ADDR="+w.Nomad.Address(), "NOMAD_TOKEN="+token,
		"PADDOCK_OPERATOR_KEY="+filepath.Join(w.dir, "alice"), "PATH="+filepath.Dir(testbed.Paddock(w.t))+":"+os.Getenv("PATH"))
	return cmd
}

// run runs a script as the cluster's administrator.
func (w *world) run(format string, args ...any) target.Result {
	w.t.Helper()
	return target.Run(w.t, w.command(w.admin, "bash", "-c", fmt.Sprintf(format, args...)))
}

func (w *world) drainCommand(node string) *exec.Cmd {
	return w.command(w.drainer, testbed.Paddock(w.t), "drain", node)
}

func (w *world) drain(node string) target.Result {
	w.t.Helper()
	return target.Run(w.t, w.drainCommand(node))
}

func (w *world) isNode1Drained() bool {
	nodes, _, err := w.Nomad.Nodes().List(nil)
	must(w.t, err)
	return slices.ContainsFunc(nodes, func(n *nomad.NodeListStub) bool {
		return n.Name == "node1" && n.LastDrain != nil && n.SchedulingEligibility == nomad.NodeSchedulingIneligible
	})
}

func (w *world) submitIn(namespace, id, config, script string) *cluster.Task {
	w.t.Helper()
	job, err := w.Nomad.Submit(fmt.Sprintf(jobText, id, namespace, config, script), nil)
	must(w.t, err)
	tasks, err := job.Tasks(w.t.Context(), 1)
	must(w.t, err)
	return tasks[0]
}

// start runs a script in the test's image, and returns once it has printed "up".
func (w *world) start(id, config, script string) *cluster.Task {
	w.t.Helper()
	task := w.submitIn("default", id, fmt.Sprintf("image = %q\n%s", w.image, config), script)
	_, err := task.Await(w.t.Context(), cluster.State.Running)
	must(w.t, err)
	w.awaitOutput(task, "up")
	return task
}

func (w *world) awaitOutput(task *cluster.Task, phrase string) {
	w.t.Helper()
	eventually(w.t, func() error {
		output, err := task.Output("stdout")
		return errors.Join(err, lacking(output, phrase))
	})
}

// successor returns the task in the allocation that replaced a task's.
func (w *world) successor(task *cluster.Task) *cluster.Task {
	w.t.Helper()
	old, _, err := w.Nomad.Allocations().Info(task.Alloc.ID, nil)
	must(w.t, err)
	alloc, _, err := w.Nomad.Allocations().Info(old.NextAllocation, nil)
	must(w.t, err)
	return &cluster.Task{Job: task.Job, Alloc: alloc, Name: task.Name}
}

// result waits for a task to end, and returns its result and the directory of its record.
func (w *world) result(task *cluster.Task) (record.Result, string) {
	w.t.Helper()
	state, err := task.Await(w.t.Context(), cluster.State.Dead)
	must(w.t, err)
	dirs, _ := filepath.Glob(filepath.Join(w.Nomad.Dir, "node?", "state", "records", task.Alloc.ID, strings.Repeat("[0-9a-f]", 16)))
	if len(dirs) != 1 {
		w.t.Fatalf("the task has the records %q, and is %s", dirs, state)
	}
	result, err := record.ReadResult(dirs[0])
	must(w.t, err)
	return result, dirs[0]
}

// inside runs a script in a job's sandbox.
func (w *world) inside(job, script string) target.Result {
	w.t.Helper()
	return target.Run(w.t, w.command(w.admin, testbed.Paddock(w.t), "exec", "--nomad", job, "--", "sh", "-c", script))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 30*time.Second, try))
}

func lacking(got string, phrases ...string) error {
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			return fmt.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
	return nil
}

// want checks a command's status, and looks for the phrases in all of its output.
func want(t *testing.T, r target.Result, status int, phrases ...string) {
	t.Helper()
	r.Want(status)
	must(t, lacking(r.Stdout+r.Stderr, phrases...))
}
