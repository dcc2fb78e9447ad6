package client

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"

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

func (c *cluster) RemoveSaved(ctx context.Context, saved Saved) error {
	return removeOnNode(ctx, c, saved.Node, records.RemoveSaved, records.SavedRef{Namespace: saved.Namespace, Snapshot: saved.Snapshot})
}

// listByNode asks every record server for a list of what a namespace has. If some do not
// answer, it returns the others' with the error.
func listByNode[T any](ctx context.Context, c *cluster, list wire.Download[string, wire.None], namespace string) (map[string][]T, error) {
	var mu sync.Mutex
	byNode := map[string][]T{} // since two servers of a node may answer alike
	survey, err := askRecordServers(ctx, c.api, "", func(server RecordServer, conn *wire.Client) error {
		var found []T
		_, err := list.Call(ctx, conn, namespace, func(r io.Reader) error { return json.NewDecoder(r).Decode(&found) })
		mu.Lock()
		defer mu.Unlock()
		if len(found) > 0 {
			byNode[server.Node] = found
		}
		return err
	})
	return byNode, errors.Join(err, survey.Unanswered)
}

// removeOnNode has a node's record servers remove something, if they have it.
func removeOnNode[T any](ctx context.Context, c *cluster, node string, remove wire.Op[T, wire.None], what T) error {
	survey, err := askRecordServers(ctx, c.api, node, func(_ RecordServer, conn *wire.Client) error {
		_, err := remove.Call(ctx, conn, what)
		if errors.Is(err, wire.NotFound) { // this server is another namespace's, or an earlier one has removed it
			return nil
		}
		return err
	})
	return errors.Join(err, survey.Unanswered)
}
