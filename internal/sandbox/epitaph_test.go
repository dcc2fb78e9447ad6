package sandbox

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func TestEpitaphKeepsTheOutcome(t *testing.T) {
	dir := Dir(t.TempDir())
	var got record.Result
	if dir.readEpitaph(&got) {
		t.Fatalf("a sandbox with no epitaph has %+v", got)
	}
	want := record.Result{Outcome: record.OutputLimit, ExitCode: 137, Signal: 9}
	if err := dir.writeEpitaph(want); err != nil {
		t.Fatal(err)
	}
	if !dir.readEpitaph(&got) || got.Outcome != want.Outcome || got.ExitCode != want.ExitCode || got.Signal != want.Signal {
		t.Errorf("got %+v", got)
	}
}
