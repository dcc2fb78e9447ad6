// Package node takes a request to a running sandbox. [Node.Decide] puts the request to the
// policy, and [Node.Start] does the rest: quota, image or snapshot, set-up, and supervisor.
// The driver, `paddock run`, the client, trials and probes all start sandboxes this way.
package node

import (
	"context"
	"fmt"
	"net/netip"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Node is a host, with the operator's rules for the sandboxes that start on it.
type Node struct {
	Host sandbox.Host
	// Policy returns the policy in force. Start needs it only for [Options.Digest].
	Policy func() (*policy.Policy, error)
	// Permission, if set, returns what the policy now permits a sandbox that has its plan.
	Permission func(sandbox.Config) *plan.Permission
	// Quota, if set, enforces max_sandboxes_per_node. Only Nomad's tasks count towards that.
	Quota *Quota
	// Spares, if set, keeps supervisors prepared for the next starts.
	Spares *sandbox.Spares
	// Forbidden, if set, returns the endpoints that no sandbox may dial.
	Forbidden func() []netip.AddrPort
}

// Local returns this machine as a node outside Nomad. It reads the policy, whose path may
// be empty, for each decision, so that an edit needs no restart.
func Local(host sandbox.Host, policyPath string) Node {
	return Node{Host: host, Policy: func() (*policy.Policy, error) { return policy.Load(policyPath) }}
}

// Decide is like [policy.Policy.Decide], but first completes a request that names a
// snapshot, a built image or a kept disk with the image and the settings that made it.
func (n Node) Decide(ctx context.Context, req policy.Request) (plan.Plan, error) {
	rules, err := n.Policy()
	if err != nil {
		return plan.Plan{}, err
	}
	if name := strings.TrimSpace(req.Spec.KeptDisk); plan.CheckKeptDiskName(name) == nil {
		disk, err := n.Host.KeptDisks().Open(req.StorageNamespace(), name)
		if err != nil {
			return plan.Plan{}, err
		}
		defer disk.Close()
		req, err = req.WithKeptDiskDefaults(disk.Plan)
		if err != nil {
			return plan.Plan{}, err
		}
		return rules.Decide(req)
	}
	if err := n.fetchShared(ctx, rules, req); err != nil {
		return plan.Plan{}, err
	}
	req, err = n.withBuiltImage(ctx, req)
	if err != nil {
		return plan.Plan{}, err
	}
	name := strings.TrimSpace(req.Spec.Snapshot)
	if plan.CheckSnapshotName(name) != nil {
		return rules.Decide(req) // which refuses a bad name
	}
	snap, err := n.Host.Snapshots().Open(ctx, snapshot.Ref{Namespace: req.StorageNamespace(), Name: name})
	if err != nil {
		return plan.Plan{}, err
	}
	defer snap.Close()
	req, err = req.WithSnapshotDefaults(snap.Plan, snap.HasMemory() && !req.Spec.SnapshotDiskOnly)
	if err != nil {
		return plan.Plan{}, err
	}
	return rules.Decide(req)
}

// IsolationVersion returns the version of what an isolation runs on, or says what it lacks
// and how to get that. It is quick, and boots nothing.
func IsolationVersion(host sandbox.Host, isolation plan.Isolation) (string, error) {
	return machine.Version(context.Background(), isolation, host)
}

// CheckIsolation returns an error if an isolation cannot run here, which names the strongest that can.
func CheckIsolation(host sandbox.Host, wanted plan.Isolation) error {
	if err := machine.CheckHost(); err != nil {
		return err
	}
	_, err := machine.Check(wanted, host)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%s isolation cannot run here: %w", wanted, err)
	for _, other := range plan.Isolations() {
		if _, otherErr := machine.Check(other, host); otherErr == nil {
			return fmt.Errorf("%w\nto use the strongest that can, add --isolation %s", err, other)
		}
	}
	return err
}

// DecideHere is like [Node.Decide], but also refuses a plan whose isolation cannot run here.
func (n Node) DecideHere(ctx context.Context, req policy.Request) (plan.Plan, error) {
	p, err := n.Decide(ctx, req)
	if err != nil {
		return plan.Plan{}, err
	}
	return p, CheckIsolation(n.Host, p.Isolation)
}
