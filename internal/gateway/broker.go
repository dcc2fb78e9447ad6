package gateway

import (
	"context"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

// broker serves a connection to a host whose credential is not for HTTP. Nothing has been sent to it.
//
// Each protocol's handler calls [session.dial] for its upstream, and opens that protocol's
// operation to have the supervisor log in. It keeps nothing of that for a later session.
func (s *session) broker(ctx context.Context, c plan.Credential) {
	switch c.Protocol {
	case plan.ProtocolPostgres:
		s.brokerPostgres(ctx, c)
	case plan.ProtocolSSH:
		s.brokerSSH(ctx, c)
	case plan.ProtocolTLS:
		s.brokerTLS(ctx, c)
	default:
		_ = s.deny(ctx, s.target, plan.DenyProtocol, "the gateway does not speak protocol %q, which credential %q is for", c.Protocol, c.Name)
		reset(s.socket)
	}
}

// reserveSession sets aside what a brokered session needs until release is called: memory, and
// a stream to the supervisor, as an HTTP request has.
func (s *session) reserveSession(ctx context.Context, memory plan.Size) (release func(), err error) {
	if !s.requests.TryAcquire(1) {
		return nil, s.deny(ctx, s.target, plan.DenyGatewayLimit, "the sandbox has %d requests and sessions in progress, which is the limit; end some first", maxRequests)
	}
	releaseMemory, err := s.reserve(ctx, s.target, memory)
	if err != nil {
		s.requests.Release(1)
		return nil, err
	}
	return func() {
		releaseMemory()
		s.requests.Release(1)
	}, nil
}
