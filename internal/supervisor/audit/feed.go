package audit

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"
)

// A Feed is an eBPF program's stream of events.
type Feed interface {
	io.Closer
	// Flush makes the feed's reader return once it has read the events so far.
	Flush() error
}

// Follow runs read, which reads f, in the background. It calls failed if read returns
// before stop is called. Stop waits until f is empty, and closes it.
func Follow(f Feed, read func() error, failed func(error)) (stop func()) {
	var (
		reader  sync.WaitGroup
		stopped atomic.Bool
	)
	reader.Go(func() {
		err := read()
		if !stopped.Load() {
			failed(endedError(err))
		}
	})
	return func() {
		stopped.Store(true)
		if err := f.Flush(); err == nil {
			reader.Wait()
		}
		_ = f.Close()
	}
}

func endedError(cause error) error {
	return fmt.Errorf("the audit ended before the command did: %w", cause)
}
