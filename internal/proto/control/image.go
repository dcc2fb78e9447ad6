package control

import (
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The operations on the built images and cached steps that a sandbox's namespace has on its
// node. Both are snapshots, whose names start with [plan.ImagePrefix] and [plan.StepPrefix].
const (
	// FindImage takes a name. The error is [wire.NotFound] if there is none of that name.
	FindImage wire.Op[string, Image] = "find-image"
	// LockImage answers once the caller has the node's lock on a name, which lasts as long as the stream.
	LockImage wire.Op[string, wire.None] = "lock-image"
	// SaveImage replaces whatever had the name, in one step.
	SaveImage wire.Op[SaveImageRequest, Image] = "save-image"
)

// A SaveImageRequest says what to save. With none of From, Changes and Memory, that is the
// image which the sandbox started from.
type SaveImageRequest struct {
	// Name may be empty for a step that is named by its content, and is saved only if it is missing.
	Name string `json:"name,omitempty"`
	// From names an image or a step to copy.
	From string `json:"from,omitempty"`
	// Changes adds what the sandbox has written since its step began.
	Changes bool `json:"changes,omitempty"`
	// Memory adds the memory and processes of a VM, and nothing under any other isolation.
	Memory bool `json:"memory,omitempty"`
	// Config replaces the image's, unless it is nil.
	Config *ImageConfig `json:"config,omitempty"`
}

// An Image describes a built image, or the result of one step.
type Image struct {
	// Name is that of its snapshot.
	Name string `json:"name"`
	// ID is a digest of its files, and of the reference of its base.
	ID string `json:"id"`
	// Base is the image that its first step started from, by which the policy judges it.
	Base      string      `json:"base"`
	Config    ImageConfig `json:"config"`
	HasMemory bool        `json:"has_memory,omitempty"`
	// Isolation is what it was built under. Its files run under any.
	Isolation plan.Isolation `json:"isolation"`
	// Size is set only in a listing.
	Size      plan.Size `json:"size,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}

// ImageConfig is how an image asks to be run, and to be built on.
type ImageConfig struct {
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkingDir string   `json:"working_dir,omitempty"`
	StopSignal string   `json:"stop_signal,omitempty"`
	Shell      []string `json:"shell,omitempty"`
	OnBuild    []string `json:"on_build,omitempty"`

	// The rest are what builds have added to those of a pulled image. No sandbox acts on them.
	Author      string            `json:"author,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
	Ports       []string          `json:"ports,omitempty"`
	Volumes     []string          `json:"volumes,omitempty"`
	Healthcheck *Healthcheck      `json:"healthcheck,omitempty"`
}

// A Healthcheck is a Dockerfile's HEALTHCHECK.
type Healthcheck struct {
	Test        []string      `json:"test,omitempty"`
	Interval    time.Duration `json:"interval_ns,omitempty"`
	Timeout     time.Duration `json:"timeout_ns,omitempty"`
	StartPeriod time.Duration `json:"start_period_ns,omitempty"`
	Retries     int           `json:"retries,omitempty"`
}
