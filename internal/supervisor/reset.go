package supervisor

import (
	"context"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// reset replaces the machine with a new one. The gateway, the record and every budget
// stay as they are. A sandbox that cannot be started again ends.
func (s *supervisor) reset(ctx context.Context) error {
	if s.SaveAs != nil {
		return wire.Conflict.Errorf("a sandbox that is making a snapshot cannot be reset")
	}
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, fmt.Errorf("the sandbox did not start within %s", bootTimeout))
	defer cancel()

	// The old guest still has events to hand over, and volumes to settle.
	if err := s.wake(ctx); err != nil {
		return err
	}
	s.retired.Store(true)
	s.finishGuest()
	s.machine.Close()
	s.denials.forget()
	s.recordState("reset")

	err := s.groups.sandbox.LimitCPU(0)
	if err == nil {
		err = s.live(ctx)
	}
	if err != nil {
		s.end(lost("the sandbox could not be reset: %v", err))
	}
	return err
}
