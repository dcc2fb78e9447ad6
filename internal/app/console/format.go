package console

import (
	"fmt"
	"html/template"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/text/language"
	"golang.org/x/text/message"

	"github.com/paddock-sandbox/paddock/internal/app/report"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

const pageSize = 50

// functions are those of the templates. Whatever a workload or an author wrote goes through text or lines.
func functions() template.FuncMap {
	english := message.NewPrinter(language.English)
	return template.FuncMap{
		"text":     func(v any) string { return report.Text(fmt.Sprint(v)) },
		"lines":    func(v any) string { return printable.Lines(fmt.Sprintf("%s", v)) },
		"count":    func(n int) string { return english.Sprint(n) },
		"bytes":    record.FormatBytes[uint64],
		"counted":  isCounted,
		"duration": record.FormatDuration,
		"since":    func(t time.Time) string { return roughly(time.Since(t)) },
		"until":    func(t time.Time) string { return roughly(time.Until(t)) },
		"indent":   indent,
		"join":     strings.Join,
		"link":     link,
		"tokens":   tokens,
		"tone":     tone,
	}
}

// link returns the address of a view, given the names and values of its parameters.
func link(view string, params ...string) string {
	values := url.Values{}
	for pair := range slices.Chunk(params, 2) {
		values.Set(pair[0], pair[1])
	}
	return "#" + view + "?" + values.Encode()
}

// A place is the view that is being shown, with its parameters.
type place struct {
	view string
	url.Values
}

func (r *request) place() place { return place{strings.TrimPrefix(r.URL.Path, "/views/"), r.Form} }

// With returns a link to the first page of the same view, with one parameter changed.
func (p place) With(name, value string) string {
	values := maps.Clone(p.Values)
	for _, passing := range []string{"from", "event", "refresh"} {
		values.Del(passing)
	}
	if name == "tab" { // a filter belongs to its list
		values.Del("q")
	}
	values.Set(name, value)
	return "#" + p.view + "?" + values.Encode()
}

// A pager says which part of a list is shown, and links to the others.
type pager struct {
	First, Last, Total int
	Back, Next         string
}

func paginate[T any](p place, items []T) ([]T, pager) {
	from, _ := strconv.Atoi(p.Get("from")) // or else the first page
	from = max(0, min(from, len(items)-1))
	end := min(from+pageSize, len(items))
	shown := pager{First: from + 1, Last: end, Total: len(items)}
	if from > 0 {
		shown.Back = p.With("from", strconv.Itoa(max(0, from-pageSize)))
	}
	if end < len(items) {
		shown.Next = p.With("from", strconv.Itoa(end))
	}
	return items[from:end], shown
}

// filter returns a new slice of the items whose text has every word of the parameter "q".
func filter[T any](p place, items []T, text func(T) string) []T {
	words := strings.Fields(strings.ToLower(p.Get("q")))
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool {
		if len(words) == 0 {
			return false
		}
		have := strings.ToLower(text(item))
		return slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(have, word) })
	})
}

func roughly(d time.Duration) string {
	switch {
	case d < time.Minute:
		return "<1m"
	case d < 2*time.Hour:
		return fmt.Sprintf("%dm", d/time.Minute)
	case d < 48*time.Hour:
		return fmt.Sprintf("%dh", d/time.Hour)
	}
	return fmt.Sprintf("%dd", d/(24*time.Hour))
}

func indent(depth int) string {
	const maxDepth = 24
	if depth == 0 {
		return ""
	}
	return strings.Repeat("  ", min(depth, maxDepth)-1) + "└ "
}

func tokens(models []summary.ModelTotal) (n int) {
	for _, m := range models {
		n += m.InputTokens + m.OutputTokens
	}
	return n
}

// tone returns the colour of the status of a sandbox or a trial.
func tone(status any) string {
	switch fmt.Sprint(status) {
	case "running", "passed":
		return "good"
	case "quarantined", "failed", "tampered":
		return "bad"
	case "paused", "unknown", "flagged", "error":
		return "warn"
	}
	return "note"
}
