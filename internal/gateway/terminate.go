package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"os"
	"time"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// grace is how long a client that may be waiting for a greeting gets to show
	// that it speaks HTTP or TLS, and so can be told why it is refused.
	grace = time.Second
	// patience is how long a client that must speak next may take. Emulated guests
	// load their certificates between connecting and saying hello.
	patience = 30 * time.Second
)

var (
	errNotHTTP = errors.New("the client did not speak HTTP")
	// Connection pools open more than they need, which is not worth an event.
	errUnused = errors.New("the client hung up without a request")
)

// intercept serves a target whose requests the gateway has to see. Nothing is
// dialled until one of them is allowed.
func (s *session) intercept(ctx context.Context) {
	// Clients of such a target speak first, on whatever port.
	proto := await(s.client, patience)
	if proto == protoTLS {
		// A hello without a name is fine here: the gateway sends its own.
		if name, err := peekServerName(s.client); err != nil || name != "" {
			if err := s.checkHello(ctx); err != nil {
				s.turnAway(ctx, err)
				return
			}
		}
	}
	conn, err := s.unwrap(ctx, proto, patience)
	if err != nil {
		if !errors.Is(err, errUnused) {
			_ = s.deny(ctx, s.target, plan.DenyProtocol, "this host is intercepted for a credential or a rule, so it takes only HTTP, or HTTPS from a client that trusts the sandbox's CA: %v", err)
		}
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, conn, &site{session: s, intercepted: true, secure: proto == protoTLS})
}

// turnAway tells an HTTP or HTTPS client the cause, and resets any other.
func (s *session) turnAway(ctx context.Context, cause error) {
	wait := grace
	if s.target.Port == 80 || s.target.Port == 443 {
		wait = patience
	}
	conn, err := s.unwrap(ctx, await(s.client, wait), wait)
	if err != nil {
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, conn, &site{session: s, closed: cause})
}

// await returns the protocol of conn, which is undecided if it kept silent.
func await(conn *peeker, wait time.Duration) protocol {
	_ = conn.SetReadDeadline(time.Now().Add(wait))
	proto, err := sniff(conn, nil)
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	if len(conn.ahead) == 0 && !errors.Is(err, os.ErrDeadlineExceeded) {
		return protoNone
	}
	return proto
}

// unwrap returns the HTTP that the client speaks, inside TLS or not.
func (s *session) unwrap(ctx context.Context, proto protocol, wait time.Duration) (*peeker, error) {
	conn := s.client
	if proto == protoTLS {
		secure := tls.Server(conn, &tls.Config{
			GetCertificate:         s.certificate,
			NextProtos:             []string{"h2", "http/1.1", "http/1.0"},
			SessionTicketsDisabled: true,
		})
		if err := secure.HandshakeContext(ctx); err != nil {
			return nil, err
		}
		if secure.ConnectionState().NegotiatedProtocol != "" {
			wait = patience
		}
		conn = &peeker{Conn: secure}
		proto = await(conn, wait)
	}
	if proto == protoNone {
		return nil, errUnused
	}
	if proto != protoHTTP {
		return nil, errNotHTTP
	}
	return conn, conn.SetReadDeadline(time.Time{})
}

// certificate is for the name that the client expects, so that even one that
// dialled another can read why it is refused.
func (s *session) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if host, err := plan.ParseHost(hello.ServerName); err == nil {
		return s.ca.leaf(host)
	}
	return s.ca.leaf(s.target.Host)
}
