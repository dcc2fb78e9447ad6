package supervisor

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/control"
	"github.com/paddock-sandbox/paddock/internal/wire"
)

// withGuest runs use on the agent of the running sandbox, which is not idle meanwhile.
// What use opened may break when the sandbox is reset or paused to disk.
func (s *supervisor) withGuest(ctx context.Context, use func(agent *wire.Client) error) error {
	if err := s.awaitStart(ctx); err != nil {
		return err
	}
	return use(s.agent)
}

func (s *supervisor) status() control.Status {
	if !s.hasStarted() {
		return control.Starting
	}
	return control.Running
}
