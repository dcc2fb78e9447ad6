//go:build e2e && slow

package batch_test

import (
	"os"
	"strconv"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSlowBatchWithFaults(t *testing.T) {
	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		const repeat = 5
		tasks := 10
		if isolation == plan.Namespace {
			tasks = 200
		}
		if text := os.Getenv("PADDOCK_BATCH_TRIALS"); text != "" {
			trials, err := strconv.Atoi(text)
			if err != nil || trials < 50 || trials%repeat != 0 {
				t.Fatalf("PADDOCK_BATCH_TRIALS is %q, and takes a multiple of %d from 50 up", text, repeat)
			}
			tasks = trials / repeat
		}
		f := startFarm(t)
		withFaults(t, f, isolation, tasks, repeat)
		f.wantClean(t)
	})
}
