// Package control is the protocol by which a running supervisor is driven. A
// supervisor outlives the program that started it, and so meets callers from later
// releases: operations and fields may be added, but never changed.
package control

import (
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Command is reserved in `nomad alloc exec`: nothing runs, and its input and output
// carry this protocol. If the node refuses, it writes why to standard error, as
// [wire.EncodeError] does, since Nomad passes on no more than an error's text.
const Command = "paddock:control"

// The operations.
const (
	// Started answers once the command runs, and fails if it never will.
	Started wire.Op[wire.None, wire.None] = "started"
	// Ready answers as Started does, or sooner if the command waits only for Release or the
	// start is waiting for Vault.
	Ready wire.Op[wire.None, wire.None] = "ready"
	// Release lets a held command start. A detached supervisor holds its command until
	// somebody is waiting for the result.
	Release wire.Op[wire.None, wire.None] = "claim"
	// Stop answers at once; the sandbox ends within the grace period.
	Stop   wire.Op[StopRequest, wire.None]    = "stop"
	Signal wire.Op[syscall.Signal, wire.None] = "signal"
	Usage  wire.Op[wire.None, summary.Usage]  = "usage"
	// Resize changes the size of the command's terminal, if it has one.
	Resize wire.Op[process.Size, wire.None] = "resize-main"
	// AwaitOutcome answers once the outcome is decided. The work is collected and verified after that.
	AwaitOutcome wire.Op[wire.None, wire.None] = "await-outcome"
	// AwaitNotice answers once the file of notices is longer than the given size.
	AwaitNotice wire.Op[int64, wire.None] = "await-notice"
	// Exec starts a command, and is followed by the frames of package process.
	Exec wire.Op[ExecRequest, wire.None] = "exec"
	// Approvals lists the requests that wait for a decision.
	Approvals wire.Op[wire.None, []ApprovalRequest] = "approvals"
	// Decide answers one of them. Anybody may call it: the signature is what counts.
	Decide wire.Op[ApprovalDecision, wire.None] = "decide"
)

// A StopRequest asks for a signal, and for SIGKILL if that has not worked in time.
type StopRequest struct {
	// Signal is zero for the image's stop signal, or else SIGTERM.
	Signal syscall.Signal `json:"signal"`
	Grace  time.Duration  `json:"grace_ns"`
}

// An ExecRequest describes a command to run beside the task's own.
type ExecRequest struct {
	Argv []string `json:"argv"`
	TTY  bool     `json:"tty"`
}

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

// Denials says what the sandbox was denied, and which limits it reached, after a place
// in its audit log.
const Denials wire.Op[LogPosition, DenialReport] = "refusals"

// A LogPosition is a place between two lines of an audit log. The zero value is the start.
type LogPosition struct {
	Offset int64  `json:"offset"`
	Seq    uint64 `json:"seq"`
	Head   string `json:"head"` // the hash of the line before
}

// A DenialReport is a short account of denials.
type DenialReport struct {
	// Lines are printable and distinct. More counts the events that did not fit.
	Lines []string `json:"lines,omitempty"`
	More  int      `json:"more,omitempty"`
	// CutOff is why a request was refused, if the tokens of the sandbox's batch ran out.
	CutOff string `json:"cut_off,omitempty"`
	// Next is where to go on from.
	Next LogPosition `json:"next"`
}
