package control

import (
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations on a running sandbox's workspace. Diff answers with its changes so far, as a
// patch. Verify judges them in a fresh sandbox, one at a time, and answers with the output.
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
