//go:build e2e && slow

package batch_test

import (
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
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

func TestSlowHarborTasksOnNomad(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	image := ubuntu(t)
	f := startFarm(t)
	rules := strings.Replace(jobs.BatchACL, `"alloc-exec"`, `"alloc-exec", "read-fs"`, 1)
	_, err := f.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: "agents", Rules: rules}, nil)
	must(t, err)
	c := f.batch(t, plan.Namespace, harborTasks(t, "sum", "grader", "steps"), "--image", "", "--base", "ubuntu:24.04="+image, "--allow", "", "--agent", "oracle", "--timeout", "5m")
	results := c.expect(0, "3 passed").results()
	wantVerdict(t, results["grader/1"], "passed separate map[reward:1]")
	wantText(t, results["sum/1"].Node, "node")
	// Those of the builds stay, with their records.
	if left, _, err := f.Nomad.Jobs().List(&nomad.QueryOptions{Namespace: "agents", Prefix: "batch-"}); err != nil || len(left) > 0 {
		t.Errorf("%d jobs are left: %v", len(left), err)
	}
}
