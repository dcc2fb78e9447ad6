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

// A Traffic keeps account of a sandbox's lookups and open connections. The numbers
// of bytes are the gateway's word, but it can report no more ends than it was
// allowed connections.
type Traffic struct {
	lookups atomic.Int64
	ending  chan struct{}
	settled chan struct{}
	settle  func()

	mu   sync.Mutex
	open map[gateway.Target]int
}

// NewTraffic returns a traffic for one call of [Serve].
func NewTraffic() *Traffic {
	l := &Traffic{ending: make(chan struct{}), settled: make(chan struct{}), open: map[gateway.Target]int{}}
	l.settle = sync.OnceFunc(func() { close(l.settled) })
	return l
}

// Flush has the gateway report the connections that are still open, and returns
// how many it had not reported when it was done or ctx ended. Call it once.
func (l *Traffic) Flush(ctx context.Context) (unreported int) {
	if l.count() > 0 {
		close(l.ending)
		select {
		case <-l.settled:
		case <-ctx.Done():
		}
	}
	return l.count()
}

// Busy reports whether any connection is open.
func (l *Traffic) Busy() bool { return l.count() > 0 }

func (l *Traffic) count() (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, open := range l.open {
		n += open
	}
	return n
}

func (l *Traffic) opened(target gateway.Target) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open[target]++
}

func (s *server) handleTraffic(mux wire.Mux) {
	gateway.OpLookup.Handle(mux, s.serveLookup)
	gateway.OpClosed.Handle(mux, s.serveClosed)
	gateway.OpFlush.HandleStream(mux, s.serveSettle)
}

func (s *server) serveLookup(_ context.Context, l gateway.Lookup) (wire.None, error) {
	switch n := s.Traffic.lookups.Add(1); {
	case n <= gateway.MaxLookups:
		s.record(record.Event{Type: record.TypeDNS, Host: printable(l.Name, maxName), Query: printable(l.Type, maxMethod)})
	case n == gateway.MaxLookups+1:
		s.record(record.Event{Type: record.TypeLimit, Limit: "dns", Reason: fmt.Sprintf("%d names have been looked up, and later ones are not recorded", gateway.MaxLookups)})
	}
	return wire.None{}, nil
}

func (s *server) serveClosed(_ context.Context, c gateway.Closed) (wire.None, error) {
	l := s.Traffic
	l.mu.Lock()
	defer l.mu.Unlock() // so that what Flush no longer counts is in the log
	if l.open[c.Target] == 0 {
		return wire.None{}, fmt.Errorf("no connection to %.255q is open", c.Target)
	}
	if l.open[c.Target]--; l.open[c.Target] == 0 {
		delete(l.open, c.Target)
	}
	s.record(record.Event{
		Type: record.TypeClose, Host: string(c.Target.Host), Port: c.Target.Port,
		Sent: max(0, c.Sent), Received: max(0, c.Received), Duration: max(0, c.Duration), Reason: c.Remark,
	})
	return wire.None{}, nil
}

func (s *server) serveSettle(ctx context.Context, _ wire.None, stream *wire.Stream) error {
	defer s.Traffic.settle()
	select {
	case <-s.Traffic.ending:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	_, _, _ = stream.ReadFrame() // returns when the gateway is done, or gone
	return nil
}
