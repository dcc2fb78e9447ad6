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

var errNotHTTP = errors.New("the client did not speak HTTP")

// intercept serves a target that takes nothing but requests which the gateway has seen.
// Nothing is sent to it until one of them is allowed.
func (s *session) intercept(ctx context.Context) {
	conn := s.client
	var err error
	// Clients of such a target speak first, on whatever port.
	proto := detectProtocol(conn, firstBytesTimeout)
	switch proto {
	case protoNone:
		return // pools open more connections than they need, which is not worth an event
	case protoHTTP:
		err = conn.SetReadDeadline(time.Time{})
	case protoTLS:
		var hello *tls.ClientHelloInfo
		hello, err = s.checkHello(ctx, conn)
		if err != nil {
			s.reject(ctx, err)
			return
		}
		secure := tls.Server(conn, s.serverConfig(s.suitable(hello, httpProtocols)...))
		conn = &peeker{Conn: secure}
		err = s.acceptTLS(ctx, secure)
		if err == nil {
			err = s.awaitHTTP(ctx, conn)
		}
	default:
		err = s.denyNotHTTP(ctx)
	}
	if err != nil {
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, conn, &httpSession{session: s, intercepted: true, secure: proto == protoTLS})
}

func (s *session) denyNotHTTP(ctx context.Context) error {
	return s.deny(ctx, s.target, plan.DenyProtocol, "this host takes only HTTP and HTTPS, and %v; %s", errNotHTTP, s.plan.Egress.PassthroughFix(s.target))
}

func isWebPort(port uint16) bool { return port == 80 || port == httpsPort }

// reject tells an HTTP or HTTPS client the cause, and resets any other.
func (s *session) reject(ctx context.Context, cause error) {
	wait := sniffTimeout
	if isWebPort(s.target.Port) {
		wait = firstBytesTimeout
	}
	conn, err := s.unwrap(ctx, wait)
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
func (s *session) unwrap(ctx context.Context, wait time.Duration) (*peeker, error) {
	conn := s.client
	proto := detectProtocol(conn, wait)
	if proto == protoTLS {
		secure := tls.Server(conn, s.serverConfig(httpProtocols...))
		if err := secure.HandshakeContext(ctx); err != nil {
			return nil, err
		}
		if secure.ConnectionState().NegotiatedProtocol != "" {
			wait = firstBytesTimeout
		}
		conn = &peeker{Conn: secure}
		proto = detectProtocol(conn, wait)
	}
	if proto != protoHTTP {
		return nil, errNotHTTP
	}
	return conn, conn.SetReadDeadline(time.Time{})
}
