package ledger

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A division is what an account knows of its parts in other nodes' ledgers. Those cannot see each
// other, so whatever one may spend has been taken out of another.
type division struct {
	Lineage string `json:"lineage,omitempty"`
	// Away is how much of the limits is not this ledger's to spend.
	Away plan.Amount `json:"away,omitzero"`
	// Strict admits only a request whose whole reservation fits, since another part may overshoot.
	Strict bool `json:"strict,omitempty"`
	// Given has the shares that have left, by holder, and Received the IDs of those that have come.
	Given    map[string]plan.BudgetShare `json:"given,omitempty"`
	Received []string                    `json:"received,omitempty"`
}

func (d *division) subtract(s plan.BudgetShare) {
	d.Away.Tokens += s.Size.Tokens
	d.Away.Requests += s.Size.Requests
	d.Strict = d.Strict || s.MayOvershoot
}

func (d *division) add(s plan.BudgetShare) {
	d.Away.Tokens -= s.Size.Tokens
	d.Away.Requests -= s.Size.Requests
	d.Strict = d.Strict && !s.MayOvershoot
	delete(d.Given, s.Holder)
}

// Give takes a holder's share out of the account: an equal part of what is left, among so many
// sandboxes. It returns the same share until that is reclaimed.
func (a *Account) Give(ctx context.Context, holder string, among int) (share plan.BudgetShare, err error) {
	err = a.apply(ctx, func(b *balance, now time.Time) bool {
		if given, ok := b.Given[holder]; ok {
			share = given
			return false
		}
		used, reserved := b.tokens(a.Period, now)
		b.Lineage = cmp.Or(b.Lineage, rand.Text())
		share = plan.BudgetShare{ID: rand.Text(), Holder: holder, Lineage: b.Lineage, Amount: plan.Amount{Tokens: used, Requests: b.Requests}}
		if a.MaxTokens > 0 {
			left := a.MaxTokens - used - b.Away.Tokens
			share.Size.Tokens = max(0, min(left/among, left-reserved))
			share.Others.Tokens = max(0, a.MaxTokens-used-share.Size.Tokens)
			share.MayOvershoot = among == 1 && !b.Strict && left > reserved
		}
		if a.MaxRequests > 0 {
			share.Size.Requests = max(0, a.MaxRequests-b.Requests-b.Away.Requests) / among
			share.Others.Requests = max(0, a.MaxRequests-b.Requests-share.Size.Requests)
		}
		if b.Given == nil {
			b.Given = map[string]plan.BudgetShare{}
		}
		b.Given[holder] = share
		b.subtract(share)
		return true
	})
	return share, err
}

// Reclaim undoes Give, for a holder that has stayed. It does nothing if that has no share.
func (a *Account) Reclaim(ctx context.Context, holder string) error {
	return a.update(ctx, func(b *balance, _ time.Time) bool {
		share, ok := b.Given[holder]
		if ok {
			b.add(share)
		}
		return ok
	})
}

// Receive adds a share to the account, which needs no limits for that. It can be repeated.
// It must precede [Account.Begin], after which an earlier run's use looks like this one's.
func (a *Account) Receive(ctx context.Context, share plan.BudgetShare) error {
	return a.update(ctx, func(b *balance, now time.Time) bool {
		if slices.Contains(b.Received, share.ID) {
			return false
		}
		if b.Lineage != share.Lineage { // so none of the budget is here yet
			if b.isOver(now) { // what is here is an earlier run's
				*b = balance{}
			}
			used, _ := b.tokens(a.Period, now)
			b.charge(share.Tokens-used, a.Period, now)
			b.Requests = max(b.Requests, share.Requests)
			b.division = division{Lineage: share.Lineage, Away: share.Others, Strict: true}
			b.subtract(share)
		}
		b.add(share)
		b.Received = append(b.Received, share.ID)
		return true
	})
}

// Forgo undoes Receive, for a sandbox that did not start and may take its share to another node.
func (a *Account) Forgo(ctx context.Context, share plan.BudgetShare) error {
	return a.update(ctx, func(b *balance, _ time.Time) bool {
		i := slices.Index(b.Received, share.ID)
		if i >= 0 {
			b.Received = slices.Delete(b.Received, i, i+1)
			b.subtract(share)
		}
		return i >= 0
	})
}
