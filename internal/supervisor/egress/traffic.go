package egress

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// maxName is the longest DNS name, with every byte escaped.
const maxName = 4 * 255

// Traffic counts a sandbox's lookups and open connections. Byte counts are taken on the
// gateway's word, but it cannot report more closed connections than it was allowed to open.
type Traffic struct {
	lookups     atomic.Int64
	ending      chan struct{}
	flushed     chan struct{}
	markFlushed func()

	mu   sync.Mutex
	open map[gateway.Target]int
}

// NewTraffic returns the counts for one gateway.
func NewTraffic() *Traffic {
	t := &Traffic{ending: make(chan struct{}), flushed: make(chan struct{}), open: map[gateway.Target]int{}}
	t.markFlushed = sync.OnceFunc(func() { close(t.flushed) })
	return t
}

// Flush has the gateway report the connections that are still open, and returns
// how many it had not reported when it was done or ctx ended. Call it once.
func (t *Traffic) Flush(ctx context.Context) (unreported int) {
	if t.count() > 0 {
		close(t.ending)
		select {
		case <-t.flushed:
		case <-ctx.Done():
		}
	}
	return t.count()
}

func (t *Traffic) count() (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, open := range t.open {
		n += open
	}
	return n
}

func (t *Traffic) isOpen(target gateway.Target) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.open[target] > 0
}

func (t *Traffic) opened(target gateway.Target) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open[target]++
}

func (h *gatewayHandler) serveLookup(_ context.Context, l gateway.Lookup) (wire.None, error) {
	n := h.Traffic.lookups.Add(1)
	switch {
	case n <= gateway.MaxLookups:
		h.sanitizeAndLog(record.Event{Type: record.TypeDNS, Host: printable(l.Name, maxName), Query: printable(l.Type, maxMethod)})
	case n == gateway.MaxLookups+1:
		h.sanitizeAndLog(record.Event{Type: record.TypeLimit, Limit: "dns", Reason: fmt.Sprintf("%d names have been looked up, and later ones are not recorded", gateway.MaxLookups)})
	}
	return wire.None{}, nil
}

func (h *gatewayHandler) serveClosed(_ context.Context, c gateway.Closed) (wire.None, error) {
	defer h.forgetIfClosed(c.Target)
	t := h.Traffic
	t.mu.Lock()
	defer t.mu.Unlock() // held until the event is recorded, so that Flush cannot return before that
	if t.open[c.Target] == 0 {
		return wire.None{}, wire.NotFound.Errorf("no connection to %.255q is open", c.Target)
	}
	t.open[c.Target]--
	if t.open[c.Target] == 0 {
		delete(t.open, c.Target)
	}
	h.sanitizeAndLog(record.Event{
		Type: record.TypeClose, Host: string(c.Target.Host), Port: c.Target.Port,
		Sent: max(0, c.Sent), Received: max(0, c.Received), Duration: max(0, c.Duration), Reason: c.Remark,
	})
	return wire.None{}, nil
}

func (h *gatewayHandler) serveFlush(ctx context.Context, _ wire.None, stream *wire.Stream) error {
	defer h.Traffic.markFlushed()
	select {
	case <-h.Traffic.ending:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	_, _, _ = stream.ReadFrame() // returns when the gateway is done, or gone
	return nil
}
