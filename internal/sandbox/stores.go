package sandbox

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/keptdisk"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/store/volume"
	"github.com/paddock-sandbox/paddock/internal/store/workspacecache"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Caches bounds what a host keeps that it could make again. Zero fields have defaults.
type Caches struct {
	// UnusedFor is how long anything stays that is not used.
	UnusedFor time.Duration `json:"unused_for_ns,omitempty"`
	Images    plan.Size     `json:"images,omitempty"`
	// Snapshots is for set-ups, the boot cache and fork points. Named ones have quotas instead.
	Snapshots plan.Size `json:"snapshots,omitempty"`
	// Kernels is for [Host.KernelCacheDir].
	Kernels plan.Size `json:"boot,omitempty"`
}

// OrDefaults fills in the limits that are not set.
func (c Caches) OrDefaults() Caches {
	return Caches{
		UnusedFor: cmp.Or(c.UnusedFor, 7*24*time.Hour),
		Images:    cmp.Or(c.Images, 100*plan.GiB), Snapshots: cmp.Or(c.Snapshots, 16*plan.GiB), Kernels: cmp.Or(c.Kernels, plan.GiB),
	}
}

// Snapshots returns the host's store of snapshots.
func (h Host) Snapshots() *snapshot.Store {
	store := snapshot.NewStore(h.path("snapshots"))
	store.CacheLimit = h.Caches.OrDefaults().Snapshots
	return store
}

// Sharing says how the host's snapshots reach other nodes. With the zero value they do not.
type Sharing struct {
	// Repository is in an OCI registry, and KeyFile has the [snapshot.ClusterKey].
	Repository string `json:"repository"`
	KeyFile    string `json:"key_file"`
}

// Registry returns where the host shares its snapshots, or nil if it does not.
func (h Host) Registry() (*snapshot.Registry, error) {
	if h.Sharing == (Sharing{}) {
		return nil, nil
	}
	key, err := snapshot.ReadClusterKey(h.Sharing.KeyFile)
	if err != nil {
		return nil, fmt.Errorf("sharing.key_file: %w", err)
	}
	images, err := h.Images()
	if err != nil {
		return nil, err
	}
	registry, err := h.Snapshots().Registry(images, h.Sharing.Repository, key)
	if err != nil {
		return nil, fmt.Errorf("sharing.repository: %w", err)
	}
	return registry, nil
}

// ListSnapshots describes a namespace's snapshots, oldest first.
func (h Host) ListSnapshots(namespace string) ([]control.SnapshotSummary, error) {
	all, err := h.ListAllSnapshots()
	return slices.DeleteFunc(all, func(s control.SnapshotSummary) bool { return s.Namespace != namespace }), err
}

// ListAllSnapshots is like ListSnapshots, for every namespace and for the node itself.
func (h Host) ListAllSnapshots() ([]control.SnapshotSummary, error) {
	entries, err := h.Snapshots().List()
	summaries := make([]control.SnapshotSummary, len(entries))
	for i, e := range entries {
		summaries[i] = control.SnapshotSummary{
			Namespace: e.Namespace, Name: e.Name, Digest: e.Digest, HasMemory: e.HasMemory(), Image: e.Plan.Image,
			Size: e.Size, CreatedAt: e.CreatedAt, UsedAt: e.UsedAt, Problem: e.Problem,
		}
	}
	slices.SortFunc(summaries, func(a, b control.SnapshotSummary) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return summaries, err
}

// KeptDisks returns the host's store of kept disks.
func (h Host) KeptDisks() *keptdisk.Store { return keptdisk.NewStore(h.path("disks")) }

// DiskName returns the name that the sandbox's disk has if it is kept.
func (m Manifest) DiskName() string { return keptdisk.NameFor(m.ID, m.CreatedAt) }

// Volumes returns the host's store of named volumes.
func (h Host) Volumes() *volume.Store {
	return volume.NewStore(h.path("volumes"))
}

// Workspaces returns the host's cache of workspaces' layers.
func (h Host) Workspaces() workspacecache.Cache { return workspacecache.New(h.path("workspaces")) }

// SecretsDir holds the secrets of a server's callers.
func (h Host) SecretsDir() string { return h.path("secrets") }

// SnapshotRef returns the full name of a snapshot in the sandbox's namespace.
func (c Config) SnapshotRef(name string) snapshot.Ref {
	return snapshot.Ref{Namespace: c.Plan.Storage.Namespace, Name: name}
}

// SnapshotSource describes the sandbox in the snapshots that are made of it.
func (c Config) SnapshotSource() snapshot.Source {
	return snapshot.Source{Sandbox: c.ID, Plan: c.Plan, Image: c.Image, Parent: c.From, Pristine: c.Pristine, Payer: c.Payer, Inputs: c.InputPaths()}
}

// InputPaths returns the paths of the inputs that the sandbox has in its guest: its own, and
// those that came with a fork point, or with the memory of a set-up.
func (c Config) InputPaths() (paths []string) {
	if c.DiscardedPaths() == nil {
		paths = slices.Clone(c.RestoredInputs)
	}
	for _, input := range c.Plan.Inputs {
		paths = append(paths, input.Destination)
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

// DiscardedPaths returns the paths of the inputs and the group's directory that came with the
// memory of a named snapshot. They were another task's, and are removed before the command starts.
func (c Config) DiscardedPaths() []string {
	if c.From == nil || snapshot.KindOf(c.From.Name) != snapshot.Named || plan.ContinuesTask(c.From.Name) {
		return nil
	}
	paths := slices.Clone(c.RestoredInputs)
	for _, copied := range c.Copies {
		if copied.Shared && c.Restore != "" {
			paths = append(paths, copied.To)
		}
	}
	return paths
}
