package supervisor

import "github.com/paddock-sandbox/paddock/internal/store/snapshot"

// parts is the state of the supervisor's optional duties. Each guards its own.
type parts struct {
	lease lease
	work  work
	// origin is the lease on the snapshot that the sandbox started from, if any.
	origin *snapshot.Snapshot
}
