// Package thread runs code that changes what Linux keeps per thread, such as
// namespaces and the root directory, without the change reaching other goroutines.
package thread

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Go runs f on a thread of its own, which ends when f returns. Goroutines that f
// starts run elsewhere; processes that it starts inherit the thread's state.
func Go(f func()) {
	go func() {
		runtime.LockOSThread() // and never unlocked, so the runtime discards the thread
		if unix.Gettid() != os.Getpid() {
			f()
			return
		}
		// The main thread cannot end, and /proc/self shows its state. Occupy it
		// until f has found another.
		defer runtime.UnlockOSThread()
		placed := make(chan struct{})
		Go(func() { close(placed); f() })
		<-placed
	}()
}

// Do is like Go, but waits for f and returns its error.
func Do(f func() error) error {
	done := make(chan error, 1)
	Go(func() { done <- f() })
	return <-done
}

// InNetwork runs f in the network namespace ns, or in the caller's if ns is nil.
// Sockets that f opens stay in that namespace.
func InNetwork(ns *os.File, f func() error) error {
	if ns == nil {
		return f()
	}
	return Do(func() error {
		if err := unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter network namespace %s: %w", ns.Name(), err)
		}
		return f()
	})
}
