package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// startOwned starts a sandbox and assigns it to a key.
func (s *Server) startOwned(ctx context.Context, key *apikey.Key, spec client.Spec, opts options, timeout seconds) (box *sandbox, err error) {
	err = s.startFor(ctx, key, spec, func(handle *client.Sandbox) error {
		d, err := handle.Describe(ctx)
		if err != nil {
			return err
		}
		if timeout.exceeds(d.Plan.Limits.Timeout) {
			return errTooLong(d.Plan.Limits.Timeout)
		}
		if rules := opts.Restrictions.Network.Rules; len(rules) > 0 {
			if err := s.setHeaders(ctx, key, handle, rules); err != nil {
				return err
			}
		}
		if err := launchBuilt(ctx, handle, d, &opts); err != nil {
			return err
		}
		box, err = assign(ctx, handle, key, opts, timeout, false)
		return err
	})
	return box, err
}

// startFor is start, within a key's limit on concurrent starts. No pool, of this server or
// of another, takes its sandbox.
func (s *Server) startFor(ctx context.Context, key *apikey.Key, spec client.Spec, use func(*client.Sandbox) error) error {
	starts := s.accounts[key.Name].starts
	select {
	case starts <- struct{}{}:
		defer func() { <-starts }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return s.start(ctx, spec, noPool, use)
}

// start starts a sandbox without an owner and calls use. If that fails it removes the
// sandbox, unless another server has assigned it meanwhile. A spec has a name only if it
// goes on from a saved sandbox.
func (s *Server) start(ctx context.Context, spec client.Spec, poolID string, use func(*client.Sandbox) error) error {
	if !s.shutdown.TryRLock() {
		return errShuttingDown
	}
	defer s.shutdown.RUnlock()
	isRevival := spec.Name != ""
	spec.Name, spec.Labels = cmp.Or(spec.Name, client.NewName()), map[string]string{labelPool: poolID}
	s.starting.Store(spec.Name, nil)
	defer s.starting.Delete(spec.Name)

	handle, err := s.Client.Start(ctx, spec)
	if err != nil {
		return err
	}
	err = use(handle)
	switch {
	case err == nil || errors.Is(err, wire.Conflict):
	case isRevival:
		s.stopUnassigned(ctx, handle)
	default:
		s.removeUnused(ctx, handle)
	}
	if errors.Is(err, wire.Ended) {
		return errors.New("the sandbox ended as soon as it started: a template's command must keep running")
	}
	return err
}

// assign gives a sandbox to a key. The error is [wire.Conflict] if it has an owner already.
// A warm sandbox is refused if its node's policy has changed since it started.
func assign(ctx context.Context, handle *client.Sandbox, key *apikey.Key, opts options, timeout seconds, isWarm bool) (*sandbox, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	ctx, cancel := uninterrupted(ctx) // or we would not know who owns it
	defer cancel()
	isRevival := opts.SandboxID == handle.Name
	if !isRevival {
		opts.SandboxID, opts.AssignedAt = handle.Name, time.Now().UTC()
	}
	_, err := handle.Amend(ctx, control.Amendment{
		If: unowned, IfPolicyCurrent: isWarm, ReplaceSaved: isRevival,
		Labels: map[string]string{labelOwner: key.Name, labelTemplate: opts.Template, labelOptions: opts.encode()},
		Expiry: opts.expiry(timeout),
	})
	if err != nil {
		return nil, fmt.Errorf("assign the sandbox: %w", err)
	}
	return &sandbox{Sandbox: handle, owner: key.Name, options: opts}, nil
}

// endReservation gives one reserved place to a new sandbox, or frees it if box is nil.
func (s *Server) endReservation(key *apikey.Key, box *sandbox) {
	s.index.endReservation(key, box)
	if box != nil {
		s.Log.Info("created", "sandbox", box.Name, "key", key.Name, "template", box.Template)
	}
}

// removeUnused leaves nothing of a sandbox that nobody has used, not even a record.
func (s *Server) removeUnused(ctx context.Context, handle *client.Sandbox) {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := handle.Remove(ctx); err != nil {
		s.Log.Warn("an unused sandbox cannot be removed", "sandbox", handle.Name, "error", err)
	}
}

// stopUnassigned ends a sandbox that did not take a saved one's place. It keeps the records, which
// are the saved one's too. One that may have been assigned is left, since its snapshot is then gone.
func (s *Server) stopUnassigned(ctx context.Context, handle *client.Sandbox) {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	d, err := handle.Describe(ctx)
	if err == nil && d.Labels[labelOwner] == "" {
		err = handle.Stop(ctx, 0)
	}
	if err != nil && !errors.Is(err, wire.Ended) {
		s.Log.Warn("an unused sandbox cannot be stopped", "sandbox", handle.Name, "error", err)
	}
}

// uninterrupted returns a context for short work that must finish even if ctx ends.
func uninterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
}
