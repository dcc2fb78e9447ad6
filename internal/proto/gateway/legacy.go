package gateway

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// The operations by which a gateway's legacy passes to the gateways of its sandbox's
// clones. The supervisor only carries it.
const (
	// OpLoadState follows its response with a legacy in Stdout frames, or with none.
	OpLoadState wire.Op[wire.None, wire.None] = "inherit"
	// OpSaveState is answered when a legacy is wanted. The gateway then sends its own in
	// Stdout frames, and calls again.
	OpSaveState wire.Op[wire.None, wire.None] = "bequeath"
)

// MaxStateSize is more bytes than a legacy with a full table of names has.
const MaxStateSize = 4 << 20
