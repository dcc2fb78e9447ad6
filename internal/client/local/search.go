package local

import (
	"context"
	"fmt"
	"os"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

var _ client.Searcher = backend{}

func (b backend) Search(ctx context.Context, q client.Query) (found client.Findings, err error) {
	if _, err := os.ReadDir(b.host.Dir()); err != nil { // which must not read as "nothing found"
		return found, fmt.Errorf("read the state directory: %w", err)
	}
	if q.Namespace != "" {
		found.Namespaces = []string{q.Namespace}
	}
	sources, err := b.searcher.OfHost()
	if err != nil {
		found.Gaps = client.Gaps{{Reason: err.Error()}}
	}
	err = b.searcher.Search(ctx, q, sources, func(m records.Match) error {
		found.Matches = append(found.Matches, client.Match{Match: m})
		return nil
	})
	return found, err
}

var _ client.Overseer = backend{}

func (b backend) Overview(ctx context.Context, namespace string) (view client.Overview, err error) {
	infos, err := b.List(ctx, namespace)
	var boxes []*sandbox.Sandbox
	byID := map[string]client.Info{}
	for _, info := range infos {
		if box, err := b.host.Open(info.ID); err == nil { // or else it has just ended
			boxes, byID[info.ID] = append(boxes, box), info
		}
	}
	for _, live := range b.searcher.List(ctx, boxes) {
		view.Sandboxes = append(view.Sandboxes, client.StatusOf(byID[live.ID], live))
	}
	return view, err
}
