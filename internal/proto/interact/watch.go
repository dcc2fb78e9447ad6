package interact

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A WatchRequest watches a directory.
type WatchRequest struct {
	Path
	Recursive bool `json:"recursive,omitempty"`
	// Describe adds a FileInfo to the changes of files that still exist.
	Describe bool `json:"describe,omitempty"`
	// Keep has the watcher outlive its caller. If there is no room for a new watcher,
	// one that nobody has read for a minute is removed.
	Keep bool `json:"keep,omitempty"`
}

// An Action is what happened to a file.
type Action string

// The actions. A move is Renamed under its old name, and Created under its new one.
const (
	Created Action = "create"
	Written Action = "write"
	Removed Action = "remove"
	Renamed Action = "rename"
	Chmoded Action = "chmod"
)

// A Change is something that happened in a watched directory.
type Change struct {
	// Name is relative to the directory.
	Name   string    `json:"name"`
	Action Action    `json:"action"`
	Info   *FileInfo `json:"info,omitempty"`
}

// A Watcher reports changes until it is closed.
type Watcher struct{ s *stream }

// Next waits for changes. If it is not called often enough to keep up, it gives wire.Limit.
func (w Watcher) Next() (changes []Change, err error) {
	err = w.s.receive(&changes)
	return changes, err
}

// Close stops watching.
func (w Watcher) Close() error { return w.s.Close() }

// Watch returns once changes are being noticed.
func (c Client) Watch(ctx context.Context, req WatchRequest) (Watcher, error) {
	req.Keep = false
	_, s, err := open(ctx, c, Watch, req)
	return Watcher{s}, err
}

// KeepWatching returns the ID of a watcher that lasts until Unwatch.
func (c Client) KeepWatching(ctx context.Context, req WatchRequest) (id string, err error) {
	req.Keep = true
	return call(ctx, c, Watch, req)
}

// Changes returns, at once, what a kept watcher has seen since it was last asked.
func (c Client) Changes(ctx context.Context, id string) ([]Change, error) {
	return call(ctx, c, Changes, id)
}

// Unwatch removes a kept watcher.
func (c Client) Unwatch(ctx context.Context, id string) error {
	_, err := call[string, wire.None](ctx, c, Unwatch, id)
	return err
}
