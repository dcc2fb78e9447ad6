// Package ledger counts tokens and requests against limits that several sandboxes share, on one
// host or on many. There is no server: each supervisor updates a [Store] atomically.
//
// A request reserves the most that it can use before it is sent, and is settled afterwards. It is
// admitted while what is used and reserved is below the limit, so only the last can overshoot.
package ledger

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// holdLifetime is how long a hold makes others wait after its owner's last update.
	holdLifetime = time.Minute
	// SyncInterval is how often [Account.Sync] must be called.
	SyncInterval = holdLifetime / 4
	// pollInterval is how often a waiting request looks whether other sandboxes have settled.
	pollInterval = 300 * time.Millisecond
	// NewRunAfter is how long after a task's end another allocation of the same name is a new run,
	// and no replacement. Nomad's own max_delay for rescheduling is an hour.
	NewRunAfter = 2 * time.Hour
)

// Terms say where an account is kept and what it permits. A limit of zero is no limit.
type Terms struct {
	Store           Store
	Namespace, Name string
	MaxTokens       int
	MaxRequests     int
	// Period is how long tokens count. Zero is for good.
	Period time.Duration
	// AtLeast is a number of tokens that are known to be used.
	AtLeast int
	// Arriving says that the sandbox has moved here, and so is no new run of its task.
	Arriving bool
}

// An Account is one sandbox's access to an account. It is safe for concurrent use.
type Account struct {
	Terms
	queue   chan struct{} // held by the waiting request whose turn it is
	settled chan struct{} // wakes that request

	mu    sync.Mutex
	holds map[string]outcome // by ID, until the store has their settlement
}

// An outcome is what has become of a hold, which the store may not know yet.
type outcome struct {
	state  state
	tokens int
}

type state int

const (
	inProgress state = iota
	deferred
	settled
	cancelled
)

// Open returns an account, without touching its store.
func Open(terms Terms) *Account {
	return &Account{Terms: terms, queue: make(chan struct{}, 1), settled: make(chan struct{}, 1), holds: map[string]outcome{}}
}

// An ExhaustedError says that an account's tokens, or else its requests, are used up.
type ExhaustedError struct {
	OfRequests bool
	Used       int
	// Inherited says that Used includes what an earlier allocation used.
	Inherited bool
	// Divided says that a move has left some of the budget, or its use, on another node.
	Divided bool
}

func (e ExhaustedError) Error() string { return fmt.Sprintf("the budget is used up, at %d", e.Used) }

// Reserve counts a request that may use so many tokens, and returns the ID of its hold. While only
// other requests' reservations are in the way it waits, and calls waiting first. A request for no
// tokens is bound by MaxRequests alone.
func (a *Account) Reserve(ctx context.Context, tokens int, waiting func()) (id string, err error) {
	id = rand.Text()[:16]
	if tokens == 0 || a.MaxTokens == 0 {
		_, err = a.try(ctx, id, 0, false)
		return id, err
	}
	select {
	case a.queue <- struct{}{}:
	default:
		waiting()
		select {
		case a.queue <- struct{}{}:
		case <-ctx.Done():
			return "", context.Cause(ctx)
		}
	}
	defer func() { <-a.queue }()
	for {
		admitted, err := a.try(ctx, id, tokens, false)
		if admitted || err != nil {
			return id, err
		}
		waiting()
		select {
		case <-a.settled:
		case <-time.After(pollInterval):
		case <-ctx.Done():
			return "", context.Cause(ctx)
		}
	}
}

// Admit is like Reserve for a request that has begun without asking. It never waits, and the
// hold is made even if the error is an [ExhaustedError].
func (a *Account) Admit(ctx context.Context, tokens int) (id string, err error) {
	id = rand.Text()[:16]
	_, err = a.try(ctx, id, tokens, true)
	return id, err
}

func (a *Account) try(ctx context.Context, id string, tokens int, begun bool) (admitted bool, refusal error) {
	err := a.apply(ctx, func(b *balance, now time.Time) bool {
		if b.find(id) >= 0 { // the store is repeating a write that it has made
			return false
		}
		used, reserved := b.tokens(a.Period, now)
		used = max(used, a.AtLeast)
		limited, limit := a.MaxTokens > 0 && tokens > 0, a.MaxTokens-b.Away.Tokens
		needed := 1
		if b.Strict {
			needed = tokens
		}
		switch {
		case limited && used+needed > limit:
			refusal = ExhaustedError{Used: used, Inherited: b.Inherited, Divided: b.Away.Tokens > 0 || b.Strict}
		case a.MaxRequests > 0 && b.Requests >= a.MaxRequests-b.Away.Requests:
			refusal = ExhaustedError{OfRequests: true, Used: b.Requests, Inherited: b.Inherited, Divided: b.Away.Requests > 0}
		default:
			refusal = nil
		}
		admitted = begun || refusal == nil && (!limited || used+reserved+needed <= limit)
		if admitted {
			b.Requests++
			b.Holds = append(b.Holds, hold{id, tokens, now.Add(holdLifetime)})
		}
		return admitted
	})
	switch {
	case err != nil && admitted:
		a.note(id, outcome{state: cancelled}) // in case the write was made
		return false, err
	case err != nil:
		return false, err
	case admitted:
		a.note(id, outcome{state: inProgress})
	}
	return admitted, refusal
}

// Settle replaces a hold with what its request used. Like Cancel and Defer, it takes effect
// with the next update, which [Account.Sync] forces.
func (a *Account) Settle(id string, tokens int) { a.note(id, outcome{settled, tokens}) }

// Cancel takes back a request that was not sent.
func (a *Account) Cancel(id string) { a.note(id, outcome{state: cancelled}) }

// Defer counts a hold as used, so that nobody waits for it. It can still be settled.
func (a *Account) Defer(id string) { a.note(id, outcome{state: deferred}) }

func (a *Account) note(id string, o outcome) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holds[id] = o
}

// Sync stores what has become of this sandbox's holds, and renews those in progress.
func (a *Account) Sync(ctx context.Context) error {
	if len(a.outcomes()) == 0 {
		return nil
	}
	err := a.apply(ctx, func(*balance, time.Time) bool { return false })
	select {
	case a.settled <- struct{}{}:
	default:
	}
	return err
}

func (a *Account) outcomes() map[string]outcome {
	a.mu.Lock()
	defer a.mu.Unlock()
	return maps.Clone(a.holds)
}

// apply brings the stored holds up to date, and then makes a change. Every step can be repeated,
// so what an outage keeps from the store goes in with the next update, and only once.
func (a *Account) apply(ctx context.Context, change func(*balance, time.Time) bool) error {
	outcomes := a.outcomes()
	err := a.update(ctx, func(b *balance, now time.Time) bool {
		changed := false
		for id, o := range outcomes {
			recorded := a.record(b, id, o, now)
			changed = changed || recorded
		}
		wanted := change(b, now)
		return changed || wanted
	})
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(a.holds, func(id string, o outcome) bool { return o.state != inProgress && outcomes[id] == o })
	return nil
}

// record puts an outcome in the balance, and reports whether that has changed.
func (a *Account) record(b *balance, id string, o outcome, now time.Time) bool {
	i := b.find(id)
	if i < 0 {
		return false
	}
	switch o.state {
	case inProgress:
		if b.Holds[i].Lapses.Sub(now) > holdLifetime-SyncInterval {
			return false
		}
		b.Holds[i].Lapses = now.Add(holdLifetime)
	case deferred:
		b.Holds[i].Lapses = now
	case cancelled:
		b.Requests--
		b.Holds = slices.Delete(b.Holds, i, i+1)
	case settled:
		b.charge(o.tokens, a.Period, now)
		b.Holds = slices.Delete(b.Holds, i, i+1)
	}
	return true
}

// Begin shows that the store can be written, and notes the allocation that uses a task's account, if
// there is one. The account starts afresh if the last allocation ended too long ago to be replaced by it.
func (a *Account) Begin(ctx context.Context, alloc string) error {
	return a.update(ctx, func(b *balance, now time.Time) bool {
		used, _ := b.tokens(a.Period, now)
		b.charge(a.AtLeast-used, a.Period, now) // so that what this sandbox uses comes on top
		if alloc == "" {
			return true
		}
		if b.Alloc != alloc && !a.Arriving && b.isOver(now) {
			*b = balance{}
		}
		if b.Alloc != alloc {
			b.Inherited = b.Requests > 0
		}
		b.Alloc, b.Ended = alloc, time.Time{}
		return true
	})
}

// End is the last Sync. It notes that the allocation given to Begin has stopped.
func (a *Account) End(ctx context.Context, alloc string) error {
	if alloc == "" {
		return a.Sync(ctx)
	}
	return a.apply(ctx, func(b *balance, now time.Time) bool {
		if b.Alloc == alloc {
			b.Ended = now
		}
		return true
	})
}
