package cli

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// untilInterrupted returns a context that ends at SIGINT or SIGTERM. A second
// signal then has its usual effect.
func untilInterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(ctx, syscall.SIGINT, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// untilSignal is like untilInterrupted, but also ends at SIGHUP, and makes the context's
// cause the status to exit with.
func untilSignal(parent context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(parent)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as by nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	var waiting sync.WaitGroup
	waiting.Go(func() {
		defer signal.Stop(signals)
		select {
		case sig := <-signals:
			cancel(exitStatus(record.ExitSignalBase + sig.(syscall.Signal)))
		case <-ctx.Done():
		}
	})
	return ctx, func() { cancel(nil); waiting.Wait() }
}

// passSignal passes on the first signal, and calls kill at a second or after the grace period.
func passSignal(ctx context.Context, kill func(), signals <-chan os.Signal, pass func(syscall.Signal) error) {
	defer kill()
	select {
	case sig := <-signals:
		go func() { _ = pass(sig.(syscall.Signal)) }() // if this fails, the grace period still ends the command
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(ctx, stopGrace)
	defer cancel()
	select {
	case <-signals:
	case <-ctx.Done():
	}
}
