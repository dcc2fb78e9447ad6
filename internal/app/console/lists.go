package console

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

type sandboxesPage struct {
	Place                                               place
	Rows                                                []client.Status
	Pager                                               pager
	Total, Running, Paused, Quarantined, Tokens, Denied int
	Memory                                              uint64
	Partial                                             bool
}

func sandboxesView(r *request) any {
	listed := r.listing(r.Context())
	all := listed.Sandboxes
	p := sandboxesPage{Place: r.place(), Total: len(all), Partial: listed.isPartial()}
	byStatus := map[control.Status]int{}
	for _, box := range all {
		byStatus[box.Status]++
		p.Tokens, p.Denied, p.Memory = p.Tokens+tokens(box.Models), p.Denied+box.Denied, p.Memory+box.Usage.Memory
	}
	p.Running, p.Paused, p.Quarantined = byStatus[control.Running], byStatus[control.Paused], byStatus[control.Quarantined]

	rows := filter(p.Place, all, func(box client.Status) string {
		words := []string{box.Name, box.Ref(), box.Namespace, box.NodeName, box.Image, string(box.Status)}
		for name, value := range box.Labels {
			words = append(words, name+"="+value)
		}
		return strings.Join(words, " ")
	})
	slices.Reverse(rows)
	by := r.FormValue("sort")
	slices.SortStableFunc(rows, func(a, b client.Status) int { return cmp.Compare(weight(&b, by), weight(&a, by)) })
	p.Rows, p.Pager = paginate(p.Place, rows)
	return p
}

// weight orders the sandboxes, heaviest first. By default that is those which wait for a person.
func weight(box *client.Status, by string) int64 {
	switch by {
	case "cpu":
		return int64(box.Usage.CPU)
	case "memory":
		return int64(box.Usage.Memory)
	case "tokens":
		return int64(tokens(box.Models))
	case "denied":
		return int64(box.Denied)
	case "age":
		return -box.CreatedAt.UnixNano()
	}
	return int64(min(1, box.Waiting))
}

type inboxPage struct {
	Rows    []client.Status
	Pager   pager
	Partial bool
}

func inboxView(r *request) any {
	var waiting []client.Status
	all := r.listing(r.Context())
	for _, box := range all.Sandboxes {
		if box.Waiting > 0 {
			waiting = append(waiting, box)
		}
	}
	p := inboxPage{Partial: all.isPartial()}
	p.Rows, p.Pager = paginate(r.place(), waiting)
	return p
}

type holdsPage struct {
	Rows    []client.Hold
	Pager   pager
	Problem error
}

func holdsView(r *request) any {
	holds, err := cached(r.Context(), r.viewer, "holds", func(ctx context.Context) ([]client.Hold, error) { return r.client.Holds(ctx, r.namespace) })
	p := holdsPage{Problem: err}
	p.Rows, p.Pager = paginate(r.place(), holds)
	return p
}

type searchPage struct {
	Place      place
	Asked      bool
	Problem    error
	Namespaces []string
	Rows       []client.Match
	Pager      pager
	Sums       []client.Sum
	// Groups counts the sums, of which only a page is shown.
	Groups int
}

func searchView(r *request) any {
	p := searchPage{Place: r.place(), Asked: len(r.Form) > 0}
	if p.Asked {
		p.Problem = p.search(r)
	}
	return p
}

func (p *searchPage) search(r *request) error {
	list := func(name string) []string { return strings.Fields(r.FormValue(name)) }
	text := client.QueryText{
		Hosts: list("host"), Credentials: list("credential"), Labels: list("label"),
		Verdict: r.FormValue("verdict"), Since: r.FormValue("since"), Until: r.FormValue("until"),
	}
	query, err := text.Parse(r.namespace, time.Now())
	if err != nil {
		return err
	}
	grouping, err := client.ParseGrouping(cmp.Or(r.FormValue("sum"), "namespace"))
	if err != nil {
		return err
	}
	found, err := cached(r.Context(), r.viewer, p.Place.With("sum", ""), func(ctx context.Context) (client.Findings, error) {
		return r.client.Search(ctx, query)
	})
	newestFirst := slices.Clone(found.Matches)
	slices.Reverse(newestFirst)
	p.Rows, p.Pager = paginate(p.Place, newestFirst)
	p.Namespaces, p.Sums = found.Namespaces, grouping.Sum(found.Matches)
	p.Groups = len(p.Sums)
	p.Sums = p.Sums[:min(p.Groups, pageSize)]
	return errors.Join(err, found.Gaps.Err())
}
