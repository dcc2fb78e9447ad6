package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/semaphore"
)

const (
	// watchLife bounds what a watch can miss, such as the collection of an allocation that never
	// started, and how long one lasts that nobody reads.
	watchLife = 10 * time.Minute
	// watchRest is how long after a failed start there is no other.
	watchRest = time.Minute
	// maxLag is how long an event may take, before its watch counts as broken.
	maxLag = 5 * time.Second
	// usualLag is how long a reader waits for an event that may never come, as when it is of a
	// namespace that the token cannot read.
	usualLag = 100 * time.Millisecond
	// maxBacklog is how many batches of events can wait for a watch's first listing.
	maxBacklog = 1 << 14
	// unknownVersion is the JobVersion of an allocation that came in an event, which has none.
	unknownVersion = math.MaxUint64
)

// watchSlots keeps a process's watches well below the 100 connections that Nomad allows one address.
var watchSlots = semaphore.NewWeighted(32)

var errLagging = errors.New("the event stream is behind the servers")

// Watch has a client of Nomad follow the event stream until ctx ends, in place of listing the
// allocations for each call. It is for programs that keep running, and comes before any other call.
func (c *Client) Watch(ctx context.Context) {
	if cluster, ok := c.backend.(*cluster); ok {
		cluster.watcher = &watcher{ctx: ctx, api: cluster.api}
	}
}

// A watcher starts a watch whenever one is needed. It belongs to one token.
type watcher struct {
	ctx context.Context //nolint:containedctx // watches outlive the calls that start them
	api *nomad.Client

	mu     sync.Mutex
	latest *watch
}

// A watch is a copy of the live allocations that a token can read, which one listing fills and
// one event stream keeps current.
type watch struct {
	began      time.Time
	namespaces []string      // those that the token could read at the start
	listed     chan struct{} // closed after the listing
	done       <-chan struct{}
	stop       func()

	mu      sync.Mutex
	live    map[string]*nomad.AllocationListStub // by ID
	index   uint64                               // of the latest change that it has
	changed chan struct{}                        // closed and replaced with each change
	due     uint64                               // an index that it must reach before it is read
	awaited uint64                               // the latest index that it was given usualLag to reach
	endings map[string]int                       // by node, how many allocations have ended and saved sandboxes were removed
	saved   map[savedKey]savedAnswer
}

// current returns a watch that is up to date for a namespace or, if that is empty, for all, and
// the namespaces that may be read from it. Nomad decides that anew for each call.
//
// It returns nil if the caller must ask Nomad itself, and so learn the reason: the client does
// not watch, the process has too many watches, or Nomad is away or refuses.
func (r *watcher) current(ctx context.Context, namespace string) (*watch, []string) {
	if r == nil {
		return nil, nil
	}
	h, err := readHead(ctx, r.api, namespace)
	if err != nil {
		return nil, nil
	}
	for range 2 { // the second watch is a new one
		w := r.get(ctx)
		if w == nil {
			break
		}
		err := w.catchUp(ctx, h)
		if err == nil {
			return w, h.namespaces
		}
		if ctx.Err() != nil {
			break
		}
		w.stop()
	}
	return nil, nil
}

// get returns the running watch, which it starts if there is none, or nil.
func (r *watcher) get(ctx context.Context) *watch {
	if w := r.running(); w != nil || r.isResting() {
		return w
	}
	h, err := readHead(ctx, r.api, "")
	if err != nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest != nil && !isClosed(r.latest.done) {
		return r.latest
	}
	if !watchSlots.TryAcquire(1) {
		return nil
	}
	life, stop := context.WithTimeout(r.ctx, watchLife)
	w := &watch{
		began: time.Now(), namespaces: h.namespaces, listed: make(chan struct{}), done: life.Done(), stop: stop, changed: make(chan struct{}),
		live: map[string]*nomad.AllocationListStub{}, endings: map[string]int{}, saved: map[savedKey]savedAnswer{},
	}
	go func() {
		defer watchSlots.Release(1)
		defer stop()
		w.run(life, r.api)
	}()
	r.latest = w
	return w
}

func (r *watcher) running() *watch {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest == nil || isClosed(r.latest.done) {
		return nil
	}
	return r.latest
}

// isResting reports whether a watch has lately failed to start, as where the event stream is off.
func (r *watcher) isResting() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.latest != nil && isClosed(r.latest.done) && !isClosed(r.latest.listed) && time.Since(r.latest.began) < watchRest
}

// expect makes later readers wait for a change to an allocation that the caller has seen.
func (r *watcher) expect(index uint64) {
	if w := r.running(); w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.due = max(w.due, index)
	}
}

// A head says how far the servers are.
type head struct {
	namespaces []string // those that the token can read
	newest     uint64   // the index of the last change to the newest allocation of any of those
	table      uint64   // the index of the last change to any allocation at all
}

// readHead asks for one allocation of each namespace, which the servers take from an index.
func readHead(ctx context.Context, api *nomad.Client, namespace string) (h head, err error) {
	err = eachNamespace(ctx, api, namespace, func(namespace string) error {
		q := query(ctx, namespace)
		q.Reverse, q.PerPage, q.Params = true, 1, map[string]string{"task_states": "false"}
		stubs, meta, err := api.Allocations().List(q)
		if _, err := fromServers(stubs, meta, err); err != nil {
			return err
		}
		h.namespaces, h.table = append(h.namespaces, namespace), max(h.table, meta.LastIndex)
		for _, stub := range stubs {
			h.newest = max(h.newest, stub.ModifyIndex)
		}
		return nil
	})
	return h, err
}

// An eventBatch is a line of the event stream. A heartbeat has no events.
type eventBatch struct {
	Index  uint64
	Events []struct {
		Payload struct{ Allocation *nomad.AllocationListStub }
	}
}

// run returns when the stream ends, as it does if Nomad stops, drops an event or withdraws the
// token. It subscribes before it lists, so that no change falls between the two.
func (w *watch) run(ctx context.Context, api *nomad.Client) {
	q := query(ctx, nomad.AllNamespacesNamespace)
	q.Params = map[string]string{"topic": string(nomad.TopicAllocation)}
	impatience := time.AfterFunc(maxLag, w.stop)
	stream, err := api.Raw().Response("/v1/event/stream", q)
	impatience.Stop()
	if err != nil {
		return
	}
	defer stream.Close()
	batches := make(chan eventBatch, maxBacklog)
	go func() {
		defer close(batches)
		defer w.stop()
		_ = eachLine(func(batch eventBatch) {
			for _, event := range batch.Events {
				if stub := event.Payload.Allocation; stub != nil {
					trim(stub).JobVersion = unknownVersion
				}
			}
			select {
			case batches <- batch:
			case <-ctx.Done():
			}
		})(stream)
	}()

	stubs, index, err := listLive(ctx, api, "")
	if err != nil {
		return
	}
	w.apply(index, stubs)
	close(w.listed)
	for batch := range batches {
		if batch.Index <= index {
			continue
		}
		var changed []*nomad.AllocationListStub
		for _, event := range batch.Events {
			if stub := event.Payload.Allocation; stub != nil {
				changed = append(changed, stub)
			}
		}
		w.apply(batch.Index, changed)
	}
}

func (w *watch) apply(index uint64, stubs []*nomad.AllocationListStub) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, stub := range stubs {
		old := w.live[stub.ID]
		switch {
		case old != nil && old.ModifyIndex > stub.ModifyIndex: // a later page of the listing was ahead
		case isLive(stub.ClientStatus):
			w.live[stub.ID] = stub
		default:
			delete(w.live, stub.ID)
			w.endings[stub.NodeID]++
		}
	}
	w.index = max(w.index, index)
	close(w.changed)
	w.changed = make(chan struct{})
}

// catchUp returns once the watch has every allocation that there was at h, and every end that
// this client has waited for. Any other change gets usualLag to arrive.
func (w *watch) catchUp(ctx context.Context, h head) error {
	for _, namespace := range h.namespaces {
		if !slices.Contains(w.namespaces, namespace) {
			return fmt.Errorf("the watch began without the namespace %s", namespace)
		}
	}
	select {
	case <-w.listed:
	case <-w.done:
		return errLagging
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	w.mu.Lock()
	due, isAwaited := max(w.due, h.newest), h.table <= w.awaited
	w.mu.Unlock()
	if !w.reaches(ctx, due, maxLag) {
		return errLagging
	}
	if !isAwaited && !w.reaches(ctx, h.table, usualLag) && ctx.Err() == nil {
		w.mu.Lock()
		w.awaited = max(w.awaited, h.table)
		w.mu.Unlock()
	}
	if isClosed(w.done) {
		return errLagging
	}
	return nil
}

// reaches reports whether the watch gets to an index within patience.
func (w *watch) reaches(ctx context.Context, index uint64, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		w.mu.Lock()
		isThere, changed := w.index >= index, w.changed
		w.mu.Unlock()
		if isThere {
			return true
		}
		select {
		case <-changed:
		case <-w.done:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// allocations returns the live ones of some namespaces, oldest first. The caller must not change them.
func (w *watch) allocations(namespaces []string) (stubs []*nomad.AllocationListStub) {
	w.mu.Lock()
	for _, stub := range w.live {
		if slices.Contains(namespaces, stub.Namespace) {
			stubs = append(stubs, stub)
		}
	}
	w.mu.Unlock()
	slices.SortFunc(stubs, func(a, b *nomad.AllocationListStub) int {
		return cmp.Or(cmp.Compare(a.CreateIndex, b.CreateIndex), cmp.Compare(a.ID, b.ID))
	})
	return stubs
}
