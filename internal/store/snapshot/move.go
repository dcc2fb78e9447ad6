package snapshot

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	expectedDir = "expected"
	// expectedFor is how long a node looks for a sandbox of which a drain said no more.
	expectedFor = 7 * plan.Day
)

// A Move is all that a supervisor knows of its sandbox, for one on another node to go on with.
// It has no brokered secret. Its labels and a fork's variables may have the task's own.
type Move struct {
	// Sandbox and Alloc are those that it leaves.
	Sandbox  string         `json:"sandbox"`
	Alloc    string         `json:"alloc"`
	Baseline agent.Baseline `json:"baseline"`
	// OutputAt is how much of the main command's output has been passed on.
	OutputAt int64 `json:"output_at"`
	// Pause is set if somebody had paused it.
	Pause *control.PauseRequest `json:"pause,omitempty"`

	// Env has the variables of a fork, which its job does not state.
	Env map[string]string `json:"env,omitempty"`
	// Labels are those that were set after its start.
	Labels map[string]string `json:"labels,omitempty"`
	// Expiry is due in ExpiresIn, if that is positive.
	Expiry    control.Expiry `json:"expiry"`
	ExpiresIn time.Duration  `json:"expires_in_ns,omitempty"`

	Holds   []control.Hold  `json:"holds,omitempty"`
	Grants  []control.Grant `json:"grants,omitempty"`
	Network plan.Network    `json:"network"`

	Used Used `json:"used"`
}

// Used is what a sandbox has consumed of its limits, on all the nodes that it has been on.
type Used struct {
	Time        time.Duration `json:"time_ns"`
	CPU         time.Duration `json:"cpu_ns"`
	Output      plan.Size     `json:"output"`
	Connections int           `json:"connections"`
	BytesSent   plan.Size     `json:"bytes_sent"`
	// Accounts are its shares of the accounts in the ledger of its node, by name. Those in Vault need no moving.
	Accounts map[string]plan.BudgetShare `json:"accounts,omitempty"`
}

// LeftOf returns a plan with what remains of its limits.
func (u Used) LeftOf(p plan.Plan) plan.Plan {
	limits, budget := &p.Limits, &p.Egress.Budget
	if limits.HasTimeout() {
		limits.Timeout = max(limits.Timeout-u.Time, 0)
	}
	if limits.CPUTime > 0 { // zero is no limit
		limits.CPUTime = max(limits.CPUTime-u.CPU, time.Millisecond)
	}
	limits.Output, budget.BytesSent = max(limits.Output-u.Output, 0), max(budget.BytesSent-u.BytesSent, 0)
	budget.Connections = max(budget.Connections-u.Connections, 0)
	return p
}

func (s *Store) expectedPath(ref Ref) string { return s.path(expectedDir, ref.Namespace, ref.Name) }

// SetExpected notes whether a sandbox may be moving here. Only then does the start of its task
// depend on the registry. IsSent says that the registry has its snapshot.
func (s *Store) SetExpected(ref Ref, expected, isSent bool) error {
	if err := ref.check(); err != nil {
		return err
	}
	if !expected {
		return os.RemoveAll(s.expectedPath(ref))
	}
	if err := os.MkdirAll(filepath.Dir(s.expectedPath(ref)), 0o700); err != nil {
		return err
	}
	var note []byte
	if isSent {
		note = []byte("sent")
	}
	return os.WriteFile(s.expectedPath(ref), note, 0o600)
}

// CheckNotLost fails if the registry had the snapshot of an expected sandbox, and now has no trace
// of it. A move that is over or called off leaves a note of its removal there.
func (r *Registry) CheckNotLost(ctx context.Context, ref Ref) error {
	note, _ := os.ReadFile(r.store.expectedPath(ref)) // there is none once the move has ended
	if len(note) == 0 {
		return nil
	}
	found, err := r.lookUp(ctx, ref)
	if err == nil && found == nil {
		return fmt.Errorf("the registry has lost %s: start the task on the node that it left, which has a copy, or give the job another ID to start anew", ref)
	}
	return err
}

// IsExpected reports what [Store.SetExpected] last noted.
func (s *Store) IsExpected(ref Ref) bool {
	info, err := os.Stat(s.expectedPath(ref))
	return err == nil && time.Since(info.ModTime()) < expectedFor
}
