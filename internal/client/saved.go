package client

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A Saved is a sandbox that was paused to disk, and may have ended since.
type Saved struct {
	control.SavedSandbox
	// Node is the ID of its node, on Nomad.
	Node string
}

// A SavedStore is a backend whose paused sandboxes outlast their supervisors.
type SavedStore interface {
	Saved(ctx context.Context, namespace string) ([]Saved, error)
	RemoveSaved(ctx context.Context, saved Saved) error
}

// Saved returns a namespace's saved sandboxes. If some cannot be read, it returns the others
// with the error. On Nomad it asks the record servers, and finds none where there is none of those.
func (c *Client) Saved(ctx context.Context, namespace string) ([]Saved, error) {
	store, ok := c.backend.(SavedStore)
	if !ok {
		return nil, nil
	}
	return store.Saved(ctx, namespace)
}

// RecentSaved is like Saved, but a client that watches asks a node again only if an allocation
// has ended there, or if it is one of those in recheck. So the answer has every saved sandbox
// whose allocation has ended, but of other nodes it may have some that were removed since.
func (c *Client) RecentSaved(ctx context.Context, namespace string, recheck ...string) ([]Saved, error) {
	if cluster, ok := c.backend.(*cluster); ok {
		if w, readable := cluster.watcher.current(ctx, ""); w != nil {
			return w.recentSaved(ctx, cluster.serversAmong(w.allocations(readable)), namespace, recheck)
		}
	}
	return c.Saved(ctx, namespace)
}

// RemoveSaved deletes the snapshot of one of those that [Client.Saved] returned. It can be repeated.
func (c *Client) RemoveSaved(ctx context.Context, saved Saved) error {
	store, ok := c.backend.(SavedStore)
	if !ok {
		return nil
	}
	if err := store.RemoveSaved(ctx, saved); !errors.Is(err, wire.NotFound) {
		return err
	}
	return nil
}

var _ SavedStore = (*cluster)(nil)

func (c *cluster) Saved(ctx context.Context, namespace string) (all []Saved, err error) {
	byNode, err := listByNode[control.SavedSandbox](ctx, c, records.ListSaved, namespace)
	if errors.Is(err, ErrNoRecordServer) {
		return nil, nil
	}
	for node, found := range byNode {
		for _, saved := range found {
			all = append(all, Saved{saved, node})
		}
	}
	return all, err
}

type savedKey struct{ namespace, node string }

// A savedAnswer is what a node said of a namespace's saved sandboxes.
type savedAnswer struct {
	saved []control.SavedSandbox
	// The rest is as of just before it was asked.
	at      time.Time
	endings int
	servers int
}

func (w *watch) recentSaved(ctx context.Context, byNode map[string][]RecordServer, namespace string, recheck []string) (all []Saved, err error) {
	answers, stale := map[string]savedAnswer{}, map[string][]RecordServer{}
	w.mu.Lock()
	for node, servers := range byNode {
		last := w.saved[savedKey{namespace, node}]
		if last.endings != w.endings[node] || last.servers != len(servers) || slices.Contains(recheck, node) {
			last, stale[node] = savedAnswer{at: time.Now(), endings: w.endings[node], servers: len(servers)}, servers
		}
		answers[node] = last
	}
	w.mu.Unlock()

	found := map[string][]control.SavedSandbox{}
	survey := askNodes(ctx, stale, dialTimeout, listInto(ctx, found, records.ListSaved, namespace))

	w.mu.Lock()
	defer w.mu.Unlock()
	for node, answer := range answers {
		if stale[node] != nil {
			answer.saved = found[node]
			if key := (savedKey{namespace, node}); survey.nodes[node].hasFailed() {
				delete(w.saved, key)
			} else if answer.at.After(w.saved[key].at) {
				w.saved[key] = answer
			}
		}
		for _, saved := range answer.saved {
			all = append(all, Saved{saved, node})
		}
	}
	return all, survey.Unanswered
}

// forgetSaved has a saved sandbox's node asked again, even by a watch that is asking it now.
func (w *watch) forgetSaved(saved Saved) {
	if w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.endings[saved.Node]++
	}
}

func (c *cluster) RemoveSaved(ctx context.Context, saved Saved) error {
	defer c.watcher.running().forgetSaved(saved)
	return removeOnNode(ctx, c, saved.Node, records.RemoveSaved, records.SavedRef{Namespace: saved.Namespace, Snapshot: saved.Snapshot})
}

// listByNode asks every record server for a list of what a namespace has. If some do not
// answer, it returns the others' with the error.
func listByNode[T any](ctx context.Context, c *cluster, list wire.Download[string, wire.None], namespace string) (map[string][]T, error) {
	byNode := map[string][]T{}
	survey, err := c.askRecordServers(ctx, "", listInto(ctx, byNode, list, namespace))
	return byNode, errors.Join(err, survey.Unanswered)
}

// listInto returns a question that puts each answer in byNode, since two servers of a node may answer alike.
func listInto[T any](ctx context.Context, byNode map[string][]T, list wire.Download[string, wire.None], namespace string) func(RecordServer, *wire.Client) error {
	var mu sync.Mutex
	return func(server RecordServer, conn *wire.Client) error {
		var found []T
		_, err := list.Call(ctx, conn, namespace, func(r io.Reader) error { return json.NewDecoder(r).Decode(&found) })
		mu.Lock()
		defer mu.Unlock()
		if len(found) > 0 {
			byNode[server.Node] = found
		}
		return err
	}
}

// removeOnNode has a node's record servers remove something, if they have it.
func removeOnNode[T any](ctx context.Context, c *cluster, node string, remove wire.Op[T, wire.None], what T) error {
	survey, err := c.askRecordServers(ctx, node, func(_ RecordServer, conn *wire.Client) error {
		_, err := remove.Call(ctx, conn, what)
		if errors.Is(err, wire.NotFound) { // this server is another namespace's, or an earlier one has removed it
			return nil
		}
		return err
	})
	return errors.Join(err, survey.Unanswered)
}
