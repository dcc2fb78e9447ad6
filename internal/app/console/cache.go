package console

import (
	"context"
	"sync"
	"time"
)

const (
	// An answer is used for minRest, or for restFactor times as long as it took if that is longer.
	// So the work of Nomad and the nodes depends on neither the number of tabs nor their refreshes.
	minRest    = 2 * time.Second
	restFactor = 5
	// watched is the longest pause between the requests of a page that is open.
	watched    = 6 * time.Second
	maxAnswers = 32
	// maxFresh is the age past which a page says how old it is.
	maxFresh = 10 * time.Second
)

// An expiring is a bounded map that forgets what is not used. The zero value is empty.
type expiring[V any] struct {
	mu      sync.Mutex
	entries map[string]*entry[V]
}

type entry[V any] struct {
	value V
	used  time.Time
	idle  time.Duration
	timer *time.Timer
}

func (e *expiring[V]) get(key string) (value V, ok bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	found, ok := e.entries[key]
	if !ok {
		return value, false
	}
	found.used = time.Now()
	found.timer.Reset(found.idle)
	return found.value, true
}

// add returns the key's value, which is the given one unless it has one already. At the limit, it
// forgets the entry that has been idle longest.
func (e *expiring[V]) add(key string, value V, idle time.Duration, limit int) V {
	e.mu.Lock()
	defer e.mu.Unlock()
	if found, ok := e.entries[key]; ok {
		return found.value
	}
	if e.entries == nil {
		e.entries = map[string]*entry[V]{}
	}
	if len(e.entries) >= limit {
		oldest, since := "", time.Now()
		for key, other := range e.entries {
			if !other.used.After(since) {
				oldest, since = key, other.used
			}
		}
		e.removeLocked(oldest)
	}
	e.entries[key] = &entry[V]{value, time.Now(), idle, time.AfterFunc(idle, func() { e.remove(key) })}
	return value
}

func (e *expiring[V]) remove(key string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.removeLocked(key)
}

func (e *expiring[V]) removeLocked(key string) {
	if found, ok := e.entries[key]; ok {
		found.timer.Stop()
		delete(e.entries, key)
	}
}

// An answer is the latest result of one question.
type answer struct {
	mu                    sync.Mutex
	value                 any
	err                   error
	began, asked, expires time.Time
	loading               chan struct{} // nil unless a load is in progress
}

type oldestKey struct{}

// withOldest returns a context for one goroutine, in which [cached] notes when its oldest answer was sought.
func withOldest(ctx context.Context) (context.Context, *time.Time) {
	oldest := new(time.Now())
	return context.WithValue(ctx, oldestKey{}, oldest), oldest
}

// cached returns what load returned lately. There is one load at a time for a key. A page that is
// open gets the last answer at once, while the next is loaded.
func cached[T any](ctx context.Context, v *viewer, key string, load func(context.Context) (T, error)) (value T, err error) {
	a, ok := v.answers.get(key)
	if !ok {
		a = v.answers.add(key, new(answer), patience, maxAnswers)
	}
	if loading := a.refresh(func(ctx context.Context) (any, error) { return load(ctx) }); loading != nil {
		select {
		case <-loading:
		case <-ctx.Done():
			return value, context.Cause(ctx)
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if oldest, ok := ctx.Value(oldestKey{}).(*time.Time); ok && a.began.Before(*oldest) {
		*oldest = a.began
	}
	return a.value.(T), a.err
}

// refresh starts a load if one is due, and returns what the caller must wait for, if anything.
func (a *answer) refresh(load func(context.Context) (any, error)) <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	if now.Before(a.expires) {
		a.asked = now
		return nil
	}
	if a.loading == nil {
		a.loading = make(chan struct{})
		go a.load(load)
	}
	if now.Sub(a.asked) > watched {
		return a.loading
	}
	a.asked = now
	return nil
}

func (a *answer) load(load func(context.Context) (any, error)) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	began := time.Now()
	value, err := load(ctx)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.value, a.err, a.began = value, err, began
	a.expires = time.Now().Add(max(minRest, min(time.Minute, restFactor*time.Since(began))))
	close(a.loading)
	a.loading = nil
}
