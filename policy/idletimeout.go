package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"
)

// An IdleAction is what becomes of a sandbox that has nothing to do.
type IdleAction string

// The idle actions.
const (
	IdlePause       IdleAction = "pause"
	IdlePauseToDisk IdleAction = "pause-to-disk"
	IdleStop        IdleAction = "stop"
)

func idleActions() []IdleAction { return []IdleAction{IdlePause, IdlePauseToDisk, IdleStop} }

// Idle says when a sandbox counts as idle, which is never if it is zero.
type Idle struct {
	Timeout time.Duration `json:"timeout_ns"`
	Action  IdleAction    `json:"action"`
}

// IdleSpec is a job's idle block.
type IdleSpec struct {
	Timeout string `hcl:"timeout"`
	Action  string `hcl:"action,optional"`
}

var idleTimeoutLimit = limit[time.Duration]{"timeout", 0, time.Second, 3650 * day}

// parse reads the block, which may be absent.
func (s *IdleSpec) parse(at report) Idle {
	if s == nil {
		return Idle{}
	}
	if s.Timeout == "" {
		at.field("timeout").addf(`is needed: say how long the sandbox may be idle, such as "10m"`)
	}
	action := cmp.Or(IdleAction(strings.ToLower(strings.TrimSpace(s.Action))), IdlePause)
	if !slices.Contains(idleActions(), action) {
		at.field("action").addf("%s is not an idle action: choose from %s", quote(s.Action), list(idleActions()))
	}
	return Idle{Timeout: idleTimeoutLimit.parse(at, s.Timeout, ParseDuration), Action: action}
}
