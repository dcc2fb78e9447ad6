package gateway

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"syscall"
	"time"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	httpsPort = 443
	// promptHangUp is how soon a client hangs up that checks our certificate only after the
	// handshake, as Node does. One that opened a connection for later keeps it longer.
	promptHangUp = 5 * time.Second
)

// httpProtocols are HTTP's names in ALPN.
var httpProtocols = []string{"h2", "http/1.1", "http/1.0"}

func isHTTPProtocol(name string) bool { return slices.Contains(httpProtocols, name) }

// inspects reports whether the plan has the target's TLS terminated.
func (s *session) inspects() bool {
	return s.inspected || s.plan.Egress.Connect(s.target.Host, s.target.Port).Inspect
}

// inspectTLS terminates the TLS that the workload has begun with hello. It shakes hands with
// the upstream first, on up or else on a new connection, to offer the workload the same terms.
func (s *session) inspectTLS(ctx context.Context, up *upstream, hello *tls.ClientHelloInfo) {
	offer := slices.DeleteFunc(s.suitable(hello, hello.SupportedProtos), func(name string) bool { return !isHTTPProtocol(name) })
	// The workload's offer proves nothing, so the upstream is asked whether it speaks HTTP.
	mayBeOpaque := len(offer) == 0 && s.target.Port != httpsPort
	if mayBeOpaque {
		offer = []string{"http/1.1"}
	} else if len(offer) == 0 {
		offer = hello.SupportedProtos
	}
	if mayBeOpaque && s.targets.opaque.has(s.target) {
		s.passTLS(ctx, up)
		return
	}
	up, err := s.ensureDialled(ctx, up)
	if err != nil {
		s.reject(ctx, err)
		return
	}
	defer up.Close()

	server, err := s.handshake(ctx, up, offer)
	negotiated := server.ConnectionState().NegotiatedProtocol
	switch {
	case mayBeOpaque && negotiated == "" && (s.certificateAsked.Load() || isDisagreement(err)):
		s.targets.opaque.add(s.target)
		_ = up.Close()
		s.passTLS(ctx, nil)
		return
	case err != nil:
		err = s.explainFailure(ctx, err)
		up.counter.end(err.Error())
		_ = up.Close()
		s.reject(ctx, err)
		return
	}

	config := s.serverConfig()
	if slices.Contains(hello.SupportedProtos, negotiated) {
		config.NextProtos = []string{negotiated}
	}
	if s.certificateAsked.Load() {
		config.ClientAuth = tls.RequestClientCert
	}
	client := tls.Server(s.client, config)
	if err := s.acceptTLS(ctx, client); err != nil {
		reset(s.socket)
		return
	}
	s.serveInsideTLS(ctx, client, server, up)
}

// serveInsideTLS carries what the workload sends once both handshakes are done.
func (s *session) serveInsideTLS(ctx context.Context, client, server *tls.Conn, up *upstream) {
	near := &peeker{Conn: client}
	var rejection error
	if len(client.ConnectionState().PeerCertificates) > 0 {
		rejection = s.denyClientCertificate(ctx)
	} else if !isHTTPProtocol(server.ConnectionState().NegotiatedProtocol) {
		r := &relay{session: s, up: up, secure: server, near: near, far: &peeker{Conn: server}}
		r.run(ctx)
		return
	}
	if err := s.awaitHTTP(ctx, near); err != nil {
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, near, &httpSession{session: s, rejection: rejection, secure: true, idle: up, idleTLS: server})
}

// passTLS carries the workload's TLS untouched, on up or else on a new connection.
func (s *session) passTLS(ctx context.Context, up *upstream) {
	up, err := s.ensureDialled(ctx, up)
	if err != nil {
		reset(s.socket)
		return
	}
	defer up.Close()
	defer context.AfterFunc(ctx, func() { reset(up.socket) })()
	r := &relay{session: s, up: up, near: s.client, far: up.peeker}
	down := r.startDownload(ctx)
	down.commit(protoTLS)
	r.upload(r.near.ahead)
	<-down.done
}

func (s *session) ensureDialled(ctx context.Context, up *upstream) (*upstream, error) {
	if up != nil {
		return up, nil
	}
	return s.dial(ctx, s.target)
}

// handshake starts verified TLS to the target. Even after an error, the connection that
// it returns tells which protocol the upstream chose.
func (s *session) handshake(ctx context.Context, conn net.Conn, offer []string) (*tls.Conn, error) {
	if s.presentsCertificate() {
		secure, _, err := s.handshakeWithCertificate(ctx, conn, offer)
		return secure, err
	}
	roots, err := s.roots()
	secure := tls.Client(conn, &tls.Config{
		ServerName: string(s.target.Host), RootCAs: roots, NextProtos: offer,
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			s.certificateAsked.Store(true)
			return new(tls.Certificate), nil // many servers that ask do without
		},
	})
	if err != nil {
		return secure, fmt.Errorf("load the trusted CAs: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	return secure, secure.HandshakeContext(ctx)
}

// isDisagreement reports whether a handshake failed over the upstream's certificate or
// by its alert, and not by a fault that may pass.
func isDisagreement(err error) bool {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	op, ok := errors.AsType[*net.OpError](err)
	return unverified || ok && op.Op == "remote error"
}

// explainFailure adds the remedy to an upstream's failure, if inspection is its cause.
func (s *session) explainFailure(ctx context.Context, err error) error {
	_, refused := errors.AsType[proto.Refusal](err)
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	switch {
	case refused:
		return err
	case s.presentsCertificate():
		if isDisagreement(err) && !unverified {
			return fmt.Errorf("%w; the server must trust the issuer of the credential's client certificate", err)
		}
		return err
	case unverified:
		return fmt.Errorf("%w; the operator can trust a private CA with upstream_ca or --upstream-ca; %s", err, s.plan.Egress.PassthroughFix(s.target))
	case s.certificateAsked.Load():
		// Under TLS 1.3 the upstream objects only after the handshake, and may just hang up.
		return s.denyClientCertificate(ctx)
	case isDisagreement(err):
		return fmt.Errorf("%w; %s", err, s.plan.Egress.PassthroughFix(s.target))
	}
	return err
}

func (s *session) denyClientCertificate(ctx context.Context) error {
	return s.deny(ctx, s.target, plan.DenyClientCertificate, "the server asks for a client certificate, which cannot pass through inspection; %s", s.plan.Egress.PassthroughFix(s.target))
}

// serverConfig returns the gateway's side of TLS with the workload.
func (s *session) serverConfig(protocols ...string) *tls.Config {
	return &tls.Config{GetCertificate: s.certificate, NextProtos: protocols, SessionTicketsDisabled: true}
}

// certificate is for the name that the client expects, so that even one that
// dialled another can read why it is refused.
func (s *session) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	if host, err := plan.ParseHost(hello.ServerName); err == nil {
		return s.ca.leaf(host)
	}
	return s.ca.leaf(s.target.Host)
}

// acceptTLS shakes hands with the workload, and records a failure.
func (s *session) acceptTLS(ctx context.Context, client *tls.Conn) error {
	began := time.Now()
	_ = client.SetReadDeadline(began.Add(firstBytesTimeout))
	err := client.HandshakeContext(ctx)
	switch {
	case err == nil:
		return client.SetReadDeadline(time.Time{})
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET), errors.Is(err, syscall.EPIPE):
		s.reportHangUp(ctx, began)
	default:
		s.denyCertificate(ctx, fmt.Sprintf("the client did not accept the gateway's certificate (%.100v)", err))
	}
	return err
}

// awaitHTTP waits for a client that must speak HTTP inside TLS to begin, and records a failure.
func (s *session) awaitHTTP(ctx context.Context, conn *peeker) error {
	began := time.Now()
	switch proto := detectProtocol(conn, firstBytesTimeout); {
	case proto == protoHTTP:
		return conn.SetReadDeadline(time.Time{})
	case len(conn.ahead) == 0:
		s.reportHangUp(ctx, began)
		return errNotHTTP
	}
	return s.denyNotHTTP(ctx)
}

// reportHangUp records a client that saw our certificate and left without a word, unless the
// connection seems to have been a spare: pools and browsers open more than they need.
func (s *session) reportHangUp(ctx context.Context, began time.Time) {
	noneWasUsed := s.leave()
	if noneWasUsed && time.Since(began) < promptHangUp {
		s.denyCertificate(ctx, "the client hung up on seeing the gateway's certificate")
	}
}

func (s *session) denyCertificate(ctx context.Context, what string) {
	_ = s.deny(ctx, s.target, plan.DenyCertificate, "%s; have it trust /run/paddock/ca-bundle.pem; %s", what, s.plan.Egress.PassthroughFix(s.target))
}
