package record

// A Snapshot identifies what a sandbox started from.
type Snapshot struct {
	ID     string `json:"id"`
	Name   string `json:"name"`
	Digest string `json:"digest"`
	// Memory says that a machine was restored, and not started afresh on the files.
	Memory bool `json:"memory,omitempty"`
}
