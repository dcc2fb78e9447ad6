package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/internal/message"
)

// Egress is the network part of a plan. The zero value denies everything.
type Egress struct {
	// Allow is all that the sandbox may reach, with presets expanded and the
	// hosts of its rules and credentials added.
	Allow []AllowEntry `json:"allow,omitempty"`
	// Standby lists the hosts that stay closed until the sandbox's owner opens them.
	Standby []Destination `json:"standby,omitempty"`
	// Deny and Rules are the job's own restrictions.
	Deny  []Destination `json:"deny,omitempty"`
	Rules []Rule        `json:"rules,omitempty"`
	// Profile holds the operator's restrictions. It is nil without a profile.
	Profile *ProfileEgress `json:"profile,omitempty"`
	// Intercept lists the hosts that take nothing but inspected HTTP: those that have a
	// credential, and those that the operator names. A host with a rule is intercepted as well.
	Intercept []Destination `json:"intercept,omitempty"`
	// Passthrough lists the hosts whose TLS is not inspected, unless they are intercepted.
	Passthrough []Destination `json:"passthrough,omitempty"`
	// AsOf, unless it is zero, hides the packages that were published at that time or later.
	AsOf time.Time `json:"as_of,omitzero"`
	// Mirrors are the registries of packages besides the public ones. They allow nothing.
	Mirrors []Registry `json:"mirrors,omitempty"`
	// Private lists the non-public addresses that may be dialled.
	Private []netip.Prefix `json:"private,omitempty"`
	// Observe lets through what Allow lacks. Restrictions still apply.
	Observe bool          `json:"observe,omitempty"`
	Budget  NetworkBudget `json:"budget"`
	// Operator says that the task came from `paddock run`. A denial then suggests a flag
	// of that command, and not a setting of the job.
	Operator bool `json:"operator,omitempty"`
	// OfVerifier says that the sandbox is a verifier's, whose hosts have a setting of their own.
	OfVerifier bool `json:"of_verifier,omitempty"`
}

// An AllowEntry is an allowed destination.
type AllowEntry struct {
	To Destination `json:"to"`
	// From names the preset, credential or rule that brought the destination.
	// It is empty for one that the allow list spells out.
	From string `json:"from,omitempty"`
}

// ProfileEgress is what a profile contributes to the verdicts of a plan.
type ProfileEgress struct {
	Name string `json:"name"`
	// Ceiling is what the job could have asked for. It allows nothing, and only
	// tells a denial whether the author or the operator has to act.
	Ceiling []Destination `json:"ceiling,omitempty"`
	Deny    []Destination `json:"deny,omitempty"`
	Rules   []Rule        `json:"rules,omitempty"`
	// Passthrough is what the job could have exempted from inspection. It exempts nothing.
	Passthrough []Destination `json:"passthrough,omitempty"`
}

// A NetworkBudget bounds a task's use of the network. In a plan all are positive.
type NetworkBudget struct {
	// Connections counts over the task's whole life.
	Connections          int  `json:"connections"`
	ConnectionsPerSecond int  `json:"connections_per_second"`
	BytesSent            Size `json:"bytes_sent"`
}

// A Verdict is the answer to one question about egress. Its text is safe to
// print, and holds no secret.
type Verdict struct {
	Allow bool
	// Code is set in a denial.
	Code DenialCode
	// Reason names the host and the entry or rule that decided.
	Reason string
	// Fix is the change that would turn a denial into a permission.
	Fix string
	// Inspect says that TLS on an allowed connection is terminated, so that
	// [Egress.Request] can judge each request inside it.
	Inspect bool
	// Intercept says, besides, that the connection must carry HTTP.
	Intercept bool
}

// Connect judges a TCP connection by the name or IP literal that the workload
// asked for. What a name resolves to must then pass [Egress.Address].
func (e Egress) Connect(host Host, port uint16) Verdict {
	endpoint, target := Endpoint{Host: host, Port: port}, DestinationOf(host)
	if !endpoint.Valid() { // another spelling of a name would slip past the deny lists
		return Verdict{Code: DenyInvalidTarget, Reason: message.Quote(endpoint.String()) + " is not a canonical host and port", Fix: "use a valid name, and a port from 1 to 65535"}
	}
	restricts := func(d Destination) bool { return d.restricts(target, port) }

	intercept := slices.ContainsFunc(e.Intercept, restricts) || e.IsDated(endpoint)
	for _, layer := range e.layers() {
		if i := slices.IndexFunc(layer.Deny, restricts); i >= 0 {
			return layer.denied(endpoint.String(), layer.Deny[i])
		}
		intercept = intercept || len(layer.rulesFor(endpoint)) > 0
	}
	v := e.checkAllowList(endpoint)
	if !v.Allow {
		return v
	}
	addr, literal := host.Addr()
	if literal {
		if v := e.Address(host, addr, false); !v.Allow {
			return v
		}
	}
	// Observe mode opens a registry's address too, where unread TLS could ask for it by name.
	intercept = intercept || literal && port == 443 && e.Observe && !e.AsOf.IsZero()
	v.Intercept = intercept
	v.Inspect = intercept || !literal && !slices.ContainsFunc(e.Passthrough, restricts)
	return v
}

// AllowsName reports whether a connection to some port of host might be allowed.
func (e Egress) AllowsName(host Host) bool {
	target := DestinationOf(host)
	for _, layer := range e.layers() {
		if target.CoveredBy(layer.Deny) {
			return false
		}
	}
	return e.Observe || slices.ContainsFunc(e.Allow, func(entry AllowEntry) bool { return entry.To.Includes(target) })
}

// PassthroughFix says what would exempt an allowed endpoint from inspection.
func (e Egress) PassthroughFix(endpoint Endpoint) string {
	if e.IsDated(endpoint) {
		return "egress.passthrough cannot exempt a registry while egress.as_of is set"
	}
	if e.Connect(endpoint.Host, endpoint.Port).Intercept {
		return "egress.passthrough cannot exempt a host that has a credential or a rule, or is in the profile's egress.intercept"
	}
	entry, target := endpoint.Entry(), DestinationOf(endpoint.Host)
	permitted := e.Profile == nil && e.Operator
	if e.Profile != nil {
		if !target.CoveredBy(e.Profile.Passthrough) {
			entry = endpoint.String()
		}
		target.ports = portRange{endpoint.Port, endpoint.Port}
		permitted = target.CoveredBy(e.Profile.Passthrough)
	}
	fix := fmt.Sprintf("add %q to egress.passthrough in the job", entry)
	if e.Operator {
		fix = fmt.Sprintf("pass --passthrough %s (egress.passthrough)", printable.Word(entry))
	}
	if !permitted {
		fix += ", once the operator has added it to egress.passthrough in the profile"
	}
	return "to leave its TLS alone, " + fix
}

// checkAllowList looks an endpoint up in the allow list.
func (e Egress) checkAllowList(endpoint Endpoint) Verdict {
	target := DestinationOf(endpoint.Host)
	reason := fmt.Sprintf("%s is not in the allow list", endpoint)
	for _, entry := range e.Allow {
		switch {
		case entry.To.opens(target, endpoint.Port):
			return Verdict{Allow: true, Reason: fmt.Sprintf("%s is allowed by %s", endpoint, entry)}
		case entry.To.Includes(target):
			reason = fmt.Sprintf("%s is not in the allow list: %s does not cover port %d", endpoint, entry, endpoint.Port)
		}
	}
	if e.Observe {
		return Verdict{Allow: true, Reason: fmt.Sprintf("%s is not in the allow list, and observe mode lets it through", endpoint)}
	}
	return Verdict{Code: DenyNotAllowed, Reason: reason, Fix: e.allowFix(endpoint)}
}

func (e Egress) allowFix(endpoint Endpoint) string {
	entry, permitted := endpoint.Entry(), true
	if e.Profile != nil {
		target := DestinationOf(endpoint.Host)
		bothWebPorts := target.Within(e.Profile.Ceiling)
		target.ports = portRange{endpoint.Port, endpoint.Port}
		permitted = target.Within(e.Profile.Ceiling)
		if permitted && !bothWebPorts {
			entry = endpoint.String()
		}
	}
	fix := fmt.Sprintf("add egress { allow = [%q] } to the job", entry)
	switch {
	case e.OfVerifier && e.Operator:
		fix = "pass --verifier-allow " + printable.Word(entry)
	case e.OfVerifier:
		fix = fmt.Sprintf("add allow = [%q] to the job's verifier block", entry)
	case e.Operator:
		fix = "pass --allow " + printable.Word(entry)
	}
	if !permitted {
		fix += fmt.Sprintf(", once the operator has added %q to egress.allow in profile %q", entry, e.Profile.Name)
	}
	return fix
}

// Request judges one HTTP request, and the connection that carries it. The path
// is as sent, without its query, and must be forwarded unchanged.
func (e Egress) Request(host Host, port uint16, method, escapedPath string) Verdict {
	v := e.Connect(host, port)
	if !v.Allow {
		return v
	}
	endpoint := Endpoint{Host: host, Port: port}
	for _, layer := range e.layers() {
		rules := layer.rulesFor(endpoint)
		if len(rules) == 0 {
			continue
		}
		request := describeRequest(endpoint, method, escapedPath)
		switch ok, err := permitsForms(rules, method, escapedPath, host == GitHubAPI); {
		case err != nil:
			return ambiguousPath("%s cannot be checked against the path rules of %s: %v", request, layer.owner, err)
		case !ok:
			return Verdict{
				Code:   DenyNoRule,
				Reason: fmt.Sprintf("%s matches no rule of %s, which permits %s", request, layer.owner, message.List(rules)),
				Fix:    fmt.Sprintf("add %s to the egress block of %s", ruleFor(endpoint, method, escapedPath), layer.owner),
			}
		}
		v.Reason = fmt.Sprintf("%s is allowed by a rule of %s", request, layer.owner)
	}
	return v
}

func (entry AllowEntry) String() string {
	if entry.From == "" {
		return fmt.Sprintf("%q", entry.To)
	}
	return fmt.Sprintf("%q (from %s)", entry.To, entry.From)
}

// A layer is one party's restrictions. Every layer must agree.
type layer struct {
	owner string
	Deny  []Destination
	Rules []Rule
}

// layers puts the profile first, because a job's author cannot fix what it denies.
func (e Egress) layers() []layer {
	job := layer{"the job", e.Deny, e.Rules}
	if e.Profile == nil {
		return []layer{job}
	}
	return []layer{{fmt.Sprintf("profile %q", e.Profile.Name), e.Profile.Deny, e.Profile.Rules}, job}
}

func (l layer) denied(subject string, by Destination) Verdict {
	return Verdict{
		Code:   DenyListed,
		Reason: fmt.Sprintf("%s matches %q in the deny list of %s", subject, by, l.owner),
		Fix:    fmt.Sprintf("remove %q from egress.deny in %s", by, l.owner),
	}
}

func (l layer) rulesFor(endpoint Endpoint) []Rule {
	target := DestinationOf(endpoint.Host)
	var rules []Rule
	for _, r := range l.Rules {
		if r.Host.restricts(target, endpoint.Port) {
			rules = append(rules, r)
		}
	}
	return rules
}

// Or takes from other what b leaves unset.
func (b NetworkBudget) Or(other NetworkBudget) NetworkBudget {
	return NetworkBudget{
		Connections:          cmp.Or(b.Connections, other.Connections),
		ConnectionsPerSecond: cmp.Or(b.ConnectionsPerSecond, other.ConnectionsPerSecond),
		BytesSent:            cmp.Or(b.BytesSent, other.BytesSent),
	}
}
