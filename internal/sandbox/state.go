package sandbox

import (
	"cmp"
	"encoding/json"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

// stateVersion is the format of a sandbox's directory, and of what its control socket speaks.
const stateVersion = 1

// State is what is stored of a sandbox before its supervisor starts. It never changes.
type State struct {
	Version   int       `json:"version"`
	Host      Host      `json:"host"`
	CreatedAt time.Time `json:"created_at"`
	Config
	// Disks is in the stored format, but nothing sets or reads it.
	Disks json.RawMessage `json:"disks,omitempty"`
}

// storedState is a State as sandbox.json has it.
type storedState struct {
	stateFields
	Detach     bool `json:"detach,omitempty"`
	Unattended bool `json:"unattended,omitempty"`
}

// stateFields is State without its JSON methods.
type stateFields State

// MarshalJSON writes the lifetime as the flags "detach" and "unattended", which every
// release reads.
func (s State) MarshalJSON() ([]byte, error) {
	return json.Marshal(storedState{stateFields(s), s.Lifetime != Attached, s.Lifetime == Unattended})
}

// UnmarshalJSON also works out the role, for a file that does not state it.
func (s *State) UnmarshalJSON(data []byte) error {
	var stored storedState
	if err := json.Unmarshal(data, &stored); err != nil {
		return err
	}
	*s = State(stored.stateFields)
	switch {
	case stored.Unattended:
		s.Lifetime = Unattended
	case stored.Detach:
		s.Lifetime = Detached
	default:
		s.Lifetime = Attached
	}
	s.Role = cmp.Or(s.Role, s.impliedRole())
	return nil
}

func (s State) impliedRole() Role {
	switch {
	case s.Evidence != "":
		return Verifier
	case s.Labels[labelSetupFor] != "":
		return Setup
	case strings.HasPrefix(s.ID, "doctor-"):
		return Probe
	}
	return Task
}

// Cgroup names the sandbox's cgroup.
func (s State) Cgroup() (cgroup.Group, error) { return cgroup.At("paddock/" + s.ID) }

// NewResult returns as much of the sandbox's result as is known from the start.
func (s State) NewResult() record.Result {
	return record.Result{
		Version: record.Version, ID: s.ID, Labels: s.Labels,
		Plan: s.Plan, ImageDigest: s.Image.Digest, CreatedAt: s.CreatedAt, Snapshot: s.From,
	}
}
