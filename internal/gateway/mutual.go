package gateway

import (
	"context"
	"crypto"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// brokerTLS terminates the workload's TLS, and carries what is inside over TLS with a client certificate.
func (s *session) brokerTLS(ctx context.Context, c plan.Credential) {
	switch detectProtocol(s.client, firstBytesTimeout) {
	case protoNone:
		return
	case protoTLS:
	default:
		s.reject(ctx, s.deny(ctx, s.target, plan.DenyProtocol, "credential %q is a client certificate, and the client did not begin with TLS; turn TLS on in the client", c.Name))
		return
	}
	hello, err := s.checkHello(ctx, s.client)
	if err != nil {
		s.reject(ctx, err)
		return
	}
	up, err := s.dial(ctx, s.target)
	if err != nil {
		s.reject(ctx, err)
		return
	}
	defer up.Close()
	defer context.AfterFunc(ctx, func() { reset(up.socket) })()

	server, onlyHTTP, err := s.handshakeWithCertificate(ctx, up, s.suitable(hello, hello.SupportedProtos))
	if err != nil {
		_ = up.Close()
		s.reject(ctx, err)
		return
	}
	config, negotiated := s.serverConfig(), server.ConnectionState().NegotiatedProtocol
	if slices.Contains(hello.SupportedProtos, negotiated) {
		config.NextProtos = []string{negotiated}
	}
	client := tls.Server(s.client, config)
	if err := s.acceptTLS(ctx, client); err != nil {
		reset(s.socket)
		return
	}
	if !onlyHTTP {
		s.serveInsideTLS(ctx, client, server, up)
		return
	}
	near := &peeker{Conn: client}
	if err := s.awaitHTTP(ctx, near); err != nil {
		reset(s.socket)
		return
	}
	s.serveHTTP(ctx, near, &httpSession{session: s, intercepted: true, secure: true, idle: up, idleTLS: server})
}

func (s *session) presentsCertificate() bool {
	credential, _ := s.plan.CredentialFor(s.target.Host, s.target.Port)
	return credential.PresentsCertificate()
}

// handshakeWithCertificate starts verified TLS to the target, whose credential has a client certificate.
// crypto/tls shows that, and asks for a signature, only once it has verified the server.
func (s *session) handshakeWithCertificate(ctx context.Context, conn net.Conn, offer []string) (_ *tls.Conn, onlyHTTP bool, err error) {
	config := &tls.Config{ServerName: string(s.target.Host), NextProtos: offer}
	secure := tls.Client(conn, config)
	if err := s.dials.Acquire(ctx, 1); err != nil { // it holds a stream to the supervisor, as a dial does
		return secure, false, err
	}
	defer s.dials.Release(1)
	grant, stream, err := proto.OpCertificate.Open(ctx, s.supervisor, s.target)
	if errors.Is(err, wire.Denied) {
		err = proto.Refusal(err.Error())
	}
	if err != nil {
		return secure, false, err
	}
	defer stream.Close()
	key := remoteKey{stream: stream}
	if err := s.useCertificate(config, grant, key); err != nil {
		return secure, false, key.finish(err)
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	err = secure.HandshakeContext(ctx)
	if _, unverified := errors.AsType[*tls.CertificateVerificationError](err); unverified {
		err = fmt.Errorf("%w; the operator can name the server's CA in the credential's ca_cert", err)
	}
	return secure, grant.OnlyHTTP, key.finish(err)
}

func (s *session) useCertificate(config *tls.Config, grant proto.CertificateGrant, key remoteKey) error {
	leaf, err := x509.ParseCertificate(grant.Chain[0])
	if err != nil {
		return fmt.Errorf("read the client certificate: %w", err)
	}
	key.public = leaf.PublicKey
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		return &tls.Certificate{Certificate: grant.Chain, Leaf: leaf, PrivateKey: key}, nil
	}
	if grant.Roots == nil {
		config.RootCAs, err = s.roots()
		return err
	}
	config.RootCAs = x509.NewCertPool()
	config.RootCAs.AppendCertsFromPEM(grant.Roots)
	return nil
}

// A remoteKey is a [crypto.MessageSigner] whose private half is the supervisor's.
type remoteKey struct {
	stream *wire.Stream
	public crypto.PublicKey
}

func (k remoteKey) Public() crypto.PublicKey { return k.public }

func (remoteKey) Sign(io.Reader, []byte, crypto.SignerOpts) ([]byte, error) {
	return nil, errors.New("the supervisor signs only messages that it can read")
}

func (k remoteKey) SignMessage(_ io.Reader, message []byte, options crypto.SignerOpts) (signature []byte, err error) {
	_, pss := options.(*rsa.PSSOptions)
	if err := k.stream.Send(proto.HandshakeStep{Sign: message, Hash: options.HashFunc(), PSS: pss}); err != nil {
		return nil, err
	}
	err = k.stream.Receive(&signature)
	return signature, err
}

// finish has the handshake recorded, and returns its failure.
func (k remoteKey) finish(failure error) error {
	var step proto.HandshakeStep
	if failure != nil {
		step.Failure = fmt.Sprintf("%.1000v", failure)
	}
	if k.stream.Send(step) == nil {
		_ = k.stream.Receive(new([]byte))
	}
	return failure
}
