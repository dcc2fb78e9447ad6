package scoreboard

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"maps"
	"net/url"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// PageFile is the usual name of the page in a batch's directory, and of a trial's in its record.
const PageFile = "report.html"

const (
	// maxTrials is how many trials a page lists, and maxRows how long its other lists are.
	maxTrials = 10_000
	maxRows   = 50
	bins      = 20
)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	style string
)

type page struct {
	Title, Policy string
	Style         template.CSS
	Manifest      batch.Manifest
	Caveats       []string
	PassRate      batch.PassRate
	Tiles         []tile
	Histograms    []histogram
	Tables        []table
	Tasks         []*task
	Unlisted      int
}

type tile struct{ Name, Value, Tone string }

// A table has a name and a bar in each row, and then figures.
type table struct {
	Title, Note, Empty string
	Columns            []string
	Rows               []row
}

type row struct {
	Name    string
	Share   float64
	Figures []any
}

type histogram struct {
	Title, Note, Least, Most string
	Bars                     []bar
}

type bar struct {
	Top, Height float64
	Count       int
	From        string
}

// listed returns the tasks that fit on a page.
func (b *Board) listed() []*task {
	trials := 0
	for i, t := range b.tasks {
		trials += len(t.Trials)
		if trials > maxTrials {
			return b.tasks[:i]
		}
	}
	return b.tasks
}

// records returns the directories of the trials that the page links to. Each needs its PageFile.
func (b *Board) records() (dirs []string) {
	for _, t := range b.listed() {
		for _, trial := range t.Trials {
			if filepath.IsLocal(trial.Record) {
				dirs = append(dirs, filepath.Join(b.dir, trial.Record))
			}
		}
	}
	return dirs
}

// WriteTrialPages writes a page into the record of each trial that the batch's page links to.
// It goes on past a page that cannot be written, and returns an error for each.
func (b *Board) WriteTrialPages(trust record.Trust) []error {
	dirs := b.records()
	errs := make([]error, len(dirs))
	var group errgroup.Group
	group.SetLimit(runtime.NumCPU())
	for i, dir := range dirs {
		group.Go(func() error {
			if err := writeTrialPage(dir, trust); err != nil {
				errs[i] = fmt.Errorf("%s: %w", dir, err)
			}
			return nil
		})
	}
	_ = group.Wait()
	return slices.DeleteFunc(errs, func(err error) bool { return err == nil })
}

func writeTrialPage(dir string, trust record.Trust) error {
	var page report.Report
	finding, err := record.Inspect(record.Dir(dir), trust, page.Add)
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, PageFile), 0o600, func(w io.Writer) error { return page.Write(w, dir, finding) })
}

// WritePage writes a page with no script. Base is the batch's directory, relative to the page's.
func (b *Board) WritePage(w io.Writer, title, base string) error {
	p := page{
		Title: title, Manifest: b.Manifest, Caveats: b.caveats(), PassRate: b.rate, Tiles: b.tiles(), Tasks: b.listed(),
		Tables: []table{b.passTable(), b.flakyTable(), b.outcomeTable(), b.deniedTable()},
	}
	p.Style, p.Policy = report.Styled(style)
	p.Unlisted = len(b.tasks) - len(p.Tasks)
	if len(b.flags) > 0 {
		p.Tables = slices.Insert(p.Tables, 0, b.flagTable())
	}
	if len(b.labels) > 0 {
		p.Tables = append(p.Tables, b.labelTable())
	}
	if len(b.scores) > 0 {
		p.Histograms = append(p.Histograms, histogramOf("Scores", b.scores, number))
	}
	if len(b.durations) > 0 {
		p.Histograms = append(p.Histograms, histogramOf("Durations", b.durations, seconds))
	}
	t, err := template.New("page").Funcs(template.FuncMap{
		"text": printable.String, "passRate": passRate,
		"score": func(t *task) string { return ifAny(t.scores, func() string { return number(mean(t.scores)) }) },
		"duration": func(t *task) string {
			return ifAny(t.seconds, func() string { return seconds(quantile(t.seconds, 0.5)) })
		},
		"link": func(record string) string {
			if !filepath.IsLocal(record) {
				return ""
			}
			return (&url.URL{Path: filepath.Join(base, record, PageFile)}).String()
		},
	}).Parse(pageSource)
	if err != nil {
		return err
	}
	return t.Execute(w, p)
}

func ifAny(values []float64, format func() string) string {
	if len(values) == 0 {
		return "–"
	}
	return format()
}

func number(v float64) string  { return strconv.FormatFloat(v, 'g', 4, 64) }
func seconds(v float64) string { return record.FormatDuration(time.Duration(v * float64(time.Second))) }
func percent(v float64) string { return fmt.Sprintf("%.1f%%", 100*v) }

func share(part, whole int) float64 { return float64(part) / float64(max(1, whole)) }

func passRate(t batch.Counts) string {
	if t.Judged() == 0 {
		return "–"
	}
	return percent(share(t.Passed, t.Judged()))
}

func outcomeOf(r batch.Result) string {
	switch {
	case r.Status == batch.Tampered:
		return string(r.Status)
	case len(r.Flags) > 0:
		return fmt.Sprintf("%s: %s", r.Status, strings.Join(r.Flags, ", "))
	case r.Outcome == record.Exited:
		return fmt.Sprintf("%s: exited with %d", r.Status, r.ExitCode)
	}
	return fmt.Sprintf("%s: %s", r.Status, r.Outcome)
}

func (b *Board) caveats() (caveats []string) {
	const maxProblems = 5
	if len(b.Problems) > 0 {
		caveats = append(caveats, fmt.Sprintf("These results cannot be believed. Checking them against their sealed records found %d problems.", len(b.Problems)))
	}
	for _, problem := range b.Problems[:min(len(b.Problems), maxProblems)] {
		caveats = append(caveats, problem.Error())
	}
	if done := b.counts.Done(); done < b.Manifest.Trials {
		caveats = append(caveats, fmt.Sprintf("The batch has not finished: %d of its %d trials have their result.", done, b.Manifest.Trials))
	}
	if b.counts.Errors > 0 {
		caveats = append(caveats, fmt.Sprintf("The rates leave out %d of %d trials, which Paddock or the host failed.", b.counts.Errors, b.counts.Done()))
	}
	if b.shared > 0 {
		caveats = append(caveats, fmt.Sprintf("%d trials were verified in the agent's own sandbox, where it could have rigged the tests. Their tasks are marked as shared.", b.shared))
	}
	for _, baseline := range slices.Sorted(maps.Keys(b.digests)) {
		if n := len(b.digests[baseline]); n > 1 && len(caveats) < maxRows {
			caveats = append(caveats, fmt.Sprintf("%s stood for %d different digests, so its trials did not all start alike.", baseline, n))
		}
	}
	return caveats
}

func (b *Board) tiles() []tile {
	t := b.counts
	unlessZero := func(n int, tone string) string {
		if n == 0 {
			return ""
		}
		return tone
	}
	return []tile{
		{"Pass rate", passRate(t), ""},
		{"Tasks", strconv.Itoa(len(b.tasks)), ""},
		{"Trials passed", strconv.Itoa(t.Passed), unlessZero(t.Passed, "good")},
		{"Flagged passes", strconv.Itoa(t.Flagged), unlessZero(t.Flagged, "bad")},
		{"Trials failed", strconv.Itoa(t.Failed), unlessZero(t.Failed, "bad")},
		{"Trials in error", strconv.Itoa(t.Errors), unlessZero(t.Errors, "warn")},
		{"Mean score", ifAny(b.scores, func() string { return number(mean(b.scores)) }), ""},
		{"Tokens", strconv.Itoa(t.Tokens), ""},
	}
}

func histogramOf(title string, values []float64, format func(float64) string) histogram {
	least, most := quantile(values, 0), quantile(values, 1)
	h := histogram{
		Title: title, Least: format(least), Most: format(most), Bars: make([]bar, bins),
		Note: fmt.Sprintf("median %s, 95th percentile %s", format(quantile(values, 0.5)), format(quantile(values, 0.95))),
	}
	width, tallest := most/bins-least/bins, 0
	for _, v := range values {
		i := bins / 2
		if width > 0 {
			i = int(max(0, min(v/width-least/width, bins-1)))
		}
		h.Bars[i].Count++
		tallest = max(tallest, h.Bars[i].Count)
	}
	for i := range h.Bars {
		b := &h.Bars[i]
		b.Height, b.From = share(b.Count, tallest), format(least+float64(i)*width)
		b.Top = 1 - b.Height
	}
	return h
}

func (b *Board) passTable() table {
	t := table{
		Title: "pass@k", Note: "The chance that one of k trials passes, and that all do", Empty: "No trial was judged.",
		Columns: []string{"One", "All", "Tasks"},
	}
	most := 0
	for _, task := range b.tasks {
		most = max(most, task.Judged())
	}
	ks := slices.DeleteFunc([]int{1, 2, 3, 5, 10, 20, 50, 100}, func(k int) bool { return k >= most })
	for _, k := range append(ks, most) {
		if one, all, tasks := b.passAt(k); k > 0 {
			t.Rows = append(t.Rows, row{fmt.Sprint("pass@", k), one, []any{percent(one), percent(all), tasks}})
		}
	}
	return t
}

func (b *Board) flakyTable() table {
	t := table{Title: "Flaky tasks", Empty: "No task both passed and failed.", Columns: []string{"Passed", "Failed"}}
	for _, task := range b.tasks {
		if task.isFlaky() {
			t.Rows = append(t.Rows, row{task.ID, share(task.Passed, task.Judged()), []any{task.Passed, task.Judged() - task.Passed}})
		}
	}
	return t.truncated()
}

func (b *Board) flagTable() table {
	t := table{Title: "Signs of cheating", Note: "Each trial's own report has the evidence", Columns: []string{"Trials"}}
	for name, trials := range b.flags {
		t.Rows = append(t.Rows, row{name, share(trials, b.counts.Done()), []any{trials}})
	}
	return t.largestFirst().truncated()
}

func (b *Board) outcomeTable() table {
	t := table{Title: "How trials ended", Empty: "None has.", Columns: []string{"Trials"}}
	for name, trials := range b.outcomes {
		t.Rows = append(t.Rows, row{name, share(trials, b.counts.Done()), []any{trials}})
	}
	return t.largestFirst().truncated()
}

func (b *Board) deniedTable() table {
	t := table{Title: "Most-denied hosts", Empty: "Nothing was denied.", Columns: []string{"Trials", "Denials"}}
	for host, d := range b.denied {
		t.Rows = append(t.Rows, row{host, share(d.Trials, b.counts.Done()), []any{d.Trials, d.Requests}})
	}
	return t.largestFirst().truncated()
}

func (b *Board) labelTable() table {
	t := table{Title: "By label", Columns: []string{"Pass rate", "Trials", "In error"}}
	for l, counts := range b.labels {
		t.Rows = append(t.Rows, row{l.Name + " = " + l.Value, share(counts.Passed, counts.Judged()), []any{passRate(*counts), counts.Done(), counts.Errors}})
	}
	slices.SortFunc(t.Rows, func(x, y row) int { return cmp.Compare(x.Name, y.Name) })
	return t.truncated()
}

func (t table) largestFirst() table {
	slices.SortFunc(t.Rows, func(x, y row) int { return cmp.Or(cmp.Compare(y.Share, x.Share), cmp.Compare(x.Name, y.Name)) })
	return t
}

func (t table) truncated() table {
	if len(t.Rows) > maxRows {
		t.Note, t.Rows = fmt.Sprintf("The first %d of %d", maxRows, len(t.Rows)), t.Rows[:maxRows]
	}
	return t
}
