package guest

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// idle serves interact.Idle. The keeper stands in for the main command, which so lasts
// as long as the workload does.
func (w *workload) idle(ctx context.Context, s *wire.Stream) error {
	w.mu.Lock()
	w.main = w.keeper.Process
	w.mu.Unlock()
	if err := s.Send(agent.RunResponse{}); err != nil {
		return err
	}
	return process.Serve(ctx, s, func(ctx context.Context, _ process.IO) (process.Exit, error) {
		select {
		case <-ctx.Done():
			return process.Exit{}, ctx.Err()
		case <-w.ended:
		}
		if w.shutDown {
			return process.Exit{}, errShutDown
		}
		return process.Exit{}, nil
	})
}
