// Package flock locks files and directories among the processes of a host. A lock
// ends with its holder, so none is ever stale.
package flock

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"
)

// A Mode says whether others may hold the lock too.
type Mode int

// The modes.
const (
	Shared    Mode = syscall.LOCK_SH
	Exclusive Mode = syscall.LOCK_EX
)

// ErrBusy is the error when somebody else holds a conflicting lock.
var ErrBusy error = syscall.EWOULDBLOCK

// poll is how often a lock is tried, since a blocking flock cannot be cancelled.
const poll = 20 * time.Millisecond

// Try locks f if it can at once.
func Try(f *os.File, mode Mode) error {
	return os.NewSyscallError("flock", syscall.Flock(int(f.Fd()), int(mode)|syscall.LOCK_NB))
}

// Wait locks f, calling waiting, unless it is nil, each time that it cannot.
func Wait(ctx context.Context, f *os.File, mode Mode, waiting func()) error {
	for {
		if err := Try(f, mode); !errors.Is(err, ErrBusy) {
			return err
		}
		if waiting != nil {
			waiting()
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(poll):
		}
	}
}

// Open opens a file or a directory, and waits for its lock.
func Open(ctx context.Context, path string, mode Mode) (*os.File, error) {
	return open(path, func(f *os.File) error { return Wait(ctx, f, mode, nil) })
}

// TryOpen is like Open, but does not wait.
func TryOpen(path string, mode Mode) (*os.File, error) {
	return open(path, func(f *os.File) error { return Try(f, mode) })
}

// BlockOpen is like Open, but waits in the kernel, which uses no CPU time and cannot be cancelled.
func BlockOpen(path string, mode Mode) (*os.File, error) {
	return open(path, func(f *os.File) error {
		for {
			if err := syscall.Flock(int(f.Fd()), int(mode)); !errors.Is(err, syscall.EINTR) {
				return os.NewSyscallError("flock", err)
			}
		}
	})
}

func open(path string, lock func(*os.File) error) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0) // without that flag, Go makes four more system calls
	if err != nil {
		return nil, err
	}
	if err := lock(f); err != nil {
		f.Close()
		return nil, err
	}
	return f, nil
}

// Release unlocks and closes f. Closing alone is not enough, since a child process
// between fork and exec shares the lock.
func Release(f *os.File) {
	_ = syscall.Flock(int(f.Fd()), syscall.LOCK_UN)
	f.Close()
}

// StillAt reports whether path still names f. It may have been replaced during a wait.
func StillAt(f *os.File, path string) bool {
	opened, err1 := f.Stat()
	named, err2 := os.Stat(path)
	return err1 == nil && err2 == nil && os.SameFile(opened, named)
}
