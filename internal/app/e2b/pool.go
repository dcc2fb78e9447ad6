package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	// A sandbox that is nobody's lives for spareLife after a pool last renewed it. So
	// whatever becomes of a server, it leaves none for long.
	spareLife     = 2 * time.Minute
	renewInterval = 15 * time.Second
	// maxFilling is how many sandboxes one pool starts at once.
	maxFilling = 4
	// headStart is how long a taker's first command has before a refill competes with it.
	// A pool that is empty, or is drawn on again, does not wait.
	headStart = 50 * time.Millisecond
)

// unowned is the condition on which a sandbox can be claimed.
var unowned = map[string]string{labelOwner: ""}

// bespoke is the recipe of a sandbox that was started for a caller.
const bespoke = "bespoke"

// recipeOf is the same for requests whose sandboxes can stand in for each other.
// Servers that place their sandboxes differently share none.
func (s *Server) recipeOf(request policy.Request) string {
	encoded, _ := json.Marshal(struct { // nothing in it can fail
		policy.Request
		Placement client.Placement `json:",omitzero"`
	}{request, s.Client.Placement()})
	return digest(encoded)
}

func digest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
}

// A pool keeps never-used sandboxes of one template running in one namespace. A nil
// pool is an empty one.
type pool struct {
	server   *Server
	template policy.Template
	recipe   string
	drawn    chan struct{} // wakes run

	mu     sync.Mutex
	spares []spare // oldest first
}

type spare struct {
	box               *client.Sandbox
	started, deadline time.Time
}

// stale is true of one that has used up half of its template's timeout.
func (s spare) stale() bool { return time.Since(s.started) > time.Until(s.deadline) }

func newPool(s *Server, t policy.Template) *pool {
	return &pool{server: s, template: t, recipe: s.recipeOf(t.Request), drawn: make(chan struct{}, 1)}
}

func (s *Server) poolFor(recipe string) *pool {
	for _, p := range s.pools {
		if p.recipe == recipe {
			return p
		}
	}
	return nil
}

func (p *pool) all() []spare {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.spares)
}

func (p *pool) holds(box *client.Sandbox) bool {
	return slices.ContainsFunc(p.all(), func(s spare) bool { return s.box.ID == box.ID })
}

// adopt reports whether the pool had room for a sandbox.
func (p *pool) adopt(box *client.Sandbox, d control.Description) bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.ContainsFunc(p.spares, func(s spare) bool { return s.box.ID == box.ID }) {
		return true
	}
	if len(p.spares) >= p.template.Warm {
		return false
	}
	p.spares = append(p.spares, spare{box, d.StartedAt, d.Deadline})
	return true
}

// take removes the oldest spare that is as wanted. Only a claim makes it the taker's,
// since other servers may hold it too.
func (p *pool) take(wanted func(spare) bool) (*client.Sandbox, bool) {
	if p == nil {
		return nil, false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.spares, wanted)
	if i < 0 {
		return nil, false
	}
	box := p.spares[i].box
	p.spares = slices.Delete(p.spares, i, i+1)
	select {
	case p.drawn <- struct{}{}:
	default:
	}
	return box, true
}

func (p *pool) run(ctx context.Context) {
	log := p.server.Log.With("template", p.template.Name, "namespace", p.template.Request.Namespace)
	var tending sync.WaitGroup
	tending.Go(func() { // apart, since a fill may take longer than a spare lives
		for sleep(ctx, nil, renewInterval) {
			p.tend(ctx)
		}
	})
	for ctx.Err() == nil {
		if missing := p.template.Warm - len(p.all()); missing == 0 {
			if sleep(ctx, p.drawn, renewInterval) && len(p.all()) > 0 {
				sleep(ctx, p.drawn, headStart)
			}
		} else if err := p.fill(ctx, min(missing, maxFilling)); err != nil && ctx.Err() == nil {
			log.Warn("the warm pool cannot be filled", "error", err)
			sleep(ctx, nil, renewInterval)
		} else if len(p.all()) == p.template.Warm {
			log.Info("the warm pool is full", "sandboxes", p.template.Warm)
		}
	}
	tending.Wait()
	inquire(context.WithoutCancel(ctx), p.all(), func(ctx context.Context, _ int, s spare) { p.server.discard(ctx, s.box) })
}

// sleep waits for d or for wake, and reports whether ctx has lasted.
func sleep(ctx context.Context, wake <-chan struct{}, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func (p *pool) fill(ctx context.Context, n int) error {
	errs := make([]error, n)
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() {
			errs[i] = p.server.start(ctx, client.Spec{Request: p.template.Request}, p.recipe, func(box *client.Sandbox) error {
				d, err := p.server.renew(ctx, box)
				if err == nil && !p.adopt(box, d) {
					p.server.discard(ctx, box)
				}
				return err
			})
		})
	}
	group.Wait()
	return cmp.Or(errs...)
}

// tend renews the spares, and drops those that are stale, gone or somebody's.
func (p *pool) tend(ctx context.Context) {
	inquire(ctx, p.all(), func(ctx context.Context, _ int, s spare) {
		if _, err := p.server.renew(ctx, s.box); s.stale() || hasEnded(err) || errors.Is(err, wire.Conflict) {
			if _, ours := p.take(func(other spare) bool { return other.box.ID == s.box.ID }); ours {
				p.server.discard(ctx, s.box)
			}
		}
	})
}

func (s *Server) renew(ctx context.Context, box *client.Sandbox) (control.Description, error) {
	return box.Amend(ctx, control.Amendment{If: unowned, Expiry: &control.Expiry{After: spareLife}})
}

// discard removes a spare if it can claim it first. One that does not answer is left to
// expire, and one that has ended keeps its record: either may have become somebody's.
func (s *Server) discard(ctx context.Context, box *client.Sandbox) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	_, err := box.Amend(ctx, control.Amendment{
		If: unowned, Labels: map[string]string{labelOwner: "-"}, Expiry: &control.Expiry{After: spareLife},
	})
	if err == nil {
		s.remove(ctx, box)
	}
}

// remove leaves nothing of a sandbox that nobody has used, even if ctx has ended.
func (s *Server) remove(ctx context.Context, box *client.Sandbox) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	if err := box.Remove(ctx); err != nil {
		s.Log.Warn("an unused sandbox cannot be removed", "sandbox", box.Name, "error", err)
	}
}
