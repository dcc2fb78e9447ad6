package gateway

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxHeader bounds the header of a request or a reply.
	maxHeader = 64 << 10
	// maxStreams is how many requests one HTTP/2 connection may have in progress.
	maxStreams = 100
	// streamWindow and connWindow bound what HTTP/2 buffers for a slow reader.
	streamWindow = 256 << 10
	connWindow   = 1 << 20
)

// quiet discards what net/http logs. It would quote the workload and upstreams.
var quiet = log.New(io.Discard, "", 0)

type siteKey struct{}

// newServer returns the HTTP server for all connections. It gets them with TLS
// removed, and tells HTTP/2 by its preface. Nothing limits how long a request or
// an idle connection may last.
func (g *gateway) newServer(ctx context.Context) *http.Server {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Context().Value(siteKey{}).(*site).ServeHTTP(w, r)
		}),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, siteKey{}, conn.(*servedConn).site)
		},
		Protocols:                    &protocols,
		HTTP2:                        http2Config(),
		MaxHeaderBytes:               maxHeader,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     quiet,
	}
}

func http2Config() *http.HTTP2Config {
	return &http.HTTP2Config{
		MaxConcurrentStreams:          maxStreams,
		MaxReadFrameSize:              16 << 10,
		MaxReceiveBufferPerStream:     streamWindow,
		MaxReceiveBufferPerConnection: connWindow,
	}
}

// serveHTTP has site answer the requests on conn, and returns when it is closed.
func (g *gateway) serveHTTP(ctx context.Context, conn *peeker, site *site) {
	ctx, closed := context.WithCancel(ctx)
	defer closed()
	site.life = ctx
	select {
	case g.web.conns <- &servedConn{conn, site, closed}:
		<-ctx.Done()
	case <-ctx.Done():
	}
}

// A site is a target as the HTTP requests on one connection see it.
type site struct {
	*session
	closed      error // if set, the answer to every request
	intercepted bool  // the supervisor is asked about each request
	secure      bool  // the workload spoke TLS, and so will the gateway

	life context.Context // ends with the workload's connection

	mu        sync.Mutex
	spare     *upstream // dialled before the protocol was known, and not used yet
	transport *http.Transport
}

func (s *site) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.closed != nil {
		w.Header().Set("Connection", "close") // the next attempt may fare better
		s.explain(w, s.closed)
		return
	}
	if err := s.checkRequest(r); err != nil {
		s.explain(w, err)
		return
	}
	if !s.requests.tryTake() {
		s.explain(w, s.deny(r.Context(), s.target, plan.DenyGatewayLimit, "the sandbox has %d requests in progress, which is the limit; wait for some to end", maxRequests))
		return
	}
	defer s.requests.release()
	s.forward(w, r)
}

// checkRequest returns a refusal if r could reach anything but the target, or
// turn the connection into one whose requests the gateway cannot judge.
func (s *site) checkRequest(r *http.Request) error {
	authority := url.URL{Host: r.Host}
	name, port := authority.Hostname(), authority.Port()
	switch upgrade := upgradeOf(r.Header); {
	case r.Method == http.MethodConnect:
		return s.deny(r.Context(), s.target, plan.DenyProtocol, "CONNECT would open a tunnel to another host; connect to %.255q itself, with no proxy setting", r.Host)
	case r.Host != "" && (!spells(name, s.target.Host) || port != "" && port != strconv.Itoa(int(s.target.Port))):
		return s.deny(r.Context(), s.target, plan.DenyHostMismatch, "the request is for %.255q, but the connection is to %s; connect to that host itself", r.Host, s.target)
	case r.URL.Opaque != "":
		return s.deny(r.Context(), s.target, plan.DenyProtocol, "the request has no path; send one that starts with /")
	case s.intercepted && upgrade != "" && upgrade != "websocket":
		return s.deny(r.Context(), s.target, plan.DenyProtocol, "this host is intercepted for a credential or a rule, so it takes no upgrade to %.64q, only to websocket", upgrade)
	}
	return nil
}

// explain answers a request with the reason that it was refused or failed.
func (s *site) explain(w http.ResponseWriter, err error) {
	status, verb := statusOf(err), "could not reach"
	if later, ok := errors.AsType[throttled](err); ok {
		status = http.StatusTooManyRequests
		w.Header().Set("Retry-After", strconv.Itoa(int(later.wait.Seconds())))
	} else if status == http.StatusForbidden {
		w.Header().Set("X-Should-Retry", "false") // which the model providers' SDKs obey
	}
	if refusal, ok := errors.AsType[proto.Refusal](err); ok {
		err, verb = refusal, "denied"
	}
	// An error may quote the upstream.
	text := fmt.Appendf(nil, "paddock: %s %s: %v", verb, s.target, err)
	s.secrets.scrubber().mask(text)
	if credential, _ := s.plan.CredentialFor(s.target.Host, s.target.Port); !credential.Metered {
		http.Error(w, string(text), status)
		return
	}
	// A model's SDK may drop an error's text unless it has the providers' shape.
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"type": "error", "error": map[string]string{"type": "paddock_error", "message": string(text)}})
}

func statusOf(err error) int {
	if _, ok := errors.AsType[proto.Refusal](err); ok {
		return http.StatusForbidden
	}
	return http.StatusBadGateway
}

// transportFor returns the site's transport. It offers the upstream HTTP/2 if the
// workload speaks that, which it does for all its requests here or none.
func (s *site) transportFor(r *http.Request) (*http.Transport, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.transport != nil {
		return s.transport, nil
	}
	var protocols http.Protocols
	protocols.SetHTTP1(s.secure || r.ProtoMajor < 2)
	protocols.SetHTTP2(s.secure && r.ProtoMajor == 2)
	protocols.SetUnencryptedHTTP2(!s.secure && r.ProtoMajor == 2)
	transport := &http.Transport{
		DialContext:            s.connect,
		Protocols:              &protocols,
		HTTP2:                  http2Config(),
		MaxConnsPerHost:        maxStreams,
		MaxIdleConnsPerHost:    8,
		MaxResponseHeaderBytes: maxHeader,
		TLSHandshakeTimeout:    dialTimeout,
		ExpectContinueTimeout:  time.Second,
		DisableCompression:     true,
	}
	if s.secure {
		roots, err := s.roots()
		if err != nil {
			return nil, fmt.Errorf("load the trusted CAs: %w", err)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	s.transport = transport
	return transport, nil
}

// connect returns a connection to the target that ends with the workload's.
func (s *site) connect(context.Context, string, string) (net.Conn, error) {
	s.mu.Lock()
	up := s.spare
	s.spare = nil
	s.mu.Unlock()
	if up == nil {
		var err error
		if up, err = s.dial(s.life, s.target); err != nil {
			return nil, err
		}
	}
	return &ownedConn{up, context.AfterFunc(s.life, func() { _ = up.Close() })}, nil
}

// An ownedConn is closed when its owner ends, unless it was closed before.
type ownedConn struct {
	*upstream
	disown func() bool
}

func (c *ownedConn) Close() error {
	c.disown()
	return c.upstream.Close()
}

// A servedConn is a connection in the hands of the HTTP server.
type servedConn struct {
	*peeker
	site   *site
	closed func()
}

func (c *servedConn) Close() error {
	defer c.closed()
	return c.peeker.Close()
}

// A handoff is a listener for connections that are already open.
type handoff struct {
	addr  net.Addr
	conns chan net.Conn
	done  chan struct{}
	end   func()
}

func newHandoff(addr net.Addr) *handoff {
	done := make(chan struct{})
	return &handoff{addr, make(chan net.Conn), done, sync.OnceFunc(func() { close(done) })}
}

func (h *handoff) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.done:
		return nil, net.ErrClosed
	}
}

func (h *handoff) Addr() net.Addr { return h.addr }

func (h *handoff) Close() error {
	h.end()
	return nil
}
