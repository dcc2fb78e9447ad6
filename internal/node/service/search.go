package service

import (
	"bufio"
	"context"
	"encoding/json"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

// serves reports whether a namespace is in the scope, and is the one that a caller wants if it wants one.
func (s scope) serves(namespace, wanted string) bool {
	return s.covers(namespace) && (wanted == "" || namespace == wanted)
}

// search and listLive go by the last good policy, since operators choose with them what to contain.
func (s RecordServer) search(ctx context.Context, f records.Filter, w *bufio.Writer) (records.Searched, error) {
	served, err := s.scopeUnder(s.source.LastGood())
	if err != nil {
		return records.Searched{}, err
	}
	entries := s.Records.Select(func(e retention.Entry) bool { return served.serves(e.Namespace, f.Namespace) })
	encoder := json.NewEncoder(w)
	err = s.searcher.Search(ctx, f, s.searcher.OfEntries(entries), func(m records.Match) error { return encoder.Encode(m) })
	return records.Searched{Unreadable: s.Records.Stats().Unreadable}, err
}

func (s RecordServer) listLive(ctx context.Context, namespace string, w *bufio.Writer) (wire.None, error) {
	served, err := s.scopeUnder(s.source.LastGood())
	if err != nil {
		return wire.None{}, err
	}
	boxes := slices.DeleteFunc(s.sandboxes(), func(box *sandbox.Sandbox) bool { return !served.serves(box.Labels()[LabelNamespace], namespace) })
	encoder := json.NewEncoder(w)
	for _, live := range s.searcher.List(ctx, boxes) {
		if served.readOnly || !served.all && s.Permit(live.Labels, policy.Control) != nil {
			live.State = live.WithoutRequests()
		}
		if err := encoder.Encode(live); err != nil {
			return wire.None{}, err
		}
	}
	return wire.None{}, nil
}
