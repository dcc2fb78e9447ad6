package records

import (
	"context"
	"errors"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// ListLive takes a namespace, or nothing for all, and answers with a JSON [Live] a line.
const ListLive wire.Download[string, wire.None] = "list-live"

// A Live is a sandbox that has not ended.
type Live struct {
	ID    string `json:"id"`
	Alloc string `json:"alloc,omitempty"`
	Task  string `json:"task,omitempty"`
	// IsSetup marks a sandbox that prepares for its task's own.
	IsSetup bool              `json:"is_setup,omitempty"`
	Image   string            `json:"image"`
	Labels  map[string]string `json:"labels,omitempty"`
	State
}

// A State is what a listing shows of a sandbox, and may change.
type State struct {
	Status    control.Status `json:"status"`
	Isolation plan.Isolation `json:"isolation,omitempty"`
	// ExpiresAt is zero for a sandbox that has no limit on its time.
	ExpiresAt time.Time `json:"expires_at,omitzero"`

	// CPUs and Memory are its limits, and Usage what it has used.
	CPUs   float64       `json:"cpus,omitempty"`
	Memory plan.Size     `json:"memory,omitempty"`
	Usage  summary.Usage `json:"usage,omitzero"`
	// Models are what it has spent, and Denied counts connections and requests. Both come from
	// its log, which only its node reads.
	Models []summary.ModelTotal `json:"models,omitempty"`
	Denied int                  `json:"denied,omitempty"`

	// Holds and Grants are what operators have done to it.
	Holds  []control.Hold  `json:"holds,omitempty"`
	Grants []control.Grant `json:"grants,omitempty"`

	// Waiting counts the requests that wait for a person. Only a caller that may control the
	// sandbox gets the requests themselves.
	Waiting      int                       `json:"waiting,omitempty"`
	Approvals    []control.ApprovalRequest `json:"approvals,omitempty"`
	HostRequests []control.HostRequest     `json:"host_requests,omitempty"`
}

// StateOf returns the part of a state that a description gives.
func StateOf(d control.Description) State {
	s := State{Status: d.Status, Isolation: d.Plan.Isolation, ExpiresAt: d.ExpiresAt, CPUs: d.Plan.Limits.CPUs, Memory: d.Plan.Limits.Memory}
	s.Holds, s.Grants, s.Waiting = d.Standing.Holds, d.Standing.Grants, d.Standing.Requests+d.Standing.Approvals
	if !d.Plan.Limits.HasTimeout() && d.ExpiresAt.Equal(d.Deadline) || d.Status == control.Quarantined {
		s.ExpiresAt = time.Time{}
	}
	return s
}

// AskMore fills in the rest of what a supervisor knows. It gets what it can of one that fails to say some.
func (s *State) AskMore(ctx context.Context, supervisor *wire.Client) error {
	var usageErr, approvalsErr, requestsErr error
	s.Usage, usageErr = control.Usage.Call(ctx, supervisor, wire.None{})
	s.Approvals, approvalsErr = control.Approvals.Call(ctx, supervisor, wire.None{})
	if s.Waiting > 0 { // which a supervisor that knows of no such requests never says
		s.HostRequests, requestsErr = control.HostRequests.Call(ctx, supervisor, wire.None{})
	}
	s.Waiting = len(s.Approvals) + len(s.HostRequests)
	return errors.Join(usageErr, approvalsErr, requestsErr)
}

// WithoutRequests returns the state for a caller that may not read what waits.
func (s State) WithoutRequests() State {
	s.Approvals, s.HostRequests = nil, nil
	return s
}
