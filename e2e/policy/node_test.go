//go:build e2e

package policy_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

func hashOf(t *testing.T, text string) string {
	t.Helper()
	p, err := policy.Parse("", []byte(text))
	must(t, err)
	return p.Hash()
}

func TestNodeFollowsEditsAndStartsNothingSoonAfterABrokenOne(t *testing.T) {
	begin(t)
	good := profile(`defaults { pids = 77 }`)
	setPolicy(t, good)
	runsUnderGood := func(id string) {
		t.Helper()
		e := job{id: id, script: "true"}.run(t)
		wantSuccess(t, e)
		if plan := e.Result.Plan; plan.Limits.Pids != 77 || plan.PolicyHash != hashOf(t, good) {
			t.Errorf("%s has the plan %+v", id, plan)
		}
	}
	runsUnderGood("edited")

	wantNode := func(healthy bool, hash, phrase string) {
		t.Helper()
		eventually(t, func() error {
			node, err := nomad.Node()
			if err != nil {
				return err
			}
			driver, got := node.Drivers["paddock"], node.Attributes["driver.paddock.policy_hash"]
			if health := driver.HealthDescription; driver.Healthy != healthy || healthy && got != hash ||
				!strings.Contains(health, phrase) || strings.Contains(health, "classified") {
				return fmt.Errorf("the node has policy %s, and says %+v", got, driver)
			}
			return nil
		})
	}
	setPolicy(t, profile(`defaults { pids = "classified" }`))
	wantNode(true, hashOf(t, good), "the last good one applies: see line 5")
	runsUnderGood("broken")
	wantNode(false, "", "The policy cannot be used: see line 5")

	// A new plugin gets no new grace. Its first complaint says which policy is in force.
	complaints := func() []string {
		log, err := os.ReadFile(nomad.Dir + "/client.log")
		must(t, err)
		return regexp.MustCompile(`policy_in_force=\S+`).FindAllString(string(log), -1)
	}
	before := len(complaints())
	must(t, nomad.KillPlugin(t.Context()))
	eventually(t, func() error {
		if len(complaints()) == before {
			return errors.New("no new plugin has read the policy")
		}
		return nil
	})
	if first, again := complaints()[0], complaints()[before]; !strings.Contains(first, hashOf(t, good)) || strings.Contains(again, hashOf(t, good)) {
		t.Errorf("the first plugin said\n%s\nand the second\n%s", first, again)
	}
	waiting, fixed := job{id: "waiting", script: "true"}.submit(t), profile(`defaults { pids = 78 }`)
	setPolicy(t, fixed)
	if e := wait(t, tasksOf(t, waiting, 1)[0]); e.Result.Plan.PolicyHash != hashOf(t, fixed) {
		t.Errorf("the job did not wait for the policy to be corrected: %+v", e.Result.Plan)
	}
	if log, err := os.ReadFile(nomad.Dir + "/client.log"); !strings.Contains(string(log), "classified") {
		t.Errorf("the client's log lacks the details: %v", err)
	}
}

func TestDispatchedJobGetsItsParentsProfile(t *testing.T) {
	begin(t)
	setPolicy(t, profile("")+namedProfile("special", `jobs = ["parent"]`))
	child, err := job{id: "parent", job: "parameterized {}", script: "true"}.submit(t).Dispatch(nil)
	must(t, err)
	for want, j := range map[string]*cluster.Job{"special": child, "tests": job{id: "parent-2", script: "true"}.submit(t)} {
		if e := wait(t, tasksOf(t, j, 1)[0]); e.Result.Plan.Profile != want {
			t.Errorf("%s ran under profile %q: %s", j.ID, e.Result.Plan.Profile, e.State)
		}
	}
}

func TestEachExecAndControlRequestMeetsTheCurrentPolicy(t *testing.T) {
	begin(t)
	t.Setenv("NOMAD_ADDR", nomad.Address())
	setPolicy(t, profile(""))
	task := tasksOf(t, job{id: "reached", script: idle}.submit(t), 1)[0]
	await(t, task, cluster.State.Running)
	ctx, echo := t.Context(), []string{"echo", "inside"}

	shell := func() string {
		var out strings.Builder
		_, err := nomad.Allocations().Exec(ctx, task.Alloc, task.Name, false, echo, strings.NewReader(""), &out, io.Discard, nil, nil)
		return fmt.Sprint(out.String(), err)
	}
	approvals := func(c *wire.Client) error {
		_, err := control.Approvals.Call(ctx, c, wire.None{})
		return err
	}
	c, err := client.DialTask(ctx, nomad.Client, task.Alloc, task.Name)
	must(t, err)
	defer c.Close()
	// The control stream can run commands too, and must be no way around exec = false.
	streamed := func() string {
		_, stream, err := control.Exec.Open(ctx, c, control.ExecRequest{Argv: echo})
		if err != nil {
			return err.Error()
		}
		defer stream.Close()
		var out strings.Builder
		_, err = process.Attach(ctx, stream, process.IO{Stdout: &out, Stderr: io.Discard})
		return fmt.Sprint(out.String(), err)
	}
	wantText(t, shell(), "inside")
	wantText(t, streamed(), "inside")
	must(t, approvals(c))

	setPolicy(t, profile("exec = false"))
	wantText(t, shell(), `exec is not permitted by profile "tests"`)
	wantText(t, streamed(), "exec is not permitted")
	must(t, approvals(c))

	setPolicy(t, profile("control = false"))
	wantText(t, shell(), "inside")
	wantText(t, approvals(c), "control is not permitted")
	_, err = client.DialTask(ctx, nomad.Client, task.Alloc, task.Name)
	if !errors.Is(err, wire.Denied) {
		t.Errorf("%v lacks the code of a denial", err)
	}
	wantText(t, err, "control is not permitted")
}

func TestSandboxesPerNode(t *testing.T) {
	begin(t)
	setPolicy(t, profile("max_sandboxes_per_node = 2"))
	const full = "max_sandboxes_per_node = 2"
	crowd := job{id: "crowd", group: "count = 5", script: idle}.submit(t)
	running := 0
	for _, task := range tasksOf(t, crowd, 5) {
		if s := await(t, task, func(s cluster.State) bool { return s.Running() || s.Dead() }); s.Running() {
			running++
		} else {
			wantText(t, s, full)
		}
	}
	if running != 2 {
		t.Fatalf("%d sandboxes run", running)
	}

	// A new plugin counts what its predecessor started, and a task that finds no room tries again.
	must(t, nomad.KillPlugin(t.Context()))
	late := tasksOf(t, job{id: "late", script: "true", group: "restart {\nattempts = 600\ndelay = \"1s\"\ninterval = \"1h\"\n}"}.submit(t), 1)[0]
	await(t, late, func(s cluster.State) bool { return strings.Contains(s.String(), full) })
	must(t, crowd.Stop())
	wantSuccess(t, wait(t, late))
}
