package report

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// The page itself is tested in a browser, in e2e/records.

func TestProcessTree(t *testing.T) {
	exec := func(pid, parent uint32, name string) record.Event {
		return record.Event{Type: record.TypeExec, PID: pid, PPID: parent, Argv: []string{name}}
	}
	exit := func(pid, parent uint32, status int) record.Event {
		return record.Event{Type: record.TypeExit, PID: pid, PPID: parent, ExitCode: &status}
	}
	var tree processes
	for _, e := range []record.Event{
		exec(2, 1, "sh"),
		exec(4, 3, "in-a-subshell"), exit(4, 3, 0), exit(3, 2, 0),
		exec(5, 2, "env"), exec(5, 2, "make"),
		exec(4, 5, "with-a-used-pid"), exit(4, 5, 2),
		exec(6, 1, "session"),
		exec(7, 8, "chicken"), exec(8, 7, "egg"),
	} {
		tree.note(e, 0)
	}
	var got strings.Builder
	for _, line := range tree.list().Rows {
		got.WriteString(strings.TrimRight(strings.Repeat("  ", line.Depth)+line.Cells[2]+" "+line.Cells[4], " ") + "\n")
	}
	const want = `sh
  in-a-subshell 0
  env replaced
    make
      with-a-used-pid 2
session
chicken
  egg
`
	if got.String() != want {
		t.Errorf("got:\n%swant:\n%s", &got, want)
	}
}
