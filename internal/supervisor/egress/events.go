package egress

import (
	"context"
	"strings"
	"unicode"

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

// The most bytes of each field that are recorded.
const (
	maxMethod = 32
	maxModel  = 128
	maxPath   = 1024
	maxReason = 1024
)

// netEvent starts the event about a target. It fails unless the host is in the
// canonical form that rules are matched against, as an honest gateway's is.
func netEvent(target gateway.Target) (record.Event, error) {
	event := record.Event{Type: record.TypeNet, Port: target.Port}
	if host, err := plan.ParseHost(string(target.Host)); err != nil || host != target.Host {
		return event, refusef("the gateway asked for %.255q, which is not a host in canonical form", target.Host)
	}
	event.Host = string(target.Host)
	return event, nil
}

// record bounds the text of an event, which may be the workload's, and records it.
func (s *server) record(e record.Event) {
	e.Source = record.Host
	e.Truncated = len(e.Method) > maxMethod || len(e.Path) > maxPath || len(e.Reason) > maxReason
	e.Method, e.Path, e.Reason = printable(e.Method, maxMethod), printable(e.Path, maxPath), printable(e.Reason, maxReason)
	e.ModelUse.Model = printable(e.ModelUse.Model, maxModel)
	s.Record(e)
}

func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if r == unicode.ReplacementChar || !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, text[:min(len(text), limit)])
}

// deny records that e was refused.
func (s *server) deny(ctx context.Context, e record.Event, why gateway.Refusal) {
	_ = s.denials.Wait(ctx) // cut short only when the sandbox ends
	e.Verdict, e.Reason = record.Deny, string(why)
	s.record(e)
}

func (s *server) serveDeny(ctx context.Context, d gateway.Denial) (wire.None, error) {
	event, _ := netEvent(d.Target) // some denials have no host
	s.deny(ctx, event, d.Reason)
	return wire.None{}, nil
}

// refusal returns nil if v allows, and otherwise its reason and its fix.
func refusal(v plan.Verdict) error {
	switch {
	case v.Allow:
		return nil
	case v.Fix == "":
		return gateway.Refusal(v.Reason)
	}
	return gateway.Refusal(v.Reason + "; " + v.Fix)
}
