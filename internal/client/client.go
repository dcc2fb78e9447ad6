// Package client starts, finds and drives long-lived sandboxes, and reads their records,
// alike on a Nomad cluster and, with package local, on this machine.
//
// It stores nothing. The supervisors and Nomad hold all the state, so any number of
// programs may share sandboxes. Test its errors with errors.Is and the codes of package wire.
package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The errors that a client and its backends make themselves.
var (
	ErrNotFound = wire.NotFound.Errorf("there is no such sandbox")
	ErrExists   = wire.Exists.Errorf("that name is taken")
	// ErrEnded is one of several errors with its code, so test for [wire.Ended].
	ErrEnded = wire.Ended.Errorf("the sandbox has ended")
)

// A Spec describes a sandbox to start.
type Spec struct {
	// Name is unique among the namespace's live sandboxes. Start makes one up if it is empty.
	Name string
	// Node is the ID of the Nomad node to run on, if it is not empty. If that has no room, a sandbox
	// that is disposable, or from a shared snapshot or image, runs on another, unless OnlyNode is set.
	Node     string
	OnlyNode bool
	// Disposable says that the starter cannot follow the sandbox to another node, so that a drain stops it.
	Disposable bool
	// NodePool is the pool that has Node, for a client whose placement names none.
	NodePool string
	// Labels never change, and are listed without asking the supervisor. For labels that
	// do change, see [Sandbox.Amend].
	Labels map[string]string
	// Batch is the budget of the sandbox's batch.
	Batch plan.BatchClaim
	// Request's Job is replaced by the name. On Nomad the operator's fields are ignored.
	policy.Request
}

// Info is what is known of a sandbox without asking its supervisor. It never changes.
type Info struct {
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
	// StartedByClient is true if [Client.Start] started it, and false for `paddock run` or somebody's job.
	StartedByClient bool `json:"managed"`

	isWorker bool
	// evidence names the kept disk that stands for a sandbox which ended in quarantine.
	evidence string
}

// Ref is what Find takes for this sandbox and no other.
func (i Info) Ref() string { return strings.TrimSuffix(i.ID+"/"+i.Task, "/") }

// A Backend is a place where sandboxes run. [Client] and [Sandbox] use it to start, find,
// reach and remove them, and ask a sandbox's supervisor for everything else.
type Backend interface {
	// Start gets a spec whose name and namespace are set.
	Start(ctx context.Context, spec Spec) (Info, error)
	List(ctx context.Context, namespace string) ([]Info, error)
	// Named returns the zero Info if there is no such sandbox.
	Named(ctx context.Context, namespace, name string) (box Info, live bool, err error)
	// Dial returns a new connection to the supervisor, which outlives ctx.
	Dial(ctx context.Context, box Info) (*wire.Client, error)
	Stop(ctx context.Context, box Info, req control.StopRequest) error
	// Purge deletes the job or the records of an ended sandbox that a client started.
	Purge(ctx context.Context, box Info) error
	Record(ctx context.Context, box Info) (*Record, error)
}

// A SnapshotStore is a backend whose snapshots can be reached without a sandbox.
type SnapshotStore interface {
	Snapshots(namespace string) ([]control.SnapshotSummary, error)
	RemoveSnapshot(ctx context.Context, namespace, name string) error
}

// A Client reaches the sandboxes of one backend. It is safe for concurrent use.
type Client struct {
	backend Backend
	conns   connections
}

// New returns a client of a backend, which the caller closes.
func New(backend Backend) *Client {
	return &Client{backend: backend, conns: connections{dials: semaphore.NewWeighted(maxDials), byRef: map[string]*connection{}}}
}

// Separate returns a client of the same backend with connections of its own, which the caller closes.
func (c *Client) Separate() *Client { return New(c.backend) }

// Close ends the client's connections, and leaves its sandboxes running.
func (c *Client) Close() {
	c.conns.closeAll()
	if closer, ok := c.backend.(interface{ Close() }); ok {
		closer.Close()
	}
}

// SnapshotStore returns this machine's snapshots, or nil on Nomad, where each node has its
// own: see [Sandbox.Snapshots].
func (c *Client) SnapshotStore() SnapshotStore {
	store, _ := c.backend.(SnapshotStore)
	return store
}

// Sandbox returns a handle on a sandbox, without checking that it exists.
func (c *Client) Sandbox(info Info) *Sandbox { return &Sandbox{info, c} }

var nameSyntax = lazy.Regexp(`^[a-zA-Z0-9][\w.-]{0,62}$`)

// NameLength is that of the names that NewName returns.
const NameLength = 20

// NewName returns a name that nobody can guess, of lower-case letters and digits.
func NewName() string { return strings.ToLower(rand.Text()[:NameLength]) }

// Start returns once the sandbox runs. With no command of its own it just stays up,
// until it is stopped or reaches a limit. It outlives the caller. After an error
// nothing is left of it but perhaps a record.
func (c *Client) Start(ctx context.Context, spec Spec) (*Sandbox, error) {
	if spec.Name == "" {
		spec.Name = NewName()
	}
	if !nameSyntax.MatchString(spec.Name) {
		return nil, wire.Invalid.Errorf("%.100q cannot name a sandbox: use up to 63 letters, digits, dots, hyphens and underscores", spec.Name)
	}
	spec.Namespace = cmp.Or(spec.Namespace, "default")
	spec.Job = spec.Name
	spec.Spec = spec.Spec.WithDefaultIdleCommand()
	if spec.Node == "" && plan.IsBuilt(spec.Spec.Image) {
		spec.Node = c.NodeWithImage(ctx, spec.Namespace, spec.Spec.Image)
	}
	info, err := c.backend.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	return c.Sandbox(info), nil
}

// List returns the sandboxes that have not ended, oldest first, in a namespace or, if that
// is empty, in all. If some cannot be read, it returns the others with the error.
func (c *Client) List(ctx context.Context, namespace string) ([]*Sandbox, error) {
	infos, err := c.backend.List(ctx, namespace)
	return c.oldestFirst(infos), err
}

func (c *Client) oldestFirst(infos []Info) (boxes []*Sandbox) {
	for _, info := range infos {
		boxes = append(boxes, c.Sandbox(info))
	}
	slices.SortStableFunc(boxes, func(a, b *Sandbox) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return boxes
}

// Named returns the latest sandbox that a client started under a name, and whether it
// is still there. One that has ended is good for Record and Remove.
func (c *Client) Named(ctx context.Context, namespace, name string) (box *Sandbox, live bool, err error) {
	if !nameSyntax.MatchString(name) {
		return nil, false, notFound(name)
	}
	info, live, err := c.backend.Named(ctx, cmp.Or(namespace, "default"), name)
	if err != nil {
		return nil, false, err
	}
	if !info.StartedByClient {
		return nil, false, notFound(name)
	}
	return c.Sandbox(info), live, nil
}

// Find returns the one sandbox, of those that List would, that has ref for its name
// or else for the start of its ID. Ref may end in /TASK.
func (c *Client) Find(ctx context.Context, namespace, ref string) (*Sandbox, error) {
	var (
		infos []Info
		err   error
	)
	if cluster, ok := c.backend.(*cluster); ok {
		infos, err = cluster.candidates(ctx, namespace, ref)
	} else {
		infos, err = c.backend.List(ctx, namespace)
	}
	found := match(c.oldestFirst(infos), ref)
	switch {
	case len(found) == 1:
		return found[0], nil
	case len(found) > 1:
		return nil, fmt.Errorf("%s could be any of %d sandboxes, such as %s and %s; name one of them", ref, len(found), found[0].Ref(), found[1].Ref())
	case err != nil:
		return nil, err
	}
	return nil, notFound(ref)
}

func notFound(ref string) error { return fmt.Errorf("%.100s: %w", ref, ErrNotFound) }

// abbreviates reports whether ref is the start of an ID. That takes four characters, or the name
// of a sandbox that has ended, such as "db", would often stand for another.
func abbreviates(ref, id string) bool {
	return len(ref) >= 4 && strings.HasPrefix(id, strings.ToLower(ref))
}

func match(boxes []*Sandbox, ref string) []*Sandbox {
	var byName, byID []*Sandbox
	for _, box := range boxes {
		name := strings.TrimSuffix(ref, "/"+box.Task) // a dispatched job's ID has a slash too
		if box.Name == name || box.Name == ref {
			byName = append(byName, box)
		} else if abbreviates(name, box.ID) {
			byID = append(byID, box)
		}
	}
	if byName != nil {
		return byName
	}
	return byID
}
