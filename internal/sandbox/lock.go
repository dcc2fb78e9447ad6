package sandbox

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// tryLock locks a file or directory until the result is closed.
func tryLock(path string) (*os.File, error) { return flock.TryOpen(path, flock.Exclusive) }

// blockOnLock waits in flock(2), which uses no CPU time and cannot be cancelled.
func blockOnLock(path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// pollLock waits for a lock that is about to be freed, and so notices sooner than [flock.Open].
func pollLock(ctx context.Context, path string) (*os.File, error) {
	for delay := time.Millisecond; ; delay = min(2*delay, 200*time.Millisecond) {
		if f, err := tryLock(path); !errors.Is(err, unix.EWOULDBLOCK) {
			return f, err
		}
		select {
		case <-time.After(delay):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}
