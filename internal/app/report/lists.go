package report

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// maxText is how many characters of one value are shown. The log has the rest.
const maxText = 2000

// Text truncates a value, and escapes the characters that a browser would hide or obey,
// such as a change of direction.
func Text(s string) string {
	if len(s) > maxText {
		if short := fmt.Sprintf("%.*s", maxText, s); short != s {
			s = short + "…"
		}
	}
	return printable.String(s)
}

// A List is a table that the page's script fills.
type List struct {
	ID, Title, Empty string
	Columns          []Column
	Rows             []Row
}

// A Column has a Kind, which is a class of the style sheet.
type Column struct{ Name, Kind string }

const (
	number = "number"
	word   = "word"
	wide   = "wide"
)

// A Row is a line of a list. Its cells have been through [Text].
type Row struct {
	Cells []string `json:"c"`
	Alarm bool     `json:"a,omitempty"`
	Depth int      `json:"d,omitempty"` // of the wide cell, in a tree
}

func newRow(alarm bool, cells ...string) Row {
	for i, cell := range cells {
		cells[i] = Text(cell)
	}
	return Row{Cells: cells, Alarm: alarm}
}

// An orderedMap is a map that remembers the order of its keys. The zero value is empty.
type orderedMap[K comparable, V any] struct {
	keys   []K
	values map[K]*V
}

// at returns the value of a key, adding a zero one if there is none.
func (m *orderedMap[K, V]) at(key K) *V {
	if m.values == nil {
		m.values = map[K]*V{}
	}
	if m.values[key] == nil {
		m.keys, m.values[key] = append(m.keys, key), new(V)
	}
	return m.values[key]
}

func (m *orderedMap[K, V]) all() iter.Seq2[K, *V] {
	return func(yield func(K, *V) bool) {
		for _, key := range m.keys {
			if !yield(key, m.values[key]) {
				return
			}
		}
	}
}

func eventList(id, title, empty string, rows []Row) List {
	return List{id, title, empty, []Column{{"#", number}, {"Seconds", number}, {"Source", word}, {"Type", word}, {"Event", wide}}, rows}
}

type fileUse struct {
	operations  []string // distinct, and at most maxOperations
	lastProgram string
	changed     bool
}

const maxOperations = 8

func (r *Report) addFile(e record.Event) {
	if e.Type != record.TypeFile || e.Op == record.OpRead {
		return
	}
	note := func(path, operation string) {
		use := r.files.at(path)
		switch e.Result {
		case record.OK:
			use.changed = true
		case "": // it was logged before it was tried
			use.changed, operation = true, operation+" from outside"
		default:
			operation += " failed: " + e.Result
		}
		use.lastProgram = r.processes.name(e.PID)
		if len(use.operations) < maxOperations && !slices.Contains(use.operations, operation) {
			use.operations = append(use.operations, operation)
		}
	}
	switch e.Op {
	case record.OpRename:
		note(e.Path, "rename to "+e.Target)
		note(e.Target, "rename from "+e.Path)
	case record.OpLink, record.OpSymlink:
		note(e.Path, fmt.Sprintf("%s to %s", e.Op, e.Target))
	default:
		note(e.Path, strings.TrimSpace(fmt.Sprintf("%s %s", e.Op, e.Mode)))
	}
}

func (r *Report) filesChanged() (n int) {
	for _, use := range r.files.all() {
		if use.changed {
			n++
		}
	}
	return n
}

func (r *Report) fileList() List {
	l := List{"files", "Files changed", "The log has no change to a file.", []Column{{"Path", wide}, {"Changes", wide}, {"Last by", word}}, nil}
	for _, path := range slices.Sorted(slices.Values(r.files.keys)) {
		use := r.files.at(path)
		l.Rows = append(l.Rows, newRow(false, path, strings.Join(use.operations, ", "), use.lastProgram))
	}
	return l
}

type hostKey struct{ endpoint, verdict string }

type hostUse struct {
	times, requests int
	sent, received  int64
	reason          string // of the first connection that had one
}

func (r *Report) addHost(e record.Event, times int) {
	switch {
	case e.Host == "":
	case e.Type == record.TypeNet:
		use := r.hosts.at(hostKey{e.Endpoint(), e.Verdict})
		use.times += times
		use.reason = cmp.Or(use.reason, e.Reason)
	case e.Type == record.TypeHTTP:
		r.hosts.at(hostKey{e.Endpoint(), record.Allow}).requests += times
	case e.Type == record.TypeClose:
		use := r.hosts.at(hostKey{e.Endpoint(), record.Allow})
		use.sent, use.received = use.sent+e.Sent, use.received+e.Received
	}
}

func (r *Report) hostList() List {
	l := List{"hosts", "Hosts", "No connection was tried.", []Column{
		{"Host", word}, {"Verdict", word}, {"Times", number}, {"Requests seen", number}, {"Sent", number}, {"Received", number}, {"Why", wide},
	}, nil}
	for key, use := range r.hosts.all() {
		traffic := []string{fmt.Sprint(use.requests), record.FormatBytes(use.sent), record.FormatBytes(use.received)}
		if key.verdict == record.Deny {
			clear(traffic)
		}
		cells := slices.Concat([]string{key.endpoint, key.verdict, fmt.Sprint(use.times)}, traffic, []string{use.reason})
		l.Rows = append(l.Rows, newRow(key.verdict == record.Deny, cells...))
	}
	return l
}

func (r *Report) addPackage(e record.Event) {
	if e.Package.Name != "" {
		*r.packages.at(e.Package) = e.Host
	}
}

func (r *Report) packageList() List {
	l := List{"packages", "Packages", "No package was downloaded.", []Column{{"Ecosystem", word}, {"Name", wide}, {"Version", word}, {"From", word}}, nil}
	for _, p := range slices.SortedFunc(slices.Values(r.packages.keys), summary.Package.Compare) {
		l.Rows = append(l.Rows, newRow(false, p.Ecosystem, p.Name, p.Version, *r.packages.at(p)))
	}
	return l
}

type credentialKey struct{ name, host, model string }

type credentialUse struct {
	requests, failed, input, output, tools int
	estimated                              bool
}

func (r *Report) addCredential(e record.Event, times int) {
	if !e.UsesCredential() {
		return
	}
	m := e.ModelUse
	use := r.credentials.at(credentialKey{e.Credential, e.Host, m.Model})
	use.requests += times
	failed := e.Status == 0 || e.Status >= 400
	if e.Type == record.TypeLogin {
		failed = e.Result != record.OK && e.Reason != "" // a repeat has neither
	}
	if failed {
		use.failed += times
	}
	use.input, use.output, use.tools = use.input+m.InputTokens, use.output+m.OutputTokens, use.tools+m.ToolCalls
	use.estimated = use.estimated || m.Estimated
}

func (r *Report) credentialList() List {
	l := List{"credentials", "Credentials and models", "No credential was used.", []Column{
		{"Credential", word}, {"Host", word}, {"Model", wide}, {"Requests", number}, {"Failed", number},
		{"Tokens in", number}, {"Tokens out", number}, {"Tool calls", number},
	}, nil}
	for key, use := range r.credentials.all() {
		about := ""
		if use.estimated {
			about = "about "
		}
		l.Rows = append(l.Rows, newRow(false, key.name, key.host, key.model, fmt.Sprint(use.requests), fmt.Sprint(use.failed),
			fmt.Sprint(about, use.input), fmt.Sprint(about, use.output), fmt.Sprint(use.tools)))
	}
	return l
}
