package supervisor

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/supervisor/egress"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxNetworkEntries bounds the owner's lists of hosts, which every connection is checked against.
const maxNetworkEntries = 1024

// orders changes a running sandbox's access for operators, the node's policy and the owner.
// It is safe for concurrent use.
type orders struct {
	config    sandbox.Manifest
	lifecycle *lifecycle
	egress    *egress.Service
	keeper    *diskKeeper
	notify    func(string)

	mu        sync.Mutex
	challenge string
	holds     []control.Hold
	grants    []control.Grant
}

// inherit takes on the revocations that were made for the sandbox's job or task before it started.
func (o *orders) inherit() error {
	holds, err := o.config.Host.Holds().Covering(o.config.Subject())
	if err != nil {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, h := range holds {
		switch {
		case o.indexLocked(h.Hold) >= 0:
		case h.Kind == control.OrderRevoke:
			o.holds = append(o.holds, h)
			o.report(h.CheckedOrder, h.String()+", in force from before the start")
		case o.config.Role == sandbox.Task: // which was quarantined as its image was pulled
			return h.Refusal()
		}
	}
	if move := o.config.Move; move != nil {
		o.grants = slices.Clone(move.Grants)
		for _, g := range o.grants {
			time.AfterFunc(time.Until(g.Until), o.expireGrants)
		}
		o.egress.ChangeAccess(func(a *plan.Access) { a.Network = move.Network })
	}
	o.updateAccessLocked()
	return nil
}

// indexLocked returns the place of a hold, or -1.
func (o *orders) indexLocked(id string) int {
	return slices.IndexFunc(o.holds, func(h control.Hold) bool { return h.Hold == id })
}

func (o *orders) handle(mux wire.Mux) {
	handleAction(mux, control.Obey, o.obey)
	handleAction(mux, control.Permit, o.permit)
	handleAction(mux, control.SetNetwork, o.setNetwork)
	control.HostRequests.Handle(mux, func(context.Context, wire.None) ([]control.HostRequest, error) {
		return o.egress.HostRequests.Waiting(), nil
	})
}

func (o *orders) standing() control.Standing {
	o.mu.Lock()
	defer o.mu.Unlock()
	return control.Standing{
		Subject: o.config.Subject(), Challenge: o.challenge, Holds: slices.Clone(o.holds), Grants: slices.Clone(o.grants),
		Requests: len(o.egress.HostRequests.Waiting()), Approvals: len(o.egress.Approvals.Waiting()),
	}
}

// obey cuts the network first. Freezing the workload and revoking in Vault take longer, and
// neither waits for the other. They go on even if the caller hangs up.
func (o *orders) obey(ctx context.Context, order control.CheckedOrder) error {
	if err := o.accept(ctx, order); err != nil {
		return err
	}
	if !order.MakesHold() && order.Kind != control.OrderRelease {
		return nil
	}
	storeErr := o.store(order)
	if err := errors.Join(storeErr, o.enforce(context.WithoutCancel(ctx), order)); err != nil {
		return fmt.Errorf("the order is in force, but: %w", err)
	}
	return nil
}

// store has the node keep an order's hold, unless that has been released.
func (o *orders) store(order control.CheckedOrder) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	i := o.indexLocked(order.Hold)
	if i < 0 {
		return nil
	}
	if err := o.config.Host.Holds().Add(o.holds[i]); err != nil {
		o.report(order, "the order will not outlast the sandbox: "+err.Error())
		return fmt.Errorf("it will not outlast the sandbox: %w", err)
	}
	return nil
}

// enforce brings the verifiers, the machine and Vault into line with a hold or its release.
func (o *orders) enforce(ctx context.Context, order control.CheckedOrder) error {
	switch state := o.lifecycle.state; {
	case order.Kind == control.OrderRevoke && len(order.Hosts) > 0:
		if err := o.config.PassToVerifiers(ctx, order); err != nil || len(order.Credentials) == 0 {
			return err
		}
	case state.hasOutcome():
		if order.Kind == control.OrderQuarantine {
			state.cancelVerifier()
		}
		return nil
	}
	withheld := make(chan error, 1)
	go func() { withheld <- o.egress.WithholdSecrets() }()
	var err error
	if order.Kind != control.OrderRevoke {
		err = o.lifecycle.applyQuarantine(o.keeper.keepAsEvidence)
		if err == nil { // by now the gateway has started
			err = o.egress.MatchGatewayToQuarantine()
		}
	}
	return errors.Join(err, <-withheld)
}

func (o *orders) accept(ctx context.Context, order control.CheckedOrder) error {
	if err := order.Check(); err != nil {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case order.Kind == control.OrderRelease:
		o.releaseLocked(order)
		return nil
	case o.lifecycle.state.hasOutcome() && !order.MakesHold(): // a hold is still good for the verifier and the record
		return errEnding
	case order.Subject != o.config.Subject():
		return wire.Denied.Errorf("the order is for another sandbox")
	case order.Challenge == "": // it is from root on the node, since a signed one must have a challenge
	case order.Challenge != o.challenge:
		return wire.Conflict.Errorf("the order has been given before, or another has come since it was made")
	default:
		o.challenge = rand.Text()
	}

	switch order.Kind {
	case control.OrderSignIn:
		callerOf(ctx).operator.Store(&order.By)
		if o.lifecycle.quarantine.isOn() {
			o.report(order, "sign-in, to read its files")
		}
		return nil
	case control.OrderGrant:
		return o.grantLocked(order)
	case control.OrderRefuse:
		if !slices.ContainsFunc(o.egress.HostRequests.Waiting(), order.Answers) {
			return wire.NotFound.Errorf("no request for that host is waiting: it may have been decided, or have run out of time")
		}
		o.report(order, order.String())
		o.egress.HostRequests.Answer(order)
		return nil
	}
	return o.holdLocked(order)
}

// holdLocked puts a hold in force, which it stays even if the node then cannot store it.
func (o *orders) holdLocked(order control.CheckedOrder) error {
	for _, name := range order.Credentials {
		if !slices.ContainsFunc(o.config.Plan.Credentials, func(c plan.Credential) bool { return c.Name == name }) {
			return wire.NotFound.Errorf("the sandbox has no credential %.100q", name)
		}
	}
	if o.indexLocked(order.Hold) >= 0 {
		return nil
	}
	h := control.Hold{CheckedOrder: order, At: time.Now().UTC()}
	if order.Kind == control.OrderQuarantine {
		h.Disk, h.RecordDir = o.config.DiskName(), o.config.EvidenceDir()
	}
	o.holds = append(o.holds, h)
	o.updateAccessLocked()
	o.report(order, order.String())
	return nil
}

func (o *orders) releaseLocked(order control.CheckedOrder) {
	i := o.indexLocked(order.Hold)
	if i < 0 {
		return
	}
	lifted := o.holds[i].Order
	lifted.Reason = order.Reason
	o.holds = slices.Delete(o.holds, i, i+1)
	o.updateAccessLocked()
	o.report(order, "release of "+lifted.String())
}

func (o *orders) grantLocked(order control.CheckedOrder) error {
	for _, host := range order.Hosts {
		if err := o.egress.Access().CheckGrant(host); err != nil {
			return wire.Denied.Wrap(err)
		}
	}
	for _, host := range order.Hosts {
		o.grants = slices.DeleteFunc(o.grants, func(g control.Grant) bool { return g.Host == host })
		o.grants = append(o.grants, control.Grant{Host: host, By: order.By, Until: time.Now().Add(order.For)})
	}
	time.AfterFunc(order.For, o.expireGrants)
	o.updateAccessLocked()
	o.report(order, order.String())
	o.egress.HostRequests.Answer(order)
	return nil
}

func (o *orders) expireGrants() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.grants = slices.DeleteFunc(o.grants, func(g control.Grant) bool {
		expired := !time.Now().Before(g.Until)
		if expired {
			o.reportChange("expiry", fmt.Sprintf("the grant of %s has expired", g.Host))
		}
		return expired
	})
	o.updateAccessLocked()
}

func (o *orders) updateAccessLocked() {
	o.egress.ChangeAccess(func(a *plan.Access) {
		a.Quarantined, a.RevokedHosts, a.RevokedCredentials, a.Granted = false, nil, nil, nil
		for _, h := range o.holds {
			a.Quarantined = a.Quarantined || h.Kind == control.OrderQuarantine
			a.RevokedHosts, a.RevokedCredentials = append(a.RevokedHosts, h.Hosts...), append(a.RevokedCredentials, h.Credentials...)
		}
		for _, g := range o.grants {
			a.Granted = append(a.Granted, g.Host)
		}
	})
	o.lifecycle.quarantine.set(o.egress.Access().Quarantined)
}

// permit does not wait for Vault, so that one outage does not hold up the node's other sandboxes.
func (o *orders) permit(_ context.Context, p plan.Permission) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	before := o.egress.Access()
	o.egress.ChangeAccess(func(a *plan.Access) { a.Permission = &p })
	lost := o.egress.Access().Lost()
	if slices.Equal(lost, before.Lost()) {
		return nil
	}
	if len(lost) == 0 {
		o.reportChange("policy", "the policy permits all of the task's hosts and credentials again")
	} else {
		o.reportChange("policy", fmt.Sprintf("the policy has changed, and no longer permits %.2000s", strings.Join(lost, ", ")))
	}
	go func() {
		if err := o.egress.WithholdSecrets(); err != nil {
			o.reportChange("policy", "could not "+err.Error())
		}
	}()
	return nil
}

func (o *orders) setNetwork(ctx context.Context, n plan.Network) error {
	if len(n.Allow)+len(n.Deny) > maxNetworkEntries {
		return wire.Invalid.Errorf("a network has at most %d entries", maxNetworkEntries)
	}
	if err := o.egress.Access().CheckNetwork(n); err != nil {
		return wire.Denied.Wrap(err)
	}
	o.egress.ChangeAccess(func(a *plan.Access) { a.Network = n })
	allowed := "its plan's hosts"
	if n.Restricted {
		allowed = fmt.Sprint(n.Allow)
	}
	// This is no order, so that an owner cannot crowd those out of the record or of Nomad's events.
	o.lifecycle.logStateBy(ctx, fmt.Sprintf("the owner set the network to %.500s, without %.500s", allowed, fmt.Sprint(n.Deny)))
	return nil
}

func (o *orders) report(order control.CheckedOrder, what string) {
	o.announce(record.Event{Order: string(order.Kind), By: printable.String(order.By), Reason: what})
}

func (o *orders) reportChange(kind, what string) { o.announce(record.Event{Order: kind, Reason: what}) }

// announce puts an event in the record, and has Nomad show it.
func (o *orders) announce(e record.Event) {
	e.Type, e.Source = record.TypeOrder, record.Host
	o.lifecycle.log(e)
	o.notify("Order: " + e.Summary())
}
