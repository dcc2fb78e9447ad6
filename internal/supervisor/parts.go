package supervisor

// parts is the state of the supervisor's optional duties. Each guards its own.
type parts struct {
	lease lease
	work  work
}
