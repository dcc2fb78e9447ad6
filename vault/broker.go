// Package vault fetches the secrets behind a plan's credentials: from HashiCorp
// Vault, a variable or a file.
//
// A [Broker] serves one task. Under Nomad it logs in with the task's workload
// identity, keeps the token alive and revokes it at the end. No error from this
// package contains a secret, an identity or a token.
package vault

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// secretLifetime is how long a rotated or deleted secret may still be served.
	secretLifetime = 5 * time.Second
	// failureLifetime keeps a workload that retries in a loop from flooding Vault.
	failureLifetime = time.Second
)

var errClosed = errors.New("the task's credentials have been revoked")

// Config says how to reach Vault. It holds no secret.
type Config struct {
	Address string `json:"address,omitempty" hcl:"address,optional"`
	// Mount is the path of the JWT auth method, by default jwt-paddock.
	Mount string `json:"mount,omitempty" hcl:"mount,optional"`
	// Namespace is a Vault Enterprise namespace.
	Namespace string `json:"namespace,omitempty" hcl:"namespace,optional"`
	// CACert is a PEM file to trust in place of the system's roots.
	CACert string `json:"ca_cert,omitempty" hcl:"ca_cert,optional"`
	// ClientCert and ClientKey are PEM files, for a Vault that asks for a certificate.
	ClientCert string `json:"client_cert,omitempty" hcl:"client_cert,optional"`
	ClientKey  string `json:"client_key,omitempty" hcl:"client_key,optional"`
	// TLSServerName is the name in Vault's certificate, if Address has another.
	TLSServerName string `json:"tls_server_name,omitempty" hcl:"tls_server_name,optional"`
	// Identity must be set for every Nomad task, and makes the broker ignore
	// all VAULT_* variables. Without it the broker acts as the caller: it takes
	// the token and any unset field from those variables, and neither renews
	// nor revokes that token.
	Identity *Identity `json:"identity,omitempty"`
	// Journal, if set, is the path of a file in which the broker notes what [RevokeAbandoned] needs.
	Journal string `json:"-"`
	// PendingDir, if set, is the host's directory for new refresh tokens that are not stored yet.
	PendingDir string `json:"-"`
	// Outbound is for the issuers of exchanged tokens.
	Outbound Outbound `json:"-"`
}

// A TokenEvent is a change in the life of one of the task's tokens.
type TokenEvent struct {
	// Accessor names the token in Vault's audit log, and cannot be used in its place.
	Accessor string
	// Revoked is false when the token is new.
	Revoked bool
	// Credential and What are set instead, if it is that credential's exchanged token or certificate.
	Credential, What string
}

// A Broker holds one task's secrets. It is safe for concurrent use.
type Broker struct {
	session *session // nil if no credential needs Vault
	entries map[string]*entry
	issued  *issuedJournal
	pending pendingDir
	closed  atomic.Bool
}

// An entry is the source of one secret, and its latest answer.
type entry struct {
	credential string
	read       func(context.Context) (Secret, error)
	dynamic    *dynamicSecret // nil unless the secret has leases
	needsVault bool
	withheld   atomic.Bool
	exchanger  exchanger // nil unless the secret is an exchanged token or a certificate

	lock    *semaphore.Weighted // held across a read, so that concurrent callers share it
	secret  Secret
	err     error
	expires time.Time
	token   string // the accessor of the token that was current
}

// Open logs in to Vault under role if any credential or budget is kept there, and reads
// every secret once, so that a bad one stops the task before it starts. The
// context bounds only the opening. The caller must Close the broker.
//
// A failure of Vault that may pass is retried for [StartTimeout], with one token for
// all the attempts. Waiting, if it is not nil, is called with the first such failure.
//
// Report is called for every token that the broker gets or revokes: one at a time for those of Vault.
func Open(ctx context.Context, config Config, role string, credentials []plan.Credential, report func(TokenEvent), waiting func(error)) (*Broker, error) {
	return open(ctx, config, role, credentials, report, waiting, StartTimeout)
}

func open(ctx context.Context, config Config, role string, credentials []plan.Credential, report func(TokenEvent), waiting func(error), timeout time.Duration) (*Broker, error) {
	b := &Broker{entries: map[string]*entry{}, issued: newIssuedJournal(config, report), pending: pendingDir(config.PendingDir)}
	inVault := slices.IndexFunc(credentials, plan.Credential.NeedsVault)
	err := retry(ctx, timeout, waiting, func() error {
		if inVault >= 0 && b.session == nil {
			session, err := openSession(ctx, config, role, report)
			if err != nil {
				return fmt.Errorf("credential %q: %w", credentials[inVault].Name, err)
			}
			b.session = session
		}
		return b.readAll(ctx, credentials)
	})
	if err != nil {
		return nil, errors.Join(err, b.Close(context.WithoutCancel(ctx)))
	}
	return b, nil
}

// readAll reads each secret. It stops at an outage, and returns that only if nothing
// has been refused.
func (b *Broker) readAll(ctx context.Context, credentials []plan.Credential) error {
	var refused error
	for _, c := range credentials {
		if b.entries[c.Name] == nil {
			b.addEntries(c)
		}
		for _, name := range slices.Compact([]string{c.Name, c.CertificateName()}) {
			_, err := b.Secret(ctx, name)
			if IsOutage(err) {
				b.entries[name].expires = time.Time{} // so that the next attempt asks Vault
				return cmp.Or(refused, err)
			}
			refused = errors.Join(refused, err)
		}
	}
	return refused
}

// addEntries adds the entries of a credential's secret and of its certificate.
func (b *Broker) addEntries(c plan.Credential) {
	if c.Certificate != nil {
		certificate := &pkiSecret{Certificate: *c.Certificate, credential: c.Name, session: b.session, journal: b.issued}
		b.entries[c.CertificateName()] = &entry{credential: c.Name, read: certificate.read, exchanger: certificate, needsVault: true, lock: semaphore.NewWeighted(1)}
		if !c.HasSource() {
			return
		}
	}
	e := &entry{credential: c.Name, needsVault: c.NeedsVault(), lock: semaphore.NewWeighted(1)}
	e.read, e.dynamic = b.source(c)
	e.exchanger = b.exchangerFor(c, e.read)
	switch {
	case e.exchanger != nil:
		e.read = e.exchanger.read
	case c.Protocol == plan.ProtocolTLS:
		e.read = keyPair(e.read)
	case c.Protocol == plan.ProtocolPostgres:
		e.read = userAndPassword(oneLine(e.read))
	case c.Protocol == plan.ProtocolSSH:
		e.read = sshKey(e.read)
	case !c.HoldsKey():
		e.read = oneLine(e.read)
	}
	b.entries[c.Name] = e
}

func (b *Broker) source(c plan.Credential) (read func(context.Context) (Secret, error), dynamic *dynamicSecret) {
	switch {
	case c.Vault != nil:
		where := *c.Vault
		var err error
		where.Path, err = b.session.expand(where.Path)
		if err != nil {
			return func(context.Context) (Secret, error) { return Secret{}, err }, nil
		}
		if c.SignsSSHKeys() {
			return (&sshCertificate{session: b.session, VaultSecret: where}).read, nil
		}
		if where.Dynamic != "" {
			dynamic = &dynamicSecret{session: b.session, VaultSecret: where}
			return dynamic.read, dynamic
		}
		return (&kvSecret{session: b.session, VaultSecret: where}).read, nil
	case c.FromFile != "":
		return func(context.Context) (Secret, error) { return fromFile(c.FromFile) }, nil
	}
	return func(context.Context) (Secret, error) { return fromEnv(c.FromEnv) }, nil
}

// Secret returns a credential's value, at most five seconds old. It is one line, unless the
// credential holds a key. It fails instead of serving an older one. Callers should ask for
// every request, and not keep the answer.
func (b *Broker) Secret(ctx context.Context, name string) (Secret, error) {
	e, ok := b.entries[name]
	if !ok {
		return Secret{}, fmt.Errorf("credential %q is not one of this task's", name)
	}
	secret, err := e.get(ctx, b.Accessor)
	if b.closed.Load() {
		secret, err = Secret{}, errClosed
	}
	if err != nil {
		return Secret{}, fmt.Errorf("credential %q: %w", name, err)
	}
	return secret, nil
}

func (e *entry) get(ctx context.Context, accessor func() string) (Secret, error) {
	if err := e.lock.Acquire(ctx, 1); err != nil {
		return Secret{}, err
	}
	defer e.lock.Release(1)
	if e.withheld.Load() {
		return Secret{}, errWithheld
	}
	asked, token := time.Now(), accessor()
	if asked.Before(e.expires) && token == e.token { // a lease ends with its token
		return e.secret, e.err
	}
	secret, err := e.read(ctx)
	if ctx.Err() != nil {
		return Secret{}, ctx.Err() // not cached, since it says nothing about the source
	}
	e.secret, e.err, e.expires, e.token = secret, err, asked.Add(secretLifetime), token
	if err != nil {
		e.expires = time.Now().Add(failureLifetime)
	}
	return secret, err
}

// Accessor names the task's latest token in Vault's audit log, and cannot be
// used in its place. It is empty if the broker did not log in.
func (b *Broker) Accessor() string {
	if b.session == nil {
		return ""
	}
	return orEmpty(b.session.accessor.Load())
}

// Close stops serving secrets, and revokes the task's tokens and leases. It may be
// repeated, and tries again what failed. Revoking needs a live context,
// so do not pass the one that ended with the task.
func (b *Broker) Close(ctx context.Context) error {
	b.closed.Store(true)
	for _, e := range b.entries {
		e.withheld.Store(true)
	}
	err := b.endExchanges(ctx) // while there is a token to store a refresh token with
	b.issued.discard()
	if b.session == nil {
		return err
	}
	return errors.Join(err, b.session.close(ctx))
}
