package blockqueue

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// freeLoop makes a loop device whose number is too high for anything else to be given it.
func freeLoop(t *testing.T) (name string) {
	testenv.NeedRoot(t)
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	number := 10_000 + os.Getpid()%20_000
	if err := unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, number); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, number) // udev may have it open
		_ = control.Close()
	})
	return fmt.Sprint("loop", number)
}

func TestASweepLiftsABoundThatWasLeftAndNoOtherSetting(t *testing.T) {
	dir := filepath.Join(sysBlock, freeLoop(t))
	expectAfterSweep := func(requests, kib int, want [2]int) {
		for i, value := range []int{kib, requests} {
			if err := write(dir, settings[i].file, value); err != nil {
				t.Fatal(err)
			}
		}
		if err := Sweep(); err != nil {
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
