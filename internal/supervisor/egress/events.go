package egress

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The most bytes of each field that are recorded.
const (
	maxLogin   = 128
	maxMethod  = 32
	maxModel   = 128
	maxPackage = 256
	maxPath    = 1024
	maxReason  = 1024
)

// netEvent starts the event about a target. It fails unless the host is in the
// canonical form that rules are matched against, as an honest gateway's is.
func netEvent(target gateway.Target) (record.Event, error) {
	event := record.Event{Type: record.TypeNet, Port: target.Port}
	if host, err := plan.ParseHost(string(target.Host)); err != nil || host != target.Host {
		return event, denyf(plan.DenyGatewayFault, "the gateway asked for %.255q, which is not a host in canonical form", target.Host)
	}
	event.Host = string(target.Host)
	return event, nil
}

// sanitizeAndLog bounds the text of an event, which may be the workload's, and logs it.
func (h *gatewayHandler) sanitizeAndLog(e record.Event) {
	e.Source = record.Host
	e.Truncated = e.Truncated || len(e.Method) > maxMethod || len(e.Path) > maxPath || len(e.Reason) > maxReason || len(e.RemoteCommand) > plan.MaxCommand
	e.Method, e.Path, e.Reason = printable(e.Method, maxMethod), printable(e.Path, maxPath), printable(e.Reason, maxReason)
	e.User, e.Database = printable(e.User, maxLogin), printable(e.Database, maxLogin)
	e.RemoteCommand = printable(e.RemoteCommand, plan.MaxCommand)
	e.ModelUse.Model = printable(e.ModelUse.Model, maxModel)
	for _, field := range []*string{&e.Package.Ecosystem, &e.Package.Name, &e.Package.Version} {
		*field = printable(*field, maxPackage)
	}
	h.LogEvent(e)
}

func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if r == unicode.ReplacementChar || !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, text[:min(len(text), limit)])
}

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
func (h *gatewayHandler) recordDenial(ctx context.Context, e record.Event, d denial) {
	_ = h.denials.Wait(ctx) // cut short only when the sandbox ends
	e.Verdict, e.Code, e.Reason = record.Deny, d.code, d.reason
	h.sanitizeAndLog(e)
}

// serveDeny records a denial that the gateway decided on by itself.
func (h *gatewayHandler) serveDeny(ctx context.Context, d gateway.Denial) (wire.None, error) {
	if !slices.Contains(plan.DenialCodes(), d.Code) {
		d.Code = plan.DenyGatewayFault
	}
	event, _ := netEvent(d.Target) // some denials have no host
	h.recordDenial(ctx, event, denial{code: d.Code, reason: string(d.Reason)})
	return wire.None{}, nil
}
