package supervisor

import "context"

// startVM starts a VM that has not yet been told of its task.
func (s *supervisor) startVM(ctx context.Context) error { return s.boot(ctx) }
