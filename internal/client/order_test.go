package client

import (
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
)

func TestAHoldKeepsItsEvidenceWhicheverClockIsBehind(t *testing.T) {
	order := control.CheckedOrder{Order: control.Order{Hold: control.NewHoldID()}}
	holds := mergeHolds([]control.Hold{
		{CheckedOrder: order, At: time.Unix(1, 0)}, {CheckedOrder: order, At: time.Unix(2, 0), Disk: "disk-1"}, {CheckedOrder: order, At: time.Unix(3, 0)},
	})
	if len(holds) != 1 || holds[0].Disk != "disk-1" {
		t.Errorf("got %+v", holds)
	}
}
