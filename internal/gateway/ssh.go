package gateway

import (
	"context"
	"net"

	"github.com/paddock-sandbox/paddock/internal/gateway/sshbroker"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// brokerSSH serves a connection to a host of a credential for SSH.
func (s *session) brokerSSH(ctx context.Context, c plan.Credential) {
	broker := sshbroker.Broker{
		Target: s.target, Credential: c, Supervisor: s.supervisor, HostKey: s.ca.key,
		Dial:    func(ctx context.Context) (net.Conn, error) { return s.dial(ctx, s.target) },
		Deny:    func(code plan.DenialCode, reason string) error { return s.deny(ctx, s.target, code, "%s", reason) },
		Reserve: func(size plan.Size) (func(), error) { return s.reserveSession(ctx, size) },
	}
	broker.Serve(ctx, s.socket)
}
