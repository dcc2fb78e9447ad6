package gateway

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"sync"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// An httpSession serves the HTTP requests of one connection from the workload.
type httpSession struct {
	*session
	rejection   error // if set, the answer to every request
	intercepted bool  // the target takes nothing but HTTP
	secure      bool  // the workload spoke TLS, and so will the gateway

	connCtx context.Context // ends with the workload's connection

	mu        sync.Mutex
	idle      *upstream // dialled before the protocol was known, and not used yet
	idleTLS   *tls.Conn // the TLS on idle, if the session is secure
	transport *http.Transport
	fallback  *httpSession // for the host of the credential's fallback, once that is needed
}

func (s *httpSession) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.rejection != nil {
		w.Header().Set("Connection", "close") // a new connection is judged again
		s.writeError(w, s.rejection)
		return
	}
	if err := s.checkRequest(r); err != nil {
		s.writeError(w, err)
		return
	}
	if s.target.Host == plan.RequestHost {
		s.serveAsk(w, r)
		return
	}
	if !s.requests.TryAcquire(1) {
		s.writeError(w, s.deny(r.Context(), s.target, plan.DenyGatewayLimit, "the sandbox has %d requests in progress, which is the limit; wait for some to end", maxRequests))
		return
	}
	defer s.requests.Release(1)
	release, err := s.reserve(r.Context(), s.target, requestCost(r))
	if err != nil {
		s.writeError(w, err)
		return
	}
	defer release()
	s.movePushOffHTTP2(w, r)
	s.forward(w, r)
}

// checkRequest returns a refusal if r could reach anything but the target, or
// turn the connection into one whose requests the gateway cannot judge.
func (s *httpSession) checkRequest(r *http.Request) error {
	authority := url.URL{Host: r.Host}
	name, port := authority.Hostname(), authority.Port()
	switch upgrade := upgradeOf(r.Header); {
	case r.Method == http.MethodConnect:
		return s.deny(r.Context(), s.target, plan.DenyProtocol, "CONNECT would open a tunnel to another host; connect to %.255q itself, with no proxy setting", r.Host)
	case r.Host != "" && (!isSpellingOf(name, s.target.Host) || port != "" && port != strconv.Itoa(int(s.target.Port))):
		return s.deny(r.Context(), s.target, plan.DenyHostMismatch, "the request is for %.255q, but the connection is to %s; connect to that host itself", r.Host, s.target)
	case r.URL.Opaque != "":
		return s.deny(r.Context(), s.target, plan.DenyProtocol, "the request has no path; send one that starts with /")
	case s.intercepted && upgrade != "" && upgrade != "websocket":
		return s.deny(r.Context(), s.target, plan.DenyProtocol, "this host is intercepted for a credential or a rule, so it takes no upgrade to %.64q, only to websocket", upgrade)
	}
	return nil
}

// writeError answers a request with the reason that it was refused or failed.
func (s *httpSession) writeError(w http.ResponseWriter, err error) {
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
	s.newScrubber().mask(text)
	if credential, _ := s.plan.CredentialFor(s.target.Host, s.target.Port); !credential.Metered && !s.plan.IsFallback(s.target) {
		http.Error(w, string(text), status)
		return
	}
	// A model's SDK may drop an error's text unless it has the providers' shape. AWS's has it at the top.
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]any{"type": "error", "message": string(text), "error": map[string]string{"type": "paddock_error", "message": string(text)}})
}

func statusOf(err error) int {
	if _, ok := errors.AsType[proto.Refusal](err); ok {
		return http.StatusForbidden
	}
	return http.StatusBadGateway
}

// transportFor returns the session's transport, which offers the upstream HTTP/2 if the
// workload speaks that. All requests on one connection have the same version.
func (s *httpSession) transportFor(r *http.Request) *http.Transport {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.transport != nil {
		return s.transport
	}
	var protocols http.Protocols
	protocols.SetHTTP1(s.secure || r.ProtoMajor < 2)
	protocols.SetHTTP2(s.secure && r.ProtoMajor == 2)
	protocols.SetUnencryptedHTTP2(!s.secure && r.ProtoMajor == 2)
	offer := []string{"http/1.1"}
	if protocols.HTTP2() {
		offer = []string{"h2", "http/1.1"}
	}
	s.transport = &http.Transport{
		DialContext:            func(context.Context, string, string) (net.Conn, error) { return s.connect(nil) },
		DialTLSContext:         func(context.Context, string, string) (net.Conn, error) { return s.connect(offer) },
		Protocols:              &protocols,
		HTTP2:                  http2Config(downloadWindow),
		MaxConnsPerHost:        maxStreams,
		MaxIdleConnsPerHost:    8,
		MaxResponseHeaderBytes: maxHeader,
		ExpectContinueTimeout:  time.Second,
		DisableCompression:     true,
	}
	return s.transport
}

// connect returns a connection to the target that ends with the workload's. If the
// session is secure it is TLS, with the offered protocols.
func (s *httpSession) connect(offer []string) (net.Conn, error) {
	s.mu.Lock()
	idle := s.idle
	s.idle = nil
	s.mu.Unlock()
	// The upstream may have tired of waiting for a first request.
	if idle != nil && isEstablished(idle.socket) {
		if s.secure {
			return s.idleTLS, nil
		}
		return idle, nil
	}

	up, err := s.dial(s.connCtx, s.target)
	if err != nil {
		return nil, err
	}
	conn := &ownedConn{up, context.AfterFunc(s.connCtx, func() { _ = up.Close() })}
	if !s.secure {
		return conn, nil
	}
	secure, err := s.handshake(s.connCtx, conn, offer)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return secure, nil
}

// An ownedConn is closed when its owner ends, unless it was closed before.
type ownedConn struct {
	*upstream
	stopWatching func() bool
}

func (c *ownedConn) Close() error {
	c.stopWatching()
	return c.upstream.Close()
}
