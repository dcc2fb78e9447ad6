package supervisor

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/wire"
)

// prepareWorkspace runs once the guest is set up and audited, before the command.
func (s *supervisor) prepareWorkspace(context.Context, *wire.Client) error { return nil }

// collect runs once the workload is dead, while its agent may still answer.
func (s *supervisor) collect(*wire.Client) {}

// verify runs once the sandbox is gone, before its record is sealed.
func (s *supervisor) verify() {}
