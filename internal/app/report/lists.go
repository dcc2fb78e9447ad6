package report

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// maxText is how many characters of one value are shown. The log has the rest.
const maxText = 2000

// Text truncates a value, and escapes the characters that a browser would hide or obey,
// such as a change of direction.
func Text(s string) string { return printable.String(clip(s, maxText)) }

// clip truncates a value to a number of characters. A truncated one is a copy, so it does not keep the rest in memory.
func clip(s string, characters int) string {
	if len(s) > characters {
		if short := fmt.Sprintf("%.*s", characters, s); short != s {
			return short + "…"
		}
	}
	return s
}

// A List is a table that the page's script fills.
type List struct {
	ID, Title, Empty string
	Columns          []Column
	Rows             []Row
	// Omission says how many rows are left out and where they are, if any are.
	Omission string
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

// stretch is how many successive events form a group, so that a flood's rows come from all through the run.
const stretch = 1 << 13

// groupsOfEvent gives half of a list to the events that matter most. The second group is of fields
// whose values the workload cannot invent, so no flood can crowd out a kind of event.
func groupsOfEvent(e record.Event) groups {
	kind := strings.Join([]string{
		string(e.Source), string(e.Type), string(e.Of), string(e.Op), e.Verdict, string(e.Code), e.Credential, e.Order, e.Limit, e.By, e.Approver,
		strconv.FormatBool(e.Fault),
	}, "\x00")
	subject := cmp.Or(e.Syscall, domainOf(e.Host), e.Path)
	if e.Type == record.TypeFile {
		subject = topOf(e.Path)
	}
	return groupsOf(strconv.FormatBool(matters(e)), kind, subject, strconv.FormatUint(e.Seq/stretch, 10))
}

func matters(e record.Event) bool {
	switch e.Type {
	case record.TypeStart, record.TypeEnd, record.TypeState, record.TypeOrder, record.TypeApproval, record.TypeHostRequest,
		record.TypeCredential, record.TypeMasked:
		return true
	}
	return e.IsAlarming() || e.Fault || e.Credential != ""
}

// domainOf returns the last two labels of a host's name.
func domainOf(host string) string {
	last := max(0, strings.LastIndexByte(host, '.'))
	return host[strings.LastIndexByte(host[:last], '.')+1:]
}

// topOf returns the first component of a path.
func topOf(path string) string {
	top, _, _ := strings.Cut(strings.TrimPrefix(path, "/"), "/")
	return top
}

func (r *Report) addEvent(e record.Event, age time.Duration) {
	row := newRow(e.IsAlarming(), strconv.FormatUint(e.Seq, 10), seconds(age), string(e.Source), string(e.Type), e.Summary())
	g := groupsOfEvent(e)
	r.events.set(r.events.add(g), row, eventRoom)
	if e.IsAlarming() {
		r.alarms.set(r.alarms.add(g), row, attentionRoom)
	}
}

func eventColumns() []Column {
	return []Column{{"#", number}, {"Seconds", number}, {"Source", word}, {"Type", word}, {"Event", wide}}
}

func (r *Report) attentionList() List {
	l := List{ID: "attention", Title: "Denials and limits", Empty: "Nothing was denied, and no limit was reached.", Columns: eventColumns()}
	return r.alarms.fill(l, attentionRoom, shownBy("--verdict deny, and then with --type limit,lost,tripwire instead"))
}

func (r *Report) eventList() List {
	l := r.events.fill(List{ID: "events", Title: "All events", Empty: "The log is empty.", Columns: eventColumns()}, eventRoom, shownBy(""))
	if l.Omission != "" {
		l.Title = "Events"
	}
	return l
}

// fileUse has the distinct operations on a file, as far as its row shows them.
type fileUse []string

const maxOperations = 8

func (r *Report) addFile(e record.Event) {
	if e.Type != record.TypeFile || e.Op == record.OpRead {
		return
	}
	note := func(path, operation string) {
		changed := true
		switch e.Result {
		case record.OK:
		case "": // it was logged before it was tried
			operation += " from outside"
		default:
			changed, operation = false, operation+" failed: "+e.Result
		}
		operation = clip(operation, maxText)
		key := digestOf(path)
		r.files.update(key, groupsOf(strconv.FormatBool(changed), topOf(path), filepath.Dir(path)), fileRoom, func(use *fileUse) Row {
			shown := strings.Join(*use, ", ")
			if len(*use) < maxOperations && utf8.RuneCountInString(shown) <= maxText && !slices.Contains(*use, operation) {
				*use = append(*use, operation)
				shown = strings.Join(*use, ", ")
			}
			return newRow(false, path, shown, r.processes.name(e.PID))
		})
		if changed {
			r.files.keys.mark(key)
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

func (r *Report) fileList() List {
	l := List{ID: "files", Title: "Files changed", Empty: "The log has no change to a file.", Columns: []Column{{"Path", wide}, {"Changes", wide}, {"Last by", word}}}
	return sorted(r.files.fill(l, fileRoom, shownBy("--type file")))
}

func sorted(l List) List {
	slices.SortFunc(l.Rows, func(a, b Row) int { return slices.Compare(a.Cells, b.Cells) })
	return l
}

type hostUse struct {
	times, requests int
	sent, received  int64
	reason          string // of the first connection that had one
}

func (r *Report) addHost(e record.Event, times int) {
	if e.Host == "" || e.Type != record.TypeNet && e.Type != record.TypeHTTP && e.Type != record.TypeClose {
		return
	}
	endpoint, verdict := e.Endpoint(), record.Allow
	if e.Type == record.TypeNet {
		verdict = e.Verdict
	}
	key := digestOf([2]string{endpoint, verdict})
	r.hosts.update(key, groupsOf(verdict, string(e.Code), domainOf(e.Host), e.Host), hostRoom, func(use *hostUse) Row {
		switch e.Type {
		case record.TypeNet:
			use.times += times
			use.reason = cmp.Or(use.reason, clip(e.Reason, maxText))
		case record.TypeHTTP:
			use.requests += times
		default:
			use.sent, use.received = use.sent+e.Sent, use.received+e.Received
		}
		if verdict == record.Deny {
			return newRow(true, endpoint, verdict, fmt.Sprint(use.times), "", "", "", use.reason)
		}
		return newRow(false, endpoint, verdict, fmt.Sprint(use.times), fmt.Sprint(use.requests),
			record.FormatBytes(use.sent), record.FormatBytes(use.received), use.reason)
	})
	if verdict == record.Deny {
		r.hosts.keys.mark(key)
	}
}

func (r *Report) hostList() List {
	l := List{ID: "hosts", Title: "Hosts", Empty: "No connection was tried.", Columns: []Column{
		{"Host", word}, {"Verdict", word}, {"Times", number}, {"Requests seen", number}, {"Sent", number}, {"Received", number}, {"Why", wide},
	}}
	return r.hosts.fill(l, hostRoom, shownBy("--type net,http,close,repeat"))
}

func (r *Report) addPackage(e record.Event) {
	if p := e.Package; p.Name != "" {
		r.packages.update(digestOf(p), groupsOf(p.Ecosystem, e.Host, p.Name), packageRoom, func(*struct{}) Row {
			return newRow(false, p.Ecosystem, p.Name, p.Version, e.Host)
		})
	}
}

func (r *Report) packageList() List {
	l := List{ID: "packages", Title: "Packages", Empty: "No package was downloaded.", Columns: []Column{
		{"Ecosystem", word}, {"Name", wide}, {"Version", word}, {"From", word},
	}}
	return sorted(r.packages.fill(l, packageRoom, shownBy("--type http --grep package")))
}

type credentialUse struct {
	requests, failed, input, output, tools int
	estimated                              bool
}

func (r *Report) addCredential(e record.Event, times int) {
	if !e.UsesCredential() {
		return
	}
	m := e.ModelUse
	r.tokens += m.InputTokens + m.OutputTokens
	failed := e.Status == 0 || e.Status >= 400
	if e.Type == record.TypeLogin {
		failed = e.Result != record.OK && e.Reason != "" // a repeat has neither
	}
	key := digestOf([3]string{e.Credential, e.Host, m.Model})
	r.credentials.update(key, groupsOf(e.Credential, domainOf(e.Host), e.Host), credentialRoom, func(use *credentialUse) Row {
		use.requests += times
		if failed {
			use.failed += times
		}
		use.input, use.output, use.tools = use.input+m.InputTokens, use.output+m.OutputTokens, use.tools+m.ToolCalls
		use.estimated = use.estimated || m.Estimated
		about := ""
		if use.estimated {
			about = "about "
		}
		return newRow(false, e.Credential, e.Host, m.Model, fmt.Sprint(use.requests), fmt.Sprint(use.failed),
			fmt.Sprint(about, use.input), fmt.Sprint(about, use.output), fmt.Sprint(use.tools))
	})
}

func (r *Report) credentialList() List {
	l := List{ID: "credentials", Title: "Credentials and models", Empty: "No credential was used.", Columns: []Column{
		{"Credential", word}, {"Host", word}, {"Model", wide}, {"Requests", number}, {"Failed", number},
		{"Tokens in", number}, {"Tokens out", number}, {"Tool calls", number},
	}}
	return r.credentials.fill(l, credentialRoom, shownBy("--type http,login,repeat"))
}
