// Package local is the backend of package client for this machine, where it starts sandboxes
// without Nomad.
package local

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/search"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// New returns a client of this machine. It puts each start to the policy at policyPath,
// which may be empty.
func New(host sandbox.Host, policyPath string) *client.Client {
	return OnNode(node.Local(host, policyPath), node.Options{})
}

// OnNode is like [New], for a caller that has a policy of its own or shows the progress of starts.
func OnNode(n node.Node, options node.Options) *client.Client {
	return client.New(backend{n.Host, n, options, &search.Searcher{Host: n.Host}})
}

// ForForks is like [New], with the host's settings that a sandbox was started with.
func ForForks(stateDir, policyPath string, original client.Info) (*client.Client, error) {
	box, err := sandbox.Host{StateDir: stateDir}.Open(original.ID)
	if err != nil {
		return nil, err
	}
	state := box.Manifest()
	if state.Plan.PolicyHash != "" && policyPath == "" {
		return nil, fmt.Errorf("%s runs under a policy, and so must its forks: add --policy, or --nomad for an allocation", original.Name)
	}
	state.Host.StateDir = stateDir
	return New(state.Host, policyPath), nil
}

type backend struct {
	host     sandbox.Host
	node     node.Node
	options  node.Options
	searcher *search.Searcher
}

// Close ends the node's spares.
func (b backend) Close() { b.node.Spares.Close() }

// id makes the host refuse a name that is taken. It depends on the state directory
// because IDs also name cgroups, which all of those share.
func (b backend) id(namespace, name string) string {
	sum := sha256.Sum256([]byte(b.host.UnattendedRecordsDir() + "\x00" + namespace + "\x00" + name))
	return hex.EncodeToString(sum[:8])
}

// records returns the directory that has a record for each sandbox that has used an ID. The
// records are named by their start times, so the latest sorts last.
func (b backend) records(id string) string { return filepath.Join(b.host.UnattendedRecordsDir(), id) }

func (b backend) Start(ctx context.Context, spec client.Spec) (client.Info, error) {
	p, err := b.node.DecideHere(ctx, spec.Request)
	if err != nil {
		return client.Info{}, err
	}
	config := sandbox.Config{ID: b.id(spec.Namespace, spec.Name), Role: sandbox.Task, Lifetime: sandbox.Unattended, Plan: p}
	config.RecordDir = filepath.Join(b.records(config.ID), time.Now().UTC().Format("20060102T150405.000000000Z"))
	config.Payer.Batch = spec.Batch.Budget()
	config.Labels = map[string]string{}
	maps.Copy(config.Labels, spec.Labels)
	config.Labels[record.LabelLocalName], config.Labels[record.LabelLocalNamespace] = spec.Name, spec.Namespace
	if earlier, err := b.host.Open(config.ID); err == nil {
		reapIfDead(ctx, earlier)
	}

	box, err := b.node.Start(ctx, config, b.options)
	if errors.Is(err, fs.ErrExist) {
		return client.Info{}, fmt.Errorf("%s: %w", spec.Name, client.ErrExists)
	}
	if err != nil {
		return client.Info{}, err
	}
	return infoOf(box.Manifest().NewResult()), nil
}

func infoOf(r record.Result) client.Info {
	return client.Info{
		ID: r.ID, Name: cmp.Or(r.Labels[record.LabelLocalName], r.Labels["nomad.job"], r.ID),
		Namespace: cmp.Or(r.Labels[record.LabelLocalNamespace], r.Labels["nomad.namespace"], "default"),
		Image:     r.Plan.Image, Labels: r.Labels, CreatedAt: r.CreatedAt, StartedByClient: r.Labels[record.LabelLocalName] != "",
	}
}

// openOrReap returns a sandbox that has not ended, or nil. It reaps one that is dead.
func (b backend) openOrReap(ctx context.Context, id string) *sandbox.Sandbox {
	box, err := b.host.Open(id)
	if err != nil {
		return nil
	}
	dead := reapIfDead(ctx, box)
	if dead {
		return nil
	}
	return box
}

// reapIfDead destroys an unattended sandbox whose supervisor has died, since nobody else
// will. It reports whether the supervisor is dead, whatever the sandbox's lifetime.
func reapIfDead(ctx context.Context, box *sandbox.Sandbox) (dead bool) {
	if box.Alive() {
		return false
	}
	if box.Manifest().Lifetime == sandbox.Unattended {
		_ = box.Destroy(ctx) // the next to look tries again
	}
	return true
}

func (b backend) List(ctx context.Context, namespace string) (boxes []client.Info, err error) {
	all, err := b.host.List()
	for _, box := range all {
		found := infoOf(box.Manifest().NewResult())
		if namespace != "" && found.Namespace != namespace {
			continue
		}
		dead := reapIfDead(ctx, box)
		if !dead {
			boxes = append(boxes, found)
		}
	}
	return boxes, err
}

func (b backend) Named(ctx context.Context, namespace, name string) (client.Info, bool, error) {
	id := b.id(namespace, name)
	box := b.openOrReap(ctx, id)
	if box != nil {
		return infoOf(box.Manifest().NewResult()), true, nil
	}
	kept, _ := os.ReadDir(b.records(id))
	for _, entry := range slices.Backward(kept) {
		result, err := record.ReadResult(filepath.Join(b.records(id), entry.Name()))
		if !errors.Is(err, fs.ErrNotExist) { // or else its sandbox is only now starting
			return infoOf(result), false, err
		}
	}
	return client.Info{}, false, nil
}

func (b backend) latestRecord(id string) (string, error) {
	kept, _ := os.ReadDir(b.records(id))
	if len(kept) == 0 {
		return "", fmt.Errorf("sandbox %s has left no record: %w", id, fs.ErrNotExist)
	}
	return filepath.Join(b.records(id), kept[len(kept)-1].Name()), nil
}

func (b backend) Dial(ctx context.Context, s client.Info) (*wire.Client, error) {
	box := b.openOrReap(ctx, s.ID)
	if box != nil {
		return box.Dial()
	}
	return nil, client.ErrEnded
}

func (b backend) Stop(ctx context.Context, s client.Info, req control.StopRequest) error {
	box := b.openOrReap(ctx, s.ID)
	if box != nil {
		return box.Stop(ctx, req.Signal, req.Grace)
	}
	return nil
}

func (b backend) Purge(_ context.Context, s client.Info) error {
	if err := b.host.Holds().CheckNoQuarantine(func(h control.Hold) bool { return h.Sandbox == s.ID }); err != nil {
		return fmt.Errorf("its record is kept as evidence: %w", err)
	}
	return os.RemoveAll(b.records(s.ID))
}

func (b backend) Record(_ context.Context, s client.Info) (*client.Record, error) {
	if box, err := b.host.Open(s.ID); err == nil {
		return client.RecordIn(box.RecordDir()), nil
	}
	dir, err := b.latestRecord(s.ID)
	return client.RecordIn(dir), err
}

var _ client.SnapshotStore = backend{}

func (b backend) Snapshots(namespace string) ([]control.SnapshotSummary, error) {
	return b.host.ListSnapshots(namespace)
}

func (b backend) RemoveSnapshot(ctx context.Context, namespace, name string) error {
	return b.host.Snapshots().Remove(ctx, snapshot.Ref{Namespace: namespace, Name: name})
}

var _ client.DiskStore = backend{}

func (b backend) KeptDisks(ctx context.Context, namespace string) (disks []client.KeptDisk, err error) {
	_, _ = b.host.SweepQuickly(ctx) // which trims the disks of sandboxes that died unwatched; `paddock gc` reports its errors
	found, err := b.host.KeptDisks().List(namespace)
	for _, disk := range found {
		disks = append(disks, client.KeptDisk{KeptDisk: disk})
	}
	return disks, err
}

func (b backend) RemoveKeptDisk(ctx context.Context, disk client.KeptDisk) error {
	return b.host.RemoveKeptDisk(ctx, disk.Namespace, disk.Name)
}

var _ client.SavedStore = backend{}

func (b backend) Saved(_ context.Context, namespace string) (all []client.Saved, err error) {
	found, err := b.host.ListSaved(namespace)
	for _, saved := range found {
		all = append(all, client.Saved{SavedSandbox: saved})
	}
	return all, err
}

func (b backend) RemoveSaved(ctx context.Context, saved client.Saved) error {
	return b.RemoveSnapshot(ctx, saved.Namespace, saved.Snapshot)
}

var _ client.ImageStore = backend{}

func (b backend) Images(_ context.Context, namespace string) (all []client.Image, err error) {
	found, err := b.host.Snapshots().Images(namespace)
	for _, img := range found {
		all = append(all, client.Image{Image: img})
	}
	return all, err
}
