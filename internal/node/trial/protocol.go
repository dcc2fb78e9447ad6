package trial

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// A worker's control stream has these operations, and none of a sandbox's. As with
// those, they may be added to but never changed.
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
