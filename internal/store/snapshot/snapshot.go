// Package snapshot is a node's store of saved sandboxes.
//
// A store's directory holds:
//
//	data/ID/manifest.json   what a snapshot is, and what made it
//	data/ID/layers/         hard links to its image's filesystems, and one of its own
//	data/ID/machine/        a VM's memory and state, which only its supervisor understands
//	data/ID/pristine/       hard links to the memory from which its verifiers start, if they do
//	data/ID/shared          an empty file, once the cluster's [Registry] has had it
//	names/NAMESPACE/NAME    a symbolic link to the ID
//	removed/NAMESPACE/NAME  the ID of a shared snapshot, until the registry knows of its removal
//	expected/NAMESPACE/NAME an empty file for a sandbox that may be moving here
//
// The manifest is written after all else, and the name after that, so what a crash
// leaves has no name. Whoever makes or uses a snapshot holds a shared lock on its
// directory, and one with neither a name nor a lock is garbage.
package snapshot

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/flock"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Version is the format of a snapshot.
const Version = 1

// A Kind is the prefix of a name. All kinds but Named are cache entries, which go when
// space is short.
type Kind string

// The kinds.
const (
	Named Kind = ""              // made on request, and kept until it is removed
	Fork  Kind = plan.ForkPrefix // the moment from which a sandbox's forks start
	Setup Kind = "setup:"        // the result of a job's set-up command
	Step  Kind = plan.StepPrefix // the result of a step of a build
	Boot  Kind = "boot:"         // a guest that has booted and run nothing
)

// Node is the namespace of what belongs to no job. It has no quota, and no job can name it.
const Node = "_node"

// A Ref names a snapshot.
type Ref struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
}

// KindOf returns the kind that a snapshot's name begins with.
func KindOf(name string) Kind { return Kind(name[:strings.IndexByte(name, ':')+1]) }

// Kind returns the kind that the name begins with.
func (r Ref) Kind() Kind { return KindOf(r.Name) }

// IsPaused reports whether the name is that of a sandbox that was paused to disk. Such a
// snapshot is kept as any named one is, but like a fork point it holds the whole of its task.
func (r Ref) IsPaused() bool { return strings.HasPrefix(r.Name, plan.PausedPrefix) }

func (r Ref) String() string { return fmt.Sprintf("snapshot %q in namespace %q", r.Name, r.Namespace) }

func (r Ref) check() error {
	if err := plan.CheckName(r.Namespace); err != nil && r.Namespace != Node {
		return fmt.Errorf("namespace: %w", err)
	}
	if kind := r.Kind(); slices.Contains([]Kind{Fork, Setup, Step, Boot}, kind) {
		return plan.CheckName(r.Name[len(kind):])
	}
	return plan.CheckName(r.Name)
}

// A Manifest describes a snapshot. It never changes.
type Manifest struct {
	Version int    `json:"version"`
	ID      string `json:"id"`
	Ref
	// Digest identifies the snapshot and the contents of its disk. Memory is not hashed.
	Digest    string    `json:"digest"`
	CreatedAt time.Time `json:"created_at"`
	// HostBoot is set if the files were not synced, and are good only until the host restarts.
	HostBoot string `json:"host_boot,omitempty"`
	Source

	// Disk is Image with what the sandbox had written. Only cache entries with a Shape may lack it.
	Disk *image.Image `json:"disk,omitempty"`
	// Shape is set if there is memory, and says what kind of machine can take it.
	Shape string `json:"shape,omitempty"`
	// Pause is set if the sandbox was saved by a pause.
	Pause *Pause `json:"pause,omitempty"`
	// Move is set, besides Pause, if it was saved to go on on another node.
	Move *Move `json:"move,omitempty"`
}

// A Pause is what a paused sandbox has besides its machine, for another to go on with.
type Pause struct {
	Labels map[string]string `json:"labels,omitempty"`
	// TimeLeft is what remained of its timeout.
	TimeLeft time.Duration `json:"time_left_ns"`
}

// A Source is the sandbox that a snapshot is made of.
type Source struct {
	Sandbox string      `json:"sandbox"` // its ID, and its record's
	Plan    plan.Plan   `json:"plan"`
	Image   image.Image `json:"image"` // what its machine was started on
	Parent  *Origin     `json:"parent,omitempty"`
	// Pristine is set if an agent may have run in the sandbox, or in one that it descends from.
	Pristine *Pristine  `json:"pristine,omitempty"`
	Payer    plan.Payer `json:"payer,omitzero"` // which its forks have too
	// Inputs are the paths in the guest at which a VM's own disk has inputs.
	Inputs []string `json:"inputs,omitempty"`
}

// HasMemory reports whether the snapshot has running processes.
func (m *Manifest) HasMemory() bool { return m.Shape != "" }

// An Origin is the snapshot that a sandbox starts from, as its record names it.
type Origin = record.Snapshot

// A Snapshot is a lease: until it is closed, or its process ends, its files stay.
type Snapshot struct {
	Manifest
	dir   string
	lease *os.File
}

// MachineDir returns the directory of the VM's files. Nothing may change them.
func (s *Snapshot) MachineDir() string { return filepath.Join(s.dir, machineDir) }

// Origin describes a start from the snapshot, with its memory or without.
func (s *Snapshot) Origin(memory bool) *Origin {
	return &Origin{ID: s.ID, Name: s.Name, Digest: s.Digest, Memory: memory}
}

// Close ends the lease. It can be repeated.
func (s *Snapshot) Close() { flock.Release(s.lease) }

// The errors that callers tell apart.
var (
	ErrNotFound = wire.NotFound.Errorf("does not exist on this node")
	ErrExists   = wire.Exists.Errorf("already exists, and cannot be changed; remove it, or choose another name")
)

// Push sends the snapshot's files to a registry as an OCI image, and returns the image's
// reference. It leaves out the command and the environment, which may be private.
func (s *Snapshot) Push(ctx context.Context, images *image.Store, to string) (string, error) {
	if s.Disk == nil {
		return "", fmt.Errorf("%s holds only a VM, which stays on its node", s.Ref)
	}
	export := image.Export{Image: *s.Disk, Base: s.Plan.Image, Created: s.CreatedAt, CreatedBy: "paddock snapshot " + s.Name}
	export.Config.User = cmp.Or(s.Plan.User, export.Config.User)
	export.Config.WorkingDir = cmp.Or(s.Plan.WorkDir, export.Config.WorkingDir)
	return images.Push(ctx, export, to)
}
