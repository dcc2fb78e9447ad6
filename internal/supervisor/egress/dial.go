package egress

import (
	"context"
	"errors"
	"fmt"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// serveDial decides on one connection, and records that before it answers.
func (h *gatewayHandler) serveDial(ctx context.Context, target gateway.Target, stream *wire.Stream) error {
	event, err := netEvent(target)
	var route gateway.Route
	access := h.Access.now.Load()
	if err == nil {
		route, event.Reason, err = h.decideDial(ctx, *access, target)
	}

	if d, ok := errors.AsType[denial](err); ok {
		h.recordDenial(ctx, event, d)
		return stream.Send(gateway.Route{Refusal: gateway.Refusal(d.reason + h.HostRequests.hint(d.code, target))})
	}
	event.Verdict = record.Allow
	if err != nil {
		event.Reason += ", but " + err.Error()
	}
	h.sanitizeAndLog(event)
	if err != nil {
		return err
	}

	for _, addr := range route.Addrs {
		release, err := h.Permit(addr)
		if err != nil {
			return fmt.Errorf("open the kernel's filter for %s: %w", addr, err)
		}
		defer release()
	}
	h.Traffic.opened(target)
	h.noteAdmission(target, route, access)
	if err := stream.Send(route); err != nil {
		return err
	}
	_, _, _ = stream.ReadFrame() // returns when the gateway is done, or gone
	return nil
}

// decideDial returns the route to a target, and why the plan allows it. An error other
// than a denial means that the target is allowed and cannot be reached.
func (h *gatewayHandler) decideDial(ctx context.Context, access plan.Access, target gateway.Target) (route gateway.Route, reason string, err error) {
	verdict := access.Connect(target)
	if err := enforce(verdict); err != nil {
		return route, "", err
	}
	if err := h.spendConnection(); err != nil {
		return route, "", err
	}
	route, err = h.route(ctx, target)
	route.Inspect, route.Intercept = verdict.Inspect, verdict.Intercept
	return route, verdict.Reason, err
}

// spendConnection counts a connection, unless that would break a budget.
func (h *gatewayHandler) spendConnection() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	budget := h.Plan.Egress.Budget
	if h.connections >= budget.Connections {
		return denyf(plan.DenyConnectionBudget, "the task has made its budget of %d connections; raise max_connections in the egress block", budget.Connections)
	}
	if !h.limiter.Allow() {
		return denyf(plan.DenyConnectionRate, "the task is over its budget of %d new connections a second; slow down, or raise max_connections_per_second in the egress block", budget.ConnectionsPerSecond)
	}
	h.connections++
	return nil
}
