package sandbox

import (
	"cmp"
	"encoding/json"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

// manifestVersion is the format of a sandbox's directory, and of what its control socket speaks.
const manifestVersion = 1

// A Manifest is what is stored of a sandbox before its supervisor starts. It never changes.
type Manifest struct {
	Version   int       `json:"version"`
	Host      Host      `json:"host"`
	CreatedAt time.Time `json:"created_at"`
	Config
	// Spare is the name that the supervisor had before it was assigned, if it was a spare. Its cgroup keeps that name.
	Spare string `json:"spare,omitempty"`
	// Disks is in the stored format, but nothing sets or reads it.
	Disks json.RawMessage `json:"disks,omitempty"`
}

// storedManifest is a Manifest as sandbox.json has it.
type storedManifest struct {
	manifestFields
	Detach     bool `json:"detach,omitempty"`
	Unattended bool `json:"unattended,omitempty"`
}

// manifestFields is Manifest without its JSON methods.
type manifestFields Manifest

// MarshalJSON writes the lifetime as the flags "detach" and "unattended", which every
// release reads.
func (m Manifest) MarshalJSON() ([]byte, error) {
	return json.Marshal(storedManifest{manifestFields(m), m.Lifetime != Attached, m.Lifetime == Unattended})
}

// UnmarshalJSON also works out the role, for a file that does not state it.
func (m *Manifest) UnmarshalJSON(data []byte) error {
	var stored storedManifest
	if err := json.Unmarshal(data, &stored); err != nil {
		return err
	}
	*m = Manifest(stored.manifestFields)
	switch {
	case stored.Unattended:
		m.Lifetime = Unattended
	case stored.Detach:
		m.Lifetime = Detached
	default:
		m.Lifetime = Attached
	}
	m.Role = cmp.Or(m.Role, m.impliedRole())
	return nil
}

func (m Manifest) impliedRole() Role {
	switch {
	case m.Evidence != "":
		return Verifier
	case m.Labels[labelSetupFor] != "":
		return Setup
	case strings.HasPrefix(m.ID, "doctor-"):
		return Probe
	}
	return Task
}

// Cgroup names the sandbox's cgroup.
func (m Manifest) Cgroup() (cgroup.Group, error) { return Dir(cmp.Or(m.Spare, m.ID)).Cgroup() }

// NewResult returns as much of the sandbox's result as is known from the start.
func (m Manifest) NewResult() record.Result {
	var digests []string
	for _, mount := range m.Image.Mounts {
		digests = append(digests, mount.Digest)
	}
	return record.Result{
		Version: record.Version, ID: m.ID, Labels: m.Labels,
		Plan: m.Plan, ImageDigest: m.Image.Digest, MountDigests: digests, CreatedAt: m.CreatedAt, Snapshot: m.From,
	}
}
