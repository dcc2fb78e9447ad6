package report

import (
	"fmt"
	"path"
	"time"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A process is one program that ran, or a fork that started none. Forks are not
// shown, but they link their children to their own parent.
type process struct {
	isProgram     bool
	name, command string
	pid           uint32
	began         time.Duration
	took, status  string
	failed        bool

	hasParent bool
	children  []*process
	listed    bool
}

// processes builds the tree. The zero value is empty.
type processes struct {
	all     []*process
	live    map[uint32]*process // by ID, which can be used again
	started int
}

func (t *processes) at(pid uint32) *process {
	if t.live[pid] == nil {
		t.begin(&process{pid: pid})
	}
	return t.live[pid]
}

func (t *processes) begin(p *process) {
	if t.live == nil {
		t.live = map[uint32]*process{}
	}
	t.all, t.live[p.pid] = append(t.all, p), p
}

func (t *processes) add(e record.Event, age time.Duration) {
	if e.PID == 0 {
		return
	}
	p := t.at(e.PID)
	if !p.hasParent && e.PPID != 0 {
		parent := t.at(e.PPID)
		p.hasParent, parent.children = true, append(parent.children, p)
	}
	switch e.Type {
	case record.TypeExec:
		name := e.Path
		if len(e.Argv) > 0 {
			name = e.Argv[0] // which tells apart the applets of a binary such as BusyBox
		}
		next := &process{isProgram: true, name: path.Base(name), command: e.Command(), pid: e.PID, began: age, hasParent: true}
		p.status, p.children = "replaced", append(p.children, next)
		t.begin(next)
		t.started++
	case record.TypeExit:
		p.took, p.status, p.failed = record.FormatDuration(age-p.began), e.Signal, true
		if e.ExitCode != nil {
			p.status, p.failed = fmt.Sprint(*e.ExitCode), *e.ExitCode != 0
		}
		delete(t.live, e.PID)
	}
}

// name returns the program that a process runs, or else its number.
func (t *processes) name(pid uint32) string {
	if p := t.live[pid]; p != nil && p.isProgram {
		return p.name
	}
	return fmt.Sprint("pid ", pid)
}

func (t *processes) list() List {
	l := List{"processes", "Process tree", "The log has no program.", []Column{
		{"Seconds", number}, {"PID", number}, {"Command", wide}, {"Took", number}, {"Status", number},
	}, nil}
	var visit func(p *process, depth int)
	visit = func(p *process, depth int) {
		if p.listed {
			return
		}
		p.listed = true
		if p.isProgram {
			line := newRow(p.failed, seconds(p.began), fmt.Sprint(p.pid), p.command, p.took, p.status)
			line.Depth, depth = depth, depth+1
			l.Rows = append(l.Rows, line)
		}
		for _, child := range p.children {
			visit(child, depth)
		}
	}
	for _, p := range t.all {
		if !p.hasParent {
			visit(p, 0)
		}
	}
	for _, p := range t.all { // a guest that lies can make a process its own ancestor
		visit(p, 0)
	}
	return l
}
