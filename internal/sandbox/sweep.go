package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/sys/flock"
)

// Sweep destroys attached sandboxes whose starter has gone, and unattended ones that have
// ended. Either is left only if its supervisor was killed. It returns how many it destroyed.
func (h Host) Sweep(ctx context.Context) (swept int, err error) {
	return h.sweep(ctx, func(Dir) bool { return false })
}

// SweepQuickly is like Sweep, but skips the sandboxes whose supervisor is alive, and so
// takes little longer on a full host.
func (h Host) SweepQuickly(ctx context.Context) (swept int, err error) {
	return h.sweep(ctx, Dir.isOwned)
}

func (h Host) sweep(ctx context.Context, skip func(Dir) bool) (swept int, err error) {
	// A process that dies as it makes or removes a directory leaves that without a manifest.
	var incomplete []Dir
	sandboxes, err := h.listExcept(func(d Dir) bool {
		if d.hasManifest() {
			return skip(d)
		}
		// Testing its lock now could make its starter fail to get it.
		incomplete = append(incomplete, d)
		return true
	})
	errs := []error{err, h.KeptDisks().Sweep()}
	destroy := func(s *Sandbox) {
		if err := s.Destroy(ctx); err != nil {
			errs = append(errs, err)
			return
		}
		swept++
	}
	for _, s := range sandboxes {
		switch s.manifest.Lifetime {
		case Unattended:
			if !s.Alive() {
				destroy(s)
			}
		case Attached:
			// Holding the starter's lock keeps other sweeps from the same sandbox.
			if lock, err := tryLock(s.dir.manifestPath()); err == nil {
				destroy(s)
				flock.Release(lock)
			}
		}
	}
	for _, dir := range incomplete {
		errs = append(errs, dir.removeIfAbandoned())
	}
	return swept, errors.Join(append(errs, h.sweepSpares(ctx))...)
}

// removeIfAbandoned removes a directory that has neither a manifest nor an owner.
func (d Dir) removeIfAbandoned() error {
	parentLock, err := flock.BlockOpen(filepath.Dir(string(d)), flock.Exclusive)
	if err != nil {
		return fmt.Errorf("sweep %s: %w", d, err)
	}
	defer parentLock.Close()
	owner, err := tryLock(string(d))
	if err != nil {
		return nil // it is in use, or gone
	}
	defer owner.Close()
	if d.hasManifest() {
		return nil
	}
	return d.Remove()
}
