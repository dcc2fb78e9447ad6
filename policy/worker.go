package policy

import (
	"cmp"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// WorkerSpec is a job's worker block. A task that has one runs nothing itself. It holds
// its resources for the trials of a batch, each of which is decided as a task is.
type WorkerSpec struct {
	// IdleTimeout is how long the worker waits to hear from its batch before it stops.
	IdleTimeout string `hcl:"idle_timeout,optional"`
}

var workerIdleLimit = limit[time.Duration]{"idle_timeout", time.Minute, time.Second, time.Hour}

// Idle returns the idle timeout of a block that has been decided.
func (s WorkerSpec) Idle() time.Duration { return s.parse(newReport()) }

func (s WorkerSpec) parse(at report) time.Duration {
	return cmp.Or(workerIdleLimit.parse(at, s.IdleTimeout, plan.ParseDuration), workerIdleLimit.fallback)
}

// checkWorker refuses at once a worker that no trial could reach.
func (d decision) checkWorker() {
	spec, at := d.req.Spec.Worker, d.at.field("worker")
	if spec == nil {
		return
	}
	spec.parse(at)
	if d.req.Operator {
		at.addf("this block is for the Nomad jobs that `paddock batch` writes: remove it")
	}
	for _, access := range []Access{Control, Exec} {
		if d.profile.Closed[access] {
			d.refuse(at, "a batch's worker", string(access)+" setting", "false")
		}
	}
}
