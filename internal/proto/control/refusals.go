package control

import (
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// Refusals says what the sandbox was denied, and which limits it reached, after a place
// in its audit log.
const Refusals wire.Op[record.Cursor, Refused] = "refusals"

// Refused is a short account of refusals.
type Refused struct {
	// Lines are printable and distinct. More counts the events that did not fit.
	Lines []string `json:"lines,omitempty"`
	More  int      `json:"more,omitempty"`
	// Next is where to go on from.
	Next record.Cursor `json:"next"`
}
