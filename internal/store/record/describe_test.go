package record

import (
	"fmt"
	"strings"
	"testing"
)

func TestSummaryOfALoss(t *testing.T) {
	for want, e := range map[string]Event{
		"3 file events":               {Type: TypeLost, Of: TypeFile, Count: 3},
		"an unknown number of events": {Type: TypeLost},
	} {
		if got := e.Summary(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAProgramCannotPassForAnother(t *testing.T) {
	for want, e := range map[string]Event{
		"ls -l":                    {Argv: []string{"ls", "-l"}, Path: "/bin/ls", Target: "/bin/busybox"},
		"-sh":                      {Argv: []string{"-sh"}, Path: "/bin/sh"},
		"sleep 1":                  {Argv: []string{"sleep", "1"}, Path: "/proc/self/exe", Target: "/bin/busybox"},
		"/bin/sh -e ./build":       {Argv: []string{"/bin/sh", "-e", "./build"}, Path: "./build", Target: "/bin/dash"},
		"ls  [file /tmp/miner]":    {Argv: []string{"ls"}, Path: "/tmp/miner"},
		"/bin/ls  [file /tmp/ls]":  {Argv: []string{"/bin/ls"}, Path: "/tmp/ls"},
		`true  [file /memfd:\x1b]`: {Argv: []string{"true"}, Path: "/dev/fd/7", Target: "/memfd:\x1b"},
	} {
		e.Type = TypeExec
		if got := e.Summary(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestLossesOfInventedTypesAreCountedTogether(t *testing.T) {
	const events = 1000
	var losses Losses
	for i := range events {
		losses.note(Event{Type: TypeLost, Of: Type(fmt.Sprint(i)), Count: 1, Reason: strings.Repeat("x", 2*maxLossText)})
	}
	var total uint64
	for _, l := range losses {
		total += l.Count
	}
	if len(losses) != maxLosses+1 || total != events || len(losses[0].Reason) != maxLossText {
		t.Errorf("%d losses count %d events, and the first has a reason of %d bytes", len(losses), total, len(losses[0].Reason))
	}
}
