package sandbox

import (
	"context"
	"errors"
)

// Sweep destroys the sandboxes that were not detached and whose starter has gone, and
// unattended ones that have ended. Either is left only if its supervisor was killed.
// It returns how many there were.
func (h Host) Sweep(ctx context.Context) (swept int, err error) {
	return h.sweep(ctx, h.List)
}

// SweepQuickly passes over those whose supervisor is still there, and so takes little
// longer on a full host.
func (h Host) SweepQuickly(ctx context.Context) (swept int, err error) {
	// Trying the lock of a directory that has no state yet could keep its maker from it.
	skip := func(d Dir) bool { return !d.hasState() || d.isOwned() }
	return h.sweep(ctx, func() ([]*Sandbox, error) { return h.listBut(skip) })
}

func (h Host) sweep(ctx context.Context, list func() ([]*Sandbox, error)) (swept int, err error) {
	sandboxes, err := list()
	for _, s := range sandboxes {
		if s.state.Lifetime == Unattended && !s.Alive() {
			err = errors.Join(err, s.Destroy(ctx))
			swept++
		}
		if s.state.Lifetime != Attached {
			continue
		}
		if tether, lockErr := tryLock(s.dir.statePath()); lockErr == nil {
			err = errors.Join(err, s.Destroy(ctx), tether.Close())
			swept++
		}
	}
	return swept, errors.Join(err, h.sweepDebris())
}
