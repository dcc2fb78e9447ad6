package plan

// A Volume is a directory of the host that the sandbox starts with a copy of.
type Volume struct {
	HostPath string `json:"host_path"`
	// Within is the entry of the profile's host_paths that has HostPath. Whoever
	// opens HostPath must follow no link out of it.
	Within      string `json:"within"`
	Destination string `json:"destination"`
	// Writable has the copy's files written back when the task ends.
	Writable bool `json:"writable,omitempty"`
}
