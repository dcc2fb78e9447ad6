package testenv

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// FreeLoop makes a loop device whose number is too high for anything else to be given it.
func FreeLoop(t testing.TB) (name string) {
	t.Helper()
	NeedRoot(t)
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
