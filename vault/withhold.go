package vault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/vault/api"
)

var (
	errWithheld  = errors.New("it has been taken away from the task")
	errSuspended = errors.New("the task's Vault token has been revoked")
)

// Withhold stops serving and fetching the named secrets, revokes their leases, and serves all others
// again. If it withholds all that need Vault, it revokes the task's token too, and does not log in until
// it serves one again. It may be repeated, and tries again what failed.
func (b *Broker) Withhold(ctx context.Context, names []string) error {
	all := true
	for _, e := range b.entries {
		withheld := slices.Contains(names, e.credential)
		e.withheld.Store(withheld)
		all = all && (withheld || !e.needsVault)
	}
	exchangeErr := b.endExchanges(ctx) // while there is a token to store a refresh token with
	if b.session == nil {
		return exchangeErr
	}
	b.session.suspended.Store(all)
	var errs []error
	for _, name := range names {
		if e, ok := b.entries[name]; ok {
			errs = append(errs, b.forget(ctx, e, all))
		}
	}
	// A role may not revoke single leases. They end with the token, and the next read logs in again.
	if err := errors.Join(errs...); all || err != nil {
		return errors.Join(exchangeErr, b.session.revokeAll(ctx))
	}
	return exchangeErr
}

// forget drops an entry's secret. It revokes its leases, unless those are about to go with the token.
func (b *Broker) forget(ctx context.Context, e *entry, withToken bool) error {
	if err := e.lock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer e.lock.Release(1)
	e.secret, e.expires = Secret{}, time.Time{}
	d := e.dynamic
	if d == nil {
		return nil
	}
	issued := d.issued
	d.secret, d.lease, d.issued = Secret{}, lease{}, nil
	if withToken {
		return nil
	}
	for _, id := range issued {
		_, err := b.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) {
			return vault.WriteWithContext(ctx, "sys/leases/revoke/"+id, map[string]any{"sync": true})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// revokeAll ends the session's tokens and leases, and leaves it open.
func (s *session) revokeAll(ctx context.Context) error {
	err := s.lock.Acquire(ctx, 1)
	if err == nil {
		defer s.lock.Release(1)
		err = s.revokeAllLocked(ctx)
	}
	if err != nil {
		return fmt.Errorf("revoke the task's Vault token and leases: %w", err)
	}
	return nil
}

func (s *session) revokeAllLocked(ctx context.Context) error {
	if s.identity == nil {
		return s.revokeLeases(ctx)
	}
	err := s.revokeTokens(ctx)
	s.leases = nil
	s.accessor.Store(new(string)) // so that no cached secret is served on the strength of that token
	return err
}

// ensureToken logs in if the token was revoked, unless the session is suspended. The caller holds the lock.
func (s *session) ensureToken(ctx context.Context) error {
	switch {
	case s.suspended.Load():
		return errSuspended
	case s.identity != nil && s.client.Token() == "":
		return s.login(ctx)
	}
	return nil
}
