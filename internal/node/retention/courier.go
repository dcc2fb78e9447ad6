package retention

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	// pollInterval is how often the logs of running tasks are looked at.
	pollInterval = 500 * time.Millisecond
	// maxBackoff is the longest wait after a failed delivery.
	maxBackoff = time.Minute
)

// A Sink is somewhere that records go.
type Sink interface {
	// Name is a word that stays the same from one release to the next.
	Name() string
	// Deliver is called when a record has grown, and again after each failure. It
	// may keep its place in the log in at, which is stored even if it fails. Final
	// says that the record will not change, and then success is the end. If the
	// plugin dies, the latest call may be repeated.
	Deliver(ctx context.Context, e Entry, at *record.Cursor, final bool) error
}

// progress is what is stored of a delivery.
type progress struct {
	At   record.Cursor `json:"at"`
	Done bool          `json:"done"`
}

// A parcel is a record that a sink lacks some of.
type parcel struct {
	Entry

	mu sync.Mutex // held during a delivery
	progress
	seen    int64 // the size of the log at the last success
	backoff time.Duration
	retry   time.Time
}

// A courier takes records to one sink.
type courier struct {
	sink     Sink
	isFinal  func(Entry) bool
	log      hclog.Logger
	failures atomic.Int64

	mu      sync.Mutex
	pending map[string]*parcel // by ID
}

func newCourier(sink Sink, isFinal func(Entry) bool, log hclog.Logger) *courier {
	return &courier{sink: sink, isFinal: isFinal, log: log, pending: map[string]*parcel{}}
}

func (c *courier) bookmark(e Entry) string { return e.Dir + "." + c.sink.Name() }

func (c *courier) add(e Entry) {
	p := &parcel{Entry: e, seen: -1}
	_ = readJSON(c.bookmark(e), &p.progress) // without it, delivery starts over
	if !p.Done {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.pending[e.ID] = p
	}
}

func (c *courier) get(id string) *parcel {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pending[id]
}

func (c *courier) ids() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Keys(c.pending))
}

func (c *courier) forget(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.pending, id)
}

func (c *courier) run(ctx context.Context) {
	for tick := time.Tick(pollInterval); ctx.Err() == nil; {
		for _, id := range c.ids() {
			c.deliver(ctx, id)
		}
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
}

// deliver gives the sink what is new of one record, unless it is too soon after a failure.
func (c *courier) deliver(ctx context.Context, id string) {
	p := c.get(id)
	if p == nil || ctx.Err() != nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.Done || time.Now().Before(p.retry) {
		return
	}
	final := c.isFinal(p.Entry)
	log, err := os.Stat(filepath.Join(p.Dir, record.AuditFile))
	if err != nil && final {
		c.forget(id) // no sandbox was ever made
	}
	if err != nil || !final && log.Size() == p.seen {
		return
	}

	before := p.progress
	err = c.sink.Deliver(ctx, p.Entry, &p.At, final)
	if err != nil && ctx.Err() == nil {
		c.failures.Add(1)
		c.log.Warn("could not deliver a record", "sink", c.sink.Name(), "record", p.Dir, "error", err)
	}
	if _, hopeless := errors.AsType[record.Flaw](err); err == nil || hopeless {
		p.Done, p.seen, p.backoff = final, log.Size(), 0
	} else {
		p.backoff = min(max(2*p.backoff, pollInterval), maxBackoff)
		p.retry = time.Now().Add(p.backoff)
	}
	if p.progress != before {
		data, _ := json.Marshal(p.progress)
		_ = os.WriteFile(c.bookmark(p.Entry), data, 0o600) // at worst something is delivered twice
	}
	if p.Done {
		c.forget(id)
	}
}
