// Package report turns a record into one HTML page that needs nothing else.
//
// All of a record is hostile text. What the template writes is escaped by
// html/template. The lists, which can be very long, go into the page as JSON, and
// its script shows a page of each at a time, only ever as text nodes. The content
// security policy admits that script and the style sheet, by hash, and nothing more.
//
// A workload also chooses how large its record is. So each list has a fixed room, and of a row
// that is left out only a digest stays in memory, with which the totals are counted.
package report

import (
	"cmp"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	style string
	//go:embed page.js
	script string
)

// A Report is built from a record's events, in order. The zero value has none.
type Report struct {
	began, ended time.Time
	marks        marks
	samples      samples
	events       selection[struct{}]
	alarms       selection[struct{}]
	untrusted    bool
	tokens       int

	processes   processes
	files       table[fileUse] // those that were changed are marked
	hosts       table[hostUse] // those that were denied are marked
	credentials table[credentialUse]
	packages    table[struct{}]
}

// Add takes the next event.
func (r *Report) Add(e record.Event) {
	if r.began.IsZero() {
		r.began = e.Time
	}
	if e.Time.After(r.ended) {
		r.ended = e.Time
	}
	age := max(0, e.Time.Sub(r.began)) // a clock can be set back
	if e.Usage != nil {
		r.samples.add(sample{age, *e.Usage})
		return
	}
	r.untrusted = r.untrusted || e.Untrusted

	r.addEvent(e, age)
	r.marks.add(laneOf(e), mark{age: age, event: r.events.added, count: 1})
	r.processes.note(e, age)
	r.addFile(e)
	r.addPackage(e)
	r.addHost(e.Unmerged())
	r.addCredential(e.Unmerged())
}

func seconds(d time.Duration) string { return fmt.Sprintf("%.3f", d.Seconds()) }

// A Field is a name and a value. Its tone, "good", "warn" or "bad", gives it a colour.
type Field struct{ Name, Value, Tone string }

// A View is what a page shows of a record. Its strings are the record's own, apart from those of its lists.
type View struct {
	Title, Command, Message string
	Outcome, Seal           Field
	Caveats                 []string
	Tiles, Setup            []Field
	// Charts are the timeline and the plots.
	Charts template.HTML
	Lists  []List
}

var templates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page").Funcs(template.FuncMap{"text": Text}).Parse(pageSource))
})

// View returns the parts of the page. Name is its title if the record has no result.
func (r *Report) View(name string, f record.Finding) (View, error) {
	lists := []List{r.attentionList(), r.hostList(), r.packageList(), r.credentialList(), r.processes.list(), r.fileList(), r.eventList()}
	var charts strings.Builder
	err := templates().ExecuteTemplate(&charts, "charts", map[string]any{"Timeline": r.timeline(), "Plots": r.plots(f.Result)})
	v := View{
		Title: name, Outcome: Field{Value: "not ended", Tone: "warn"}, Seal: sealOf(f), Caveats: r.caveats(f),
		Tiles: r.tiles(f), Charts: template.HTML(charts.String()), Lists: lists,
	}
	if f.Result != nil {
		v.describe(*f.Result)
		v.describeWork(*f.Result)
	}
	if slices.ContainsFunc(v.Lists, func(l List) bool { return l.Omission != "" }) {
		v.Caveats = append(v.Caveats, "The record is too large to list in full. Each list says what it leaves out. The totals and the timeline count every event.")
	}
	return v, err
}

// Write writes the page. Name is its title if the record has no result.
func (r *Report) Write(w io.Writer, name string, f record.Finding) error {
	view, err := r.View(name, f)
	if err != nil {
		return err
	}
	policy := fmt.Sprintf("default-src 'none'; style-src %s; script-src %s; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'", hashOf(style), hashOf(script))
	return templates().Execute(w, struct {
		View
		Policy string
		Style  template.CSS
		Script template.JS
	}{view, policy, template.CSS(style), template.JS(script)})
}

func hashOf(source string) string {
	sum := sha256.Sum256([]byte(source))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}

func (v *View) describe(r record.Result) {
	v.Title, v.Message = r.ID, r.Explanation()
	if task := r.Labels[record.LabelTask]; task != "" {
		v.Title = fmt.Sprintf("%s in %.8s", task, r.Labels[record.LabelAlloc])
	}
	v.Command = printable.Command(slices.Concat(r.Plan.Entrypoint, r.Plan.Command))
	v.Outcome = Field{Value: fmt.Sprintf("%s, status %d", r.Outcome, r.Status()), Tone: "bad"}
	if r.Outcome == record.Exited && r.Status() == 0 {
		v.Outcome.Tone = "good"
	}
	v.Setup = slices.DeleteFunc([]Field{
		{Name: "Created", Value: r.CreatedAt.UTC().Format(time.DateTime + " UTC")},
		{Name: "Image", Value: strings.TrimSpace(r.Plan.Image + " " + r.ImageDigest)},
		{Name: "Isolation", Value: cmp.Or(r.Machine, string(r.Plan.Isolation))},
		{Name: "Profile", Value: r.Plan.Profile},
		{Name: "Allowed", Value: strings.Trim(fmt.Sprint(r.Plan.Egress.Allow), "[]")},
		{Name: "Packages as of", Value: r.Plan.Egress.AsOfText()},
	}, func(f Field) bool { return f.Value == "" })
}

func sealOf(f record.Finding) Field {
	switch {
	case f.Condition == record.Tampered:
		return Field{Value: "tampered with", Tone: "bad"}
	case f.Condition == record.Unsealed:
		return Field{Value: "unsealed", Tone: "warn"}
	case f.Condition == record.Unverified:
		return Field{Name: f.Key.String(), Value: "unverified", Tone: "bad"}
	case f.Result.SealedLate:
		return Field{Name: f.Key.String(), Value: "sealed late", Tone: "warn"}
	}
	return Field{Name: f.Key.String(), Value: "seal holds", Tone: "good"}
}

// caveats are the reasons why the page may be incomplete or wrong.
func (r *Report) caveats(f record.Finding) []string {
	const maxLines = 4 // a flaw can quote a name that has any number
	caveats := strings.SplitN(f.String(), "\n", maxLines)
	switch f.Condition {
	case record.Intact:
		caveats = caveats[1:]
	case record.Tampered:
		caveats = append(caveats, "Nothing below can be relied on. Events after a break in the chain are left out.")
	}
	if f.Result != nil && f.Result.Plan.Audit.Level == plan.AuditOff {
		caveats = append(caveats, "The system-call audit was off, so the programs that ran and the files that changed are not known.")
	}
	if r.untrusted {
		caveats = append(caveats, "The workload was privileged, and could forge or withhold the events whose source is the guest.")
	}
	return caveats
}

func (r *Report) tiles(f record.Finding) []Field {
	used, ran := r.lastUsage(f.Result), r.ended.Sub(r.began)
	denied := r.hosts.keys.marked
	tiles := []Field{
		{Name: "Ran for", Value: record.FormatDuration(ran)},
		{Name: "CPU time", Value: record.FormatDuration(used.CPU)},
		{Name: "Peak memory", Value: record.FormatBytes(used.PeakMemory)},
		{Name: "Programs", Value: fmt.Sprint(r.processes.started)},
		{Name: "Files changed", Value: fmt.Sprint(r.files.keys.marked)},
		{Name: "Hosts allowed", Value: fmt.Sprint(r.hosts.added - denied)},
		{Name: "Model tokens", Value: fmt.Sprint(r.tokens)},
		{Name: "Hosts denied", Value: fmt.Sprint(denied)},
	}
	if denied > 0 {
		tiles[len(tiles)-1].Tone = "bad"
	}
	return tiles
}

// inResult is the end of an omission that the result makes up for.
const inResult = "read the record's " + record.ResultFile + "."

// describeWork adds the task's patch, artifacts and verdict, after the denials.
func (v *View) describeWork(r record.Result) {
	var lists []List
	if w := r.Workspace; w != nil {
		counts := cmp.Or(w.Error, fmt.Sprintf("%d changed, %d flagged", w.Changed, w.Flagged))
		v.Setup = append(v.Setup, Field{Name: "Workspace", Value: strings.TrimSpace(w.Dir+" "+w.Commit) + ": " + counts})
		changes := List{
			ID: "patch", Title: "Patch", Empty: cmp.Or(w.Error, "Nothing in the workspace changed."),
			Columns: []Column{{"Change", word}, {"File", wide}, {"May run as", word}},
		}
		var rows selection[struct{}]
		for _, c := range w.Files {
			rows.set(rows.add(groupsOf(c.Flag)), newRow(c.Flag != "", c.Status, c.Path, c.Flag), patchRoom)
		}
		lists = append(lists, rows.fill(changes, patchRoom, inResult))
	}
	if r.Plan.Artifacts != nil {
		artifacts := List{ID: "artifacts", Title: "Artifacts", Empty: "No file matched.", Columns: []Column{{"File", wide}, {"Size", number}, {"SHA-256", word}}}
		var rows selection[struct{}]
		for _, f := range r.Artifacts {
			rows.set(rows.add(groups{}), newRow(false, f.Path, record.FormatBytes(uint64(f.Size)), f.SHA256), artifactRoom)
		}
		lists = append(lists, rows.fill(artifacts, artifactRoom, inResult))
	}
	if r.Verifier != nil {
		v.Setup = append(v.Setup, Field{Name: "Verifier", Value: r.Verifier.String()})
		if len(r.Verifier.Undone) > 0 {
			v.Setup = append(v.Setup, Field{Name: "Judged without", Value: strings.Join(r.Verifier.Undone, ", ")})
		}
		lists = slices.Insert(lists, 0, flagList(r.Verifier.Flags))
		if !r.Verifier.Clean() {
			v.Outcome.Tone = "bad"
		}
	}
	v.Lists = slices.Insert(v.Lists, 1, lists...)
}

// flagList has a row for each piece of evidence against a verdict.
func flagList(flags []summary.Flag) List {
	l := List{ID: "flags", Title: "Flags on the verdict", Empty: "Nothing was flagged.", Columns: []Column{{"Flag", word}, {"Why", wide}, {"Evidence", wide}}}
	var rows selection[struct{}]
	for _, flag := range flags {
		evidence := flag.Evidence()
		if len(evidence) == 0 {
			evidence = []string{""}
		}
		for _, line := range evidence {
			rows.set(rows.add(groupsOf(string(flag.Kind), flag.Detail)), newRow(true, string(flag.Kind), flag.Detail, line), flagRoom)
		}
	}
	return rows.fill(l, flagRoom, inResult)
}

// Styled returns the page's style sheet with more rules, for another page that should look
// like it, and a content security policy that admits that sheet and nothing else.
func Styled(more string) (sheet template.CSS, policy string) {
	return template.CSS(style + more), "default-src 'none'; style-src " + hashOf(style+more) + "; base-uri 'none'; form-action 'none'"
}
