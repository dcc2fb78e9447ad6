package egress

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Denials count against no budget. A flood of them is slowed down instead, so
// that each can still be recorded.
const (
	denialsPerSecond = 100
	denialBurst      = 1000
)

// A denial is the error for something that is not allowed. Any other error is a
// failure to do something that is.
type denial struct {
	code       plan.DenialCode
	reason     string
	retryAfter time.Duration // zero unless waiting will help
}

func (d denial) Error() string { return d.reason }

func denyf(code plan.DenialCode, format string, args ...any) error {
	return denial{code: code, reason: fmt.Sprintf(format, args...)}
}

// enforce returns nil if v allows, and otherwise a denial with its reason and its fix.
func enforce(v plan.Verdict) error {
	if v.Allow {
		return nil
	}
	return denyf(v.Code, "%s; %s", v.Reason, v.Fix)
}

// recordDenial records that the connection or request in e was denied.
func (s *server) recordDenial(ctx context.Context, e record.Event, d denial) {
	_ = s.denials.Wait(ctx) // cut short only when the sandbox ends
	e.Verdict, e.Code, e.Reason = record.Deny, d.code, d.reason
	s.record(e)
}

// serveDeny records a denial that the gateway decided on by itself.
func (s *server) serveDeny(ctx context.Context, d gateway.Denial) (wire.None, error) {
	if !slices.Contains(plan.DenialCodes(), d.Code) {
		d.Code = plan.DenyGatewayFault
	}
	event, _ := netEvent(d.Target) // some denials have no host
	s.recordDenial(ctx, event, denial{code: d.Code, reason: string(d.Reason)})
	return wire.None{}, nil
}
