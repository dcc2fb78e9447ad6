package gateway

import (
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// MaxNames is how many names a sandbox may look up in its life.
const MaxNames = 8192

// The operations by which a gateway reports traffic that needs no decision.
const (
	// OpLookup reports the first query for a name, before that is answered.
	OpLookup wire.Op[Lookup, wire.None] = "lookup"
	// OpClosed follows each OpDial that gave a route.
	OpClosed wire.Op[Closed, wire.None] = "closed"
	// OpFlush is answered when the sandbox ends. The gateway then reports the
	// connections that are still open as closed, and closes the stream.
	OpFlush wire.Op[wire.None, wire.None] = "settle"
)

// MaxLookups is how many names are recorded. One more is reported, so that the
// record can say that the list is not complete.
const MaxLookups = MaxNames

// A Lookup is a DNS question.
type Lookup struct{ Name, Type string }

// Closed describes one connection to an upstream.
type Closed struct {
	Target Target
	// Sent and Received are bytes of TCP payload, TLS included.
	Sent, Received int64
	Duration       time.Duration
	// Remark is empty for a connection that was made and has ended.
	Remark string `json:",omitempty"`
}
