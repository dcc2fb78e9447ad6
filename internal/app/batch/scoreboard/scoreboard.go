// Package scoreboard sums up a batch's results: as a page, and as CSV.
package scoreboard

import (
	"cmp"
	"maps"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
)

// A Board is the results of a batch, by task.
type Board struct {
	batch.Checked
	dir    string
	counts batch.Counts
	rate   batch.PassRate
	// scored says that some trial has a score. Unscored has the tasks that pass without one.
	scored   bool
	unscored map[string]bool
	flags    map[string]int
	// shared counts the trials that were verified in the agent's own sandbox.
	shared int
	// tasks are sorted worst first.
	tasks             []*task
	scores, durations []float64
	outcomes          map[string]int
	denied            map[string]*denial
	labels            map[label]*batch.Counts
	digests           map[string]map[string]bool // by baseline
}

type label struct{ Name, Value string }

type denial struct{ Requests, Trials int }

type task struct {
	ID     string
	Shared bool
	batch.Counts
	Trials          []trial
	scores, seconds []float64
}

type trial struct {
	Number int
	Status batch.Status
	// Outcome says how it ended, and Record where its record is.
	Outcome, Record string
}

func (t *task) isFlaky() bool { return t.Passed > 0 && t.Passed < t.Judged() }

// New sums up the results of the batch in dir.
func New(dir string, checked batch.Checked) *Board {
	b := &Board{
		Checked: checked, dir: dir, outcomes: map[string]int{}, flags: map[string]int{}, denied: map[string]*denial{},
		labels: map[label]*batch.Counts{}, digests: map[string]map[string]bool{},
		unscored: map[string]bool{},
	}
	for _, r := range checked.Results {
		b.scored = b.scored || r.Score != nil
		if r.Status == batch.Passed && r.Score == nil {
			b.unscored[r.ID] = true
		}
	}
	byID := map[string]*task{}
	for _, r := range checked.Results {
		b.add(entry(byID, r.ID), r)
	}
	b.tasks = slices.SortedFunc(maps.Values(byID), func(x, y *task) int {
		return cmp.Or(cmp.Compare(y.Errors, x.Errors), cmp.Compare(x.Passed*y.Done(), y.Passed*x.Done()), cmp.Compare(x.ID, y.ID))
	})
	for _, t := range b.tasks {
		slices.SortFunc(t.Trials, func(x, y trial) int { return cmp.Compare(x.Number, y.Number) })
		b.rate.AddTask(t.Counts)
	}
	return b
}

// entry returns a map's value, adding a zero one if there is none.
func entry[K comparable, V any](m map[K]*V, key K) *V {
	if m[key] == nil {
		m[key] = new(V)
	}
	return m[key]
}

func (b *Board) add(t *task, r batch.Result) {
	b.counts.Add(r)
	t.Add(r)
	t.ID, t.Trials = r.ID, append(t.Trials, trial{r.Trial, r.Status, outcomeOf(r), r.Record})
	b.outcomes[outcomeOf(r)]++
	if r.Verification == batch.Shared && r.Status != batch.Errored {
		b.shared++
		t.Shared = true
	}
	if score, counts := b.scoreOf(r); counts {
		b.scores, t.scores = append(b.scores, score), append(t.scores, score)
	}
	for _, flag := range r.Flags {
		b.flags[flag]++
	}
	if !r.StartedAt.IsZero() {
		b.durations, t.seconds = append(b.durations, r.Duration.Seconds()), append(t.seconds, r.Duration.Seconds())
	}
	for host, requests := range r.Denied {
		d := entry(b.denied, host)
		d.Requests, d.Trials = d.Requests+requests, d.Trials+1
	}
	for name, value := range r.Labels {
		entry(b.labels, label{name, value}).Add(r)
	}
	if r.BaselineDigest != "" {
		if b.digests[r.Baseline] == nil {
			b.digests[r.Baseline] = map[string]bool{}
		}
		b.digests[r.Baseline][r.BaselineDigest] = true
	}
}

// scoreOf returns what a trial adds to the means. One that is flagged, or that failed with no
// score, counts as zero: leaving it out would reward that. But a task whose passes add nothing
// must not add its failures.
func (b *Board) scoreOf(r batch.Result) (score float64, counts bool) {
	if r.Score != nil && len(r.Flags) == 0 {
		return *r.Score, true
	}
	return 0, b.scored && !b.unscored[r.ID] && r.Status != batch.Errored
}

// passAt returns the chances that at least one of k trials of a task passes, and that
// all do, as means over the tasks that have k judged trials. Each is the share of all
// the ways to pick k of a task's trials, which makes it unbiased.
func (b *Board) passAt(k int) (one, all float64, tasks int) {
	for _, t := range b.tasks {
		n := t.Judged()
		if n < k {
			continue
		}
		nonePass, allPass := 1.0, 1.0
		for i := range k {
			nonePass *= float64(max(0, n-t.Passed-i)) / float64(n-i)
			allPass *= float64(max(0, t.Passed-i)) / float64(n-i)
		}
		one, all, tasks = one+1-nonePass, all+allPass, tasks+1
	}
	return one / float64(max(1, tasks)), all / float64(max(1, tasks)), tasks
}

func mean(values []float64) (m float64) {
	for _, v := range values {
		m += v / float64(len(values)) // a sum could overflow
	}
	return m
}

// quantile returns the value that has that share of the others below it. Values must not be empty.
func quantile(values []float64, share float64) float64 {
	slices.Sort(values)
	return values[int(share*float64(len(values)-1)+0.5)]
}
