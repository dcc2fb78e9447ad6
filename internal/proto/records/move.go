package records

import (
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations of a drain, which are served only in an operators' namespace. Each can be repeated.
const (
	// Expect has a node look for a sandbox's snapshot if its task starts there, or say why it would refuse the sandbox.
	Expect wire.Op[Arrival, wire.None] = "expect-sandbox"
	// EndMove undoes Expect, and has a node drop its copy of a sandbox that has gone on elsewhere.
	EndMove wire.Op[SavedRef, wire.None] = "end-move"
	// ShareAll has a node share all its named snapshots, and its saved sandboxes that have ended. It
	// answers with a JSON array of the latter's [SavedRef].
	ShareAll wire.Download[wire.None, wire.None] = "share-all"
	// GiveShares has the node set aside the shares of one of those in its ledger.
	GiveShares wire.Op[SavedRef, Handover] = "give-shares"
	// TakeSaved has another node fetch it, and keep it as its own.
	TakeSaved wire.Op[Handover, wire.None] = "take-saved"
)

// A Handover is a saved sandbox with its shares of the accounts on its node, by their names.
type Handover struct {
	SavedRef
	Shares map[string]plan.BudgetShare `json:"shares,omitempty"`
}

// An Arrival describes a sandbox that is about to move.
type Arrival struct {
	SavedRef
	Job  string    `json:"job"`
	Plan plan.Plan `json:"plan"`
}
