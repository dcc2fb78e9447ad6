package plan

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/sys/printable"
)

// A Permission is what a policy permits a sandbox that is already running. It only ever takes away
// from the sandbox's plan.
type Permission struct {
	PolicyHash string `json:"policy_hash"`
	// Refusal says why the policy permits the sandbox nothing, if that is so.
	Refusal string `json:"refusal,omitempty"`
	// Egress is the widest that a job could now get.
	Egress Egress `json:"egress"`
	// Credentials are those of the plan that are still permitted, as the policy now defines them.
	Credentials []Credential `json:"credentials,omitempty"`
	// HasOperators says that the policy lists a key that can grant a host.
	HasOperators bool `json:"has_operators,omitempty"`
}

// A Network is the part of a plan's hosts that the sandbox's owner wants open for now.
type Network struct {
	// Allow takes the place of the plan's allow list, if Restricted is set.
	Restricted bool          `json:"restricted,omitempty"`
	Allow      []Destination `json:"allow,omitempty"`
	Deny       []Destination `json:"deny,omitempty"`
}

// Access is what a running sandbox may reach: its plan, with all that has been taken from it
// or granted since. A restriction always wins over a grant.
type Access struct {
	Plan Plan
	// Permission is nil outside Nomad, where the policy is read only once.
	Permission *Permission
	Network    Network

	Quarantined        bool
	RevokedHosts       []Destination
	RevokedCredentials []string
	Granted            []Destination
}

// changedPolicy returns the permission, or nil if the policy is still the one that decided the plan.
func (a Access) changedPolicy() *Permission {
	if a.Permission == nil || a.Permission.PolicyHash == a.Plan.PolicyHash {
		return nil
	}
	return a.Permission
}

// egress returns the plan's, with the hosts that were added since.
func (a Access) egress() Egress {
	e := a.Plan.Egress
	e.Allow = slices.Clip(e.Allow)
	for _, d := range a.Granted {
		e.Allow = append(e.Allow, AllowEntry{To: d, From: "a grant"})
	}
	for _, d := range a.Network.Allow {
		e.Allow = append(e.Allow, AllowEntry{To: d, From: "the owner's network setting"})
	}
	return e
}

// Connect is [Egress.Connect] as things stand. The hosts of a credential go with it, so that
// the workload cannot use them with a key of its own and outside the credential's rules.
func (a Access) Connect(to Endpoint) Verdict {
	return a.judge(to, func(e Egress) Verdict { return e.Connect(to.Host, to.Port) })
}

// Request is [Egress.Request] as things stand.
func (a Access) Request(to Endpoint, method, escapedPath string) Verdict {
	return a.judge(to, func(e Egress) Verdict { return e.Request(to.Host, to.Port, method, escapedPath) })
}

func (a Access) judge(to Endpoint, ask func(Egress) Verdict) Verdict {
	if v := a.checkOrders(to); !v.Allow {
		return v
	}
	v := ask(a.egress())
	if !v.Allow {
		return v
	}
	if v := a.checkNetwork(to); !v.Allow {
		return v
	}
	p := a.changedPolicy()
	if p == nil {
		return v
	}
	if p.Refusal != "" {
		return policyChanged(p.Refusal)
	}
	if c, bound := a.Plan.CredentialFor(to.Host, to.Port); bound {
		if now, _ := (Plan{Credentials: p.Credentials}).CredentialFor(to.Host, to.Port); now.Name != c.Name {
			return policyChanged(fmt.Sprintf("it no longer gives this task credential %q for %s", c.Name, to))
		}
	}
	now := ask(p.Egress)
	if !now.Allow {
		return policyChanged(now.Reason)
	}
	v.Inspect, v.Intercept = v.Inspect || now.Inspect, v.Intercept || now.Intercept
	return v
}

func policyChanged(reason string) Verdict {
	return Verdict{Code: DenyPolicyChanged, Reason: "the policy has changed since the task started: " + reason, Fix: "the operator can undo that edit"}
}

func restriction(list []Destination, to Endpoint) (Destination, bool) {
	i := slices.IndexFunc(list, func(d Destination) bool { return d.restricts(DestinationOf(to.Host), to.Port) })
	if i < 0 {
		return Destination{}, false
	}
	return list[i], true
}

func revokedHost(d Destination) Verdict {
	return Verdict{Code: DenyRevoked, Reason: fmt.Sprintf("an operator has revoked %q", d), Fix: fmt.Sprintf("an operator can run `paddock release --host %s`", printable.Word(d.String()))}
}

func (a Access) checkOrders(to Endpoint) Verdict {
	if a.Quarantined {
		return Verdict{Code: DenyQuarantined, Reason: "an operator has quarantined the sandbox", Fix: "an operator can run `paddock release`"}
	}
	if d, revoked := restriction(a.RevokedHosts, to); revoked {
		return revokedHost(d)
	}
	if c, bound := a.Plan.CredentialFor(to.Host, to.Port); bound && slices.Contains(a.RevokedCredentials, c.Name) {
		return Verdict{
			Code:   DenyRevoked,
			Reason: fmt.Sprintf("an operator has revoked credential %q, which %s takes", c.Name, to),
			Fix:    fmt.Sprintf("an operator can run `paddock release --credential %s`", printable.Word(c.Name)),
		}
	}
	return Verdict{Allow: true}
}

func closedByOwner(subject fmt.Stringer) Verdict {
	return Verdict{Code: DenyListed, Reason: fmt.Sprintf("the sandbox's owner has closed %s", subject), Fix: "the owner can set its network again"}
}

func (a Access) checkNetwork(to Endpoint) Verdict {
	opens := func(d Destination) bool { return d.opens(DestinationOf(to.Host), to.Port) }
	_, denied := restriction(a.Network.Deny, to)
	if denied || a.Network.Restricted && !slices.ContainsFunc(a.Network.Allow, opens) && !slices.ContainsFunc(a.Granted, opens) {
		return closedByOwner(to)
	}
	return Verdict{Allow: true}
}

// Address is [Egress.Address] as things stand.
func (a Access) Address(host Host, addr netip.Addr, own bool) Verdict {
	v := a.Plan.Egress.Address(host, addr, own)
	if !v.Allow {
		return v
	}
	addr = addr.Unmap().WithZone("")
	hasAddr := func(d Destination) bool {
		return !d.HasPorts() && (d.prefix.Contains(addr) || d.prefix.Contains(embeddedIPv4(addr)))
	}
	if i := slices.IndexFunc(a.RevokedHosts, hasAddr); i >= 0 {
		return revokedHost(a.RevokedHosts[i])
	}
	if slices.ContainsFunc(a.Network.Deny, hasAddr) {
		return closedByOwner(addr)
	}
	if p := a.changedPolicy(); p != nil {
		if now := p.Egress.Address(host, addr, own); !now.Allow {
			return policyChanged(now.Reason)
		}
	}
	return v
}

// Redefined returns a credential of the plan as a changed policy defines it. A request must suit both.
func (a Access) Redefined(name string) (Credential, bool) {
	if p := a.changedPolicy(); p != nil {
		if i := slices.IndexFunc(p.Credentials, func(c Credential) bool { return c.Name == name }); i >= 0 {
			return p.Credentials[i], true
		}
	}
	return Credential{}, false
}

// Withheld names the plan's credentials whose secrets may not be used or fetched.
func (a Access) Withheld() (names []string) {
	for _, c := range a.Plan.Credentials {
		_, stillPermitted := a.Redefined(c.Name)
		if a.Quarantined || slices.Contains(a.RevokedCredentials, c.Name) || a.changedPolicy() != nil && !stillPermitted {
			names = append(names, c.Name)
		}
	}
	return names
}

// CheckGrant fails unless a destination is within the sandbox's profile, and a grant would open it.
func (a Access) CheckGrant(d Destination) error {
	profile := a.Plan.Egress.Profile
	if p := a.changedPolicy(); p != nil {
		if p.Refusal != "" {
			return fmt.Errorf("the policy has changed since the task started: %s", p.Refusal)
		}
		profile = p.Egress.Profile
	}
	if profile != nil && !d.Within(profile.Ceiling) {
		return fmt.Errorf("%q is not within egress.allow of profile %q: add it there first", d, profile.Name)
	}
	layers := slices.Concat(Egress{Profile: profile}.layers(), a.Plan.Egress.layers(), []layer{{owner: "the sandbox's owner", Deny: a.Network.Deny}})
	for _, l := range layers {
		if i := slices.IndexFunc(l.Deny, d.FullyDeniedBy); i >= 0 {
			return fmt.Errorf("%q matches %q in the deny list of %s", d, l.Deny[i], l.owner)
		}
	}
	if i := slices.IndexFunc(a.RevokedHosts, d.FullyDeniedBy); i >= 0 {
		v := revokedHost(a.RevokedHosts[i])
		return fmt.Errorf("%s; %s", v.Reason, v.Fix)
	}
	return nil
}

// CheckNetwork fails unless the owner's setting opens only what the plan allows or has on standby.
func (a Access) CheckNetwork(n Network) error {
	limit := slices.Concat(a.Plan.Egress.Standby, a.Plan.Egress.WithoutFallbacks().allowed())
	for _, d := range n.Allow {
		if !d.Within(limit) {
			return fmt.Errorf("%q is neither allowed nor on standby in the sandbox's plan, so only a new sandbox can have it", d)
		}
	}
	return nil
}

// HasOtherRules reports whether the policy's rules for requests to an endpoint are not those of an earlier access.
func (a Access) HasOtherRules(earlier Access, to Endpoint) bool {
	return a.rulesFor(to) != earlier.rulesFor(to)
}

// rulesFor returns the policy's rules for an endpoint, in a form that can be compared.
func (a Access) rulesFor(to Endpoint) string {
	profile, credentials := a.Plan.Egress.Profile, a.Plan.Credentials
	if p := a.changedPolicy(); p != nil {
		profile, credentials = p.Egress.Profile, p.Credentials
	}
	c, _ := Plan{Credentials: credentials}.CredentialFor(to.Host, to.Port)
	text, _ := json.Marshal([]any{Egress{Profile: profile}.layers()[0].rulesFor(to), Credential{Rules: c.Rules, Forge: c.Forge, SSH: c.SSH}}) // nothing in them can fail
	return string(text)
}

// Lost names the plan's hosts and credentials that a changed policy no longer permits in full.
func (a Access) Lost() (lost []string) {
	p := a.changedPolicy()
	if p == nil {
		return nil
	}
	deny := p.Egress.layers()[0].Deny
	for _, entry := range a.Plan.Egress.Allow {
		if !p.Egress.Observe && !entry.To.Within(p.Egress.allowed()) || slices.ContainsFunc(deny, entry.To.FullyDeniedBy) {
			lost = append(lost, entry.To.String())
		}
	}
	for _, c := range a.Plan.Credentials {
		if _, permitted := a.Redefined(c.Name); !permitted {
			lost = append(lost, "credential "+c.Name)
		}
	}
	slices.Sort(lost)
	return slices.Compact(lost)
}

func (e Egress) allowed() (destinations []Destination) {
	for _, entry := range e.Allow {
		destinations = append(destinations, entry.To)
	}
	return destinations
}
