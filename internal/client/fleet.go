// Package client starts, finds and reaches long-lived sandboxes, alike on this machine
// and on a Nomad cluster. It stores nothing: the supervisors and Nomad hold all there
// is to know, so any number of programs may share a fleet, and come and go.
package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
)

// The errors that callers can act on. A refusal by this machine's policy is [policy.Problems].
var (
	ErrNotFound = errors.New("there is no such sandbox")
	ErrExists   = errors.New("that name is taken")
	ErrNoRoom   = wire.NoRoom.Errorf("there is no room for the sandbox")
	ErrEnded    = sandbox.ErrEnded
)

// A Spec describes a sandbox to start.
type Spec struct {
	// Name is unique among the namespace's live sandboxes. Start makes one up if it is empty.
	Name string
	// Node is the ID of the only Nomad node to run on, if it is not empty.
	Node string
	// NodePool is the pool that has Node, for a fleet whose placement names none.
	NodePool string
	// Labels never change, and are listed without asking the supervisor. For labels that
	// do change, see [control.Amend].
	Labels map[string]string
	// Request's Job is ignored: that is the name. On Nomad so are the operator's fields.
	policy.Request
}

// A Sandbox identifies one that is starting or running, or that was.
type Sandbox struct {
	// ID is the sandbox's own on this machine, and its allocation's on Nomad.
	ID string `json:"id"`
	// Name is that of its spec, or else its job's ID, or else its ID.
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	Image     string `json:"image"`
	// Task, Node, which is an ID, NodeName and NodePool, which is the job's, are set on Nomad.
	Task      string            `json:"task,omitempty"`
	Node      string            `json:"node,omitempty"`
	NodeName  string            `json:"node_name,omitempty"`
	NodePool  string            `json:"node_pool,omitempty"`
	Labels    map[string]string `json:"labels,omitempty"`
	CreatedAt time.Time         `json:"created_at"`
	// Managed is whether a fleet started it, and not `paddock run` or somebody's job.
	Managed bool `json:"managed"`
}

// A backend is a place where sandboxes run. An empty namespace means all.
type backend interface {
	start(ctx context.Context, spec Spec) (Sandbox, error)
	list(ctx context.Context, namespace string) ([]Sandbox, error)
	// named finds a managed sandbox, even one that has ended, without listing them all.
	named(ctx context.Context, namespace, name string) (box Sandbox, live bool, err error)
	dial(ctx context.Context, box Sandbox) (*wire.Client, error)
	stop(ctx context.Context, box Sandbox, grace time.Duration) error
	forget(ctx context.Context, box Sandbox) error
	record(ctx context.Context, box Sandbox) (record.Files, error)
}

// A Fleet is the sandboxes of this machine or of a cluster. It is safe for concurrent use.
type Fleet struct {
	backend backend
	dials   chan struct{} // holds a token for each in progress

	mu    sync.Mutex
	links map[linkKey]*link
}

func newFleet(b backend) *Fleet {
	return &Fleet{backend: b, dials: make(chan struct{}, maxDials), links: map[linkKey]*link{}}
}

// Placement returns the nodes on which the fleet starts sandboxes.
func (f *Fleet) Placement() Placement {
	if c, ok := f.backend.(*cluster); ok {
		return c.placement
	}
	return Placement{}
}

var nameSyntax = regexp.MustCompile(`^[a-zA-Z0-9][\w.-]*$`)

func isName(name string) bool { return len(name) < 64 && nameSyntax.MatchString(name) }

// NameLength is that of the names that NewName returns.
const NameLength = 20

// NewName returns a name that nobody can guess, of lower-case letters and digits.
func NewName() string { return strings.ToLower(rand.Text()[:NameLength]) }

// Start returns once the sandbox runs. With no command of its own it just stays up,
// until it is stopped or reaches a limit. It outlives the caller. After an error
// nothing is left of it but perhaps a record.
func (f *Fleet) Start(ctx context.Context, spec Spec) (Sandbox, error) {
	spec.Name = cmp.Or(spec.Name, NewName())
	if !isName(spec.Name) {
		return Sandbox{}, fmt.Errorf("%.100q cannot name a sandbox: use up to 63 letters, digits, dots, hyphens and underscores", spec.Name)
	}
	spec.Namespace, spec.Job, spec.Spec = cmp.Or(spec.Namespace, "default"), spec.Name, spec.Spec.OrIdle()
	return f.backend.start(ctx, spec)
}

// List returns the sandboxes that have not ended, oldest first, in a namespace or,
// if that is empty, in all.
func (f *Fleet) List(ctx context.Context, namespace string) ([]Sandbox, error) {
	boxes, err := f.backend.list(ctx, namespace)
	slices.SortStableFunc(boxes, func(a, b Sandbox) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return boxes, err
}

// Named returns the latest sandbox that a fleet started under a name, and whether it
// is still there. One that has ended is good for Record and Remove.
func (f *Fleet) Named(ctx context.Context, namespace, name string) (box Sandbox, live bool, err error) {
	if isName(name) {
		box, live, err = f.backend.named(ctx, cmp.Or(namespace, "default"), name)
	}
	if err == nil && !box.Managed {
		return Sandbox{}, false, fmt.Errorf("%.100s: %w", name, ErrNotFound)
	}
	return box, live, err
}

// Find returns the one sandbox, of those that List would, that has ref for its name
// or else for the start of its ID. Ref may end in /TASK.
func (f *Fleet) Find(ctx context.Context, namespace, ref string) (Sandbox, error) {
	boxes, err := f.List(ctx, namespace)
	found := match(boxes, ref)
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		return Sandbox{}, fmt.Errorf("%s could be any of %d sandboxes, such as %s and %s; name one of them", ref, len(found), found[0].ref(), found[1].ref())
	case err != nil:
		return Sandbox{}, err
	}
	return Sandbox{}, fmt.Errorf("%.100s: %w", ref, ErrNotFound)
}

func match(boxes []Sandbox, ref string) []Sandbox {
	var byName, byID []Sandbox
	for _, box := range boxes {
		name := strings.TrimSuffix(ref, "/"+box.Task) // a dispatched job's ID has a slash too
		if box.Name == name || box.Name == ref {
			byName = append(byName, box)
		} else if name != "" && strings.HasPrefix(box.ID, strings.ToLower(name)) {
			byID = append(byID, box)
		}
	}
	if byName != nil {
		return byName
	}
	return byID
}

// ref is what Find takes for this sandbox and no other.
func (s Sandbox) ref() string { return strings.TrimSuffix(s.ID+"/"+s.Task, "/") }

// Stop asks the sandbox's command to end, kills it after the grace period, and returns
// when its record is sealed. It can be repeated. A task that is not managed is then
// subject to its job's restart policy.
func (f *Fleet) Stop(ctx context.Context, box Sandbox, grace time.Duration) error {
	return f.backend.stop(ctx, box, grace)
}

func stopSignal(grace time.Duration) syscall.Signal {
	if grace == 0 {
		return syscall.SIGKILL
	}
	return 0 // the image's own
}

// Remove kills the sandbox. If that is managed, it also drops its job or its records.
func (f *Fleet) Remove(ctx context.Context, box Sandbox) error {
	if err := f.Stop(ctx, box, 0); err != nil || !box.Managed {
		return err
	}
	return f.backend.forget(ctx, box)
}

// Record returns the sandbox's record, which has a result once it has ended. Ctx
// governs all that is done with it.
func (f *Fleet) Record(ctx context.Context, box Sandbox) (record.Files, error) {
	return f.backend.record(ctx, box)
}
