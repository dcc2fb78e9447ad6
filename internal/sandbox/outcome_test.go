package sandbox

import (
	"testing"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func TestAnOutcomeIsKeptWithoutAResult(t *testing.T) {
	dir := Dir(t.TempDir())
	var got record.Result
	if dir.readOutcome(&got) {
		t.Fatalf("a sandbox with no stored outcome has %+v", got)
	}
	want := record.Result{Outcome: record.OutputLimit, ExitCode: 137, Signal: 9}
	if err := dir.writeOutcome(want); err != nil {
		t.Fatal(err)
	}
	if !dir.readOutcome(&got) || got.Outcome != want.Outcome || got.ExitCode != want.ExitCode || got.Signal != want.Signal {
		t.Errorf("got %+v", got)
	}
}
