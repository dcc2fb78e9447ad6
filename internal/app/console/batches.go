package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A progress is how far a batch has got. Only one whose directory the viewer has is counted.
type progress struct {
	ID, Dir   string
	CreatedAt time.Time
	batch.Counts
	PassRate string
	Problem  error

	results []batch.Result
}

// Name is that of the batch's directory, or else its ID.
func (p progress) Name() string { return filepath.Base(cmp.Or(p.Dir, p.ID)) }

// readBatch checks each result against its record, as `paddock report` does.
func (v *viewer) readBatch(ctx context.Context, dir string) (progress, error) {
	return cached(ctx, v, "batch "+dir, func(ctx context.Context) (progress, error) {
		trust, err := v.client.KnownKeys(ctx, v.keys...)
		if err != nil {
			return progress{}, err
		}
		checked, err := batch.Check(dir, trust)
		if err != nil {
			return progress{}, fmt.Errorf("read the batch in %s: %w", dir, err)
		}
		p := progress{ID: checked.Manifest.ID, Dir: dir, CreatedAt: checked.Manifest.CreatedAt, results: checked.Results, Problem: errors.Join(checked.Problems[:min(5, len(checked.Problems))]...)}
		p.Total = checked.Manifest.Trials
		byTask := map[string]batch.Counts{}
		for _, result := range p.results {
			task := byTask[result.ID]
			task.Add(result)
			byTask[result.ID] = task
			p.Add(result)
		}
		var rate batch.PassRate
		for _, task := range byTask {
			rate.AddTask(task)
		}
		p.PassRate = rate.String()
		return p, nil
	})
}

// batchDirs returns the directories that the viewer has of one batch or, if id is empty, of all.
// It keeps any that cannot be read, so that its problem is shown.
func (v *viewer) batchDirs(id string) []string {
	if v.batches == nil {
		return nil
	}
	return slices.DeleteFunc(v.batches(), func(dir string) bool {
		manifest, err := batch.ReadManifest(dir)
		return id != "" && err == nil && manifest.ID != id
	})
}

// progressByID returns the batches in some directories, and those with a trial that the viewer can see.
func (v *viewer) progressByID(ctx context.Context, dirs []string) (byID map[string]progress, problem error) {
	byID = map[string]progress{}
	for _, dir := range dirs {
		p, err := v.readBatch(ctx, dir)
		problem = errors.Join(problem, err)
		if err == nil {
			byID[p.ID] = p
		}
	}
	for _, box := range v.listing(ctx).Sandboxes {
		if id := box.Labels[trial.LabelBatch]; id != "" {
			p := byID[id]
			p.ID, p.Running = id, p.Running+1
			byID[id] = p
		}
	}
	return byID, problem
}

type batchesPage struct {
	Rows    []progress
	Pager   pager
	Problem error
}

func batchesView(r *request) any {
	byID, problem := r.progressByID(r.Context(), r.batchDirs(""))
	p := batchesPage{Problem: problem}
	p.Rows, p.Pager = paginate(r.place(), slices.SortedFunc(maps.Values(byID), func(a, b progress) int {
		return cmp.Or(cmp.Compare(min(1, b.Running), min(1, a.Running)), b.CreatedAt.Compare(a.CreatedAt), cmp.Compare(a.ID, b.ID))
	}))
	return p
}

type batchPage struct {
	Batch progress
	Place place
	Rows  []batch.Result
	Pager pager
}

func batchView(r *request) any {
	id := r.FormValue("id")
	byID, problem := r.progressByID(r.Context(), r.batchDirs(id))
	p := batchPage{Batch: byID[id], Place: r.place()}
	p.Batch.ID = id
	if p.Batch.Dir == "" {
		p.Batch.Problem = problem
	}
	rows := filter(p.Place, p.Batch.results, func(result batch.Result) string {
		return strings.Join(append([]string{result.ID, string(result.Status), result.Message}, result.Flags...), " ")
	})
	slices.Reverse(rows)
	p.Rows, p.Pager = paginate(p.Place, rows)
	return p
}

func (v *viewer) trialRecord(ctx context.Context, batchID, name string) (*client.Record, error) {
	byID, _ := v.progressByID(ctx, v.batchDirs(batchID)) // the batch's page shows the problem
	p := byID[batchID]
	if !filepath.IsLocal(name) || !slices.ContainsFunc(p.results, func(r batch.Result) bool { return r.Record == name }) {
		return nil, wire.NotFound.Errorf("the batch has no such trial")
	}
	return client.RecordIn(filepath.Join(p.Dir, name)), nil
}
