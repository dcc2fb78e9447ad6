//go:build e2e

package drain_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	agentConfig = `credentials = ["model"]
		egress { allow = ["docs.example.com"] }
		workspace { local = "src" }
		verifier { command = "grep -q second README && grep -q third README" }
		limits { timeout = "1h" }`
	// agent counts its starts in a file, and ends when it is told to.
	agent    = `echo start >> starts; v=$(cat /proc/sys/kernel/random/uuid); echo up $v; until [ -e /tmp/end ]; do sleep 0.1; done; echo down $v; exit 7`
	idle     = `echo up; exec sleep 9999`
	askModel = `curl -sS https://model.example.com/`
	askDocs  = `curl -sS https://docs.example.com/`
)

func namespaceWorld(t *testing.T) *world {
	testbed.NeedIsolation(t, plan.Namespace, testbed.DefaultProbe)
	return newWorld(t, plan.Namespace)
}

// The parts share one cluster, which takes longer to start than any of them.
func TestOnTwoNodes(t *testing.T) {
	w := namespaceWorld(t)
	for _, part := range []struct {
		name string
		test func(*world)
	}{
		{"snapshots and images", (*world).snapshotsAndImagesAreShared},
		{"what cannot move stays", (*world).whatCannotMoveStays},
		{"an agent moves", (*world).anAgentMoves},
		{"a fork moves", (*world).aForkKeepsItsVariables},
		{"forks divide a budget", (*world).forksDivideABudget},
		{"a lost snapshot", (*world).aLostSnapshotIsNoNewStart},
		{"E2B", (*world).e2bKeepsItsIDs},
		{"Harbor's budget", (*world).harborsTasksShareABudget},
		{"batch", (*world).trialsFinishElsewhere},
	} {
		t.Run(part.name, func(t *testing.T) {
			outer := w.t
			defer func() { w.t = outer }()
			w.t = t
			w.intercept.Store(nil)
			w.open("node1")
			part.test(w)
		})
	}
}

func (w *world) stop(tasks ...*cluster.Task) {
	for _, task := range tasks {
		must(w.t, task.Job.Stop())
	}
	for _, task := range tasks {
		_, err := task.Await(w.t.Context(), cluster.State.Dead)
		must(w.t, err)
	}
}

func (w *world) snapshotsAndImagesAreShared() {
	t := w.t
	maker := w.start("maker", "", "echo made-on-node1 > /made; "+idle)
	w.run("paddock snapshot save --nomad maker deps").Want(0)
	w.write("app/Dockerfile", "FROM base\nRUN echo built-once > /built\n")
	w.run("paddock build --nomad --cpus 0.3 --base base=%s -t app app", w.image).Want(0)

	w.open("node2")
	wantOutput := func(id, config, script, phrase string) {
		task := w.submitIn("default", id, config, script)
		result, _ := w.result(task)
		if result.ExitCode != 0 || task.Alloc.NodeName != "node2" {
			t.Fatalf("%s ended on %s with %+v", id, task.Alloc.NodeName, result)
		}
		w.awaitOutput(task, phrase)
	}
	wantRefusal := func(namespace, id, config, phrase string) {
		state, err := w.submitIn(namespace, id, config, "true").Await(t.Context(), cluster.State.Dead)
		must(t, errors.Join(err, lacking(state.String(), phrase)))
	}
	wantOutput("user", `snapshot = "deps"`, "cat /made", "made-on-node1")
	wantOutput("app", `image = "built:app"`, "cat /built", "built-once")
	wantRefusal("other", "stranger", `snapshot = "deps"`, "does not exist")

	// A build leaves the node that has its last image, if that takes no work.
	w.write("app/Dockerfile", "FROM built:app\nRUN cat /built > /again\n")
	w.run("paddock build --nomad --cpus 0.3 -t app app").Want(0)
	wantOutput("rebuilt", `image = "built:app"`, "cat /again", "built-once")

	second := w.start("second", "", idle)
	want(t, w.run("paddock snapshot save --nomad second deps"), 2, "already exists")
	w.run("paddock snapshot rm --nomad --through maker deps").Want(0)
	wantRefusal("default", "late", `snapshot = "deps"`, "does not exist")
	w.stop(maker, second)
}

func (w *world) whatCannotMoveStays() {
	t := w.t
	agent := w.start("stays", agentConfig, agent)
	want(t, w.drain("node1"), 1, "stays (", "no other node has room")
	want(t, w.drain("nowhere"), 2, "no node that is ready")

	w.open("node1")
	volume := w.start("volume", "volume {\nname = \"v\"\npath = \"/v\"\nsize = \"16MiB\"\n}", idle)
	caught := w.start("caught", "", idle)
	w.run("paddock quarantine --nomad caught").Want(0)
	w.open("node1", "node2")
	w.intercept.Store(new(func(rw http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodPost {
			http.Error(rw, "read-only", http.StatusForbidden)
		}
		return r.Method == http.MethodPost
	}))
	want(t, w.drain("node1"), 1, "has the volume v", "it is quarantined", "stays (", "read-only", "is not drained")
	if w.isNode1Drained() {
		t.Error("Nomad was told to drain a node that has sandboxes")
	}
	want(t, w.inside("caught", "true"), 125, "quarantined")
	w.inside("volume", "true").Want(0)
	if got := w.inside("stays", "cat starts").Want(0).Stdout; got != "start\n" {
		t.Errorf("the command that stayed has the starts %q", got)
	}
	w.run("paddock release --nomad caught").Want(0)
	w.stop(agent, volume, caught)
}

// startAgent starts one that has done some work, used two of its three requests, and lost a host.
func (w *world) startAgent() *cluster.Task {
	task := w.start("agent", agentConfig, agent)
	want(w.t, w.inside("agent", "echo second >> README; "+askModel+"; "+askModel+"; "+askDocs), 0, "hello from model", "hello from docs")
	w.run("paddock revoke --nomad agent --host docs.example.com").Want(0)
	// As if node2 had joined since.
	must(w.t, os.RemoveAll(filepath.Join(w.Nodes[1].StateDir, "holds")))
	w.open("node1", "node2")
	return task
}

// checkAgent checks the agent of startAgent once it has moved, and ends it.
func (w *world) checkAgent(old *cluster.Task, with, starts string) (moved *cluster.Task) {
	t := w.t
	moved = w.successor(old)
	if moved.Alloc.NodeName != "node2" || !w.isNode1Drained() {
		t.Fatalf("the agent is on %s, and node1 is drained: %t", moved.Alloc.NodeName, w.isNode1Drained())
	}
	want(t, w.inside("agent", askModel), 0, "hello from model")
	want(t, w.inside("agent", askModel), 0, "used all 3 requests")
	want(t, w.inside("agent", askDocs+"; true"), 0, "revoked")
	w.inside("agent", "echo third >> README; (sleep 1; touch /tmp/end) >/dev/null 2>&1 &").Want(0)

	before, _ := w.result(old)
	after, dir := w.result(moved)
	if after.Outcome != record.Exited || after.ExitCode != 7 || after.Labels[control.LabelMovedFrom] != before.ID || after.Labels[control.LabelMovedWith] != with {
		t.Errorf("the sandbox %s went on as %+v", before.ID, after)
	}
	must(t, lacking(before.Message, "moved to another node"))
	if before.Verifier == nil || before.Verifier.Status != summary.Skipped || after.Verifier == nil || !after.Verifier.Clean() {
		t.Errorf("the verdicts are %+v before the move, and %+v after it", before.Verifier, after.Verifier)
	}
	if !after.StartedAt.After(before.EndedAt) {
		t.Errorf("it started on node2 at %s, and ended on node1 at %s", after.StartedAt, before.EndedAt)
	}
	patch, err := os.ReadFile(filepath.Join(dir, record.PatchFile))
	must(t, errors.Join(err, lacking(string(patch), " first\n+second\n+third\n", starts)))
	eventually(t, func() error {
		if left, _ := filepath.Glob(filepath.Join(w.Nomad.Dir, "node?/state/snapshots/names/*", plan.MovePrefix+"*")); left != nil {
			return fmt.Errorf("the move has left %q", left)
		}
		return nil
	})
	return moved
}

func (w *world) anAgentMoves() {
	t := w.t
	old := w.startAgent()

	// The first drain dies while its sandbox is frozen and on its way to the registry.
	uploading, killed := make(chan struct{}), make(chan struct{})
	began := sync.OnceFunc(func() { close(uploading) })
	w.intercept.Store(new(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodPost {
			began()
			<-killed
		}
		return false
	}))
	first := w.drainCommand("node1")
	must(t, first.Start())
	select {
	case <-uploading:
	case <-time.After(testbed.Scale(time.Minute)):
		t.Error("nothing was uploaded")
	}
	must(t, first.Process.Kill())
	_ = first.Wait() // it was killed
	close(killed)

	want(t, w.drain("node1"), 0, "moved to node2 with its files alone; its command has started again")
	w.checkAgent(old, control.MovedWithFiles, "@@ -0,0 +1,2 @@\n+start\n+start\n")
	w.drain("node1").Want(0)
}

func TestMemoryMoves(t *testing.T) {
	isolation := testbed.StrongestIsolation(t, testbed.DefaultProbe)
	if isolation == plan.Namespace {
		t.Skip("only a VM has memory to move")
	}
	w := newWorld(t, isolation)
	old := w.startAgent()
	w.inside("agent", "cp /etc/ssl/certs/ca-certificates.crt /tmp/trusted").Want(0)
	want(t, w.drain("node1"), 0, "moved to node2 with its memory; its command goes on")

	// What its programs trusted before still works, though the key did not travel.
	want(t, w.inside("agent", "curl -sS --cacert /tmp/trusted https://docs.example.com/; true"), 0, "revoked")
	if keys, _ := filepath.Glob(filepath.Join(w.Nodes[1].StateDir, "snapshots/data/*/*/gateway")); keys != nil {
		t.Errorf("node2 has the gateway's whole state, in %q", keys)
	}
	moved := w.checkAgent(old, control.MovedWithMemory, "@@ -0,0 +1,1 @@\n+start\n")
	first, err := old.Output("stdout")
	must(t, err)
	w.awaitOutput(moved, "down")
	rest, err := moved.Output("stdout")
	must(t, err)
	if want := strings.Replace(first, "up", "down", 1); rest != want {
		t.Errorf("after %q the command printed %q, want %q", first, rest, want)
	}
}

func (w *world) aForkKeepsItsVariables() {
	t := w.t
	w.run("paddock run --nomad --detach --name original --cpus 0.3 --image %s --env SETTING=inherited -- sleep 9999", w.image).Want(0)
	w.run("paddock fork --nomad --name copy original -- sleep 9999 && paddock stop --nomad --grace 0s original").Want(0)
	defer w.run("paddock stop --nomad --grace 0s copy")
	for _, nodes := range [][2]string{{"node1", "node2"}, {"node2", "node1"}} {
		w.open(nodes[1])
		want(t, w.drain(nodes[0]), 0, "moved to "+nodes[1])
		w.inside("copy", "echo it is $SETTING").Want(0, "it is inherited")
	}
}

// answers returns how many requests the model answers for a sandbox, of more than its budget has.
func (w *world) answers(job string) int {
	return strings.Count(w.inside(job, "for i in 1 2 3 4; do "+askModel+"; done").Want(0).Stdout, "hello from model")
}

// Of three that share three requests, one stays and two move.
func (w *world) forksDivideABudget() {
	t := w.t
	root := w.start("root", "credentials = [\"model\"]\nvolume {\nname = \"pin\"\npath = \"/v\"\nsize = \"16MiB\"\n}", idle)
	defer w.stop(root)
	w.run("paddock fork --nomad --name mover --count 2 root -- sleep 9999").Want(0)
	defer w.run("paddock stop --nomad --grace 0s mover-1; paddock stop --nomad --grace 0s mover-2")
	w.open("node1", "node2")
	want(t, w.drain("node1"), 1, "has the volume pin", "moved to node2")
	if here, there := w.answers("root"), w.answers("mover-1"); here != 1 || there != 2 {
		t.Errorf("%d requests were answered on node1, and %d on node2", here, there)
	}
	want(t, w.inside("mover-2", askModel), 0, "a drain has divided")
}

// The registry loses the snapshot once Nomad has been told to replace the allocation.
func (w *world) aLostSnapshotIsNoNewStart() {
	t := w.t
	old := w.start("lost", "", idle)
	w.inside("lost", "echo work > /kept").Want(0)
	var hasLeft atomic.Bool
	w.intercept.Store(new(func(rw http.ResponseWriter, r *http.Request) bool {
		alloc, _, err := w.Nomad.Allocations().Info(old.Alloc.ID, nil)
		if err == nil && alloc.NextAllocation != "" {
			hasLeft.Store(true)
		}
		isLost := hasLeft.Load() && strings.Contains(r.URL.Path, "/manifests/")
		if isLost {
			http.NotFound(rw, r)
		}
		return isLost
	}))
	w.open("node1", "node2")
	want(t, w.drain("node1"), 1, "did not start on node2", "the registry has lost")

	w.open("node1")
	w.run("nomad job inspect lost > lost.json && nomad job stop -purge lost && nomad job run -detach -json lost.json").Want(0)
	eventually(t, func() error { return lacking(w.inside("lost", "cat /kept").Stdout, "work") })
	w.run("paddock stop --nomad --grace 0s lost").Want(0)
}

func (w *world) e2bKeepsItsIDs() {
	t := w.t
	const address, key = "127.0.0.1:4999", "e2b_0123456789abcdef0123456789abcdef01234567"
	server := w.command(w.admin, testbed.Paddock(t), "serve", "--nomad", "--listen", address, "--api-key-file", w.write("keys", key+" name=alice\n"),
		"--image", w.image, "--cpus", "0.2", "--disk", "64MiB", "--credential", "model")
	server.Stderr = t.Output()
	must(t, server.Start())
	defer func() {
		_ = server.Process.Signal(os.Interrupt)
		_ = server.Wait() // it was interrupted
	}()
	type box struct {
		ID    string    `json:"sandboxID"`
		State string    `json:"state"`
		EndAt time.Time `json:"endAt"`
	}
	try := func(method, path, body string) (b box, err error) {
		req, err := http.NewRequestWithContext(t.Context(), method, "http://"+address+path, strings.NewReader(body))
		must(t, err)
		req.Header.Set("X-API-Key", key)
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			return b, err
		}
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		if resp.StatusCode >= http.StatusBadRequest {
			return b, fmt.Errorf("%s %s: %s: %s", method, path, resp.Status, text)
		}
		_ = json.Unmarshal(text, &b) // some replies are no sandbox
		return b, nil
	}
	call := func(method, path, body string) box {
		t.Helper()
		b, err := try(method, path, body)
		must(t, err)
		return b
	}
	eventually(t, func() error {
		_, err := try("GET", "/v2/sandboxes", "")
		return err
	})
	ids := map[string]string{}
	for _, kind := range []string{"running", "paused", "saved", "revived"} {
		ids[kind] = call("POST", "/sandboxes", `{"templateID": "base", "timeout": 600}`).ID
		w.inside(ids[kind], "echo "+kind+" > /tmp/mine; "+askModel).Want(0)
	}
	call("POST", "/sandboxes/"+ids["paused"]+"/pause", "{}")
	call("POST", "/sandboxes/"+ids["saved"]+"/pause", `{"memory": false}`)
	// This one's job is pinned to its node, as a fork's is.
	call("POST", "/sandboxes/"+ids["revived"]+"/pause", `{"memory": false}`)
	call("POST", "/sandboxes/"+ids["revived"]+"/connect", `{"timeout": 600}`)
	before := call("GET", "/sandboxes/"+ids["running"], "")

	w.open("node1", "node2")
	began := time.Now()
	want(t, w.drain("node1"), 0, ids["running"], ids["paused"], ids["revived"], plan.PausedPrefix)
	after := call("GET", "/sandboxes/"+ids["running"], "")
	if later := after.EndAt.Sub(before.EndAt); after.State != "running" || later < 0 || later > time.Since(began) {
		t.Errorf("the sandbox was %+v, and is %+v", before, after)
	}
	if got := call("GET", "/sandboxes/"+ids["paused"], ""); got.State != "paused" {
		t.Errorf("the paused sandbox is %+v", got)
	}
	for kind, id := range ids {
		call("POST", "/sandboxes/"+id+"/connect", `{"timeout": 60}`)
		want(t, w.inside(id, "cat /tmp/mine"), 0, kind)
		if left := w.answers(id); left != 2 {
			t.Errorf("the %s sandbox had %d of its 3 requests left, and had used 1", kind, left)
		}
		call("DELETE", "/sandboxes/"+id, "")
	}
}

// Each answer takes 100 tokens. The build gets one, and the agent only the first of its two.
func (w *world) harborsTasksShareABudget() {
	const ask = "curl -fsS -d {} https://metered.example.com/v1/messages"
	bash := target.Image(w.t, "bash-and-curl", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(w.t, err)
		return testimage.WithPrograms(base, "/bin/bash", "/usr/bin/curl")
	})
	w.write("harbor/a/task.toml", "")
	w.write("harbor/a/environment/Dockerfile", "FROM base\nRUN "+ask)
	w.write("harbor/a/instruction.md", ask+" && "+ask+" && touch /done")
	w.write("harbor/a/tests/test.sh", "[ -e /done ] && echo 1 >/logs/verifier/reward.txt")
	const run = "paddock batch --nomad --tasks harbor --out harbor-out --base base=%s --allow '' --credential metered --cpus 0.3 --disk 64MiB --max-tokens %d -- sh"
	want(w.t, w.run(run, bash, 150), 1, "0 of 1", "the batch has used 200 tokens")
	want(w.t, w.run(run, bash, 1000), 0, "1 passed")
}

func (w *world) trialsFinishElsewhere() {
	t := w.t
	w.write("tasks.jsonl", `{"id": "a"}`+"\n"+`{"id": "b"}`+"\n")
	batch := w.command(w.admin, testbed.Paddock(t), "batch", "--nomad", "--image", w.image, "--cpus", "0.3", "--parallel", "1", "--retries", "0",
		"--out", "out", "--tasks", "tasks.jsonl", "--", "sh", "-c", "sleep 3")
	batch.Stderr = t.Output()
	must(t, batch.Start())
	eventually(t, func() error {
		logs, _ := filepath.Glob(filepath.Join(w.Nodes[0].StateDir, "sandboxes/*/sandbox.json"))
		for _, path := range logs {
			if text, _ := os.ReadFile(path); strings.Contains(string(text), "sleep 3") {
				return nil
			}
		}
		return errors.New("no trial has started")
	})
	w.open("node1", "node2")
	want(t, w.drain("node1"), 0, "a batch runs its trial again elsewhere")
	must(t, batch.Wait())
	results, err := os.ReadFile(filepath.Join(w.dir, "out/results.jsonl"))
	must(t, err)
	if text := string(results); strings.Count(text, `"status":"passed"`) != 2 || !strings.Contains(text, `"node":"node2"`) {
		t.Errorf("the results are:\n%s", text)
	}
}
