package gateway

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// The operations that carry a gateway's state, which is its CA and the addresses that it
// has given to names, to the gateways of its sandbox's clones. The supervisor does not parse it.
const (
	// OpLoadState follows its response with the saved state, if there is any, in Stdout frames.
	OpLoadState wire.Op[wire.None, wire.None] = "inherit"
	// OpSaveState is answered when the supervisor wants the state. The gateway then sends
	// it in Stdout frames, and calls again.
	OpSaveState wire.Op[wire.None, wire.None] = "bequeath"
)

// MaxStateSize is larger than the state of a gateway whose table of names is full.
const MaxStateSize = 4 << 20
