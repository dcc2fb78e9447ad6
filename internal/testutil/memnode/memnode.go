// Package memnode is a backend of package client whose sandboxes exist only in memory, for
// testing the client's callers without root. It decides with a real policy, and its
// supervisors speak the real protocol over pipes.
package memnode

import (
	"context"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
)

// Image is the only image that a node's policy permits.
const Image = "registry.test/permitted:1"

// Timeout is every sandbox's limits.timeout.
const Timeout = time.Hour

const rules = `
profile "tests" {
  namespaces = ["*"]
  images     = ["registry.test/permitted*"]
  defaults { timeout = "1h" }
  max { timeout = "1h" }
}`

// A Node runs sandboxes. Set its hooks while nothing else is running, as after [synctest.Wait].
type Node struct {
	// BeforeStart may delay a start, or fail it.
	BeforeStart func(client.Spec) error
	// Exec stands in for every command.
	Exec func(context.Context, interact.Command, process.IO) (process.Exit, error)

	beforeCall atomic.Pointer[func(op string) error]

	t      *testing.T
	policy *policy.Policy

	mu        sync.Mutex // also guards the sandboxes' fields
	sandboxes []*Sandbox
	snapshots []control.SnapshotSummary
}

// Test runs test with a new node, and with the fake clock of package synctest.
func Test(t *testing.T, test func(*testing.T, *Node)) {
	t.Helper()
	p, err := policy.Parse("policy.hcl", []byte(rules))
	if err != nil {
		t.Fatal(err)
	}
	// yamux keeps timers in a sync.Pool, and a timer cannot cross into or out of a bubble.
	// Two collections empty every pool.
	emptyPools := func() { runtime.GC(); runtime.GC() }
	emptyPools()
	defer emptyPools()
	synctest.Test(t, func(t *testing.T) {
		test(t, &Node{
			BeforeStart: func(client.Spec) error { return nil },
			t:           t, policy: p,
		})
	})
}

// Client returns a new client of the node, which is closed when the test ends.
func (n *Node) Client() *client.Client {
	c := client.New(n)
	n.t.Cleanup(c.Close)
	return c
}

// Running returns the names of the sandboxes that have not ended, oldest first.
func (n *Node) Running() (names []string) {
	boxes, _ := n.List(context.Background(), "")
	for _, box := range boxes {
		names = append(names, box.Name)
	}
	return names
}

// Sandbox returns the sandbox with a name, or nil if there is not even a record of one.
func (n *Node) Sandbox(name string) *Sandbox {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.sandboxes {
		if s.Name == name {
			return s
		}
	}
	return nil
}

// Start implements [client.Backend].
func (n *Node) Start(_ context.Context, spec client.Spec) (client.Info, error) {
	if err := n.BeforeStart(spec); err != nil {
		return client.Info{}, err
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if name := spec.Spec.Snapshot; name != "" {
		if n.findSnapshot(spec.Namespace, name) < 0 {
			return client.Info{}, wire.NotFound.Errorf("there is no snapshot %s", name)
		}
		spec.Spec.Snapshot, spec.Spec.Image = "", Image
	}
	p, err := n.policy.Decide(spec.Request)
	if err != nil {
		return client.Info{}, err
	}
	s := newSandbox(n, spec, p)
	n.sandboxes = append(n.sandboxes, s)
	return s.Info, nil
}

// List implements [client.Backend].
func (n *Node) List(_ context.Context, namespace string) (boxes []client.Info, _ error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.sandboxes {
		if s.ctx.Err() == nil && (namespace == "" || s.Namespace == namespace) {
			boxes = append(boxes, s.Info)
		}
	}
	return boxes, nil
}

// Named implements [client.Backend].
func (n *Node) Named(_ context.Context, namespace, name string) (client.Info, bool, error) {
	s := n.Sandbox(name)
	if s == nil || s.Namespace != namespace {
		return client.Info{}, false, nil
	}
	return s.Info, s.ctx.Err() == nil, nil
}

// Dial implements [client.Backend].
func (n *Node) Dial(_ context.Context, box client.Info) (*wire.Client, error) {
	s := n.Sandbox(box.Name)
	if s == nil || s.ctx.Err() != nil {
		return nil, client.ErrEnded
	}
	near, far := net.Pipe()
	go s.mux.Serve(s.ctx, far)
	return wire.NewClient(near), nil
}

// Stop implements [client.Backend].
func (n *Node) Stop(_ context.Context, box client.Info, _ control.StopRequest) error {
	if s := n.Sandbox(box.Name); s != nil {
		s.End(record.Killed, "stopped")
	}
	return nil
}

// Purge implements [client.Backend].
func (n *Node) Purge(_ context.Context, box client.Info) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sandboxes = slices.DeleteFunc(n.sandboxes, func(s *Sandbox) bool { return s.ID == box.ID })
	return nil
}

// Record implements [client.Backend].
func (n *Node) Record(_ context.Context, box client.Info) (*client.Record, error) {
	s := n.Sandbox(box.Name)
	if s == nil {
		return nil, client.ErrNotFound
	}
	return &client.Record{Files: recordFiles{s}, Name: s.ID}, nil
}

// Snapshots implements [client.SnapshotStore].
func (n *Node) Snapshots(namespace string) ([]control.SnapshotSummary, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(n.snapshots), func(s control.SnapshotSummary) bool { return s.Namespace != namespace }), nil
}

// RemoveSnapshot implements [client.SnapshotStore].
func (n *Node) RemoveSnapshot(_ context.Context, namespace, name string) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.removeSnapshot(namespace, name)
}

func (n *Node) removeSnapshot(namespace, name string) error {
	i := n.findSnapshot(namespace, name)
	if i < 0 {
		return wire.NotFound.Errorf("there is no snapshot %s", name)
	}
	n.snapshots = slices.Delete(n.snapshots, i, i+1)
	return nil
}

func (n *Node) findSnapshot(namespace, name string) int {
	return slices.IndexFunc(n.snapshots, func(s control.SnapshotSummary) bool { return s.Namespace == namespace && s.Name == name })
}

// BeforeCall lets hook fail supervisors' operations from now on. It gets their wire names.
func (n *Node) BeforeCall(hook func(op string) error) { n.beforeCall.Store(&hook) }

func (n *Node) runHook(op string) error {
	if hook := n.beforeCall.Load(); hook != nil {
		return (*hook)(op)
	}
	return nil
}
