package service

import (
	"bufio"
	"context"
	"encoding/json"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

func (s RecordServer) listSaved(_ context.Context, namespace string, w *bufio.Writer) (wire.None, error) {
	return writeList(s, namespace, w, s.Host.ListSaved)
}

func (s RecordServer) listImages(_ context.Context, namespace string, w *bufio.Writer) (wire.None, error) {
	return writeList(s, namespace, w, s.Host.Snapshots().Images)
}

// writeList writes what a namespace has on the node as a JSON array, which is empty unless the server serves it.
func writeList[T any](s RecordServer, namespace string, w *bufio.Writer, list func(namespace string) ([]T, error)) (wire.None, error) {
	served, err := s.scope()
	var found []T
	if err == nil && served.covers(namespace) {
		found, err = list(namespace)
	}
	if err != nil {
		return wire.None{}, err
	}
	return wire.None{}, json.NewEncoder(w).Encode(found)
}

func (s RecordServer) removeSaved(ctx context.Context, req records.SavedRef) (wire.None, error) {
	served, err := s.scope()
	if err != nil {
		return wire.None{}, err
	}
	ref := snapshot.Ref{Namespace: req.Namespace, Name: req.Snapshot}
	if !served.covers(ref.Namespace) || !ref.IsPaused() {
		return wire.None{}, wire.NotFound.Errorf("the node has no saved sandbox %.200q", ref.Name)
	}
	return wire.None{}, s.Host.Snapshots().Remove(ctx, ref)
}
