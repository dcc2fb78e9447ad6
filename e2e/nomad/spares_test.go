//go:build e2e

package nomad_test

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// Nomad mounts parts of a task's directory after its spare was made.
func TestATaskOnASpareHasItsFilesAndOutlivesThePlugin(t *testing.T) {
	begin(t)
	reader := job{script: "cat /local/note; " + idle, mhz: 100, task: `
		template {
		  data        = "rendered late "
		  destination = "local/note"
		}`}
	const tries = 8 // the first has no spare, and on a busy host another may miss its own
	for range tries {
		k := reader.start(t)
		k.awaitOutput("rendered late ready")
		if k.manifest().Spare == "" {
			continue
		}
		supervisor := k.supervisor()
		killPlugin(t)
		k.awaitOutput("ready")
		if k.supervisor() != supervisor || len(k.Records()) != 1 {
			t.Error("the task has been started again")
		}
		return
	}
	t.Errorf("none of %d tasks got a spare", tries)
}

func (k task) manifest() sandbox.Manifest {
	k.t.Helper()
	box, err := sandbox.Host{StateDir: shared.Nomad.StateDir}.Open(k.sandboxID())
	must(k.t, err)
	return box.Manifest()
}
