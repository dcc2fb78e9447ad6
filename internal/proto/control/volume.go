package control

import "time"

// A Volume is a named volume of a node.
type Volume struct {
	Namespace string `json:"namespace"`
	// Name is the one in the node's store.
	Name string `json:"name"`
	// Owner is the API key that it belongs to, if any.
	Owner     string    `json:"owner,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}
