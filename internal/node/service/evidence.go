package service

import (
	"context"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

// startOnEvidence starts an idle sandbox with no network, on a copy of the disk that a quarantine
// keeps. No profile judges it, since the incident may have removed the task's. The caller destroys it.
func (s *Service) startOnEvidence(ctx context.Context, disk string) (*sandbox.Sandbox, error) {
	holds, err := s.Host.Holds().List("")
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(holds, func(h control.Hold) bool { return h.Disk == disk })
	if i < 0 {
		return nil, wire.NotFound.Errorf("no quarantine on this node keeps the disk %.64q", disk)
	}
	n := node.Local(s.Host, "")
	p, err := n.Decide(ctx, policy.Request{Namespace: holds[i].Namespace, Operator: true, Spec: policy.Spec{KeptDisk: disk}.WithDefaultIdleCommand()})
	if err != nil {
		return nil, err
	}
	p.Artifacts = nil // nothing is collected from it
	s.log.Info("an operator is reading the evidence of a quarantine", "disk", disk, "hold", holds[i].Hold)
	return n.Start(ctx, sandbox.Config{ID: sandbox.NewID("evidence"), Role: sandbox.Task, Lifetime: sandbox.Attached, Plan: p}, node.Options{})
}
