package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A Query chooses sandboxes by what they are and by what their records say.
type Query = records.Filter

// A Match is a sandbox that a query chose.
type Match struct {
	records.Match
	// Node, which is an ID, and NodeName are set on Nomad.
	Node     string `json:"node,omitempty"`
	NodeName string `json:"node_name,omitempty"`
}

// A Gap is a part of the cluster or the machine that an answer does not cover.
type Gap struct {
	// Node, which is an ID, and NodeName are set on Nomad.
	Node     string `json:"node,omitempty"`
	NodeName string `json:"node_name,omitempty"`
	// Namespace is empty if the gap is not in just one.
	Namespace string `json:"namespace,omitempty"`
	Reason    string `json:"reason"`
}

func (g Gap) Error() string {
	switch {
	case g.Node == "":
		return g.Reason
	case g.Namespace == "":
		return fmt.Sprintf("node %s (%.8s) did not answer: %s", g.NodeName, g.Node, g.Reason)
	}
	return fmt.Sprintf("node %s (%.8s) did not answer for namespace %s: %s", g.NodeName, g.Node, g.Namespace, g.Reason)
}

// Gaps are all that an answer does not cover.
type Gaps []Gap

// Err returns an error that names each gap, or nil if there is none.
func (gs Gaps) Err() error {
	var errs []error
	for _, g := range gs {
		errs = append(errs, g)
	}
	return errors.Join(errs...)
}

// Findings are the answer to a query.
type Findings struct {
	// Matches has each sandbox once, oldest first.
	Matches []Match
	// Namespaces are those that were searched. It is nil if all were.
	Namespaces []string
	Gaps       Gaps
}

// A Searcher is a backend whose records can be searched.
type Searcher interface {
	Search(ctx context.Context, q Query) (Findings, error)
}

// Search returns the sandboxes, running or ended, that match a query. On Nomad each node
// searches its own records, and the error is [ErrNoRecordServer] if none can be asked. A node
// that does not answer is no error, but a gap in the findings.
func (c *Client) Search(ctx context.Context, q Query) (Findings, error) {
	searcher, ok := c.backend.(Searcher)
	if !ok {
		return Findings{}, wire.Unsupported.Errorf("no records are kept here")
	}
	found, err := searcher.Search(ctx, q)
	slices.SortFunc(found.Matches, func(a, b Match) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
	})
	// A node can answer for one namespace, and then for all.
	found.Matches = slices.CompactFunc(found.Matches, func(a, b Match) bool { return a.ID == b.ID && a.Record == b.Record })
	return found, err
}

// Select returns the running sandboxes that match a query, for a caller that will act on them.
// They include those that hold one of its credentials and have yet to use it, and those whose
// records cannot rule a match out. If a node does not answer, it returns the others with the error.
func (c *Client) Select(ctx context.Context, q Query) ([]*Sandbox, error) {
	q.Running, q.OrHolding = true, true
	found, err := c.Search(ctx, q)
	if err != nil {
		return nil, err
	}
	matched := map[string]bool{}
	for _, m := range found.Matches {
		if m.Node == "" {
			matched[m.ID] = true
		} else {
			matched[Info{ID: m.Alloc, Task: m.Task}.Ref()] = true
		}
	}
	boxes, err := c.List(ctx, q.Namespace)
	boxes = slices.DeleteFunc(boxes, func(box *Sandbox) bool { return !matched[box.Ref()] })
	return boxes, errors.Join(err, found.Gaps.Err())
}
