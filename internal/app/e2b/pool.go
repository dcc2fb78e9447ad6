package e2b

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

const (
	// warmTTL is how long a warm sandbox lives after its last renewal, so a server that dies
	// leaves none for long.
	warmTTL       = 2 * time.Minute
	renewInterval = 15 * time.Second
	// maxFilling is how many sandboxes one pool starts at once.
	maxFilling = 4
	// refillDelay lets the first command in a warm sandbox that was just taken run before a refill
	// competes with it. A pool does not wait if it is empty, or if another warm sandbox is taken.
	refillDelay = 50 * time.Millisecond
)

// poolID is the same for requests whose sandboxes are interchangeable. Servers that place
// their sandboxes differently share no pool, and one with variables needs the same first key.
func (s *Server) poolID(request policy.Request) string {
	encoded, _ := json.Marshal(struct { // nothing in it can fail
		policy.Request
		Placement client.Placement `json:",omitzero"`
	}{request, s.Client.Placement()})
	if len(request.Env) > 0 && len(s.Keys) > 0 {
		// The ID is in records, whose readers must not be able to test guesses at a variable.
		encoded = []byte(s.Keys[0].Token("pool " + digest(encoded)))
	}
	return digest(encoded)
}

func digest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:16])
}

// A pool keeps warm sandboxes of one template running in one namespace. A nil pool is empty and
// has no room.
type pool struct {
	server   *Server
	template policy.Template
	id       string
	taken    chan struct{} // wakes run

	mu   sync.Mutex
	warm []warmSandbox // oldest first
}

// A warmSandbox was started ahead, and has never been used.
type warmSandbox struct {
	*client.Sandbox
	started, deadline time.Time
	policyHash        string
}

// stale reports whether the warm sandbox has used up half of its template's timeout.
func (s warmSandbox) stale() bool { return time.Since(s.started) > time.Until(s.deadline) }

func withID(id string) func(warmSandbox) bool { return func(s warmSandbox) bool { return s.ID == id } }

// addPools gives a template its warm sandboxes in its request's namespace. If it has volumes, each
// key needs warm sandboxes of its own.
func (s *Server) addPools(t policy.Template) {
	if len(t.Request.Spec.Volumes) == 0 {
		s.addPool(t)
		return
	}
	for _, key := range s.Keys {
		if key.Namespace == t.Request.Namespace {
			own := t
			own.Request.Spec = t.Request.Spec.WithVolumesOf(key.Name)
			s.addPool(own)
		}
	}
}

// addPool adds one pool. Templates that differ only in name share a pool.
func (s *Server) addPool(t policy.Template) {
	id := s.poolID(t.Request)
	if twin := s.pools[id]; twin != nil {
		twin.template.Warm += t.Warm
		return
	}
	s.pools[id] = &pool{server: s, template: t, id: id, taken: make(chan struct{}, 1)}
}

func (p *pool) all() []warmSandbox {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.warm)
}

func (p *pool) has(handle *client.Sandbox) bool {
	return p != nil && slices.ContainsFunc(p.all(), withID(handle.ID))
}

// add makes a sandbox a warm sandbox if the pool has room, and reports whether it now is one.
func (p *pool) add(handle *client.Sandbox, d control.Description) bool {
	if p == nil {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if slices.ContainsFunc(p.warm, withID(handle.ID)) {
		return true
	}
	if len(p.warm) >= p.template.Warm {
		return false
	}
	p.warm = append(p.warm, warmSandbox{handle, d.StartedAt, d.Deadline, d.Plan.PolicyHash})
	return true
}

// take removes the oldest warm sandbox that is as wanted, or returns nil. Other servers may have
// it in their pools too, so it is the caller's only once assign succeeds.
func (p *pool) take(wanted func(warmSandbox) bool) *client.Sandbox {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.warm, wanted)
	if i < 0 {
		return nil
	}
	handle := p.warm[i].Sandbox
	p.warm = slices.Delete(p.warm, i, i+1)
	select {
	case p.taken <- struct{}{}:
	default:
	}
	return handle
}

// checkPolicy fails if the server's own policy is broken, and discards the warm sandboxes of p that
// another version of it decided.
func (s *Server) checkPolicy(ctx context.Context, p *pool) error {
	if s.PolicyPath == "" {
		return nil
	}
	rules, err := policy.Load(s.PolicyPath)
	if err != nil {
		s.Log.Error("the policy cannot be used, so no sandbox starts", "error", err)
		return errorf(http.StatusServiceUnavailable, "the policy cannot be used: the server's log has the cause")
	}
	for {
		handle := p.take(func(s warmSandbox) bool { return s.policyHash != rules.Hash() })
		if handle == nil {
			return nil
		}
		s.discardWarm(ctx, handle)
	}
}

// run keeps the pool full until ctx ends, and then discards its warm sandboxes.
func (p *pool) run(ctx context.Context) {
	var renewer sync.WaitGroup
	renewer.Go(func() { // on its own, since filling may take longer than a warm sandbox lives
		for sleep(ctx, nil, renewInterval) {
			p.renew(ctx)
		}
	})
	p.keepFull(ctx)
	renewer.Wait()
	forEach(context.WithoutCancel(ctx), p.all(), func(ctx context.Context, _ int, s warmSandbox) { p.server.discardWarm(ctx, s.Sandbox) })
}

func (p *pool) keepFull(ctx context.Context) {
	log := p.server.Log.With("template", p.template.Name, "namespace", p.template.Request.Namespace)
	for ctx.Err() == nil {
		missing := p.template.Warm - len(p.all())
		if missing == 0 {
			sleep(ctx, p.taken, renewInterval)
			if len(p.all()) > 0 {
				sleep(ctx, p.taken, refillDelay)
			}
			continue
		}
		var starts errgroup.Group
		for range min(missing, maxFilling) {
			starts.Go(func() error { return p.startWarm(ctx) })
		}
		if err := starts.Wait(); err != nil && ctx.Err() == nil {
			log.Warn("the warm pool cannot be filled", "error", err)
			sleep(ctx, nil, renewInterval)
		} else if len(p.all()) == p.template.Warm {
			log.Info("the warm pool is full", "sandboxes", p.template.Warm)
		}
	}
}

// sleep waits for d or for wake, and reports whether ctx is still live.
func sleep(ctx context.Context, wake <-chan struct{}, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func (p *pool) startWarm(ctx context.Context) error {
	return p.server.start(ctx, client.Spec{Request: p.template.Request}, p.id, func(handle *client.Sandbox) error {
		d, err := renewWarm(ctx, handle)
		if err != nil {
			return err
		}
		if added := p.add(handle, d); !added {
			p.server.discardWarm(ctx, handle)
		}
		return nil
	})
}

// renew extends the warm sandboxes' lives, and drops those that are stale, ended or assigned.
func (p *pool) renew(ctx context.Context) {
	forEach(ctx, p.all(), func(ctx context.Context, _ int, s warmSandbox) {
		_, err := renewWarm(ctx, s.Sandbox)
		if !s.stale() && !errors.Is(err, wire.Ended) && !errors.Is(err, wire.Conflict) {
			return
		}
		if handle := p.take(withID(s.ID)); handle != nil {
			p.server.discardWarm(ctx, handle)
		}
	})
}

func renewWarm(ctx context.Context, handle *client.Sandbox) (control.Description, error) {
	return handle.Amend(ctx, control.Amendment{If: unowned, Expiry: &control.Expiry{After: warmTTL}})
}

// discardWarm removes a warm sandbox, after giving it an owner that is no key so that no other
// server can assign it. If that fails it may be a caller's by now, and is left alone.
func (s *Server) discardWarm(ctx context.Context, handle *client.Sandbox) {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	_, err := handle.Amend(ctx, control.Amendment{
		If: unowned, Labels: map[string]string{labelOwner: "-"}, Expiry: &control.Expiry{After: warmTTL},
	})
	if err == nil {
		s.removeUnused(ctx, handle)
	}
}
