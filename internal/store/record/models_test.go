package record

import (
	"fmt"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
)

func TestTotalsByModelAreFewAndOutliveTheLogsWriter(t *testing.T) {
	dir := t.TempDir()
	var result Result
	for writer := range 2 {
		log, err := OpenLog(dir)
		if err != nil {
			t.Fatal(err)
		}
		for i := range MaxModels + 10 {
			log.Add(Event{Type: TypeHTTP, Source: Host, ModelUse: summary.ModelUsage{Model: fmt.Sprint("m", i), InputTokens: 1, OutputTokens: 2, Estimated: writer == 0}})
		}
		if writer == 0 {
			err = log.file.Close()
		} else {
			err = log.End(&result)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	first := summary.ModelTotal{Model: "m0", Requests: 2, InputTokens: 2, OutputTokens: 4, EstimatedTokens: 3}
	rest := summary.ModelTotal{Model: OtherModels, Requests: 20, InputTokens: 20, OutputTokens: 40, EstimatedTokens: 30}
	if got := result.Models; len(got) != MaxModels+1 || got[0] != first || got[MaxModels] != rest {
		t.Errorf("got %+v", got)
	}
}
