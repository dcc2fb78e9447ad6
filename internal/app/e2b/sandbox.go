package e2b

import (
	"context"
	"encoding/json"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

// The labels of a server's sandboxes. Only the first is there from the start.
const (
	labelPool     = "serve.recipe" // the ID of the pool that started it, or noPool
	labelOwner    = "serve.key"
	labelTemplate = "serve.template"
	labelOptions  = ".serve.terms" // the dot keeps the caller's variables out of the record
)

// noPool is the labelPool of a sandbox that was started for a caller.
const noPool = "bespoke"

// unowned is the condition of an amendment to a sandbox that must belong to no key.
var unowned = map[string]string{labelOwner: ""}

// options are what a caller asked of a sandbox. They are stored in a label, for later
// releases to read: fields may be added, but never changed.
type options struct {
	// SandboxID is the ID by which the sandbox is found once only its snapshot is left.
	SandboxID    string            `json:"id,omitempty"`
	Template     string            `json:"template"`
	Restrictions restrictions      `json:"narrowing"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	Env          map[string]string `json:"env,omitempty"`
	AutoPause    bool              `json:"auto_pause,omitempty"`
	// DropMemory is for the pause that AutoPause makes.
	DropMemory bool `json:"drop_memory,omitempty"`
	// PublicPorts take requests with no token, which wake the sandbox only with AutoResume.
	PublicPorts bool `json:"public_ports,omitempty"`
	AutoResume  bool `json:"auto_resume,omitempty"`
	// Volumes are besides the template's, and VolumeNode has them.
	Volumes    []volumeMount `json:"volumes,omitempty"`
	VolumeNode string        `json:"volume_node,omitempty"`
	// Built is set if Template is one that the key has built. User and Dir are the defaults
	// of such a sandbox, and of any that descends from one.
	Built *builtRef `json:"built,omitempty"`
	User  string    `json:"user,omitempty"`
	Dir   string    `json:"dir,omitempty"`
	// AssignedAt is the sandbox's start as its owner sees it. A warm sandbox started earlier.
	AssignedAt     time.Time `json:"since"`
	IdempotencyKey string    `json:"repeat,omitempty"`
	RequestDigest  string    `json:"request,omitempty"`
}

func (o options) encode() string {
	encoded, _ := json.Marshal(o) // nothing in them can fail
	return string(encoded)
}

// expiry is what ends or pauses a sandbox with these options.
func (o options) expiry(timeout seconds) *control.Expiry {
	return &control.Expiry{After: timeout.duration(), Pause: o.AutoPause, DropMemory: o.DropMemory}
}

// A sandbox is one that belongs to a key. Its ID in E2B's API is its Name. It is replaced, and never changed.
type sandbox struct {
	*client.Sandbox
	owner string // the key's name
	options
	// lacksHeaders is nil unless the sandbox has moved from another node.
	lacksHeaders *atomic.Bool
}

func (s *sandbox) belongsTo(key *apikey.Key) bool {
	return s.owner == key.Name && s.Namespace == key.Namespace
}

// Describe takes the sandbox for ended if it has no owner. On one machine its handle also reaches
// the sandbox that is starting in its place, which is not the key's until it is assigned.
func (s *sandbox) Describe(ctx context.Context) (control.Description, error) {
	d, err := s.Sandbox.Describe(ctx)
	if err == nil && d.Labels[labelOwner] != s.owner {
		return control.Description{}, client.ErrEnded
	}
	return d, err
}

// wake resumes the sandbox if it is paused. The error is [wire.Ended] if it has ended, or is
// ending in its pause, neither of which a cached connection shows.
func (s *sandbox) wake(ctx context.Context) error {
	d, err := s.Describe(ctx)
	if err != nil || d.Status != control.Paused {
		return err
	}
	return s.Resume(ctx)
}

// fromLabels returns nil for a sandbox that belongs to no key.
func fromLabels(handle *client.Sandbox, labels map[string]string) *sandbox {
	box := &sandbox{Sandbox: handle, owner: labels[labelOwner]}
	if err := json.Unmarshal([]byte(labels[labelOptions]), &box.options); err != nil || box.owner == "" {
		return nil
	}
	if labels[control.LabelMovedFrom] != "" {
		box.lacksHeaders = new(atomic.Bool)
		box.lacksHeaders.Store(true)
	}
	return box
}
