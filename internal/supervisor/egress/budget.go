package egress

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/supervisor/ledger"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// budgets are all that limit the use of a sandbox's credentials.
type budgets struct {
	byCredential map[string]*credentialBudget
	accounts     []*account
	onNode       []*account // those of them that are not in Vault
	ofTask       []*account // those of them that are the task's alone
	// calls has a unit taken for each request that is yet to be settled and recorded, and for each database session.
	calls *semaphore.Weighted
}

// A credentialBudget limits one credential.
type credentialBudget struct {
	plan.Credential
	limiter *rate.Limiter
	// accounts are always in the order task, batch, shared. A request keeps its earlier
	// reservations while it waits for a later one, so another order could deadlock.
	accounts []*account
}

// An account is one of the ledger's, with what to say once it is used up.
type account struct {
	*ledger.Account
	// alloc is set if the account is a task's that this sandbox's allocation runs.
	alloc  string
	refuse func(ledger.ExhaustedError) error
}

// newBudgets opens the accounts of a sandbox, in the ledger of its node or that of the cluster.
// A fork draws on its original's, and leaves them to that to begin and end.
func newBudgets(p plan.Plan, payer plan.Payer, onNode, inVault ledger.Store) *budgets {
	all := &budgets{byCredential: map[string]*credentialBudget{}, calls: semaphore.NewWeighted(math.MaxInt64)}
	open := func(useVault bool, terms ledger.Terms, refuse func(ledger.ExhaustedError) error) *account {
		terms.Store, terms.Namespace = onNode, payer.Namespace
		if useVault {
			terms.Store = inVault
		}
		a := &account{Account: ledger.Open(terms), refuse: refuse}
		all.accounts = append(all.accounts, a)
		if !useVault {
			all.onNode = append(all.onNode, a)
		}
		return a
	}

	var batch *account
	metered := slices.DeleteFunc(slices.Clone(p.Credentials), func(c plan.Credential) bool { return !c.Metered })
	if b := payer.Batch; b.MaxTokens > 0 && len(metered) > 0 {
		useVault := payer.Job != "" && slices.ContainsFunc(metered, plan.Credential.NeedsVault)
		batch = open(useVault, ledger.Terms{Name: b.Account(), MaxTokens: b.MaxTokens, AtLeast: b.Used}, func(e ledger.ExhaustedError) error {
			return denyf(plan.DenyBatchBudget, "the batch has used %d tokens, and its --max-tokens is %d; run it again with more", e.Used, b.MaxTokens)
		})
	}
	for _, c := range p.Credentials {
		b := &credentialBudget{Credential: c, limiter: rate.NewLimiter(rate.Inf, 0)}
		if n := c.MaxRequestsPerMinute; n > 0 {
			b.limiter = rate.NewLimiter(rate.Limit(float64(n)/60), n)
		}
		if c.MaxTokens > 0 || c.MaxRequests > 0 {
			terms := ledger.Terms{Name: fmt.Sprintf("task %s %.512s", c.Name, payer.Task), MaxTokens: c.MaxTokens, MaxRequests: c.MaxRequests}
			task := open(payer.Alloc != "" && c.NeedsVault(), terms, b.refuseTask)
			if !plan.ContinuesTask(p.Storage.Snapshot) {
				task.alloc = payer.Alloc
			}
			b.accounts, all.ofTask = append(b.accounts, task), append(all.ofTask, task)
		}
		if batch != nil && c.Metered {
			b.accounts = append(b.accounts, batch)
		}
		if shared := c.Budget; shared != nil {
			name := "namespace " + c.Name
			if shared.Scope == plan.ScopeJob {
				name = fmt.Sprintf("job %s %s", c.Name, payer.Job)
			}
			b.accounts = append(b.accounts, open(true, ledger.Terms{Name: name, MaxTokens: shared.MaxTokens, Period: shared.Per}, b.refuseShared))
		}
		all.byCredential[c.Name] = b
	}
	return all
}

func (b *credentialBudget) refuseTask(e ledger.ExhaustedError) error {
	if e.Divided {
		code, setting := plan.DenyTokenBudget, "max_tokens"
		if e.OfRequests {
			code, setting = plan.DenyRequestBudget, "max_requests"
		}
		return denyf(code, "a drain has divided the task's %s of credential %q among nodes, and this node's share has no room for the request; "+
			"the operator can raise that in the credential's block", setting, b.Name)
	}
	var rerun string
	if e.Inherited {
		rerun = fmt.Sprintf(", counting earlier allocations of this job ID, since a new run looks like a reschedule; "+
			"for a fresh budget, use another job ID or leave the job stopped for %s", plan.FormatDuration(ledger.NewRunAfter))
	}
	if e.OfRequests {
		return denyf(plan.DenyRequestBudget, "the task has used all %d requests of credential %q%s; the operator can raise max_requests in that credential's block", b.MaxRequests, b.Name, rerun)
	}
	return denyf(plan.DenyTokenBudget, "the task has used %d tokens, and credential %q permits %d%s; the operator can raise max_tokens in that credential's block", e.Used, b.Name, b.MaxTokens, rerun)
}

func (b *credentialBudget) refuseShared(e ledger.ExhaustedError) error {
	return denyf(plan.DenySharedBudget, "the %s has used %d tokens, and credential %q permits %s; wait for them to age out, or have the operator raise max_tokens in that credential's budget block",
		b.Budget.Scope, e.Used, b.Name, b.Budget)
}

// begin fails unless every account can be written.
func (all *budgets) begin(ctx context.Context) error {
	for _, a := range all.accounts {
		if err := a.Begin(ctx, a.alloc); err != nil {
			return fmt.Errorf("open the ledger of the task's budgets: %w", err)
		}
	}
	return nil
}

// keepUp renews the reservations, and stores the settlements that an outage has held up, until ctx ends.
func (all *budgets) keepUp(ctx context.Context) {
	for tick := time.Tick(ledger.SyncInterval); len(all.accounts) > 0; {
		select {
		case <-tick:
			for _, a := range all.accounts {
				_ = a.Sync(ctx) // the next request meets the error, and fails
			}
		case <-ctx.Done():
			return
		}
	}
}

// end waits for the requests that the gateway's end has cut off, and stores what they used.
func (all *budgets) end(ctx context.Context) error {
	err := all.calls.Acquire(ctx, math.MaxInt64)
	for _, a := range all.accounts {
		err = errors.Join(err, a.End(ctx, a.alloc))
	}
	if err != nil {
		return fmt.Errorf("the last requests may keep their reservations: %w", err)
	}
	return nil
}

// checkRate counts a request against the rate, or returns a denial.
func (b *credentialBudget) checkRate() error {
	if b.limiter.Allow() {
		return nil
	}
	wait := time.Duration((1-b.limiter.Tokens())/float64(b.limiter.Limit())*float64(time.Second)).Truncate(time.Second) + time.Second
	reason := fmt.Sprintf("credential %q permits %d requests a minute; try again in %s, or have the operator raise max_requests_per_minute",
		b.Name, b.MaxRequestsPerMinute, wait)
	return denial{code: plan.DenyRequestRate, reason: reason, retryAfter: wait}
}

// A reservation is a request's hold in each account, by ID.
type reservation map[*account]string

// reserve counts a request in each account, and calls waiting if it has to wait for others. After
// an error nothing is reserved, unless the request has begun.
func (b *credentialBudget) reserve(ctx context.Context, req gateway.Request, waiting func()) (reservation, error) {
	switch capped := slices.ContainsFunc(b.accounts, func(a *account) bool { return a.MaxTokens > 0 }); {
	case capped && req.Unreadable:
		return nil, denyf(plan.DenyUninspectable, "credential %q has a budget of tokens, and this request's body cannot be read to tell how many it may use; "+
			"send one JSON object of at most %s, with no escapes in the names of its settings, plain or in gzip, deflate or zstd", b.Name, gateway.MaxModelBody)
	case capped && req.Unbounded:
		return nil, denyf(plan.DenyUninspectable, "credential %q has a budget of tokens, and no reply would say how many this request uses; "+
			"use an endpoint for inference, or have the operator give it a credential with no such budget", b.Name)
	}
	held, tokens := reservation{}, req.Reserve.Tokens()
	var failure error
	for _, a := range b.accounts {
		var id string
		var err error
		switch {
		case req.Begun:
			id, err = a.Admit(ctx, tokens)
		case tokens > 0 || a.MaxRequests > 0:
			id, err = a.Reserve(ctx, tokens, waiting)
		default:
			continue
		}
		if err == nil || req.Begun {
			held[a] = id
		}
		if exhausted, ok := errors.AsType[ledger.ExhaustedError](err); ok {
			failure = a.refuse(exhausted)
		} else if err != nil {
			failure = fmt.Errorf("the budget of credential %q cannot be checked, so nothing is sent: %w", b.Name, err)
		}
		if failure != nil && !req.Begun {
			held.cancel()
			return nil, failure
		}
	}
	return held, failure
}

// cancel takes back a request that was not sent.
func (r reservation) cancel() { r.note((*account).Cancel) }

// deferSettlement counts the reservation as used until it is settled.
func (r reservation) deferSettlement() { r.note((*account).Defer) }

// settle replaces the reservation with what was used.
func (r reservation) settle(tokens int) { r.note(func(a *account, id string) { a.Settle(id, tokens) }) }

func (r reservation) note(outcome func(*account, string)) {
	for a, id := range r {
		outcome(a, id)
		_ = a.Sync(context.Background()) // it has a timeout, and what fails goes in with a later update
	}
}
