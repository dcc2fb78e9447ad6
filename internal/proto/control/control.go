// Package control is the protocol by which a running supervisor is driven. A
// supervisor outlives the program that started it, and so meets callers from later
// releases: operations and fields may be added, but never changed.
package control

import (
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Command is reserved in `nomad alloc exec`: nothing runs, and its input and output
// carry this protocol. If the node refuses, it writes why to standard error, as
// [wire.EncodeError] does, since Nomad passes on no more than an error's text.
const Command = "paddock:control"

// The operations.
const (
	// Started answers once the command runs, and fails if it never will.
	Started wire.Op[wire.None, wire.None] = "started"
	// Ready answers as Started does, or sooner if the command waits only for Release.
	Ready wire.Op[wire.None, wire.None] = "ready"
	// Release lets a held command start. A detached supervisor holds its command until
	// somebody is waiting for the result.
	Release wire.Op[wire.None, wire.None] = "claim"
	// Stop answers at once; the sandbox ends within the grace period.
	Stop   wire.Op[StopRequest, wire.None]    = "stop"
	Signal wire.Op[syscall.Signal, wire.None] = "signal"
	Usage  wire.Op[wire.None, summary.Usage]  = "usage"
	// AwaitNotice answers once the file of notices is longer than the given size.
	AwaitNotice wire.Op[int64, wire.None] = "await-notice"
	// Exec starts a command, and goes on as package process describes.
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
