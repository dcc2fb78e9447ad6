package control

import (
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations on the snapshots that a sandbox's namespace has on its node. They let
// job authors, who cannot log in there, keep within their quota.
const (
	ListSnapshots  wire.Op[wire.None, []SnapshotSummary] = "list-snapshots"
	RemoveSnapshot wire.Op[string, wire.None]            = "remove-snapshot"
)

// A SnapshotSummary is a line of a list of snapshots.
type SnapshotSummary struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	Digest    string    `json:"digest"`
	HasMemory bool      `json:"has_memory"`
	Image     string    `json:"image"`
	Size      plan.Size `json:"size"`
	CreatedAt time.Time `json:"created_at"`
	UsedAt    time.Time `json:"used_at"`
	// Problem says why it cannot be used, if it cannot.
	Problem string `json:"problem,omitempty"`
}
