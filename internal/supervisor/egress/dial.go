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
	if err == nil {
		route, event.Reason, err = h.decideDial(ctx, target)
	}

	if d, ok := errors.AsType[denial](err); ok {
		h.recordDenial(ctx, event, d)
		return stream.Send(gateway.Route{Refusal: gateway.Refusal(d.reason)})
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
	if err := stream.Send(route); err != nil {
		return err
	}
	_, _, _ = stream.ReadFrame() // returns when the gateway is done, or gone
	return nil
}

// decideDial returns the route to a target, and why the plan allows it. An error other
// than a denial means that the target is allowed and cannot be reached.
func (h *gatewayHandler) decideDial(ctx context.Context, target gateway.Target) (route gateway.Route, reason string, err error) {
	verdict := h.Plan.Egress.Connect(target.Host, target.Port)
	if err := enforce(verdict); err != nil {
		return route, "", err
	}
	if err := h.spendConnection(); err != nil {
		return route, "", err
	}
	route, err = h.route(ctx, target)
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
