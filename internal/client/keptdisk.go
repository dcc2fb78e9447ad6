package client

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A KeptDisk is the disk of an ended sandbox, with work that was not collected.
type KeptDisk struct {
	control.KeptDisk
	// Node, which is an ID, and NodeName are set on Nomad.
	Node     string `json:"node,omitempty"`
	NodeName string `json:"node_name,omitempty"`
}

// A DiskStore is a backend that has kept disks.
type DiskStore interface {
	KeptDisks(ctx context.Context, namespace string) ([]KeptDisk, error)
	RemoveKeptDisk(ctx context.Context, disk KeptDisk) error
}

func (c *Client) diskStore() (DiskStore, error) {
	store, ok := c.backend.(DiskStore)
	if !ok {
		return nil, wire.Unsupported.Errorf("no disks are kept here")
	}
	return store, nil
}

// KeptDisks returns the kept disks of a namespace or, if that is empty, of all, oldest first.
// If some cannot be read, it returns the others with the error. On Nomad it asks the record
// servers, and the error is [ErrNoRecordServer] if there is none.
func (c *Client) KeptDisks(ctx context.Context, namespace string) ([]KeptDisk, error) {
	store, err := c.diskStore()
	if err != nil {
		return nil, err
	}
	return store.KeptDisks(ctx, namespace)
}

// RemoveKeptDisk deletes a kept disk, with all that is on it.
func (c *Client) RemoveKeptDisk(ctx context.Context, disk KeptDisk) error {
	store, err := c.diskStore()
	if err != nil {
		return err
	}
	return store.RemoveKeptDisk(ctx, disk)
}

// FindKeptDisk returns the kept disk that has ref for its name, or else that of the record
// that [OpenRecord] finds for ref.
func (c *Client) FindKeptDisk(ctx context.Context, namespace, ref string) (KeptDisk, error) {
	// Listing comes first, since it also seals the records of sandboxes that died unwatched.
	disks, listErr := c.KeptDisks(ctx, namespace)
	name := ref
	if plan.CheckKeptDiskName(ref) != nil {
		found, err := OpenRecord(ctx, ref)
		if err != nil {
			return KeptDisk{}, err
		}
		disk, err := found.keptDisk()
		if err != nil {
			return KeptDisk{}, err
		}
		// While its allocation exists, a disk can be read without a record server.
		if _, onNomad := c.backend.(*cluster); onNomad && listErr != nil && disk.Node != "" {
			return disk, nil
		}
		name = disk.Name
	}
	if i := slices.IndexFunc(disks, func(d KeptDisk) bool { return d.Name == name }); i >= 0 {
		return disks[i], nil
	}
	return KeptDisk{}, errors.Join(wire.NotFound.Errorf("there is no kept disk %.100s", name), listErr)
}

// keptDisk returns what the record says of its sandbox's kept disk.
func (r *Record) keptDisk() (KeptDisk, error) {
	result, err := r.Result()
	if err != nil {
		return KeptDisk{}, fmt.Errorf("%s has no result: if its sandbox has ended, find its disk with `paddock ls --kept` (%w)", r, err)
	}
	if result.KeptDisk == "" {
		return KeptDisk{}, fmt.Errorf("%s has no kept disk: one is kept only if a workspace, artifacts or a host volume did not come back whole", r)
	}
	disk := KeptDisk{KeptDisk: control.KeptDisk{Name: result.KeptDisk, Namespace: result.Plan.Storage.Namespace, Memory: result.Plan.Limits.Memory}}
	if files, ok := r.Files.(*allocFiles); ok {
		disk.Node = files.alloc.NodeID
	}
	return disk, nil
}

// Spec describes a sandbox that starts with the disk's files, on its node, and has no network.
// Its work is collected as any sandbox's is, when it stops.
func (d KeptDisk) Spec() Spec {
	spec := Spec{
		Name: "recover-" + NewName()[:8], Node: d.Node,
		Request: policy.Request{Namespace: d.Namespace, Memory: d.Memory, Spec: policy.Spec{KeptDisk: d.Name}},
	}
	if d.Node != "" {
		spec.NodePool = "all" // the node's own is not known
	}
	return spec
}

var _ DiskStore = (*cluster)(nil)

func (c *cluster) KeptDisks(ctx context.Context, namespace string) (disks []KeptDisk, err error) {
	var mu sync.Mutex
	survey, err := c.askRecordServers(ctx, "", func(server RecordServer, conn *wire.Client) error {
		found, err := records.ListDisks.Call(ctx, conn, namespace)
		mu.Lock()
		defer mu.Unlock()
		for _, disk := range found {
			if !slices.ContainsFunc(disks, func(d KeptDisk) bool { return d.Name == disk.Name }) {
				disks = append(disks, KeptDisk{disk, server.Node, server.NodeName})
			}
		}
		return err
	})
	slices.SortFunc(disks, func(a, b KeptDisk) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return disks, errors.Join(err, survey.Unanswered)
}

func (c *cluster) RemoveKeptDisk(ctx context.Context, disk KeptDisk) error {
	removed := false // one node's servers are asked in turn
	var refusals []error
	survey, err := c.askRecordServers(ctx, disk.Node, func(_ RecordServer, conn *wire.Client) error {
		if !removed {
			_, err := records.RemoveDisk.Call(ctx, conn, records.DiskRef{Namespace: disk.Namespace, Name: disk.Name})
			removed, refusals = err == nil, append(refusals, err)
		}
		return nil
	})
	if removed {
		return nil
	}
	return errors.Join(append(refusals, err, survey.Unanswered)...)
}
