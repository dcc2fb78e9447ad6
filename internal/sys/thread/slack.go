package thread

import (
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A thread's timer slack is how late the kernel may end its sleeps, so as to wake less often.
const (
	UsualSlack = 50 * time.Microsecond // the kernel's default
	wideSlack  = time.Millisecond
)

// RelaxTimers lets this process's sleeps end up to a millisecond late. While any goroutine runs or
// is in a system call, Go's monitor thread sleeps for only 20 µs at a time. Those wake-ups are a
// tenth of the CPU time of a start, and most of an idle supervisor's.
//
// Children inherit this. Packages jail and fork give theirs the [UsualSlack] again.
func RelaxTimers() {
	// This fails only in a program that is linked with C, which then merely wakes more often.
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(wideSlack), 0)
}

// RestoreTimers undoes [RelaxTimers] for the calling thread, and so for the processes that it starts.
func RestoreTimers() error {
	if err := unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(UsualSlack), 0, 0, 0); err != nil {
		return fmt.Errorf("set the timer slack: %w", err)
	}
	return nil
}
