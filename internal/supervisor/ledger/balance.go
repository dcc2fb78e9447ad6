package ledger

import (
	"slices"
	"time"
)

const (
	// keepUnused is how long an account outlives its last use and its period.
	keepUnused = 30 * 24 * time.Hour
	// keepLapsed is how long a lapsed hold can still be settled. Then it is charged in full.
	keepLapsed = 24 * time.Hour
	// steps is into how many parts a period is cut. Tokens count for at most one part too long.
	steps = 60
)

// A balance is what is stored of an account.
type balance struct {
	Requests int      `json:"requests,omitempty"`
	Charges  []charge `json:"charges,omitempty"`
	Holds    []hold   `json:"holds,omitempty"`
	// Alloc is the last allocation that began to use the account, and Ended is when that stopped.
	Alloc string    `json:"alloc,omitempty"`
	Ended time.Time `json:"ended,omitzero"`
	// Inherited says that an allocation before that one made some of the requests.
	Inherited bool      `json:"inherited,omitempty"`
	Expires   time.Time `json:"expires"`
	division
}

// A charge is the tokens of settled requests. It counts until a time, or for good if that is zero.
type charge struct {
	Tokens int       `json:"tokens"`
	Until  time.Time `json:"until,omitzero"`
}

// A hold is the reservation of one request. Its owner keeps putting Lapses off. Once it has
// lapsed it counts as used, so that nobody waits for a supervisor that has died.
type hold struct {
	ID     string    `json:"id"`
	Tokens int       `json:"tokens"`
	Lapses time.Time `json:"lapses"`
}

// isOver reports whether the account's last allocation ended too long ago to be replaced now.
func (b *balance) isOver(now time.Time) bool {
	return !b.Ended.IsZero() && now.Sub(b.Ended) > NewRunAfter
}

// age drops the charges that no longer count, and charges the holds that nobody will settle.
func (b *balance) age(period time.Duration, now time.Time) {
	var kept []hold
	for _, h := range b.Holds {
		if now.Sub(h.Lapses) > keepLapsed {
			b.charge(h.Tokens, period, h.Lapses)
		} else {
			kept = append(kept, h)
		}
	}
	b.Holds = kept
	b.Charges = slices.DeleteFunc(b.Charges, func(c charge) bool { return !c.Until.IsZero() && now.After(c.Until) })
}

func (b *balance) charge(tokens int, period time.Duration, at time.Time) {
	if tokens <= 0 {
		return
	}
	var until time.Time
	if period > 0 {
		step := period / steps
		until = at.Truncate(step).Add(step + period)
	}
	if i := slices.IndexFunc(b.Charges, func(c charge) bool { return c.Until.Equal(until) }); i >= 0 {
		b.Charges[i].Tokens += tokens
	} else {
		b.Charges = append(b.Charges, charge{tokens, until})
	}
}

// tokens returns how many are used, and how many more are reserved by requests in progress.
func (b *balance) tokens(period time.Duration, now time.Time) (used, reserved int) {
	for _, c := range b.Charges {
		used += c.Tokens
	}
	for _, h := range b.Holds {
		switch {
		case now.Before(h.Lapses):
			reserved += h.Tokens
		case period == 0 || now.Sub(h.Lapses) < period:
			used += h.Tokens
		}
	}
	return used, reserved
}

// find returns the index of a hold, or -1.
func (b *balance) find(id string) int {
	return slices.IndexFunc(b.Holds, func(h hold) bool { return h.ID == id })
}
