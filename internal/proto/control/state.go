package control

import (
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations on a sandbox's state. Each answers when it is done.
const (
	// Pause stops the workload and its clock until Resume, or until an operation needs the guest.
	Pause  wire.Op[PauseRequest, wire.None] = "pause"
	Resume wire.Op[wire.None, wire.None]    = "resume"
	// LeavePaused has the connection's later operations fail with [ErrPaused] where they would
	// resume the sandbox in order to reach its guest.
	LeavePaused wire.Op[wire.None, wire.None] = "leave-paused"
	// SaveAndEnd pauses the sandbox to disk without its memory, unless it is saved already, and
	// ends it. Only a [SavedSandbox] is then left.
	SaveAndEnd wire.Op[wire.None, wire.None] = "save-and-end"
	// Reset returns the sandbox to what it started from, and starts its command again.
	Reset wire.Op[wire.None, wire.None] = "reset"
	// Snapshot saves the sandbox in its node's store, and lets it go on.
	Snapshot wire.Op[SnapshotRequest, SnapshotResponse] = "snapshot"
)

// ErrPaused is the refusal that [LeavePaused] asks for.
var ErrPaused = wire.Conflict.Errorf("the sandbox is paused, and this would wake it: resume it first")

// A Status says what a sandbox that has not ended is doing.
type Status string

// The statuses.
const (
	Starting Status = "starting"
	Running  Status = "running"
	Paused   Status = "paused"
	// Quarantined is paused by an operator, and only an operator's release ends it.
	Quarantined Status = "quarantined"
)

// Unknown is the status, in a listing, of a sandbox whose supervisor did not answer.
const Unknown Status = "unknown"

// A PauseRequest says how deeply to pause.
type PauseRequest struct {
	// ToDisk also frees a VM's memory, and saves the sandbox until it resumes: see [SavedSandbox].
	ToDisk bool `json:"to_disk,omitempty"`
}

// A SnapshotRequest names a snapshot to make, in the sandbox's namespace.
type SnapshotRequest struct {
	Name string `json:"name"`
	// DiskOnly leaves out a VM's memory and processes.
	DiskOnly bool `json:"disk_only,omitempty"`
}

// A SnapshotResponse describes the snapshot that was made.
type SnapshotResponse struct {
	Name      string `json:"name"`
	Digest    string `json:"digest"`
	HasMemory bool   `json:"has_memory"`
}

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

// A SavedSandbox is a sandbox that was paused to disk, and has not been resumed. If it has
// ended since, at its limits.paused or with its host, a new one can go on from its snapshot.
type SavedSandbox struct {
	Namespace string    `json:"namespace"`
	Snapshot  string    `json:"snapshot"`
	HasMemory bool      `json:"has_memory"`
	SavedAt   time.Time `json:"saved_at"`
	// Labels are all that it had then.
	Labels map[string]string `json:"labels,omitempty"`
	// Limits are its plan's, with the timeout that was left.
	Limits plan.Limits `json:"limits"`
}
