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
	// sniffTimeout is how long a client that may be waiting for a greeting gets to show
	// that it speaks HTTP or TLS, and so can be told why it is refused.
	sniffTimeout = time.Second
	// firstBytesTimeout is how long a client that must speak next may take. Emulated guests
	// load their certificates between connecting and saying hello.
	firstBytesTimeout = 30 * time.Second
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
	proto := detectProtocol(s.client, firstBytesTimeout)
	if proto == protoTLS {
		// A hello without a name is fine here: the gateway sends its own.
		if name, err := peekServerName(s.client); err != nil || name != "" {
			if err := s.checkHello(ctx); err != nil {
				s.reject(ctx, err)
				return
			}
		}
	}
	conn, err := s.unwrap(ctx, proto, firstBytesTimeout)
	if err != nil {
		if !errors.Is(err, errUnused) {
			_ = s.deny(ctx, s.target, plan.DenyProtocol, "this host is intercepted for a credential or a rule, so it takes only HTTP, or HTTPS from a client that trusts the sandbox's CA: %v", err)
		}
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, conn, &httpSession{session: s, intercepted: true, secure: proto == protoTLS})
}

// reject tells an HTTP or HTTPS client the cause, and resets any other.
func (s *session) reject(ctx context.Context, cause error) {
	wait := sniffTimeout
	if s.target.Port == 80 || s.target.Port == 443 {
		wait = firstBytesTimeout
	}
	conn, err := s.unwrap(ctx, detectProtocol(s.client, wait), wait)
	if err != nil {
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, conn, &httpSession{session: s, rejection: cause})
}

// detectProtocol returns the protocol of conn, which is undecided if it kept silent.
func detectProtocol(conn *peeker, wait time.Duration) protocol {
	_ = conn.SetReadDeadline(time.Now().Add(wait))
	proto, err := sniff(conn, nil)
	_ = conn.SetReadDeadline(time.Now().Add(firstBytesTimeout))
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
			wait = firstBytesTimeout
		}
		conn = &peeker{Conn: secure}
		proto = detectProtocol(conn, wait)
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
