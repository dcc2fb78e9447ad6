package report

import (
	"fmt"
	"maps"
	"path"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	// maxLive is how many processes that have not ended are remembered. It is more than their list has room for.
	maxLive = 1 << 15
	// maxName is how many characters of a program's name are remembered.
	maxName = 64
)

// A process is one program that ran, or a fork that started none. Forks are not
// shown, but they link their children to their own parent.
type process struct {
	isProgram bool
	name      string
	began     time.Duration
	parent    int // the number of its entry, or zero while that is unknown
	// entry is nil for a fork that has no child.
	entry *entry[*process]
}

// processes builds the tree. The zero value is empty.
type processes struct {
	selection[*process]
	live    map[uint32]*process // by ID, which can be used again
	started int
}

func (t *processes) at(pid uint32) *process {
	if t.live == nil {
		t.live = map[uint32]*process{}
	}
	if t.live[pid] == nil {
		t.live[pid] = new(process)
	}
	return t.live[pid]
}

func (t *processes) enter(p *process, g groups, row Row) {
	p.entry = t.add(g)
	p.entry.state = p
	t.set(p.entry, row, processRoom)
}

func (p *process) isKept() bool { return p.entry != nil && !p.entry.leftOut }

func (t *processes) note(e record.Event, age time.Duration) {
	if e.PID == 0 {
		return
	}
	if len(t.live) >= maxLive {
		maps.DeleteFunc(t.live, func(_ uint32, p *process) bool { return !p.isKept() })
	}
	p := t.at(e.PID)
	if p.parent == 0 && !p.isProgram && e.PPID != 0 {
		parent := t.at(e.PPID)
		if parent.entry == nil {
			t.enter(parent, groupsOf("forks"), Row{})
		}
		p.parent = parent.entry.number
	}
	switch e.Type {
	case record.TypeExec:
		name := e.Path
		if len(e.Argv) > 0 {
			name = e.Argv[0] // which tells apart the applets of a binary such as BusyBox
		}
		next := &process{isProgram: true, name: strings.Clone(clip(path.Base(name), maxName)), began: age, parent: p.parent}
		if p.isProgram {
			next.parent = p.entry.number
			t.end(p, false, "", "replaced")
		}
		t.live[e.PID] = next
		t.enter(next, groupsOf("programs", e.Path, next.name), newRow(false, seconds(age), fmt.Sprint(e.PID), e.Command(), "", ""))
		t.started++
	case record.TypeExit:
		status, failed := e.Signal, true
		if e.ExitCode != nil {
			status, failed = fmt.Sprint(*e.ExitCode), *e.ExitCode != 0
		}
		t.end(p, failed, record.FormatDuration(age-p.began), status)
		delete(t.live, e.PID)
	}
}

// end completes the row of a program.
func (t *processes) end(p *process, failed bool, took, status string) {
	if p.isProgram && p.isKept() {
		cells := p.entry.row.Cells
		t.set(p.entry, Row{Cells: []string{cells[0], cells[1], cells[2], took, Text(status)}, Alarm: failed}, processRoom)
	}
}

// name returns the program that a process runs, or else its number.
func (t *processes) name(pid uint32) string {
	if p := t.live[pid]; p != nil && p.isProgram {
		return p.name
	}
	return fmt.Sprint("pid ", pid)
}

// list puts a process whose parent was left out at the top level.
func (t *processes) list() List {
	l := List{ID: "processes", Title: "Process tree", Empty: "The log has no program.", Columns: []Column{
		{"Seconds", number}, {"PID", number}, {"Command", wide}, {"Took", number}, {"Status", number},
	}}
	t.trim(processRoom)
	children, unlisted := map[int][]*process{}, map[int]bool{}
	for _, e := range t.entries {
		children[e.state.parent], unlisted[e.number] = append(children[e.state.parent], e.state), true
	}
	var visit func(p *process, depth int)
	visit = func(p *process, depth int) {
		if !unlisted[p.entry.number] {
			return
		}
		unlisted[p.entry.number] = false
		if p.isProgram {
			row := p.entry.row
			row.Depth, depth = depth, depth+1
			l.Rows = append(l.Rows, row)
		}
		for _, child := range children[p.entry.number] {
			visit(child, depth)
		}
	}
	for _, e := range t.entries {
		if _, hasParent := unlisted[e.state.parent]; !hasParent {
			visit(e.state, 0)
		}
	}
	for _, e := range t.entries { // a guest that lies can make a process its own ancestor
		visit(e.state, 0)
	}
	l.noteOmission(t.started, shownBy("--type exec,exit"))
	return l
}
