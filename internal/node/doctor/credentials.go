package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// probeTimeout bounds all the checks of one host. A model may think for a while.
const probeTimeout = 2 * time.Minute

// An unchecked is why a check could not tell whether a credential works.
type unchecked struct{ error }

func uncheckedf(format string, args ...any) error { return unchecked{fmt.Errorf(format, args...)} }

// A prober tries one credential's secret on its hosts.
type prober struct {
	plan.Credential
	outbound vault.Outbound
	// hint is the model, path or database that the operator has named, or "".
	hint string
	// secret is what the hosts get, and certificate what they are shown, in PEM with its key. Either may be "".
	secret, certificate string
}

// ExamineCredential reads a credential's secret as the caller, tries it on each host, and revokes
// whatever was issued for that. It reports OK only for a host that has shown it to be good.
// Hint is the model to ask for a tool call, the path to get, the database to log in to, or "".
func ExamineCredential(ctx context.Context, host sandbox.Host, c plan.Credential, hint string, report func(Finding)) {
	conclude := func(detail string, err error) {
		_, isUnchecked := errors.AsType[unchecked](err)
		switch {
		case isUnchecked:
			report(Finding{Skip, c.Name, "not checked: " + err.Error()})
		case err != nil:
			report(Finding{Fail, c.Name, err.Error()})
		default:
			report(Finding{OK, c.Name, detail})
		}
	}
	p := prober{Credential: c, outbound: host.Outbound(), hint: hint}
	broker, err := p.readSecrets(ctx, host)
	if broker != nil {
		defer func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), sandbox.RevokeTimeout)
			defer cancel()
			if err := broker.Close(ctx); err != nil {
				conclude("", fmt.Errorf("could not %w", err))
			}
		}()
	}
	if err != nil {
		conclude("", err)
		return
	}

	if c.IsExchanged() && !c.RefreshesToken() { // whose token may have been another task's
		conclude("the issuer accepted its secret, and gave a token", nil)
	}
	endpoints := c.Endpoints()
	if len(endpoints) < len(c.Hosts()) {
		conclude("", uncheckedf("its secret can be read, but a wildcard or a range among its hosts names no server to try it on"))
	}
	for _, to := range endpoints {
		detail, err := p.probe(ctx, to)
		if _, isUnchecked := errors.AsType[unchecked](err); isUnchecked {
			err = uncheckedf("its secret can be read, but %w", err)
		} else if err != nil {
			err = fmt.Errorf("%s: %w", to, err)
		}
		conclude(fmt.Sprintf("%s %s", to, detail), err)
	}
}

// readSecrets returns the broker that it has opened, if any, even with an error.
func (p *prober) readSecrets(ctx context.Context, host sandbox.Host) (*vault.Broker, error) {
	c := p.Credential
	c.Budget = nil // so that Vault is needed only for a secret
	switch {
	case c.NeedsIdentity():
		return nil, uncheckedf("it is made from a job's identity, which only a Nomad task has; run a job that uses it")
	case c.NeedsVault() && !vault.IsConfigured():
		return nil, uncheckedf("it is in Vault: set VAULT_ADDR and VAULT_TOKEN")
	}
	opening, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	broker, err := vault.Open(opening, vault.Config{Outbound: p.outbound, PendingDir: host.PendingRefreshesDir()}, "", []plan.Credential{c}, func(vault.TokenEvent) {}, giveUp)
	if err != nil && opening.Err() != nil {
		err = context.Cause(opening)
	}
	if err != nil {
		return nil, err
	}
	if c.SendsSecret() {
		secret, err := broker.Secret(ctx, c.Name)
		if err != nil {
			return broker, err
		}
		p.secret = secret.Reveal()
	}
	if c.PresentsCertificate() {
		certificate, err := broker.Secret(ctx, c.CertificateName())
		p.certificate = certificate.Reveal()
		return broker, err
	}
	return broker, nil
}

// probe returns what an endpoint has done to show that it accepts the secret.
func (p prober) probe(ctx context.Context, to plan.Endpoint) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	switch {
	case p.Protocol == plan.ProtocolPostgres:
		return p.probePostgres(ctx, to)
	case p.Protocol == plan.ProtocolTLS:
		return p.probeTLS(ctx, to)
	case p.Protocol == plan.ProtocolSSH:
		return p.probeSSH(ctx, to)
	case p.Metered && !strings.HasPrefix(p.hint, "/"):
		return p.probeModel(ctx, to)
	}
	return p.probeHTTP(ctx, to)
}
