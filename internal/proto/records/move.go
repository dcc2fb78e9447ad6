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
	// TakeSaved has a node fetch one of those, and keep it as its own.
	TakeSaved wire.Op[SavedRef, wire.None] = "take-saved"
)

// An Arrival describes a sandbox that is about to move.
type Arrival struct {
	SavedRef
	Job  string    `json:"job"`
	Plan plan.Plan `json:"plan"`
}
