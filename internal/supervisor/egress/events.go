package egress

import (
	"strings"
	"unicode"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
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
		return event, denyf(plan.DenyGatewayFault, "the gateway asked for %.255q, which is not a host in canonical form", target.Host)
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
