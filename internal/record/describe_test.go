package record

import "testing"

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
