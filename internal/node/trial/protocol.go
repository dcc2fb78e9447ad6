package trial

import (
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A worker's control stream has these operations, and of a sandbox's only Stop and Describe.
// As with a sandbox's, they may be added to but never changed.
const (
	// Renew tells a worker that its batch is still there.
	Renew wire.Op[wire.None, wire.None] = "worker-renew"
	// Run answers with a Reply once the trial is accepted. The caller then sends the
	// trial's inputs as [Files]. A second Reply comes when the trial has ended, and
	// then the files of its record. A Reply with an error ends the exchange.
	Run wire.Op[Trial, Reply] = "worker-run"
)

// A Reply says whether a trial goes on.
type Reply struct {
	Error *Error `json:"error,omitempty"`
}

// A Cause says why a trial has no record, and so what to do about it.
type Cause string

// The causes.
const (
	Refused Cause = "refused" // it would be the same again
	Fault   Cause = "fault"   // another try may work
	Busy    Cause = "busy"    // nothing was tried, for lack of room
	Moved   Cause = "moved"   // what the trial is pinned to cannot be had
	Held    Cause = "held"    // an operator's order keeps the worker's job from starting it
	CutOff  Cause = "cut_off" // the batch's tokens ran out while its image was built
)

// An Error is why a trial has no record, though its worker can go on.
type Error struct {
	Cause   Cause  `json:"cause"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// NewError returns an [*Error] with the text of err.
func NewError(cause Cause, err error) *Error { return &Error{cause, err.Error()} }

// IsFault reports whether a sandbox ended for a reason that says nothing of its command.
func IsFault(r record.Result) bool {
	return r.Outcome == record.Lost && !r.Crashed || r.Outcome == record.StartFailed && r.ExitCode == record.ExitFailure
}
