package control

import (
	"context"
	"io"

	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/internal/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

// The operations on a running sandbox's workspace. Each goes on with Stdout frames up to
// an empty one, and ends with a message. [ReadPatch] and [RunVerifier] call them.
const (
	Diff   wire.Op[wire.None, wire.None]     = "diff"
	Verify wire.Op[VerifyRequest, wire.None] = "verify"
)

// A VerifyRequest chooses a verifier.
type VerifyRequest struct {
	// Verifier replaces the plan's, unless it is nil. Its files must be inline, and the
	// request must fit in a frame.
	Verifier *policy.VerifierSpec `json:"verifier,omitempty"`
}

// ReadPatch writes the workspace's changes so far to w, and describes them.
func ReadPatch(ctx context.Context, c *wire.Client, w io.Writer) (record.Changes, error) {
	return download[record.Changes](ctx, c, Diff, wire.None{}, w)
}

// RunVerifier judges the workspace's changes so far in a fresh sandbox, and writes what
// the verifier prints to w. A sandbox runs one verifier at a time.
func RunVerifier(ctx context.Context, c *wire.Client, req VerifyRequest, w io.Writer) (record.Verdict, error) {
	return download[record.Verdict](ctx, c, Verify, req, w)
}

func download[Last, Request any](ctx context.Context, c *wire.Client, op wire.Op[Request, wire.None], req Request, w io.Writer) (last Last, err error) {
	_, stream, err := op.Open(ctx, c, req)
	if err != nil {
		return last, err
	}
	defer stream.Close()
	defer context.AfterFunc(ctx, func() { _ = stream.Close() })()
	if _, err = io.Copy(w, stream.Reader(wire.Stdout)); err == nil {
		err = stream.Receive(&last)
	}
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return last, err
}
