package supervisor

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

func (s *supervisor) copyIn(ctx context.Context, c sandbox.Copy) error {
	return s.copyTo(ctx, s.agent, c)
}
