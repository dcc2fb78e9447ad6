package records

import (
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// The operations by which operators reach a node's sandboxes and holds.
const (
	// Reach connects to a running sandbox, and is served only in an operators' namespace. Stdin and
	// Stdout frames then carry a connection that speaks the operators' part of package control.
	Reach wire.Op[TaskRef, wire.None] = "reach-sandbox"
	// Spread gives a node a release, or an order that has made a hold on another node.
	Spread wire.Op[control.SignedOrder, wire.None] = "spread-order"
	// ListHolds takes a namespace, or nothing for all, and answers with a JSON array of [control.Hold].
	ListHolds wire.Download[string, wire.None] = "list-holds"
)

// A TaskRef names a task of an allocation. Its sandbox is its own, its set-up or its current trial.
type TaskRef struct {
	Alloc string `json:"alloc"`
	Task  string `json:"task"`
	// Evidence names the kept disk of a quarantine. If it is set, the sandbox is a new one on a copy
	// of that disk, which lasts as long as the connection.
	Evidence string `json:"evidence,omitempty"`
}
