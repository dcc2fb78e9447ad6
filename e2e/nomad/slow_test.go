//go:build e2e && slow

package nomad_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// It is slow because the sandbox waits a minute for somebody to ask for its command.
func TestSlowStartThatNomadGaveUpOnNeverRuns(t *testing.T) {
	nomad := begin(t)
	booting := job{isolation: vm(t), script: idle}.start(t)
	id, vmm := booting.sandboxID(), booting.vmm()
	must(t, syscall.Kill(vmm, syscall.SIGSTOP))
	for range 2 { // Nomad asks a second plugin, and no third
		killPlugin(t)
		time.Sleep(testbed.Scale(2 * time.Second))
	}
	booting.await(cluster.State.Dead)
	must(t, syscall.Kill(vmm, syscall.SIGCONT))

	var result record.Result
	must(t, testbed.Await(t.Context(), 5*time.Minute, func() (err error) {
		result, err = record.ReadResult(booting.Records()[0])
		return err
	}))
	if result.Outcome != record.StartFailed || !result.StartedAt.IsZero() {
		t.Errorf("the outcome is %s: %s", result.Outcome, result.Message)
	}
	box, err := sandbox.Host{StateDir: nomad.StateDir}.Open(id)
	must(t, err)
	must(t, box.Destroy(t.Context())) // as the driver would, once Nomad collects the allocation
}
