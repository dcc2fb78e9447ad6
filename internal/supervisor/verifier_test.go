package supervisor

import (
	"path/filepath"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func TestWhatACallersVerifierSpentIsCopiedToItsTask(t *testing.T) {
	dir := t.TempDir()
	verifier := filepath.Join(dir, record.VerifierDir)
	if err := record.Create(verifier); err != nil {
		t.Fatal(err)
	}
	log, err := record.OpenLog(verifier)
	if err != nil {
		t.Fatal(err)
	}
	log.Add(record.Event{Type: record.TypeExec, Source: record.Guest, Path: "/bin/pytest"})
	log.Add(record.Event{Type: record.TypeHTTP, Source: record.Host, Credential: "model", ModelUse: summary.ModelUsage{Model: "big", InputTokens: 7}})
	if err := log.End(new(record.Result)); err != nil {
		t.Fatal(err)
	}
	var copied []record.Event
	copyTraffic(dir, func(e record.Event) { copied = append(copied, e) })
	if len(copied) != 1 || copied[0].ModelUse.InputTokens != 7 || copied[0].By != "the verifier" {
		t.Errorf("got %+v", copied)
	}
}
