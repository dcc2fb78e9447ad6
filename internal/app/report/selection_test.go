package report

import (
	"encoding/json"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A feed numbers events and gives them to a report, a millisecond apart.
type feed struct {
	Report
	seq uint64
}

func (f *feed) add(events ...record.Event) {
	for _, e := range events {
		f.seq++
		e.Seq, e.Time = f.seq, time.UnixMilli(int64(f.seq))
		f.Add(e)
	}
}

// flood adds five events, in which every name is new and has the suffix.
func (f *feed) flood(i int, suffix string) {
	name, pid := fmt.Sprint("n", i, suffix), uint32(i+2)
	f.add(
		record.Event{Type: record.TypeExec, PID: pid, PPID: pid - 1, Path: "/" + name, Argv: []string{name, suffix}},
		record.Event{Type: record.TypeFile, PID: pid, Op: record.OpRename, Path: "/" + name + "/a", Target: "/" + name + "/b", Result: record.OK},
		record.Event{Type: record.TypeNet, Host: name + ".test", Port: 443, Verdict: record.Deny, Code: plan.DenyNotAllowed, Reason: suffix},
		record.Event{
			Type: record.TypeHTTP, Host: "model.test", Credential: "model", Status: 200,
			ModelUse: summary.ModelUsage{Model: name, InputTokens: 2, OutputTokens: 1}, Package: summary.Package{Ecosystem: "npm", Name: name},
		},
		record.Event{Type: record.TypeUsage, Usage: &summary.Usage{Memory: 1}},
	)
}

func (f *feed) view(t *testing.T) (View, map[string]List) {
	t.Helper()
	v, err := f.View("run", record.Finding{Condition: record.Unsealed})
	if err != nil {
		t.Fatal(err)
	}
	lists := map[string]List{}
	for _, l := range v.Lists {
		lists[l.ID] = l
	}
	return v, lists
}

func (l List) has(text string) bool {
	return slices.ContainsFunc(l.Rows, func(r Row) bool { return strings.Contains(strings.Join(r.Cells, "|"), text) })
}

func TestAFloodHidesNothingThatMatters(t *testing.T) {
	const rounds = 16_000
	var f feed
	for i := range rounds {
		f.flood(i, "")
		if i == rounds/2 {
			f.add(
				record.Event{Type: record.TypeNet, Host: "other-code.test", Verdict: record.Deny, Code: "another"},
				record.Event{Type: record.TypeSyscall, Syscall: "kexec_load", Verdict: record.Deny},
				record.Event{Type: record.TypeTripwire, Reason: "the wire"},
				record.Event{Type: record.TypeHTTP, Host: "model.test", Credential: "model", Fault: true, Reason: "the fault"},
				record.Event{Type: record.TypeHTTP, Host: "model.test", Credential: "deploy"},
				record.Event{Type: record.TypeApproval, Approval: "the approval"},
				record.Event{Type: record.TypeOrder, Order: "quarantine", Reason: "the order"},
				record.Event{Type: record.TypeFile, Op: record.OpWrite, Path: "/etc/shadow", Result: "EACCES"},
				record.Event{Type: record.TypeUsage, Usage: &summary.Usage{Memory: 7 << 20}},
			)
		}
	}
	for i := range rounds { // again, whether they were left out or not
		f.add(record.Event{Type: record.TypeNet, Host: fmt.Sprint("n", i, ".test"), Port: 443, Verdict: record.Deny, Code: plan.DenyNotAllowed})
	}
	v, lists := f.view(t)

	for id, texts := range map[string][]string{
		"attention":   {"other-code.test", "kexec_load", "the wire"},
		"events":      {"other-code.test", "kexec_load", "the wire", "the fault", "credential deploy", "the approval", "the order"},
		"hosts":       {"other-code.test", fmt.Sprintf("model.test:0|allow|0|%d|", rounds+2)},
		"credentials": {"deploy|"},
		"files":       {"/etc/shadow"},
	} {
		for _, text := range texts {
			if !lists[id].has(text) {
				t.Errorf("the list of %s lacks %q", id, text)
			}
		}
	}
	for _, row := range lists["hosts"].Rows {
		if strings.HasPrefix(row.Cells[0], "n") && row.Cells[2] != "2" {
			t.Fatalf("a host that was tried twice has the row %q", row.Cells)
		}
	}
	for id, total := range map[string]int{
		"attention": 2*rounds + 3, "events": 5*rounds + 8, "hosts": rounds + 2, "credentials": rounds + 2,
		"files": 2*rounds + 1, "packages": rounds, "processes": rounds,
	} {
		l := lists[id]
		want := fmt.Sprintf("leaves out %s of its %s rows", thousands(total-len(l.Rows)), thousands(total))
		if !strings.Contains(l.Omission, want) || !strings.Contains(l.Omission, "paddock audit show") {
			t.Errorf("the list of %s says %q, want %q and a command", id, l.Omission, want)
		}
	}
	for name, want := range map[string]int{
		"Programs": rounds, "Files changed": 2 * rounds, "Hosts allowed": 1, "Hosts denied": rounds + 1, "Model tokens": 3 * rounds,
	} {
		if !slices.ContainsFunc(v.Tiles, func(tile Field) bool { return tile.Name == name && tile.Value == fmt.Sprint(want) }) {
			t.Errorf("%s is not %d in %v", name, want, v.Tiles)
		}
	}
	counted := 0
	for _, match := range regexp.MustCompile(`<title>(\d+) from`).FindAllStringSubmatch(string(v.Charts), -1) {
		n, _ := strconv.Atoi(match[1])
		counted += n
	}
	if want := 5*rounds + 6; counted != want { // an approval and an order have no lane
		t.Errorf("the timeline counts %d events, want %d", counted, want)
	}
	if rows := lists["events"].Rows; rows[f.rowOf(f.events.added)].Cells[0] != fmt.Sprint(f.seq) {
		t.Error("the timeline does not lead to the last event's row")
	}
	if !strings.Contains(string(v.Charts), "peak 7 MiB") {
		t.Error("the plot of memory lost its peak")
	}
}

func TestAnOrdinaryRecordIsListedInFull(t *testing.T) {
	var f feed
	for i := range 1000 {
		f.flood(i, "")
	}
	v, lists := f.view(t)
	for id, l := range lists {
		if l.Omission != "" || len(l.Rows) < 1000 {
			t.Errorf("the list of %s has %d rows, and says %q", id, len(l.Rows), l.Omission)
		}
	}
	if len(v.Caveats) != 1 {
		t.Errorf("besides that it is unsealed, the page says %q", v.Caveats)
	}
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestLongValuesFillNeitherMemoryNorThePage(t *testing.T) {
	long := strings.Repeat("<\u202e\"", 700) + strings.Repeat("x", 30_000)
	before := liveHeap()
	var f feed
	result := record.Result{Message: long, Workspace: &summary.Changes{}, Verifier: &summary.Verdict{}}
	for i := range 450 {
		f.flood(i, long)
		result.Workspace.Files = append(result.Workspace.Files, summary.Change{Path: long})
		result.Verifier.Flags = append(result.Verifier.Flags, summary.Flag{Detail: long})
	}
	if kept := liveHeap() - before; kept > 20<<20 {
		t.Errorf("the report keeps %d MiB", kept>>20)
	}
	var page strings.Builder
	finding := record.Finding{Condition: record.Tampered, Reason: strings.Repeat("a\n", 1<<20), Result: &result}
	if err := f.Write(&page, "run", finding); err != nil {
		t.Fatal(err)
	}
	if omissions := strings.Count(page.String(), "This list leaves out"); page.Len() > 10<<20 || omissions != 9 {
		t.Errorf("the page has %d bytes, and %d lists that leave rows out", page.Len(), omissions)
	}
}

func TestARowIsNoLongerThanItsSize(t *testing.T) {
	for _, text := range []string{"a", "<", ">", "&", `"`, `\`, "'", "\x00", "\xff", "é", "\u2028", "\U0010ffff"} {
		row := newRow(true, strings.Repeat(text, 200), text)
		row.Depth = maxLive
		encoded, err := json.Marshal(row)
		if err != nil || len(encoded) >= row.size() {
			t.Errorf("a row of %q has %d bytes and the size %d: %v", text, len(encoded), row.size(), err)
		}
	}
}

func TestProcessesThatNeverEndAreForgotten(t *testing.T) {
	var tree processes
	tree.note(record.Event{Type: record.TypeExec, PID: 2, Argv: []string{"agent"}}, 0)
	for pid := range uint32(3 * maxLive) {
		tree.note(record.Event{Type: record.TypeFile, PID: 2*pid + 3, PPID: 2*pid + 4}, 0)
	}
	tree.note(record.Event{Type: record.TypeExit, PID: 2, Signal: "SIGKILL"}, 0)
	if l := tree.list(); len(tree.live) > maxLive+2 || !l.has("agent|0s|SIGKILL") {
		t.Errorf("%d processes are remembered, and the tree is %v", len(tree.live), l.Rows)
	}
}
