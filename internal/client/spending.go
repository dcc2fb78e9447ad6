package client

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
)

// A Sum is what a group of sandboxes has spent.
type Sum struct {
	// Group is empty for the sandboxes that lack the label.
	Group           string `json:"group"`
	Sandboxes       int    `json:"sandboxes"`
	Requests        int    `json:"requests"`
	InputTokens     int    `json:"input_tokens"`
	OutputTokens    int    `json:"output_tokens"`
	EstimatedTokens int    `json:"estimated_tokens,omitempty"`
}

func (s *Sum) add(totals ...summary.ModelTotal) {
	s.Sandboxes++
	for _, t := range totals {
		s.Requests += t.Requests
		s.InputTokens += t.InputTokens
		s.OutputTokens += t.OutputTokens
		s.EstimatedTokens += t.EstimatedTokens
	}
}

// A Grouping says by what spending is summed. Make one with [ParseGrouping].
type Grouping struct{ by, label string }

// ParseGrouping reads "namespace", "job", "model" or "label:KEY".
func ParseGrouping(text string) (Grouping, error) {
	by, label, _ := strings.Cut(text, ":")
	if by == "label" && label != "" || slices.Contains([]string{"namespace", "job", "model"}, text) {
		return Grouping{by, label}, nil
	}
	return Grouping{}, wire.Invalid.Errorf("%.100q is not namespace, job, model or label:KEY", text)
}

// Sum adds up the spending of the matches that are proven, the group with most tokens first. The
// dispatches and periodic runs of a job count under that job.
func (g Grouping) Sum(matches []Match) []Sum {
	sums := map[string]Sum{}
	add := func(group string, totals ...summary.ModelTotal) {
		sum := sums[group]
		sum.Group = group
		sum.add(totals...)
		sums[group] = sum
	}
	for _, m := range matches {
		switch {
		case m.Unproven:
		case g.by == "namespace":
			add(m.Namespace, m.Models...)
		case g.by == "job":
			add(m.Namespace+"/"+policy.ParentJob(m.Job), m.Models...)
		case g.by == "label":
			add(record.Label(m.Labels, g.label), m.Models...)
		default:
			for _, total := range m.Models {
				add(total.Model, total)
			}
		}
	}
	return slices.SortedFunc(maps.Values(sums), func(a, b Sum) int {
		return cmp.Or(cmp.Compare(b.InputTokens+b.OutputTokens, a.InputTokens+a.OutputTokens), cmp.Compare(a.Group, b.Group))
	})
}
