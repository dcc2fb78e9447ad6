// Package records is the protocol of a record server: the Nomad task through which a node
// serves the records that it keeps. It travels as package control does, on an exec stream.
// A node meets callers of other releases, so operations and fields may be added, but never changed.
package records

import (
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Job is the ID of the system job that runs the servers, by which clients find them.
const Job = "paddock-records"

// MaxFound is the most records that [Find] answers with.
const MaxFound = 100

// MaxDisks is the most disks that [ListDisks] answers with.
const MaxDisks = 1000

// The operations. To each, a record of a namespace that the server does not serve does not exist.
const (
	// Describe says what the server serves.
	Describe wire.Op[wire.None, Server] = "describe-records"
	// Find answers with one record of each task that matches, in order of allocation and task.
	Find wire.Op[Query, []Info] = "find-records"
	// Read is followed by the file's content in Stdout frames, up to an empty one.
	Read wire.Op[ReadRequest, wire.None] = "read-record"
	// ListDisks describes the oldest kept disks of the named namespace or, if that is empty, of all.
	ListDisks wire.Op[string, []control.KeptDisk] = "list-kept-disks"
	// RemoveDisk deletes a kept disk.
	RemoveDisk wire.Op[DiskRef, wire.None] = "remove-kept-disk"
)

// A DiskRef names a kept disk.
type DiskRef struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// The operations on the node's saved sandboxes.
const (
	// ListSaved takes a namespace, and answers with a JSON array of [control.SavedSandbox].
	ListSaved wire.Download[string, wire.None] = "list-saved"
	// RemoveSaved deletes the snapshot of one.
	RemoveSaved wire.Op[SavedRef, wire.None] = "remove-saved"
)

// The operations on the node's named volumes that belong to API keys.
const (
	// ListVolumes takes a namespace, and answers with a JSON array of [control.Volume].
	ListVolumes wire.Download[string, wire.None] = "list-volumes"
	// RemoveVolume deletes one that is not in use.
	RemoveVolume wire.Op[control.Volume, wire.None] = "remove-volume"
)

// ListImages takes a namespace, and answers with a JSON array of the [control.Image] of each that it has built on the node.
const ListImages wire.Download[string, wire.None] = "list-images"

// A SavedRef names the snapshot of a saved sandbox.
type SavedRef struct {
	Namespace string `json:"namespace"`
	Snapshot  string `json:"snapshot"`
}

// A Server describes a record server.
type Server struct {
	// AllNamespaces is set in an operators' namespace. Any other serves only itself.
	AllNamespaces bool `json:"all_namespaces"`
	// ReadOnly is set in an auditors' namespace, which also serves all.
	ReadOnly bool `json:"read_only,omitempty"`
}

// A Query chooses records.
type Query struct {
	// Alloc is an allocation's ID, or the start of one.
	Alloc string `json:"alloc"`
	// Task is empty for every task.
	Task string `json:"task,omitempty"`
	// Attempt is zero for the latest, which also stands in for one that the node lacks.
	Attempt int `json:"attempt,omitempty"`
}

// An Info identifies a record.
type Info struct {
	ID        string `json:"id"` // the sandbox's
	Namespace string `json:"namespace"`
	Job       string `json:"job"`
	Alloc     string `json:"alloc"`
	Task      string `json:"task"`
	Attempt   int    `json:"attempt"`
	// Attempts is the task's latest attempt.
	Attempts int `json:"attempts"`
}

// A ReadRequest asks for a file of a record, from an offset on.
type ReadRequest struct {
	ID     string `json:"id"`
	Name   string `json:"name"`
	Offset int64  `json:"offset,omitempty"`
}
