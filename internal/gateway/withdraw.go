package gateway

import (
	"context"
	"sync"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A sessionTable holds the workload's connections, so that they can be reset when their target is
// withdrawn. That works for any protocol whose handler ends with the context that it was given.
type sessionTable struct {
	mu   sync.Mutex
	open map[*context.CancelFunc]proto.Target
}

// add returns the context of a connection. It comes before the dial, so that no withdrawal can miss that.
func (t *sessionTable) add(ctx context.Context, target proto.Target) (_ context.Context, remove func()) {
	ctx, cancel := context.WithCancel(ctx)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.open[&cancel] = target
	return ctx, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.open, &cancel)
		cancel()
	}
}

func (t *sessionTable) reset(target proto.Target) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for cancel, its := range t.open {
		if its == target {
			(*cancel)()
		}
	}
}

// serveWithdrawals resets the connections to each target that the supervisor names, until that has gone.
func (g *gateway) serveWithdrawals(ctx context.Context) {
	for {
		target, err := proto.OpWithdrawn.Call(ctx, g.supervisor, wire.None{})
		if err != nil {
			return
		}
		g.sessions.reset(target)
	}
}
