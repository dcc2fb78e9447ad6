package sandbox

import (
	"cmp"

	"github.com/paddock-sandbox/paddock/internal/snapshot"
	"github.com/paddock-sandbox/paddock/policy"
)

// Caches bounds the space of what a host can make again. Zero fields have defaults.
type Caches struct {
	Images policy.Size `json:"images,omitempty"`
	// Snapshots is for set-ups, booted guests and fork points. Named ones have quotas instead.
	Snapshots policy.Size `json:"snapshots,omitempty"`
	// Boot is for kernels, initramfs files and guest agents.
	Boot policy.Size `json:"boot,omitempty"`
}

// OrDefaults fills in the limits that are not set.
func (c Caches) OrDefaults() Caches {
	return Caches{Images: cmp.Or(c.Images, 100*policy.GiB), Snapshots: cmp.Or(c.Snapshots, 16*policy.GiB), Boot: cmp.Or(c.Boot, policy.GiB)}
}

// Snapshots returns the host's store of snapshots.
func (h Host) Snapshots() *snapshot.Store {
	store := snapshot.NewStore(h.path("snapshots"))
	store.CacheLimit = Caches{}.OrDefaults().Snapshots
	return store
}

// SnapshotRef returns the full name of a snapshot in the sandbox's namespace.
func (c Config) SnapshotRef(name string) snapshot.Ref {
	return snapshot.Ref{Namespace: c.Plan.Storage.Namespace, Name: name}
}

// SnapshotSource describes the sandbox in the snapshots that are made of it.
func (c Config) SnapshotSource() snapshot.Source {
	return snapshot.Source{Sandbox: c.ID, Plan: c.Plan, Image: c.Image, Parent: c.From}
}
