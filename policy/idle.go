package policy

import (
	"cmp"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// IdleSpec is a job's idle block.
type IdleSpec struct {
	Timeout string `hcl:"timeout"`
	Action  string `hcl:"action,optional"`
}

var idleTimeoutLimit = limit[time.Duration]{"timeout", 0, time.Second, 3650 * plan.Day}

// parse reads the block, which may be absent.
func (s *IdleSpec) parse(at report) plan.Idle {
	if s == nil {
		return plan.Idle{}
	}
	if s.Timeout == "" {
		at.field("timeout").addf(`is needed: say how long the sandbox may be idle, such as "10m"`)
	}
	action := cmp.Or(plan.IdleAction(keyword(s.Action)), plan.IdlePause)
	if !slices.Contains(plan.IdleActions(), action) {
		at.field("action").addf("%s is not an idle action: choose from %s", message.Quote(s.Action), message.List(plan.IdleActions()))
	}
	return plan.Idle{Timeout: idleTimeoutLimit.parse(at, s.Timeout, plan.ParseDuration), Action: action}
}

// OrIdle returns the spec, with the idle command in place of the image's own if it
// names no other.
func (s Spec) OrIdle() Spec {
	if s.Command == "" && len(s.Args) == 0 && s.Entrypoint == nil {
		s.Entrypoint, s.Command = []string{""}, plan.IdleCommand
	}
	return s
}
