package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/hold"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Holds returns the host's store of quarantines and revocations.
func (h Host) Holds() hold.Store { return hold.NewStore(h.path("holds")) }

// Subject names the sandbox in orders. A verifier has no labels, and goes by its task's payer.
func (c Config) Subject() control.Subject {
	return control.Subject{
		Sandbox: c.ID, Namespace: cmp.Or(c.Plan.Storage.Namespace, c.Payer.Namespace),
		Job: cmp.Or(c.Labels["nomad.job"], c.Payer.Job), Alloc: c.Labels[record.LabelAlloc], Task: c.Payer.Task,
	}
}

// CheckHolds refuses to start what would take the place of a quarantined sandbox, go on from its
// disk or its saved pause, or fetch a credential that has been revoked. A sandbox that moves goes on without that credential.
func (h Host) CheckHolds(c Config) error {
	holds, err := h.Holds().List("")
	if err != nil {
		return err
	}
	storage := c.Plan.Storage
	for _, held := range holds {
		covers := held.Covers(c.Subject())
		isRevoked := func(credential plan.Credential) bool { return slices.Contains(held.Credentials, credential.Name) }
		// Whoever is root on the node may read the disk.
		usesEvidence := storage.Snapshot == plan.PausedPrefix+held.Sandbox || held.Disk != "" && storage.KeptDisk == held.Disk && !c.Plan.Egress.Operator
		if held.Kind == control.OrderQuarantine && (covers || usesEvidence) || covers && c.Move == nil && slices.ContainsFunc(c.Plan.Credentials, isRevoked) {
			return held.Refusal()
		}
	}
	return nil
}

// RemoveKeptDisk deletes a kept disk, unless it is the evidence of a quarantine.
func (h Host) RemoveKeptDisk(ctx context.Context, namespace, name string) error {
	if err := h.Holds().CheckEvidence(name); err != nil {
		return fmt.Errorf("the disk is kept as evidence: %w", err)
	}
	return h.KeptDisks().Remove(ctx, namespace, name)
}

// Obey carries out an order whose authority is established, on a connection to its sandbox. A
// release needs none, since it is for every sandbox under its hold, and there may be none.
func (h Host) Obey(ctx context.Context, supervisor *wire.Client, order control.CheckedOrder) error {
	if order.Kind != control.OrderRelease {
		_, err := control.Obey.Call(ctx, supervisor, order)
		return err
	}
	if err := h.Holds().Release(order); err != nil {
		return err
	}
	boxes, _ := h.List() // one that cannot be read cannot be reached
	var errs []error
	for _, box := range boxes {
		if !(control.Hold{CheckedOrder: order}).Covers(box.manifest.Subject()) {
			continue
		}
		if _, err := call(ctx, box, control.Obey, order); err != nil && !errors.Is(err, wire.Ended) && !errors.Is(err, wire.Unsupported) {
			errs = append(errs, fmt.Errorf("release sandbox %s: %w", box.ID(), err))
		}
	}
	return errors.Join(errs...)
}

// PassToVerifiers revokes an order's hosts from the sandbox's running verifiers. Later ones find its hold.
func (m Manifest) PassToVerifiers(ctx context.Context, order control.CheckedOrder) error {
	for _, id := range m.Host.IDs() {
		if !strings.HasPrefix(id, m.verifierPrefix()) {
			continue
		}
		box, err := m.Host.Open(id)
		if err != nil {
			continue // it has gone, or has yet to look for holds
		}
		order.Subject, order.Challenge, order.Credentials = box.manifest.Subject(), "", nil
		if _, err := call(ctx, box, control.Obey, order); err != nil && !errors.Is(err, wire.Ended) {
			return fmt.Errorf("revoke the hosts of verifier %s: %w", id, err)
		}
	}
	return nil
}

// Permit tells the sandbox what the node's policy now permits it.
func (s *Sandbox) Permit(ctx context.Context, p plan.Permission) error {
	_, err := call(ctx, s, control.Permit, p)
	return err
}

// EvidenceDir returns where the sandbox's record is kept if it ends in quarantine. That is where
// the record is written, unless it would go with the sandbox's own directory.
func (m Manifest) EvidenceDir() string {
	if filepath.Dir(m.RecordDir) != m.Host.path("sandboxes") {
		return m.RecordDir
	}
	return filepath.Join(m.Host.UnattendedRecordsDir(), m.ID, "quarantined")
}

// noteQuarantine reports whether the sandbox has ended in quarantine. If so it has the result
// omit the sandbox's files, and so keep their disk.
func (m Manifest) noteQuarantine(r *record.Result) (quarantined bool) {
	err := m.Host.Holds().CheckEvidence(m.DiskName())
	if errors.Is(err, wire.Denied) {
		r.Omit("the sandbox's files", "they are kept as evidence: "+err.Error())
		return true
	}
	return false
}

// keepEvidence links the files of a sealed record into EvidenceDir.
func (m Manifest) keepEvidence() error {
	if m.EvidenceDir() == m.RecordDir {
		return nil
	}
	for _, name := range record.PartsOf(m.RecordDir) {
		path := filepath.Join(m.EvidenceDir(), name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		if err := os.Link(filepath.Join(m.RecordDir, name), path); err != nil && !errors.Is(err, fs.ErrExist) && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
