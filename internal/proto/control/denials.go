package control

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// Denials says what the sandbox was denied, and which limits it reached, after a place
// in its audit log.
const Denials wire.Op[LogPosition, DenialReport] = "refusals"

// A LogPosition is a place between two lines of an audit log. The zero value is the start.
type LogPosition struct {
	Offset int64  `json:"offset"`
	Seq    uint64 `json:"seq"`
	Head   string `json:"head"` // the hash of the line before
}

// A DenialReport is a short account of denials.
type DenialReport struct {
	// Lines are printable and distinct. More counts the events that did not fit.
	Lines []string `json:"lines,omitempty"`
	More  int      `json:"more,omitempty"`
	// Next is where to go on from.
	Next LogPosition `json:"next"`
}
