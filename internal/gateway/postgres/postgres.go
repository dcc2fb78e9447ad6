// Package postgres carries a workload's PostgreSQL sessions. It asks the client for no password
// (startup.go), and logs in to the server with SCRAM over verified TLS (login.go). The supervisor
// computes the proof, so the gateway never has the password. Each statement is then recorded
// without its values before the server gets it (relay.go).
package postgres

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// ALPN is the protocol's name in TLS.
	ALPN = "postgresql"
	// loginTimeout is how long each side has for all that precedes the first query.
	loginTimeout = 30 * time.Second
	// farewellTimeout is how long a client has to take the error that ends its session.
	farewellTimeout = 5 * time.Second
)

// A Broker serves connections to one target.
type Broker struct {
	Target     proto.Target
	Credential plan.Credential
	Supervisor *wire.Client
	// Sessions is shared by all of a sandbox's brokers.
	Sessions *Sessions

	// TLS is for a client that asks for it.
	TLS *tls.Config
	// Roots returns the authorities that vouch for a server, unless the credential has its own.
	Roots func() (*x509.CertPool, error)
	// Dial connects to the target.
	Dial func(context.Context) (net.Conn, error)
	// Reserve sets memory aside until release is called.
	Reserve func(plan.Size) (release func(), err error)
	// Deny records a denial.
	Deny func(code plan.DenialCode, reason string)
}

// Serve serves one connection until either side or ctx ends it. The caller then closes it.
func (b *Broker) Serve(ctx context.Context, conn net.Conn) {
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(loginTimeout))
	client, first, err := b.accept(ctx, conn)
	_ = conn.SetDeadline(time.Time{})
	switch first := first.(type) {
	case *pgproto3.StartupMessage:
		err = b.serveSession(ctx, client, first)
	case *pgproto3.CancelRequest:
		b.cancel(ctx, first)
	}
	if err == nil {
		return
	}
	if r, ok := errors.AsType[*refusal](err); ok {
		b.Deny(r.code, r.reason)
	}
	_ = conn.SetDeadline(time.Now().Add(farewellTimeout))
	if send(client, errorResponse("FATAL", err)) != nil {
		return
	}
	// Closing with input unread would reset the connection, and the client might lose the error.
	if half, ok := client.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, client)
	}
}

// serveSession returns what the client must be told, or nil if it cannot or need not be.
func (b *Broker) serveSession(ctx context.Context, client net.Conn, startup *pgproto3.StartupMessage) error {
	parameters, err := b.parameters(startup)
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	s := &session{Broker: b, client: client, end: end}
	if err := s.open(ctx, parameters["database"]); err != nil {
		return err
	}
	defer s.stream.Close()

	greeting, err := s.logIn(ctx, parameters)
	if err != nil {
		_, _ = s.step(ctx, proto.PostgresStep{Failure: err.Error()}) // unless the supervisor knows already
		return err
	}
	defer s.server.Close()
	key, forget := b.Sessions.add(s)
	defer forget()
	greeting = append(append(negotiation(startup), &pgproto3.AuthenticationOk{}), greeting...)
	if send(client, append(greeting, key, &pgproto3.ReadyForQuery{TxStatus: 'I'})...) != nil {
		return nil
	}
	return s.relay(ctx)
}
