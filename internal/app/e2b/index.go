package e2b

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

const (
	// maxQueries is how many supervisors forEach asks at once.
	maxQueries = 16
	// queryTimeout keeps one that does not answer from holding up the rest.
	queryTimeout = 10 * time.Second
)

// An index caches which key owns each sandbox, and holds keys to their quotas.
type index struct {
	mu       sync.Mutex
	byName   map[indexKey]*sandbox
	saved    map[string][]*savedSandbox // by namespace, as last listed
	reserved map[string]int             // places for sandboxes that are starting, by owner
}

type indexKey struct{ namespace, name string }

func (x *index) add(box *sandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.byName[indexKey{box.Namespace, box.Name}] = box
}

func (x *index) remove(box *sandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.byName, indexKey{box.Namespace, box.Name})
}

func (x *index) get(namespace, name string) *sandbox {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.byName[indexKey{namespace, name}]
}

func (x *index) filter(wanted func(*sandbox) bool) []*sandbox {
	x.mu.Lock()
	defer x.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(x.byName)), func(box *sandbox) bool { return !wanted(box) })
}

func (x *index) ownedBy(key *apikey.Key) []*sandbox {
	return x.filter(func(box *sandbox) bool { return box.belongsTo(key) })
}

// reserve holds n places in a key's quota, if it has them.
func (x *index) reserve(key *apikey.Key, n int) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	taken := x.reserved[key.Name]
	for _, box := range x.byName {
		if box.belongsTo(key) {
			taken++
		}
	}
	taken += len(x.endedLocked(key))
	if taken+n > key.MaxSandboxes {
		return false
	}
	x.reserved[key.Name] += n
	return true
}

// endReservation gives one reserved place to box, or frees it if box is nil.
func (x *index) endReservation(key *apikey.Key, box *sandbox) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.reserved[key.Name]--
	if box != nil {
		x.byName[indexKey{box.Namespace, box.Name}] = box
	}
}

// reserve holds n places in a key's quota. Before it refuses, it looks for sandboxes that have ended.
func (s *Server) reserve(ctx context.Context, key *apikey.Key, n int) error {
	if s.index.reserve(key, n) {
		return nil
	}
	if _, err := s.dropEnded(ctx, key.Namespace); err != nil {
		return err
	}
	s.loadSaved(ctx, key.Namespace, nodesOf(s.index.ended(key))...)
	if s.index.reserve(key, n) {
		return nil
	}
	// Harbor waits for a free place if it finds the words "maximum number of concurrent".
	return errorf(http.StatusTooManyRequests, "this key has reached its maximum number of concurrent sandboxes, which is %d, paused ones included: "+
		"kill one, or have the operator raise its max_sandboxes", key.MaxSandboxes)
}

// find returns a key's sandbox, unless that is known to have ended.
func (s *Server) find(ctx context.Context, key *apikey.Key, id string) (*sandbox, error) {
	if s.index.get(key.Namespace, id) == nil { // another server may have made it
		if err := s.load(ctx, key.Namespace, id); err != nil {
			return nil, err
		}
	}
	box := s.index.get(key.Namespace, id)
	if box == nil || !box.belongsTo(key) {
		return nil, errNotFound
	}
	return box, nil
}

// load adds a sandbox to the index, if it is running and has an owner.
func (s *Server) load(ctx context.Context, namespace, name string) error {
	handle, live, err := s.Client.Named(ctx, namespace, name)
	if err != nil || !live || handle.Labels[labelPool] == "" {
		return err
	}
	d, err := handle.Describe(ctx)
	if err != nil {
		return err
	}
	if box := fromLabels(handle, d.Labels); box != nil {
		s.index.add(box)
	}
	return nil
}

// dropEnded removes the sandboxes that have ended from the index. It returns those that
// some server started and that the index lacks.
func (s *Server) dropEnded(ctx context.Context, namespace string) (unknown []*client.Sandbox, err error) {
	indexed := s.index.filter(func(box *sandbox) bool { return box.Namespace == namespace })
	handles, err := s.Client.List(ctx, namespace)
	if err != nil && handles == nil {
		return nil, err
	}
	live := map[string]bool{}
	for _, handle := range handles {
		live[handle.ID] = true
		if handle.Labels[labelPool] != "" && s.index.get(namespace, handle.Name) == nil {
			unknown = append(unknown, handle)
		}
	}
	ended := slices.DeleteFunc(indexed, func(box *sandbox) bool { return live[box.ID] })
	if len(ended) > 0 {
		var nodes []string
		for _, box := range ended {
			nodes = append(nodes, box.Node)
		}
		s.loadSaved(ctx, namespace, nodes...) // first, so that a saved one never leaves its key's quota
	}
	for _, box := range ended {
		s.index.remove(box)
	}
	return unknown, nil
}

// reconcile brings the index up to date. A sandbox without an owner joins its pool if that
// has room, or else is left to expire.
func (s *Server) reconcile(ctx context.Context, namespace string) error {
	unknown, err := s.dropEnded(ctx, namespace)
	if err != nil {
		return err
	}
	unknown = slices.DeleteFunc(unknown, func(handle *client.Sandbox) bool {
		_, starting := s.starting.Load(handle.Name)
		return starting || s.pools[handle.Labels[labelPool]].has(handle)
	})
	forEach(ctx, unknown, func(ctx context.Context, _ int, handle *client.Sandbox) {
		scouted := s.scout.Sandbox(handle.Info)
		d, err := scouted.Describe(ctx)
		if err != nil || d.Status == control.Starting {
			return // until the next time
		}
		if box := fromLabels(handle, d.Labels); box != nil {
			s.index.add(box)
			scouted.Disconnect()
			return
		}
		if pooled := s.pools[handle.Labels[labelPool]].add(handle, d); pooled {
			scouted.Disconnect()
		} else if d.ExpiresAt.Equal(d.Deadline) {
			_, _ = renewWarm(ctx, scouted) // its server died before it could give it an expiry
		}
	})
	return nil
}

// forEach calls query for each item, several at once, and each with a timeout.
func forEach[T any](ctx context.Context, items []T, query func(ctx context.Context, i int, item T)) {
	var group errgroup.Group
	group.SetLimit(maxQueries)
	for i, item := range items {
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, queryTimeout)
			defer cancel()
			query(ctx, i, item)
			return nil
		})
	}
	_ = group.Wait()
}
