package plan

import (
	"fmt"
	"time"
)

// The scopes of a [SharedBudget].
const (
	ScopeJob       = "job"
	ScopeNamespace = "namespace"
)

// A SharedBudget caps what all the tasks of a job or a namespace use of one credential.
type SharedBudget struct {
	Scope string `json:"scope"`
	// Per is the period, which slides: tokens count for that long after they are used.
	Per       time.Duration `json:"per_ns"`
	MaxTokens int           `json:"max_tokens"`
}

func (b SharedBudget) String() string {
	return fmt.Sprintf("%d tokens per %s for the whole %s", b.MaxTokens, FormatDuration(b.Per), b.Scope)
}

// NeedsVault reports whether a task must log in to Vault for the credential's secret, certificate or budget.
func (c Credential) NeedsVault() bool {
	return c.Vault != nil || c.Certificate != nil || c.Budget != nil
}

// NeedsLedger reports whether the use of the credential may count against a budget. A batch can
// bring one for any model's credential.
func (c Credential) NeedsLedger() bool { return c.Metered || c.MaxRequests > 0 }

// A Payer says whose budgets a sandbox draws on. A task's set-up and its forks have the task's.
type Payer struct {
	Namespace string `json:"namespace"`
	// Job is empty outside Nomad. A dispatched or periodic job counts as its parent.
	Job string `json:"job,omitempty"`
	// Task is the same in each restart of a task, and in the allocations that replace its own.
	Task string `json:"task"`
	// Alloc is set if Nomad may run the task again.
	Alloc string `json:"alloc,omitempty"`
	// Batch is set for a trial whose batch has a limit on tokens.
	Batch BatchBudget `json:"batch,omitzero"`
}

// A BatchBudget caps the tokens of all the trials of a batch, with all their credentials.
type BatchBudget struct {
	ID        string `json:"id"`
	MaxTokens int    `json:"max_tokens"`
	// Used is what the batch knows to be used. It may know of tokens that a ledger does not.
	Used int `json:"used,omitempty"`
	// Key is the public key of the batch's [BatchClaim], and names its account. A batch of an earlier release has none.
	Key string `json:"key,omitempty"`
}

// An Amount is some of a budget.
type Amount struct {
	Tokens   int `json:"tokens"`
	Requests int `json:"requests"`
}

// A BudgetShare is the part of an account that a sandbox takes from one node's ledger to another's.
type BudgetShare struct {
	// ID is the share's own, and Holder names the sandbox or the snapshot that it was set aside for.
	ID     string `json:"id"`
	Holder string `json:"holder"`
	// Lineage is the same in all the accounts that shares of one budget have reached.
	Lineage string `json:"lineage"`
	// Amount is what had been used, Size is the share, and Others is the rest of the budget.
	Amount
	Size   Amount `json:"size"`
	Others Amount `json:"others"`
	// MayOvershoot passes on the right to the one request that can exceed the budget.
	MayOvershoot bool `json:"may_overshoot,omitempty"`
}
