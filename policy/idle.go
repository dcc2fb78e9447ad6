package policy

import "github.com/paddock-sandbox/paddock/policy/plan"

// OrIdle returns the spec, with the idle command in place of the image's own if it
// names no other.
func (s Spec) OrIdle() Spec {
	if s.Command == "" && len(s.Args) == 0 && s.Entrypoint == nil {
		s.Entrypoint, s.Command = []string{""}, plan.IdleCommand
	}
	return s
}
