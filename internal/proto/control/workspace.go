package control

import (
	"context"
	"io"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations on a running sandbox's workspace, which [ReadPatch] and [RunVerifier] call.
const (
	Diff   wire.Download[wire.None, summary.Changes]     = "diff"
	Verify wire.Download[VerifyRequest, summary.Verdict] = "verify"
)

// A VerifyRequest chooses a verifier.
type VerifyRequest struct {
	// Verifier replaces the plan's, unless it is nil. Its files must be inline, and the
	// request must fit in a frame.
	Verifier *plan.VerifierSpec `json:"verifier,omitempty"`
}

// ReadPatch writes the workspace's changes so far to w, and describes them.
func ReadPatch(ctx context.Context, c *wire.Client, w io.Writer) (summary.Changes, error) {
	return Diff.Call(ctx, c, wire.None{}, wire.CopyTo(w))
}

// RunVerifier judges the workspace's changes so far in a fresh sandbox, and writes what
// the verifier prints to w. A sandbox runs one verifier at a time.
func RunVerifier(ctx context.Context, c *wire.Client, req VerifyRequest, w io.Writer) (summary.Verdict, error) {
	return Verify.Call(ctx, c, req, wire.CopyTo(w))
}
