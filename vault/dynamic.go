package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// minLease leaves a request time to use a secret that was served from the cache.
const minLease = 2 * secretLifetime

// A dynamicSecret is issued for the task under a lease, and issued again when that
// is revoked or cannot be renewed. Nothing happens while it is not asked for.
type dynamicSecret struct {
	plan.VaultSecret
	session *session

	secret   Secret
	unusable error // why the issued secret cannot be used; another would be no better
	lease    lease
	issued   []string // the IDs of its leases, of which earlier ones may not have expired
}

type lease struct {
	id        string
	duration  time.Duration
	renewable bool
	accessor  string // of the token with which it ends
}

func (d *dynamicSecret) read(ctx context.Context) (Secret, error) {
	good, err := d.extend(ctx)
	if err == nil && !good {
		err = d.issue(ctx)
	}
	if err == nil {
		err = d.unusable
	}
	if err != nil {
		return Secret{}, fmt.Errorf("%s %s: %w", d.Dynamic, d.Path, err)
	}
	return d.secret, nil
}

// extend reports whether the lease is good for a while yet, renewing it if need be.
func (d *dynamicSecret) extend(ctx context.Context) (bool, error) {
	if d.lease.id == "" || d.lease.accessor != orEmpty(d.session.accessor.Load()) {
		return false, nil
	}
	enough := d.lease.duration/3 + secretLifetime
	left, err := d.callLease(ctx, "lookup")
	if err == nil && left < enough && d.lease.renewable {
		left, err = d.callLease(ctx, "renew")
	}
	if hasStatus(err, http.StatusBadRequest) { // it has expired, or was revoked
		return false, nil
	}
	return left >= enough, err
}

// callLease looks up or renews the lease, and returns how long it has left.
func (d *dynamicSecret) callLease(ctx context.Context, action string) (time.Duration, error) {
	reply, err := d.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) {
		return vault.WriteWithContext(ctx, "sys/leases/"+action, map[string]any{"lease_id": d.lease.id})
	})
	if hasStatus(err, http.StatusForbidden) {
		return 0, fmt.Errorf("%w. Grant update on sys/leases/%s to %s", err, action, d.session.principal())
	}
	if reply == nil {
		return 0, err
	}
	seconds := int64(reply.LeaseDuration)
	if ttl, ok := reply.Data["ttl"].(json.Number); ok && action == "lookup" {
		seconds, _ = ttl.Int64()
	}
	return time.Duration(seconds) * time.Second, nil
}

func (d *dynamicSecret) issue(ctx context.Context) error {
	var accessor string
	reply, err := d.session.call(ctx, func(vault *api.Logical) (*api.Secret, error) {
		accessor = orEmpty(d.session.accessor.Load())
		ctx := withIssuing(ctx)
		if d.session.identity == nil {
			d.session.disconnect() // net/http repeats a GET that fails on a connection that it reused
		}
		if d.Dynamic == plan.DynamicRead {
			return vault.ReadWithContext(ctx, d.Path)
		}
		return vault.WriteWithContext(ctx, d.Path, d.Data)
	})
	failure, _ := errors.AsType[outage](err)
	switch {
	case failure.uncertain && d.session.identity == nil:
		// A task's own token takes such a lease with it, but the caller's is never revoked.
		return fmt.Errorf("%w. Vault may have issued a lease, which is left to expire", failure.error)
	case hasStatus(err, http.StatusForbidden):
		return fmt.Errorf("%w. Grant %s on it to %s", err, capability(d.VaultSecret), d.session.principal())
	case err != nil:
		return err
	case reply == nil:
		return errors.New("there is nothing at that path in Vault")
	case reply.LeaseID == "" && d.Dynamic == plan.DynamicRead:
		return errors.New("it comes with no lease: remove dynamic from the vault block")
	case reply.LeaseID == "": // there is nothing to renew or revoke, so the next read writes again
		d.lease = lease{}
		d.secret, d.unusable = secretFromFields(reply.Data, d.Fields)
		return nil
	}
	d.issued = append(d.issued, reply.LeaseID)
	d.lease = lease{reply.LeaseID, time.Duration(reply.LeaseDuration) * time.Second, reply.Renewable, accessor}
	d.secret, d.unusable = secretFromFields(reply.Data, d.Fields)
	if d.lease.duration < minLease {
		d.unusable = fmt.Errorf("its lease of %s is shorter than the minimum of %s: raise the engine's TTL", d.lease.duration, minLease)
	}
	return nil
}

// capability is what a Vault policy must grant on a secret's path.
func capability(secret plan.VaultSecret) string {
	if secret.Dynamic == plan.DynamicWrite {
		return "update"
	}
	return "read"
}
