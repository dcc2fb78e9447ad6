package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// Binary returns the absolute path of the paddock under test: PADDOCK_BIN, or
// else bin/paddock in or above the working directory.
func Binary() (string, error) {
	if path := os.Getenv("PADDOCK_BIN"); path != "" {
		return filepath.Abs(path)
	}
	dir, err := os.Getwd()
	if err != nil {
		return "", err
	}
	for ; dir != "/"; dir = filepath.Dir(dir) {
		path := filepath.Join(dir, "bin", "paddock")
		if _, err := os.Stat(path); err == nil {
			return path, nil
		}
	}
	return "", errors.New("no bin/paddock: run `make build`, or set PADDOCK_BIN")
}

// Scale stretches a deadline by PADDOCK_TEST_SLOWDOWN, which says how many times
// slower than real hardware this machine is.
func Scale(d time.Duration) time.Duration {
	factor, err := strconv.ParseFloat(os.Getenv("PADDOCK_TEST_SLOWDOWN"), 64)
	if err != nil || factor < 1 {
		return d
	}
	return time.Duration(float64(d) * factor)
}

// Await calls try until it succeeds. It gives up, with try's last error, when ctx
// ends or the scaled patience runs out.
func Await(ctx context.Context, patience time.Duration, try func() error) error {
	ctx, cancel := context.WithTimeout(ctx, Scale(patience))
	defer cancel()
	for {
		err := try()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		case <-time.After(Scale(50 * time.Millisecond)):
		}
	}
}
