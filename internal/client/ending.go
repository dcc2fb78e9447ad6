package client

import (
	"context"
	"errors"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// endingTime is how long a sandbox may take from losing its guest to sealing its record.
const endingTime = 15 * time.Second

// HasEnded tells whether work in a sandbox failed because that has ended. Work fails as
// soon as the guest is gone, so if the guest does not answer, it waits for the rest.
func (f *Fleet) HasEnded(ctx context.Context, box Sandbox) bool {
	ctx, cancel := context.WithTimeout(ctx, endingTime)
	defer cancel()
	supervisor, err := f.Connect(ctx, box)
	if err != nil {
		return errors.Is(err, ErrEnded)
	}
	if _, err := interact.NewClient(supervisor).Processes(ctx); err == nil || errors.Is(err, wire.Denied) {
		return false
	}
	select {
	case <-supervisor.Done():
	case <-ctx.Done():
		return false
	}
	// The connection closes a moment before the supervisor exits.
	for ctx.Err() == nil {
		if _, err := f.Describe(ctx, box); err == nil || errors.Is(err, ErrEnded) {
			return err != nil
		}
		time.Sleep(redialDelay)
	}
	return false
}
