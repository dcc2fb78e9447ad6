package policy

// IdleCommand is reserved as a task's command: nothing runs, so it works in any image,
// and the sandbox stays up until it is signalled or reaches a limit.
const IdleCommand = "paddock:idle"

// OrIdle returns the spec, with the idle command in place of the image's own if it
// names no other.
func (s Spec) OrIdle() Spec {
	if s.Command == "" && len(s.Args) == 0 && s.Entrypoint == nil {
		s.Entrypoint, s.Command = []string{""}, IdleCommand
	}
	return s
}
