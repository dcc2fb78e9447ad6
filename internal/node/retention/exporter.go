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

// A Coverage is how much of a record a sink keeps. Each includes those before it.
type Coverage int

// The coverages.
const (
	Nothing     Coverage = iota // no copy that outlasts the node's
	Events                      // the audit log's events
	WholeRecord                 // every file, with the task's work

	// unexportable is needed by a record whose task left work on the node that is not in it.
	unexportable
)

// A Sink is somewhere that records go.
type Sink interface {
	// Name is a word that stays the same from one release to the next.
	Name() string
	// Keeps says how much of a record is safe once it has been delivered.
	Keeps() Coverage
	// Deliver is called when a record has grown, and again after each failure. It
	// may advance the cursor at, which is stored even if it fails. Final says that
	// the record will not change, so no call follows a success. If the
	// plugin dies, the latest call may be repeated.
	Deliver(ctx context.Context, e Entry, at *record.Cursor, final bool) error
}

// progress is what is stored of a delivery.
type progress struct {
	At   record.Cursor `json:"at"`
	Done bool          `json:"done"`
	// Flawed says that delivery was given up, because the record is damaged.
	Flawed bool `json:"flawed,omitempty"`
}

// A delivery tracks the sending of one record to one sink, until the sink has all of it.
type delivery struct {
	Entry

	mu sync.Mutex // held during a delivery
	progress
	seen    int64 // the size of the log at the last success
	backoff time.Duration
	retry   time.Time
}

// An exporter delivers records to one sink.
type exporter struct {
	sink     Sink
	isFinal  func(Entry) bool
	log      hclog.Logger
	failures atomic.Int64

	mu      sync.Mutex
	pending map[string]*delivery // by ID
}

func (x *exporter) bookmark(e Entry) string { return e.Dir + "." + x.sink.Name() }

func (x *exporter) storedProgress(e Entry) (p progress) {
	if data, err := os.ReadFile(x.bookmark(e)); err == nil {
		_ = json.Unmarshal(data, &p) // without it, delivery starts over
	}
	return p
}

// hasAll reports whether the sink has taken a record to its end.
func (x *exporter) hasAll(e Entry) bool {
	p := x.storedProgress(e)
	return p.Done && !p.Flawed
}

func (x *exporter) add(e Entry) {
	d := &delivery{Entry: e, progress: x.storedProgress(e), seen: -1}
	if !d.Done {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.pending[e.ID] = d
	}
}

func (x *exporter) get(id string) *delivery {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.pending[id]
}

func (x *exporter) ids() []string {
	x.mu.Lock()
	defer x.mu.Unlock()
	return slices.Collect(maps.Keys(x.pending))
}

func (x *exporter) forget(id string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.pending, id)
}

// abandon is like forget, but returns only once nothing more will be written beside the record.
func (x *exporter) abandon(id string) {
	if d := x.get(id); d != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.Done = true
	}
	x.forget(id)
}

func (x *exporter) run(ctx context.Context) {
	for tick := time.Tick(pollInterval); ctx.Err() == nil; {
		for _, id := range x.ids() {
			x.deliver(ctx, id)
		}
		select {
		case <-ctx.Done():
		case <-tick:
		}
	}
}

// deliver gives the sink what is new of one record, unless it is too soon after a failure.
func (x *exporter) deliver(ctx context.Context, id string) {
	d := x.get(id)
	if d == nil || ctx.Err() != nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.Done || time.Now().Before(d.retry) {
		return
	}
	final := x.isFinal(d.Entry)
	log, err := os.Stat(filepath.Join(d.Dir, record.AuditFile))
	if err != nil && final {
		x.forget(id) // no sandbox was ever made
	}
	if err != nil || !final && log.Size() == d.seen {
		return
	}

	before := d.progress
	err = x.sink.Deliver(ctx, d.Entry, &d.At, final)
	if err != nil && ctx.Err() == nil {
		x.failures.Add(1)
		x.log.Warn("could not deliver a record", "sink", x.sink.Name(), "record", d.Dir, "error", err)
	}
	if _, permanent := errors.AsType[record.Flaw](err); err == nil || permanent {
		d.Done, d.Flawed, d.seen, d.backoff = final, permanent, log.Size(), 0
	} else {
		d.backoff = min(max(2*d.backoff, pollInterval), maxBackoff)
		d.retry = time.Now().Add(d.backoff)
	}
	if d.progress != before {
		data, _ := json.Marshal(d.progress)
		_ = os.WriteFile(x.bookmark(d.Entry), data, 0o600) // at worst something is delivered twice
	}
	if d.Done {
		x.forget(id)
	}
}
