//go:build e2e && slow

package batch_test

import (
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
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
