package egress

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// liveAccess holds what a sandbox may reach now, by which every connection, request and session is judged.
// It is safe for concurrent use.
type liveAccess struct {
	now atomic.Pointer[plan.Access]

	mu sync.Mutex
	// changed is closed and replaced at each change.
	changed chan struct{}
}

func newLiveAccess(a plan.Access) *liveAccess {
	l := &liveAccess{changed: make(chan struct{})}
	l.now.Store(&a)
	return l
}

func (l *liveAccess) get() plan.Access { return *l.now.Load() }

// update must replace the slices that it changes, since readers share them.
func (l *liveAccess) update(change func(*plan.Access)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	next := l.get()
	change(&next)
	l.now.Store(&next)
	l.notifyLocked()
}

func (l *liveAccess) notify() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.notifyLocked()
}

func (l *liveAccess) notifyLocked() {
	close(l.changed)
	l.changed = make(chan struct{})
}

func (l *liveAccess) nextChange() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.changed
}

// An admission is how the open connections to one target were let through.
type admission struct {
	// by is the access that last judged the oldest of them.
	by *plan.Access
	// addrs are where the target was found. There are none behind a proxy.
	addrs map[netip.Addr]bool
}

// admissions holds the targets to which connections are open, and have not been withdrawn.
type admissions struct {
	mu       sync.Mutex
	byTarget map[gateway.Target]*admission
}

// noteAdmission notes a connection that some access allowed, which may no longer be the current one.
func (h *gatewayHandler) noteAdmission(target gateway.Target, route gateway.Route, by *plan.Access) {
	h.admitted.mu.Lock()
	defer h.admitted.mu.Unlock()
	a := h.admitted.byTarget[target]
	if a == nil {
		a = &admission{by: by, addrs: map[netip.Addr]bool{}}
		h.admitted.byTarget[target] = a
	}
	if route.Proxy == nil {
		for _, addr := range route.Addrs {
			a.addrs[addr.Addr()] = true
		}
	}
	if h.Access.now.Load() != by {
		a.by = by
		h.Access.notify()
	}
}

// forgetIfClosed is called when a connection to a target has ended.
func (h *gatewayHandler) forgetIfClosed(target gateway.Target) {
	h.admitted.mu.Lock()
	defer h.admitted.mu.Unlock()
	if !h.Traffic.isOpen(target) {
		delete(h.admitted.byTarget, target)
	}
}

// serveWithdrawn answers with the next target whose open connections are no longer allowed.
func (h *gatewayHandler) serveWithdrawn(ctx context.Context, _ wire.None) (gateway.Target, error) {
	for {
		changed := h.Access.nextChange()
		if target, v, found := h.takeWithdrawn(); found {
			event, _ := netEvent(target) // it was allowed, so it is canonical
			event.Verdict, event.Code, event.Reason = record.Deny, v.Code, "its open connections were reset, because "+v.Reason+"; "+v.Fix
			go h.sanitizeAndLog(event) // which may wait for a guest that is frozen
			return target, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return gateway.Target{}, ctx.Err()
		}
	}
}

func (h *gatewayHandler) takeWithdrawn() (gateway.Target, plan.Verdict, bool) {
	own, _ := h.ownAddrs() // without them, only the host's public addresses are judged too kindly
	h.admitted.mu.Lock()
	defer h.admitted.mu.Unlock()
	now := h.Access.now.Load()
	for target, a := range h.admitted.byTarget {
		if a.by == now {
			continue
		}
		if v := a.review(target, *now, own); !v.Allow {
			delete(h.admitted.byTarget, target)
			return target, v, true
		}
		a.by = now
	}
	return gateway.Target{}, plan.Verdict{}, false
}

// review judges the connections again. They cannot go on if their requests are now to be judged
// by other rules, since one that is in progress, such as a WebSocket, is never judged again.
func (a *admission) review(target gateway.Target, now plan.Access, own []netip.Addr) plan.Verdict {
	was, v := a.by.Connect(target), now.Connect(target)
	if !v.Allow {
		return v
	}
	if v := now.FallbacksTo(*a.by, target); !v.Allow {
		return v
	}
	if v.Inspect && !was.Inspect || v.Intercept && !was.Intercept || now.HasOtherRules(*a.by, target) {
		return plan.Verdict{Code: plan.DenyPolicyChanged, Reason: "the policy has changed how requests to this host are judged", Fix: "connect again"}
	}
	for addr := range a.addrs {
		if v := now.Address(target.Host, addr, slices.Contains(own, addr)); !v.Allow {
			return v
		}
	}
	return v
}
