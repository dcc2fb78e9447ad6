package gateway

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// traffic holds the names that have been reported, and the connections that have not.
type traffic struct {
	mu     sync.Mutex
	seed   maphash.Seed
	lookup map[uint64]bool // hashes, as the names could take megabytes
	open   map[*byteCounter]bool
}

func newTraffic() *traffic {
	return &traffic{seed: maphash.MakeSeed(), lookup: map[uint64]bool{}, open: map[*byteCounter]bool{}}
}

// reportLookup has a query recorded, of whatever type, if its name is new.
func (g *gateway) reportLookup(ctx context.Context, packet []byte) {
	var query dns.Msg
	if err := query.Unpack(packet); err != nil || len(query.Question) == 0 {
		return
	}
	question := query.Question[0]
	name := strings.ToLower(strings.TrimSuffix(question.Name, "."))

	t := g.traffic
	t.mu.Lock()
	hash := maphash.String(t.seed, name)
	isNew := !t.lookup[hash] && len(t.lookup) <= proto.MaxLookups
	if isNew {
		t.lookup[hash] = true
	}
	t.mu.Unlock()
	if isNew {
		report(ctx, g, proto.OpLookup, proto.Lookup{Name: name, Type: dns.Type(question.Qtype).String()})
	}
}

// report returns when the supervisor has recorded something, or has gone.
func report[T any](ctx context.Context, g *gateway, op wire.Op[T, wire.None], what T) {
	ctx = context.WithoutCancel(ctx) // a workload must not avoid the record by hanging up
	_ = g.reports.Acquire(ctx, 1)    // ctx never ends
	defer g.reports.Release(1)
	_, _ = op.Call(ctx, g.supervisor, what)
}

// A byteCounter counts one connection's bytes.
type byteCounter struct {
	sent, received atomic.Int64
	// end reports them. Later calls only wait for the first.
	end func(remark string)
}

func (g *gateway) startCounter(ctx context.Context, target proto.Target) *byteCounter {
	var (
		t     byteCounter
		once  sync.Once
		began = time.Now()
	)
	t.end = func(remark string) {
		once.Do(func() {
			report(ctx, g, proto.OpClosed, proto.Closed{Target: target, Sent: t.sent.Load(), Received: t.received.Load(), Duration: time.Since(began), Remark: remark})
			g.traffic.mu.Lock()
			defer g.traffic.mu.Unlock()
			delete(g.traffic.open, &t)
		})
	}
	g.traffic.mu.Lock()
	defer g.traffic.mu.Unlock()
	g.traffic.open[&t] = true
	return &t
}

// receive counts bytes that are spliced, and so never read. It is a [chargeBytes].
func (t *byteCounter) receive(n int) error {
	t.received.Add(int64(n))
	return nil
}

// serveFlush waits for the sandbox to end, and then reports the connections that are still open.
func (g *gateway) serveFlush(ctx context.Context) {
	_, stream, err := proto.OpFlush.Open(ctx, g.supervisor, wire.None{})
	if err != nil {
		return
	}
	defer stream.Close()
	g.traffic.mu.Lock()
	open := slices.Collect(maps.Keys(g.traffic.open))
	g.traffic.mu.Unlock()
	for _, t := range open {
		t.end("open until the sandbox ended")
	}
}
