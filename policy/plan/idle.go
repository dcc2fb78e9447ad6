package plan

import "time"

// IdleCommand is reserved as a task's command: nothing runs, so it works in any image,
// and the sandbox stays up until it is signalled or reaches a limit.
const IdleCommand = "paddock:idle"

// An IdleAction is what becomes of a sandbox that has nothing to do.
type IdleAction string

// The idle actions.
const (
	IdlePause       IdleAction = "pause"
	IdlePauseToDisk IdleAction = "pause-to-disk"
	IdleStop        IdleAction = "stop"
)

// IdleActions lists every idle action.
func IdleActions() []IdleAction { return []IdleAction{IdlePause, IdlePauseToDisk, IdleStop} }

// Idle says when a sandbox counts as idle, which is never if it is zero.
type Idle struct {
	Timeout time.Duration `json:"timeout_ns"`
	Action  IdleAction    `json:"action"`
}
