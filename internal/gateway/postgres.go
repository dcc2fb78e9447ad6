package gateway

import (
	"context"
	"net"

	"github.com/paddock-sandbox/paddock/internal/gateway/postgres"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// postgresCost covers a session's buffers and a step's statements, beyond [connectionCost].
const postgresCost = 256 * plan.KiB

// brokerPostgres serves a connection to a host of a credential for PostgreSQL.
func (s *session) brokerPostgres(ctx context.Context, c plan.Credential) {
	release, err := s.reserveSession(ctx, postgresCost)
	if err != nil {
		reset(s.socket)
		return
	}
	defer release()

	broker := postgres.Broker{
		Target: s.target, Credential: c, Supervisor: s.supervisor, Sessions: &s.databases,
		TLS: s.serverConfig(postgres.ALPN), Roots: s.roots,
		Dial:    func(ctx context.Context) (net.Conn, error) { return s.dial(ctx, s.target) },
		Reserve: func(size plan.Size) (func(), error) { return s.reserve(ctx, s.target, size) },
		Deny:    func(code plan.DenialCode, reason string) { _ = s.deny(ctx, s.target, code, "%s", reason) },
	}
	broker.Serve(ctx, s.socket)
}
