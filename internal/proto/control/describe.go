package control

import (
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations on a sandbox's labels and expiry. Callers keep their own state there, and
// so need no database. Neither resumes a paused sandbox.
const (
	Describe wire.Op[wire.None, Description] = "describe"
	// Amend makes all of its changes or none, and describes the sandbox as they left it.
	Amend wire.Op[Amendment, Description] = "amend"
)

// MaxLabelBytes bounds the names and values of a sandbox's labels together.
const MaxLabelBytes = 64 << 10

// A Description says what a sandbox is and what it is doing.
type Description struct {
	ID     string `json:"id"`
	Status Status `json:"status"`
	// Plan lacks the environment, which is for those who may run commands.
	Plan        plan.Plan `json:"plan"`
	ImageDigest string    `json:"image_digest,omitempty"`
	// ImageLabels are those that a build gave its image.
	ImageLabels map[string]string `json:"image_labels,omitempty"`
	// Restored says that it started with the processes of a snapshot.
	Restored bool `json:"restored,omitempty"`
	// Labels are those that it started with and those set since. Its record gets all
	// but those whose name starts with a dot.
	Labels map[string]string `json:"labels,omitempty"`

	CreatedAt time.Time `json:"created_at"`
	// StartedAt and Deadline, when the plan's timeout ends it, are zero while it starts.
	// While a pause stops the clock, Deadline is what it would be if the pause ended now.
	StartedAt time.Time `json:"started_at,omitzero"`
	Deadline  time.Time `json:"deadline,omitzero"`
	// ExpiresAt is the deadline, unless an [Expiry] comes before that.
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	// Pauses is whether the sandbox then pauses, instead of ending.
	Pauses bool `json:"pauses,omitempty"`
	// Standing is zero if the supervisor is of a release that takes no orders.
	Standing Standing `json:"standing,omitzero"`
}

// An Amendment changes a sandbox's labels and expiry. An empty value stands for no label.
type Amendment struct {
	// If lists what labels must be for anything to change. Otherwise the error is [wire.Conflict].
	If map[string]string `json:"if,omitempty"`
	// IfPolicyCurrent has a Nomad node change nothing unless the policy by which it now starts
	// sandboxes decided this one. Otherwise the error is [wire.Denied].
	IfPolicyCurrent bool `json:"if_policy_current,omitempty"`
	// Labels cannot change those that the sandbox started with, nor set any whose
	// name starts with "nomad." or "paddock.".
	Labels map[string]string `json:"labels,omitempty"`
	Expiry *Expiry           `json:"expiry,omitempty"`
	// ReplaceSaved removes the snapshot of the [SavedSandbox] that this one started from, so that
	// nothing goes back to it. If it has been removed already, the error is [wire.NotFound].
	ReplaceSaved bool `json:"replace_saved,omitempty"`
	// DeferExpiryWhilePaused is for a sandbox that its owner is about to pause. Only a
	// supervisor of the first release needs it: later ones defer an expiry at any such pause.
	DeferExpiryWhilePaused bool `json:"hold,omitempty"`
}

// An Expiry ends a sandbox before its plan's timeout does, and never after. One that falls due
// while a pause stops the clock starts again when the sandbox resumes.
type Expiry struct {
	// After counts from now. Zero removes the expiry.
	After time.Duration `json:"after_ns"`
	// Pause pauses the sandbox instead, to disk if it can.
	Pause bool `json:"pause,omitempty"`
	// DropMemory makes that pause a [SaveAndEnd].
	DropMemory bool `json:"drop_memory,omitempty"`
	// Extend keeps an expiry that is later.
	Extend bool `json:"extend,omitempty"`
}
