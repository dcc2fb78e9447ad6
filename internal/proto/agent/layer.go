package agent

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// Layer saves what a frozen workload has written. The caller goes on with a list of
// directories in Stdin frames, each ended by a NUL: under namespace isolation, those that
// overlay.Replaced returns. The agent answers with an OCI layer in Stdout frames.
const Layer wire.Op[LayerRequest, wire.None] = "layer"

// A LayerRequest lists what to leave out, besides the files that the agent itself wrote.
type LayerRequest struct{ Omit []string }

// UpperDir is where the agent sees the writes to RootDir.
const UpperDir = RootDir + ".scratch/upper"
