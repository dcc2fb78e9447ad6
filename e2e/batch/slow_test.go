//go:build e2e && slow

package batch_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSlowBatchWithFaults(t *testing.T) {
	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		tasks := 10
		if isolation == plan.Namespace {
			tasks = 200
		}
		f := startFarm(t)
		withFaults(t, f, isolation, tasks, 5)
		f.wantClean(t)
	})
}

// Two nodes take the tasks, and one is drained while the agent of "overtime" works there.
func TestSlowHarborTasksOnNomad(t *testing.T) {
	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		image, tasks := ubuntu(t), harborTasks(t, "grader", "overtime", "prebuilt", "sum")
		must(t, os.WriteFile(filepath.Join(tasks, "overtime/task.toml"), []byte("agent.timeout_sec = 15"), 0o644))
		f := startFarm(t)
		rules := strings.Replace(jobs.BatchACL, `"alloc-exec"`, `"alloc-exec", "read-fs"`, 1)
		_, err := f.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: "agents", Rules: rules}, nil)
		must(t, err)
		c := f.batch(t, isolation, tasks, "--image", "", "--base", "ubuntu:24.04="+image, "--allow", "", "--agent", "oracle",
			"--parallel", "2", "--constraint", "${node.unique.name} != node3").start()

		var drained string
		must(t, testbed.Await(t.Context(), 5*time.Minute, func() error {
			for _, alloc := range f.allocations(t, nomad.AllocClientStatusRunning) {
				logs, _ := filepath.Glob(filepath.Join(f.Nomad.Dir, alloc.NodeName, "state/records", alloc.ID, "*", record.AuditFile))
				if len(logs) == 1 && strings.Contains(read(t, logs[0]), `"sleep","600"`) {
					drained = alloc.NodeName
					_, err := f.Nomad.Nodes().UpdateDrain(alloc.NodeID, &nomad.DrainSpec{Deadline: -1}, false, nil)
					return err
				}
			}
			return errors.New("the agent has not begun:\n" + c.Err.String())
		}))
		results := c.expect(0, "4 passed").results()
		wantVerdict(t, results["grader/1"], "passed separate map[reward:1]")
		if r := results["overtime/1"]; r.Node == drained || r.Attempts < 2 {
			t.Errorf("%s was drained, and the trial ended on %s in attempt %d", drained, r.Node, r.Attempts)
		}
		// Those of the builds stay, with their records.
		if left, _, err := f.Nomad.Jobs().List(&nomad.QueryOptions{Namespace: "agents", Prefix: "batch-"}); err != nil || len(left) > 0 {
			t.Errorf("%d jobs are left: %v", len(left), err)
		}
	})
}
