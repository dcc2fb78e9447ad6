package control

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// The operations by which an operator moves a sandbox to another node. Each can be repeated.
const (
	// CheckMove changes nothing. It answers with the name of the snapshot that the sandbox would
	// move in, or says why it cannot move.
	CheckMove wire.Op[wire.None, string] = "check-move"
	// Depart freezes the sandbox and saves it, and its node then shares that snapshot. The
	// workload never runs here again, unless Stay or a quarantine comes before a stop.
	Depart wire.Op[wire.None, wire.None] = "depart"
	// Stay undoes Depart.
	Stay wire.Op[wire.None, wire.None] = "stay"
)

// The labels of a sandbox that has moved.
const (
	// LabelMovedFrom is the ID of its last sandbox, and so of the record that this one's continues.
	LabelMovedFrom = "paddock.moved_from"
	// LabelMovedFromAlloc is the ID of that sandbox's allocation.
	LabelMovedFromAlloc = "paddock.moved_from_alloc"
	// LabelMovedWith is [MovedWithMemory] or [MovedWithFiles].
	LabelMovedWith = "paddock.moved_with"
)

// What a sandbox moves with.
const (
	MovedWithMemory = "memory"
	MovedWithFiles  = "files"
)
