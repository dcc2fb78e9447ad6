//go:build e2e

package batch_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const nodePolicy = `
credential "model" {
  vault {
    path  = "secret/agents/model"
    field = "api_key"
  }
  hosts = ["api.model.test"]
}

profile "agents" {
  namespaces  = ["agents"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:IMAGES/*"]
  credentials = ["model"]
  defaults {
    disk = "64MiB"
  }
  max {
    timeout = "1h"
  }
}

profile "one" {
  namespaces = ["one"]
  isolation  = ["namespace"]
  images     = ["oci:IMAGES/*"]

  max_sandboxes_per_node = 1
}

profile "sealed" {
  namespaces = ["sealed"]
  isolation  = ["namespace"]
  images     = ["oci:IMAGES/*"]
  exec       = false
}
`

// A farm is a cluster whose nodes each have room for two workers of the usual size.
type farm struct {
	*cluster.Cluster
	// token has just what the example's ACL policy grants, in each namespace.
	token string
}

func startFarm(t *testing.T) *farm {
	t.Helper()
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	rules := strings.ReplaceAll(nodePolicy, "oci:IMAGES", filepath.Dir(busybox(t)))
	c, err := cluster.Options{Nodes: 3, MemoryMiB: 1024, ACLs: true}.Start(t.Context(), map[string]string{"batch.hcl": rules})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of a client's log:\n%s", c.Nodes[0].Log())
		}
		must(t, c.Close())
	})
	must(t, c.Vault.Run(t.Context(), jobs.VaultSetup, "NODE_CIDRS="+string(testbed.Machines), "MODEL_API_KEY=not-a-real-key"))

	var policies []string
	for _, namespace := range []string{"agents", "one", "sealed"} {
		_, err := c.Nomad.Namespaces().Register(&nomad.Namespace{Name: namespace}, nil)
		must(t, err)
		_, err = c.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: namespace, Rules: strings.ReplaceAll(jobs.BatchACL, `"agents"`, strconv.Quote(namespace))}, nil)
		must(t, err)
		policies = append(policies, namespace)
	}
	token, _, err := c.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: policies}, nil)
	must(t, err)
	return &farm{c, token.SecretID}
}

// batch prepares a batch on the cluster.
func (f *farm) batch(t *testing.T, isolation plan.Isolation, tasks string, args ...string) *command {
	t.Helper()
	out := filepath.Join(t.TempDir(), "out")
	env := []string{"NOMAD_ADDR=" + f.Nomad.Address(), "NOMAD_TOKEN=" + f.token, "NOMAD_NAMESPACE=agents"}
	return newCommand(t, out, env, append([]string{
		"batch", "--nomad", "--tasks", tasks, "--out", out, "--isolation", string(isolation), "--image", busybox(t),
	}, args...))
}

// allocations returns those that Nomad has, in one status if that is given.
func (f *farm) allocations(t *testing.T, status string) (found []*nomad.AllocationListStub) {
	t.Helper()
	all, _, err := f.Nomad.Allocations().List(&nomad.QueryOptions{Namespace: nomad.AllNamespacesNamespace})
	must(t, err)
	for _, alloc := range all {
		if status == "" || alloc.ClientStatus == status {
			found = append(found, alloc)
		}
	}
	return found
}

// wantClean waits until no job, running allocation or trace of a sandbox is left.
func (f *farm) wantClean(t *testing.T) {
	t.Helper()
	eventually(t, func() error {
		left, _, err := f.Nomad.Jobs().List(&nomad.QueryOptions{Namespace: nomad.AllNamespacesNamespace})
		if running := len(f.allocations(t, nomad.AllocClientStatusRunning)); len(left)+running > 0 {
			return fmt.Errorf("%d jobs and %d allocations are left", len(left), running)
		}
		for _, node := range f.Nodes {
			err = errors.Join(err, node.CheckLeaks(t.Context()))
		}
		return err
	})
}

func (f *farm) sandboxes() (count int) {
	for _, node := range f.Nodes {
		entries, _ := os.ReadDir(filepath.Join(node.StateDir, "sandboxes"))
		count += len(entries)
	}
	return count
}

// TestCluster's parts share the cluster, and each leaves it clean.
func TestCluster(t *testing.T) {
	testbed.Paddock(t)
	f := startFarm(t)
	for _, part := range []struct {
		name string
		test func(*testing.T, *farm)
	}{
		{"EachTrialIsNew", eachTrialIsNew},
		{"NothingIsHandedOn", func(t *testing.T, f *farm) { wantNothingHandedOn(t, f.batch) }},
		{"SparesShareNothing", sparesOfAWorker},
		{"NodeDecides", nodeDecides},
		{"Quota", quota},
		{"NoRoom", noRoom},
		{"Admission", admission},
		{"Abandoned", abandoned},
		{"Evaluation", evaluationOnCluster},
		{"Dispatch", dispatch},
		{"Faults", func(t *testing.T, f *farm) { withFaults(t, f, plan.Namespace, 30, 3, "-e", "NAP=0.3") }},
	} {
		t.Run(part.name, func(t *testing.T) {
			part.test(t, f)
			f.wantClean(t)
		})
	}
}

func eachTrialIsNew(t *testing.T, f *farm) {
	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		before := len(f.allocations(t, ""))
		c := f.batch(t, isolation, pristineTasks(t, 1), "--parallel", "1", "--repeat", "2", "--credential", "model", "--label", "run=7").expect(0)
		wantPristine(t, c, 2)
		accessors, allocs := map[string]bool{}, map[string]bool{}
		for _, r := range c.results() {
			dir := filepath.Join(c.out, r.Record)
			result, err := record.ReadResult(dir)
			must(t, err)
			allocs[result.Labels[record.LabelAlloc]] = true
			if got := result.Labels[trial.LabelPrefix+"run"]; got != "7" || result.Plan.Isolation != isolation {
				t.Errorf("the record has the label %q, and %s isolation", got, result.Plan.Isolation)
			}
			_, err = record.Read(dir, func(e record.Event) {
				if e.Accessor != "" {
					accessors[e.Accessor] = true
				}
			})
			must(t, err)
		}
		if made := len(f.allocations(t, "")) - before; len(accessors) != 2 || len(allocs) != 1 || made > 1 {
			t.Errorf("2 trials had %d Vault tokens, in %d allocations of %d", len(accessors), len(allocs), made)
		}
		if logins, err := f.Vault.Logins(t.Context()); logins != 0 || err != nil {
			t.Errorf("%d Vault tokens are left: %v", logins, err)
		}
	})
}

// wantNothingHandedOn runs trials that look for the patches and artifacts of those before
// them, in a workspace that holds the batch's directory and that its repository filters.
func wantNothingHandedOn(t *testing.T, prepare batchMaker) {
	repo := filepath.Dir(write(t, ".gitignore", ".env"))
	work := filepath.Join(repo, "work")
	must(t, errors.Join(os.Mkdir(filepath.Join(repo, ".git"), 0o755), os.Mkdir(work, 0o755),
		os.WriteFile(filepath.Join(work, ".env"), nil, 0o644), os.WriteFile(filepath.Join(work, "given"), nil, 0o644)))
	// The sleep lets a node deliver one trial's record before the last starts.
	tasks := taskFile(t, object{"id": "a", "command": "find /workspace /local -type f ! -name .paddockignore; echo 42 > answer; sleep 1"})
	out := filepath.Join(work, "out")
	c := prepare(t, plan.Namespace, tasks, "--workspace", work, "--out", out, "--artifact", "answer", "--repeat", "4", "--parallel", "1")
	c.out = out
	for name, r := range c.expect(0, "4 passed").results() {
		if got := c.file(r, record.StdoutFile); got != "/workspace/given\n" {
			t.Errorf("%s found:\n%s", name, got)
		}
		wantText(t, c.file(r, "artifacts/answer"), "42")
	}
}

func TestTLS(t *testing.T) {
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	rules := strings.ReplaceAll(nodePolicy, "oci:IMAGES", filepath.Dir(busybox(t)))
	c, err := cluster.Options{TLS: true}.Start(t.Context(), map[string]string{"batch.hcl": rules})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	_, err = c.Nomad.Namespaces().Register(&nomad.Namespace{Name: "agents"}, nil)
	must(t, err)

	files := c.Nomad.TLS()
	ca, own := []string{"NOMAD_CACERT=" + files.CACert}, []string{"NOMAD_CLIENT_CERT=" + files.ClientCert, "NOMAD_CLIENT_KEY=" + files.ClientKey}
	with := func(env ...string) *command {
		run := (&farm{Cluster: c}).batch(t, plan.Namespace, pristineTasks(t, 2), "--parallel", "1")
		run.Env = append(run.Env, env...)
		return run
	}
	wantPristine(t, with(append(ca, own...)...).expect(0), 2)
	with(own...).expect(2, "unknown authority")
	with(ca...).expect(2, "list the jobs of the Nomad at https://")
}

func nodeDecides(t *testing.T, f *farm) {
	c := f.batch(t, plan.Namespace, taskFile(t,
		object{"id": "permitted", "command": `echo '${NOMAD_JOB_ID}' "$X"`, "limits": object{"timeout": "59m", "memory": "128MiB", "cpus": 1}},
		object{"id": "too long", "command": "true", "limits": object{"timeout": "2h"}},
		object{"id": "other image", "command": "true", "image": "dir:/etc"},
	), "--parallel", "1", "-e", "X=${attr.kernel.name}").expect(1, "2 trials could not be run")
	results := c.results()
	wantResult(t, results["permitted/1"], "passed exited 0")
	wantText(t, c.file(results["permitted/1"], record.StdoutFile), "${NOMAD_JOB_ID} ${attr.kernel.name}")
	wantResult(t, results["too long/1"], "error start_failed 125", `above the maximum of 1h in profile "agents"`)
	wantResult(t, results["other image/1"], "error start_failed 125", "is not permitted")
	if attempts := results["too long/1"].Attempts; attempts != 1 {
		t.Errorf("a refusal was tried %d times", attempts)
	}

	tasks := taskFile(t, object{"id": "a", "command": "true"})
	f.batch(t, plan.Namespace, tasks, "--namespace", "sealed").expect(2, `worker is not permitted by profile "sealed"`)
	f.batch(t, plan.Namespace, tasks, "--policy", "/dev/null").expect(2, "--policy cannot go with --nomad")
	f.batch(t, plan.Namespace, tasks, "--allow-private", "10.0.0.0/8").expect(2, "--allow-private cannot go with --nomad")
	f.batch(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "true", "limits": object{"memory": "1GiB"}})).expect(2, "tasks.jsonl:1:", "raise --memory")
	anonymous := f.batch(t, plan.Namespace, tasks)
	anonymous.Env = append(anonymous.Env, "NOMAD_TOKEN=")
	anonymous.expect(2, "Permission denied")
}

func quota(t *testing.T, f *farm) {
	// Four workers on three nodes: two must share one.
	c := f.batch(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "sleep 1"}),
		"--namespace", "one", "--parallel", "4", "--repeat", "6", "--disk", "64MiB").expect(0, "6 passed", "max_sandboxes_per_node = 1")
	for _, a := range c.results() {
		for _, b := range c.results() {
			if a.Node == b.Node && a.StartedAt.Before(b.StartedAt) && a.StartedAt.Add(a.Duration).After(b.StartedAt) {
				t.Errorf("trials %d and %d ran at once on %s", a.Trial, b.Trial, a.Node)
			}
		}
	}
}

func noRoom(t *testing.T, f *farm) {
	tasks := taskFile(t, object{"id": "a", "command": "true"})
	f.batch(t, plan.Namespace, tasks, "--memory", "2GiB", "--patience", testbed.Scale(time.Second).String()).
		expect(1, "waiting for a worker", "no worker for the --patience", "memory is exhausted on 3")
	// With room for three of four, the batch goes on with those.
	f.batch(t, plan.Namespace, tasks, "--memory", "1GiB", "--parallel", "4", "--repeat", "12").expect(0, "12 passed", "memory is exhausted")
}

func admission(t *testing.T, f *farm) {
	const address = "127.0.0.1:4656"
	proxy := newCommand(t, "", nil, []string{"admit", "--policy", f.Nomad.Policy, "--listen", address, "--nomad-addr", f.Nomad.Address()}).start()
	eventually(t, func() error {
		reply, err := testbed.Client().Get("http://" + address + "/v1/status/leader")
		if err == nil {
			reply.Body.Close()
		}
		return err
	})
	through := func(args ...string) *command {
		c := f.batch(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "true"}), args...)
		c.Env = append(c.Env, "NOMAD_ADDR=http://"+address)
		return c
	}
	through("--credential", "model").expect(0, "1 passed")
	through("--timeout", "2h").expect(2, "400", "above the maximum")
	wantText(t, proxy.Err.String(), "batch-")
}

func abandoned(t *testing.T, f *farm) {
	c := f.batch(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "sleep 3000"}),
		"--parallel", "2", "--repeat", "2", "--worker-timeout", testbed.Scale(3*time.Second).String()).start()
	eventually(t, func() error {
		if count := f.sandboxes(); count != 2 {
			return fmt.Errorf("%d trials run:\n%s", count, c.Err.String())
		}
		return nil
	})
	// A command that is frozen keeps its connections open, as one whose machine has gone does.
	must(t, c.Process.Signal(syscall.SIGSTOP))
	eventually(t, func() error {
		if running, count := len(f.allocations(t, nomad.AllocClientStatusRunning)), f.sandboxes(); running+count > 0 {
			return fmt.Errorf("%d workers and %d trials still run", running, count)
		}
		return nil
	})
	must(t, c.Process.Kill())
	c.expect(-1)
	c.again("--deadline", "1ms").expect(1, "2 trials to go") // which removes the dead workers' jobs
}

// withFaults runs a batch during which a client crashes, another is cut off, and the
// command is killed.
func withFaults(t *testing.T, f *farm, isolation plan.Isolation, tasks, repeat int, flags ...string) {
	total, began := tasks*repeat, time.Now()
	silence := testbed.Scale(5 * time.Second)
	if isolation != plan.Namespace {
		silence *= 3 // VMs that boot leave little for anything else
	}
	c := f.batch(t, isolation, pristineTasks(t, tasks), "--repeat", strconv.Itoa(repeat), "--parallel", "6",
		"--worker-timeout", silence.String(), "--retries", "4").again(flags...).start()
	awaitNews := func(news string) {
		t.Helper()
		eventually(t, func() error {
			if said := c.Err.String(); !strings.Contains(said, news) {
				return fmt.Errorf("%q is missing from:\n%s", news, said)
			}
			return nil
		})
	}
	// A node is at work when it has finished a trial and runs another.
	awaitTrialOn := func(node *cluster.Node) {
		t.Helper()
		eventually(t, func() error {
			results, _ := os.ReadFile(filepath.Join(c.out, batch.ResultsFile))
			running, _ := os.ReadDir(filepath.Join(node.StateDir, "sandboxes"))
			if len(running) == 0 || !strings.Contains(string(results), node.Name()) {
				return fmt.Errorf("%s runs no trial:\n%s", node.Name(), c.Err.String())
			}
			return nil
		})
	}
	crashed, cutOff := f.Nodes[0], f.Nodes[1]

	c.awaitResults(total / 5)
	awaitTrialOn(crashed)
	must(t, crashed.Crash())
	awaitNews("lost a worker on " + crashed.Name())
	must(t, c.Process.Kill())
	c.expect(-1)
	before := c.results()
	t.Logf("killed with %d results:\n%s", len(before), c.Err.String())

	restarted := make(chan error, 1)
	go func() { restarted <- crashed.StartClient(context.WithoutCancel(t.Context())) }()
	c = c.again().start()
	c.awaitResults(len(before) + total/5)
	awaitTrialOn(cutOff)
	must(t, cutOff.Unplug())
	awaitNews("lost a worker on " + cutOff.Name())
	must(t, errors.Join(cutOff.Plug(), <-restarted))

	c.expect(0, "resuming", fmt.Sprintf("%d of %[1]d: %[1]d passed", total))
	t.Logf("%d %s trials in %s:\n%s%s", total, isolation, time.Since(began).Round(time.Second), c.Err.String(), c.Out.String())
	wantPristine(t, c, total)
	nodes, after := map[string]int{}, c.results()
	for name, r := range after {
		if earlier, ok := before[name]; ok && !earlier.StartedAt.Equal(r.StartedAt) {
			t.Errorf("%s was run again though it had its result", name)
		}
		nodes[r.Node]++
	}
	if t.Log("trials by node:", nodes); len(nodes) != len(f.Nodes) {
		t.Error("not every node ran trials")
	}
}

// pristineTasks fail if they meet a trace of another trial, and leave some of their own.
func pristineTasks(t *testing.T, count int) string {
	const script = `for f in /mark /tmp/mark /dev/shm/mark; do test ! -e $f && echo x > $f || exit 1; done
sleep ${NAP:-0} && ! pidof sleep && { sleep 3000 >/dev/null 2>&1 & } && echo "$PADDOCK_TASK/$PADDOCK_TRIAL $PADDOCK_SEED $OWN $(cat /given/*)"`
	var tasks []object
	for i := range count {
		id := fmt.Sprint("task-", i)
		tasks = append(tasks, object{"id": id, "command": script, "env": object{"OWN": id}, "files": object{"/given/" + id: id}})
	}
	return taskFile(t, tasks...)
}

// wantPristine checks that each trial of pristineTasks passed, with a whole record of its own.
func wantPristine(t *testing.T, c *command, total int) {
	t.Helper()
	results, sandboxes := c.results(), map[string]bool{}
	for name, r := range results {
		wantResult(t, r, "passed exited 0")
		if got, want := c.file(r, record.StdoutFile), fmt.Sprintf("%s %d %s %[3]s\n", name, r.Seed, r.ID); got != want {
			t.Errorf("%s wrote %q, not %q", name, got, want)
		}
		finding, err := record.Inspect(record.Dir(filepath.Join(c.out, r.Record)), record.AnyKey, func(record.Event) {})
		must(t, err)
		if finding.Condition != record.Intact || finding.Result.Labels[trial.LabelTask] != r.ID || !strings.HasPrefix(r.BaselineDigest, "sha256:") {
			t.Fatalf("the record of %s is not whole and its own: %s", name, finding)
		}
		sandboxes[finding.Result.ID] = true
	}
	if len(results) != total || len(sandboxes) != total {
		t.Errorf("%d trials gave %d results, from %d sandboxes", total, len(results), len(sandboxes))
	}
	if left, _ := os.ReadDir(c.out); len(left) != 4 {
		t.Errorf("beside %s, batch.json, .paddockignore and trials, the directory has more: %v", batch.ResultsFile, left)
	}
}
