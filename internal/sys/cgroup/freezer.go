package cgroup

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Freeze stops every process in and below the group, and waits until they have
// stopped. They can still be killed. If it fails, the group is left running.
func (g Group) Freeze(ctx context.Context) error {
	dir := g.in(g.unified)
	r := reader{g.StartFreeze()}
	for delay := time.Millisecond; r.field(dir, "cgroup.events", "frozen") == 0; delay = min(2*delay, 50*time.Millisecond) {
		if err := errors.Join(r.err, context.Cause(ctx)); err != nil {
			return errors.Join(fmt.Errorf("freeze: %w", err), g.Thaw())
		}
		time.Sleep(delay)
	}
	return nil
}

// StartFreeze is Freeze without the wait. It is for a group that holds a KVM VM: on kernels
// such as Linux 6.1, that group has a kernel thread that never freezes.
func (g Group) StartFreeze() error { return write(g.in(g.unified), "cgroup.freeze", "1") }

// Thaw undoes Freeze and StartFreeze.
func (g Group) Thaw() error { return write(g.in(g.unified), "cgroup.freeze", "0") }
