package vault

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// assumedLifetime is that of a token whose issuer gives none.
	assumedLifetime = 5 * time.Minute
	// maxRenewalMargin is the most time that a token or a certificate has left when it is replaced.
	maxRenewalMargin = 5 * time.Minute
	// minRejectedAge keeps a workload that provokes a 401 from making an exchange of each request.
	minRejectedAge = 10 * time.Second
	// maxAccessToken is more than servers take in a header.
	maxAccessToken = 16 << 10
)

// An accessToken is what an issuer gave for a secret.
type accessToken struct {
	Value   string    `json:"value"`
	Issued  time.Time `json:"issued"`
	Expires time.Time `json:"expires"`
}

func newAccessToken(value string, expires time.Time) (accessToken, error) {
	t := accessToken{value, time.Now(), expires}
	if expires.IsZero() {
		t.Expires = t.Issued.Add(assumedLifetime)
	}
	switch {
	case value == "" || len(value) > maxAccessToken || strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' }):
		return accessToken{}, fmt.Errorf("the issuer's token is empty, over %d bytes or not printable ASCII", maxAccessToken)
	case !t.isLive():
		return accessToken{}, fmt.Errorf("the issuer's token lasts less than %s: raise its lifetime, or correct this machine's clock", secretLifetime)
	}
	return t, nil
}

// isLive reports whether the token will outlast the broker's cache.
func (t accessToken) isLive() bool { return time.Until(t.Expires) > secretLifetime }

// isFresh reports whether it is too early to replace the token.
func (t accessToken) isFresh() bool { return isFresh(t.Issued, t.Expires) }

func isFresh(issued, expires time.Time) bool {
	return time.Until(expires) > max(secretLifetime, min(expires.Sub(issued)/3, maxRenewalMargin))
}

func (t accessToken) lifetime() string {
	return plan.FormatDuration(time.Until(t.Expires).Round(time.Second))
}

// An exchanger serves the tokens that an issuer gives for a secret, or certificates.
type exchanger interface {
	read(context.Context) (Secret, error)
	// reject says that a host has not accepted the current token.
	reject()
	// end revokes or stores what it must before the task loses the credential.
	end(context.Context) error
}

// An exchangedSecret has tokens issued for one task. Nothing happens while it is not asked for.
type exchangedSecret struct {
	credential string
	issuer     string // its URL
	source     func(context.Context) (Secret, error)
	// issue returns a token, and how to revoke it if that is possible.
	issue   func(ctx context.Context, secret string) (accessToken, *revocation, error)
	journal *issuedJournal

	from  string // the secret for which token was issued
	token accessToken
}

func (x *exchangedSecret) read(ctx context.Context) (Secret, error) {
	secret, err := x.source(ctx) // each time, so that a secret which is rotated or deleted stops working
	if err != nil {
		return Secret{}, err
	}
	if secret.Reveal() != x.from {
		x.token = accessToken{}
	}
	if !x.token.isFresh() {
		err := x.exchange(ctx, secret.Reveal())
		if err != nil && (!isIssuerDown(err) || !x.token.isLive()) {
			x.token = accessToken{}
			return Secret{}, err
		}
	}
	return newSecret("the token", x.token.Value)
}

func (x *exchangedSecret) exchange(ctx context.Context, secret string) error {
	token, revoke, err := x.issue(ctx, secret)
	if err != nil {
		err = fmt.Errorf("exchange its secret at %s: %w", x.issuer, err)
		x.journal.report(x.credential, "could not "+err.Error())
		return err
	}
	if revoke != nil {
		revoke.Credential, revoke.Token, revoke.Expires = x.credential, token.Value, token.Expires
		x.journal.add(*revoke)
	}
	x.from, x.token = secret, token
	x.journal.report(x.credential, fmt.Sprintf("exchanged its secret at %s for a token that lasts %s", x.issuer, token.lifetime()))
	return nil
}

func (x *exchangedSecret) reject() {
	if time.Since(x.token.Issued) >= minRejectedAge {
		x.token = accessToken{}
	}
}

func (x *exchangedSecret) end(ctx context.Context) error {
	x.from, x.token = "", accessToken{}
	return x.journal.revoke(ctx, x.credential)
}

// exchangerFor returns nil unless the credential's secret, which source reads, is exchanged.
func (b *Broker) exchangerFor(c plan.Credential, source func(context.Context) (Secret, error)) exchanger {
	x := &exchangedSecret{credential: c.Name, source: source, journal: b.issued}
	switch {
	case c.RefreshesToken():
		return b.newSharedGrant(c)
	case c.OAuth != nil:
		x.issuer, x.source, x.issue = c.OAuth.TokenURL, oneLine(source), oauthClient{*c.OAuth, b.issued.Outbound}.issue
	case c.GitHubApp != nil:
		x.issuer, x.issue = c.GitHubApp.API, gitHubApp{*c.GitHubApp, b.issued.Outbound}.issue
	default:
		return nil
	}
	return x
}

// Reject says that one of a credential's hosts has answered 401 to secret. If that is an exchanged
// token, which its issuer may have ended early, the next request gets another.
func (b *Broker) Reject(ctx context.Context, name, secret string) {
	e, ok := b.entries[name]
	if !ok || e.exchanger == nil || e.lock.Acquire(ctx, 1) != nil {
		return
	}
	defer e.lock.Release(1)
	if e.secret.Reveal() == secret {
		e.exchanger.reject()
		e.expires = time.Time{}
	}
}

// endExchanges revokes the tokens that were issued for the secrets that are withheld.
func (b *Broker) endExchanges(ctx context.Context) error {
	var errs []error
	for _, e := range b.entries {
		if e.exchanger == nil || !e.withheld.Load() {
			continue
		}
		err := e.lock.Acquire(ctx, 1)
		if err == nil {
			e.secret, e.expires = Secret{}, time.Time{}
			err = e.exchanger.end(ctx)
			e.lock.Release(1)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
