package egress

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// HeaderRules are the headers that a sandbox's owner has added to its requests. The zero value
// has none. It is safe for concurrent use.
type HeaderRules struct {
	mu    sync.Mutex
	rules []control.HeaderRule
}

// Set replaces the rules, unless one of them could not apply under the plan.
func (h *HeaderRules) Set(p plan.Plan, rules []control.HeaderRule) error {
	for _, rule := range rules {
		if err := rule.Check(); err != nil {
			return err
		}
		for _, c := range p.Credentials {
			if slices.ContainsFunc(c.Hosts(), rule.Host.Overlaps) {
				return wire.Denied.Errorf("%s gets the operator's credential %q, so no rule may set its headers", rule.Host, c.Name)
			}
		}
		if rule.Host.Prefix().IsValid() || slices.ContainsFunc(p.Egress.Passthrough, rule.Host.Overlaps) {
			return wire.Invalid.Errorf("TLS to %s is not inspected, so no header can be set on it: name a host that is not in egress.passthrough", rule.Host)
		}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.rules = rules
	return nil
}

func (h *HeaderRules) find(target gateway.Target) (control.HeaderRule, bool) {
	if h == nil {
		return control.HeaderRule{}, false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	endpoint := plan.DestinationOf(target.Host).WithDefaultPort(target.Port)
	for _, rule := range h.rules {
		if endpoint.Within([]plan.Destination{rule.Host}) {
			return rule, true
		}
	}
	return control.HeaderRule{}, false
}

// addOwnersHeaders decides on an allowed request to a host that has no credential.
func (c *call) addOwnersHeaders() (decision gateway.RequestDecision) {
	rule, found := c.Headers.find(c.Target)
	if !found || !c.TLS || c.asksForEcho() {
		return decision
	}
	decision.Header = http.Header{}
	for name, value := range rule.Header {
		decision.Header.Set(name, value)
		for _, secret := range rule.Secrets {
			if strings.Contains(value, secret) {
				decision.Secrets = append(decision.Secrets, toMask(secret, headerEchoes(http.CanonicalHeaderKey(name), value)...)...)
			}
		}
	}
	if len(rule.Secrets) > 0 {
		c.event.Reason = "with its owner's secrets: " + strings.Join(slices.Sorted(maps.Keys(rule.Secrets)), ", ")
	}
	return decision
}
