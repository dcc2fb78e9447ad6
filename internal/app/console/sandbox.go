package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A sandboxPage shows a sandbox, or only its record once it has ended.
type sandboxPage struct {
	Place place
	Tab   string
	// Box is nil for a record.
	Box    *client.Status
	Report report.View
	// Problem is why the tab has nothing to show.
	Problem error
	List    report.List
	Pager   pager
	Diff    diff
}

func sandboxView(r *request) (any, error) {
	ref := r.FormValue("ref")
	box, err := r.find(r.Context(), ref)
	if errors.Is(err, wire.NotFound) {
		p, recordErr := recordPage(r, ref, func(ctx context.Context) (*client.Record, error) { return r.recordOf(ctx, ref) })
		if recordErr != nil {
			return nil, errors.Join(err, recordErr)
		}
		return p, nil
	} else if err != nil {
		return nil, err
	}
	p := sandboxPage{Place: r.place(), Tab: cmp.Or(r.FormValue("tab"), "events"), Box: &box}
	switch p.Tab {
	case "terminal", "preview":
	case "diff":
		if !r.Form.Has("refresh") { // a diff keeps a sandbox from being idle, so it is read only on demand
			p.Diff, p.Problem = r.liveDiff(r.Context(), box.Info)
		}
	default:
		p.Report, p.Problem = r.reportOf(r.Context(), ref, func(ctx context.Context) (*client.Record, error) { return r.recordOf(ctx, ref) })
		p.chooseList()
	}
	return p, nil
}

// recordOf returns the latest record of the sandbox that has a [client.Info.Ref].
func (v *viewer) recordOf(ctx context.Context, ref string) (*client.Record, error) {
	if v.onNomad {
		return v.client.FindRecord(ctx, ref)
	}
	if ref == "" || strings.ContainsAny(ref, "./") {
		return nil, wire.Invalid.Errorf("%.100q is no sandbox's ID", ref)
	}
	return v.client.Sandbox(client.Info{ID: ref}).Record(ctx)
}

// recordView shows a record that a search or a batch names.
func recordView(r *request) (any, error) {
	name, batchID := r.FormValue("name"), r.FormValue("batch")
	return recordPage(r, link("record", "batch", batchID, "name", name), func(ctx context.Context) (*client.Record, error) {
		if batchID != "" {
			return r.trialRecord(ctx, batchID, name)
		}
		return r.client.FindRecord(ctx, name)
	})
}

type opener func(context.Context) (*client.Record, error)

func recordPage(r *request, key string, open opener) (p sandboxPage, err error) {
	p = sandboxPage{Place: r.place(), Tab: cmp.Or(r.FormValue("tab"), "events")}
	if p.Tab == "terminal" || p.Tab == "preview" {
		p.Tab = "events"
	}
	p.Report, err = r.reportOf(r.Context(), key, open)
	if p.Tab != "diff" {
		p.chooseList()
	} else if err == nil && !r.Form.Has("refresh") {
		p.Diff, p.Problem = r.sealedDiff(r.Context(), open)
	}
	return p, err
}

// reportOf reads a record, which never involves its sandbox.
func (v *viewer) reportOf(ctx context.Context, key string, open opener) (report.View, error) {
	return cached(ctx, v, "report "+key, func(ctx context.Context) (report.View, error) {
		found, err := open(ctx)
		if err != nil {
			return report.View{}, err
		}
		trust, err := v.client.KnownKeys(ctx, v.keys...)
		if err != nil {
			return report.View{}, err
		}
		var built report.Report
		finding, err := found.Inspect(trust, built.Add)
		if err != nil {
			return report.View{}, fmt.Errorf("read the record: %w", err)
		}
		return built.View(found.Name, finding)
	})
}

// chooseList takes a page of the tab's list from the report.
func (p *sandboxPage) chooseList() {
	i := slices.IndexFunc(p.Report.Lists, func(l report.List) bool { return l.ID == p.Tab })
	if i < 0 {
		return
	}
	p.List = p.Report.Lists[i]
	rows := filter(p.Place, p.List.Rows, func(row report.Row) string { return strings.Join(row.Cells, " ") })
	if p.Tab == "events" || p.Tab == "attention" {
		slices.Reverse(rows)
	}
	if event, err := strconv.Atoi(p.Place.Get("event")); err == nil { // a bar of the timeline, whose first event ends the page
		p.Place.Set("from", strconv.Itoa(len(rows)-event-pageSize))
	}
	p.List.Rows, p.Pager = paginate(p.Place, rows)
}
