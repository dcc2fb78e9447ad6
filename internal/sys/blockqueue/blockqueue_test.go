package blockqueue

import (
	"errors"
	"path/filepath"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestASweepLiftsABoundThatWasLeftAndNoOtherSetting(t *testing.T) {
	dir := filepath.Join(sysBlock, testenv.FreeLoop(t))
	expectAfterSweep := func(requests, kib int, want [2]int) {
		// In this order the device looks bound only after the last write, so no other sweep comes between them.
		if err := errors.Join(write(dir, "queue/nr_requests", requests), write(dir, "queue/max_sectors_kb", kib), Sweep()); err != nil {
			t.Fatal(err)
		}
		// Another process's sweep may have come first, and not have finished.
		var got [2]int
		for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			got[0], _ = read(dir, "queue/nr_requests")
			got[1], _ = read(dir, "queue/max_sectors_kb")
			if got == want {
				return
			}
		}
		t.Errorf("%d requests of %d KiB became %v, want %v", requests, kib, got, want)
	}
	expectAfterSweep(Requests, 512, [2]int{Requests, 512})
	expectAfterSweep(Requests, RequestKiB, [2]int{128, 1280})
}
