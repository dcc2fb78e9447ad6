package policy

import (
	"slices"

	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// NarrowEgress returns the spec with no credentials, and with egress to nothing but allow. It
// fails unless the spec allowed all of that itself. The spec's restrictions stay.
func (s Spec) NarrowEgress(allow []string) (Spec, error) {
	at := newReport().field("allow")
	egress := orZero(s.Egress)
	before, after := egress.parse(newReport().field("egress")), EgressSpec{Allow: allow}.parse(at)
	if before.Observe { // enforcing its list would open the profile's private ranges
		before.Allow = nil
	}
	had, wanted := destinationsOf(before.Allow), destinationsOf(after.Allow)
	for _, d := range wanted {
		if !d.Within(had) {
			at.addf("%s is not within the template's allow list, which is: %s", message.Quote(d.String()), message.List(had))
		}
	}
	egress.Allow, egress.Rules, egress.Mode = slices.Clone(allow), nil, ""
	for _, rule := range before.Rules {
		switch {
		case rule.Host.Within(wanted):
			egress.Rules = append(egress.Rules, RuleSpec{rule.Host.String(), rule.Methods, rule.Paths})
			egress.Allow = append(egress.Allow, rule.Host.String()) // keeps a preset from adding its own rule for this host
		case slices.ContainsFunc(wanted, func(d plan.Destination) bool {
			return d.Includes(rule.Host) || rule.Host.EveryName() || rule.Host.Includes(d)
		}):
			at.addf("the template has a rule for %s: ask for all of that, or none", message.Quote(rule.Host.String()))
		}
	}
	s.Egress, s.Credentials = &egress, nil
	return s, at.err()
}

func destinationsOf(grants []plan.Grant) []plan.Destination {
	destinations := make([]plan.Destination, len(grants))
	for i, g := range grants {
		destinations[i] = g.To
	}
	return destinations
}

// DenyEgress returns the spec with more entries in its deny list.
func (s Spec) DenyEgress(deny []string) Spec {
	egress := orZero(s.Egress)
	egress.Deny = slices.Concat(egress.Deny, deny)
	s.Egress = &egress
	return s
}
