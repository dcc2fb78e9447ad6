package client

import (
	"context"
	"io"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A Sandbox is a handle on a sandbox, which may be starting, running or ended. It is safe for
// concurrent use. Once the sandbox has ended, the methods that ask its supervisor fail
// with [wire.Ended].
type Sandbox struct {
	Info
	client *Client
}

// Describe says what the sandbox is and what it is doing.
func (s *Sandbox) Describe(ctx context.Context) (control.Description, error) {
	return call(ctx, s, control.Describe, wire.None{})
}

// Amend changes the sandbox's labels and expiry, and describes it as that left it.
func (s *Sandbox) Amend(ctx context.Context, a control.Amendment) (control.Description, error) {
	return call(ctx, s, control.Amend, a)
}

// SetHeaders replaces the headers that are added to the sandbox's HTTPS requests.
func (s *Sandbox) SetHeaders(ctx context.Context, rules []control.HeaderRule) error {
	_, err := call(ctx, s, control.SetHeaders, rules)
	return err
}

// Usage returns the resources that the sandbox has used so far.
func (s *Sandbox) Usage(ctx context.Context) (summary.Usage, error) {
	return call(ctx, s, control.Usage, wire.None{})
}

// Denials returns what the sandbox was denied, and which limits it reached, after a place
// in its audit log.
func (s *Sandbox) Denials(ctx context.Context, after control.LogPosition) (control.DenialReport, error) {
	return call(ctx, s, control.Denials, after)
}

// Pause stops the workload and its clock until it is resumed or used. ToDisk also frees a VM's
// memory, and makes the sandbox one of [Client.Saved].
func (s *Sandbox) Pause(ctx context.Context, toDisk bool) error {
	_, err := call(ctx, s, control.Pause, control.PauseRequest{ToDisk: toDisk})
	return err
}

// SaveAndEnd saves the sandbox's files as one of [Client.Saved], unless it is one already, and
// has it end. It does not wait for that.
func (s *Sandbox) SaveAndEnd(ctx context.Context) error {
	_, err := call(ctx, s, control.SaveAndEnd, wire.None{})
	return err
}

// Resume lets a paused workload go on.
func (s *Sandbox) Resume(ctx context.Context) error {
	_, err := call(ctx, s, control.Resume, wire.None{})
	return err
}

// LeavePaused keeps work on the current connection from resuming the sandbox: see [control.LeavePaused].
func (s *Sandbox) LeavePaused(ctx context.Context) error {
	_, err := call(ctx, s, control.LeavePaused, wire.None{})
	return err
}

// Reset returns the sandbox to what it started from, and starts its command again.
func (s *Sandbox) Reset(ctx context.Context) error {
	_, err := call(ctx, s, control.Reset, wire.None{})
	return err
}

// Snapshot saves the sandbox in its node's store, and lets it go on.
func (s *Sandbox) Snapshot(ctx context.Context, req control.SnapshotRequest) (control.SnapshotResponse, error) {
	return call(ctx, s, control.Snapshot, req)
}

// Snapshots lists the snapshots that the sandbox's namespace has on its node.
func (s *Sandbox) Snapshots(ctx context.Context) ([]control.SnapshotSummary, error) {
	return call(ctx, s, control.ListSnapshots, wire.None{})
}

// RemoveSnapshot removes one of those that Snapshots lists.
func (s *Sandbox) RemoveSnapshot(ctx context.Context, name string) error {
	_, err := call(ctx, s, control.RemoveSnapshot, name)
	return err
}

// Approvals lists the requests that wait for an approver.
func (s *Sandbox) Approvals(ctx context.Context) ([]control.ApprovalRequest, error) {
	return call(ctx, s, control.Approvals, wire.None{})
}

// Diff writes the workspace's changes so far to w as a patch, and describes them.
func (s *Sandbox) Diff(ctx context.Context, w io.Writer) (summary.Changes, error) {
	conn, err := s.Connect(ctx)
	if err != nil {
		return summary.Changes{}, err
	}
	return control.Diff.Call(ctx, conn, wire.None{}, wire.CopyTo(w))
}

// Verify judges the workspace's changes so far in a fresh sandbox, and writes what the
// verifier prints to w. A nil verifier means the plan's.
func (s *Sandbox) Verify(ctx context.Context, verifier *plan.VerifierSpec, w io.Writer) (summary.Verdict, error) {
	conn, err := s.Connect(ctx)
	if err != nil {
		return summary.Verdict{}, err
	}
	return control.Verify.Call(ctx, conn, control.VerifyRequest{Verifier: verifier}, wire.CopyTo(w))
}

// Guest returns the operations on the sandbox's processes, files and ports. They use the
// current connection, so ask again for each piece of work.
func (s *Sandbox) Guest(ctx context.Context) (interact.Client, error) {
	conn, err := s.Connect(ctx)
	return interact.NewClient(conn), err
}

// Stop asks the sandbox's command to end, kills it after the grace period, and returns
// when its record is sealed. It can be repeated. A task that no client started is then
// subject to its job's restart policy.
func (s *Sandbox) Stop(ctx context.Context, grace time.Duration) error {
	req := control.StopRequest{Grace: grace}
	if grace == 0 {
		req.Signal = syscall.SIGKILL
	}
	return s.client.backend.Stop(ctx, s.Info, req)
}

// Remove kills the sandbox. If a client started it, Remove also deletes its job or its records.
func (s *Sandbox) Remove(ctx context.Context) error {
	if err := s.Stop(ctx, 0); err != nil || !s.StartedByClient {
		return err
	}
	return s.client.backend.Purge(ctx, s.Info)
}

// Record returns the sandbox's record, which has a result once it has ended. Ctx
// governs all that is done with it.
func (s *Sandbox) Record(ctx context.Context) (*Record, error) {
	return s.client.backend.Record(ctx, s.Info)
}
