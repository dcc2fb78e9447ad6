package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// describeWork adds the task's patch, artifacts and verdict, after the denials.
func (p *page) describeWork(r record.Result) {
	var lists []list
	if w := r.Workspace; w != nil {
		summary := cmp.Or(w.Error, fmt.Sprintf("%d changed, %d flagged", w.Changed, w.Flagged))
		p.Setup = append(p.Setup, field{Name: "Workspace", Value: strings.TrimSpace(w.Dir+" "+w.Commit) + ": " + summary})
		changes := list{
			ID: "patch", Title: "Patch", Empty: cmp.Or(w.Error, "Nothing in the workspace changed."),
			Columns: []column{{"Change", word}, {"File", wide}, {"May run as", word}},
		}
		for _, c := range w.Files {
			changes.Rows = append(changes.Rows, newRow(c.Flag != "", c.Status, c.Path, c.Flag))
		}
		lists = append(lists, changes)
	}
	if r.Plan.Artifacts != nil {
		artifacts := list{ID: "artifacts", Title: "Artifacts", Empty: "No file matched.", Columns: []column{{"File", wide}, {"Size", number}, {"SHA-256", word}}}
		for _, f := range r.Artifacts {
			artifacts.Rows = append(artifacts.Rows, newRow(false, f.Path, record.FormatBytes(uint64(f.Size)), f.SHA256))
		}
		lists = append(lists, artifacts)
	}
	if r.Verifier != nil {
		p.Setup = append(p.Setup, field{Name: "Verifier", Value: r.Verifier.String()})
	}
	p.Lists = slices.Insert(p.Lists, 1, lists...)
}
