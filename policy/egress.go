package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/policy/internal/glob"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
	"github.com/paddock-sandbox/paddock/policy/internal/syntax"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// EgressSpec is a job's egress block.
type EgressSpec struct {
	Allow []string   `hcl:"allow,optional"`
	Deny  []string   `hcl:"deny,optional"`
	Rules []RuleSpec `hcl:"rule,block"`
	// Standby lists the hosts that the sandbox's owner may open while it runs. It allows none.
	Standby []string `hcl:"standby,optional"`
	// Passthrough exempts hosts from inspection. It allows none.
	Passthrough []string `hcl:"passthrough,optional"`
	// AsOf is the date or time as of which registries of packages answer.
	AsOf string `hcl:"as_of,optional"`
	// Mirrors name further registries, each as KIND=URL. They allow nothing.
	Mirrors []string `hcl:"mirrors,optional"`
	// Mode is "enforce", the default, or "observe".
	Mode                    string `hcl:"mode,optional"`
	MaxConnections          int    `hcl:"max_connections,optional"`
	MaxConnectionsPerSecond int    `hcl:"max_connections_per_second,optional"`
	MaxBytesSent            string `hcl:"max_bytes_sent,optional"`
}

// RuleSpec is a rule block, in a job or a profile.
type RuleSpec struct {
	Host    string   `hcl:"host"`
	Methods []string `hcl:"methods,optional"`
	Paths   []string `hcl:"paths,optional"`
}

// parse reads the block, with no regard to any profile.
func (s EgressSpec) parse(at location) plan.Egress {
	var e plan.Egress
	for at, entry := range each(at.field("allow"), s.Allow) {
		entries, err := expand(entry)
		at.report(err)
		e.Allow = append(e.Allow, entries...)
	}
	addPresetRules(&e)
	for at, spec := range each(at.field("rule"), s.Rules) {
		if rule := spec.parse(at); rule.Host != (plan.Destination{}) {
			e.Rules = append(e.Rules, rule)
			e.Allow = append(e.Allow, plan.AllowEntry{To: rule.Host, From: "a rule"})
		}
	}
	e.Deny = parseDestinations(at.field("deny"), s.Deny, func(d plan.Destination) error {
		if d.Prefix().IsValid() && d.HasPorts() {
			return fmt.Errorf("%q: an address is denied on every port, so write %q", d, d.WithoutPorts())
		}
		return nil
	})
	e.Passthrough = parseDestinations(at.field("passthrough"), s.Passthrough, anyDestination)
	e.Standby = parseDestinations(at.field("standby"), s.Standby, anyDestination)
	e.AsOf, e.Mirrors = s.parseRegistries(at)
	switch keyword(s.Mode) {
	case "", "enforce":
	case "observe":
		e.Observe = true
	default:
		at.field("mode").reportf(`%s is not a mode: write "enforce" or "observe"`, message.Quote(s.Mode))
	}
	e.Budget = plan.NetworkBudget{
		Connections:          connectionsLimit.check(at, s.MaxConnections),
		ConnectionsPerSecond: connectionRateLimit.check(at, s.MaxConnectionsPerSecond),
		BytesSent:            bytesSentLimit.parse(at, s.MaxBytesSent, plan.ParseSize),
	}
	return e
}

// parseDestinations reads a list whose entries must also pass check.
func parseDestinations(at location, entries []string, check func(plan.Destination) error) []plan.Destination {
	var out []plan.Destination
	for at, entry := range each(at, entries) {
		entries, err := expand(entry)
		at.report(err)
		for _, allowed := range entries {
			if err := check(allowed.To); err != nil {
				at.report(err)
				continue
			}
			out = append(out, allowed.To)
		}
	}
	return out
}

// ParseDestinations reads a list of hosts, which may have presets. Setting names it in errors.
func ParseDestinations(setting string, entries []string) ([]plan.Destination, error) {
	at := newRootLocation().field(setting)
	destinations := parseDestinations(at, entries, anyDestination)
	return destinations, at.err()
}

func anyDestination(plan.Destination) error { return nil }

func parsePrefixes(at location, entries []string) []netip.Prefix {
	var out []netip.Prefix
	for at, entry := range each(at, entries) {
		prefix, err := plan.ParsePrefix(strings.TrimSpace(entry))
		if err != nil {
			at.reportf("%s: %v", message.Quote(entry), err)
			continue
		}
		out = append(out, prefix)
	}
	return out
}

func (s RuleSpec) parse(at location) plan.Rule {
	host, err := plan.ParseDestination(s.Host)
	at.field("host").report(err)
	rule := parseRequests(at, s.Methods, s.Paths)
	rule.Host = host
	return rule
}

// parseRequests returns a rule with no host.
func parseRequests(at location, methods, paths []string) (rule plan.Rule) {
	// An empty list would read as "nothing" and act as "everything".
	if methods != nil && len(methods) == 0 {
		at.field("methods").reportf("the list is empty: name some methods, or leave it out to permit all")
	}
	if paths != nil && len(paths) == 0 {
		at.field("paths").reportf("the list is empty: name some paths, or leave it out to permit all")
	}
	for at, method := range each(at.field("methods"), methods) {
		upper := strings.ToUpper(strings.TrimSpace(method))
		if !syntax.Method.MatchString(upper) {
			at.reportf(`%s is not an HTTP method: write one to an entry, such as "GET", or leave the list out to permit all`, message.Quote(method))
		}
		rule.Methods = append(rule.Methods, upper)
	}
	for at, path := range each(at.field("paths"), paths) {
		path = strings.TrimSpace(path)
		err := plan.CheckPath(path)
		if err == nil {
			err = glob.Check(path)
		}
		if err != nil {
			at.reportf("%s: %v", message.Quote(path), err)
		}
		rule.Paths = append(rule.Paths, path)
	}
	return rule
}

// checkPassthrough refuses each exemption that the profile does not permit, or that
// could have no effect because all its requests must be judged.
func (d decision) checkPassthrough(at location, e plan.Egress) {
	intercepted := slices.Clone(e.Intercept)
	for _, rule := range slices.Concat(e.Rules, orZero(e.Profile).Rules) {
		intercepted = append(intercepted, rule.Host)
	}
	permitted := orZero(e.Profile).Passthrough
	for at, entry := range each(at, orZero(d.req.Spec.Egress).Passthrough) {
		entries, _ := expand(entry) // parse has reported the error
		for _, host := range destinationsOf(entries) {
			switch {
			case !host.CoveredBy(permitted) && (!d.req.Operator || !d.hasNoProfile()):
				d.refuse(at, message.Quote(host.String()), "egress.passthrough", message.List(permitted))
			case !e.AsOf.IsZero() && slices.ContainsFunc(e.Registries(), func(r plan.Registry) bool {
				return host.WithoutPorts() == plan.DestinationOf(r.Host) && (!host.HasPorts() || host.String() == r.Endpoint().String())
			}):
				at.reportf("%s is a registry, so its TLS must be inspected while as_of is set: remove it from here", message.Quote(host.String()))
			case host.WithDefaultHTTPSPort().CoveredBy(intercepted):
				at.reportf("%s has a credential or a rule, or is in the profile's egress.intercept, so its TLS must be inspected: remove it from here",
					message.Quote(host.String()))
			}
		}
	}
}

// NarrowEgress returns the spec with no credentials, and with egress to nothing but allow. It
// fails unless the spec allowed all of that itself. The spec's restrictions stay. Its other hosts
// go on standby, but for those that would then lack a rule.
func (s Spec) NarrowEgress(allow []string) (Spec, error) {
	at := newRootLocation().field("allow")
	egress := orZero(s.Egress)
	before, after := egress.parse(newRootLocation().field("egress")), EgressSpec{Allow: allow}.parse(at)
	if before.Observe { // enforcing its list would open the profile's private ranges
		before.Allow = nil
	}
	had, wanted := destinationsOf(before.Allow), destinationsOf(after.Allow)
	for _, d := range wanted {
		if !d.Within(had) {
			at.reportf("%s is not within the template's allow list, which is: %s", message.Quote(d.String()), message.List(had))
		}
	}
	egress.Allow, egress.Rules, egress.Mode = slices.Clone(allow), nil, ""
	spare := slices.DeleteFunc(slices.Clone(had), func(d plan.Destination) bool { return d.Within(wanted) })
	for _, rule := range before.Rules {
		applies := func(d plan.Destination) bool {
			return d.Includes(rule.Host) || rule.Host.MatchesAnyName() || rule.Host.Includes(d)
		}
		switch {
		case rule.Host.Within(wanted):
			egress.Rules = append(egress.Rules, RuleSpec{rule.Host.String(), rule.Methods, rule.Paths})
			egress.Allow = append(egress.Allow, rule.Host.String()) // keeps a preset from adding its own rule for this host
		case slices.ContainsFunc(wanted, applies):
			at.reportf("the template has a rule for %s: ask for all of that, or none", message.Quote(rule.Host.String()))
		default:
			spare = slices.DeleteFunc(spare, applies)
		}
	}
	egress.Standby = nil
	for _, d := range spare {
		egress.Standby = append(egress.Standby, d.String())
	}
	s.Egress, s.Credentials = &egress, nil
	return s, at.err()
}

// AllowsEgress reports whether all of a destination is in the spec's allow list.
func (s Spec) AllowsEgress(to plan.Destination) bool {
	return to.Within(s.AllowedEgress())
}

// AllowedEgress returns the spec's allow list, with the hosts of its presets and rules.
func (s Spec) AllowedEgress() []plan.Destination {
	return destinationsOf(orZero(s.Egress).parse(newRootLocation().field("egress")).Allow)
}

func destinationsOf(entries []plan.AllowEntry) []plan.Destination {
	destinations := make([]plan.Destination, len(entries))
	for i, allowed := range entries {
		destinations[i] = allowed.To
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
