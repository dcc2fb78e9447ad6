package egress

import (
	"bytes"
	"context"
	"crypto"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"errors"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// serveCertificate gives the gateway a client certificate, and signs one handshake with its key.
func (h *gatewayHandler) serveCertificate(ctx context.Context, target gateway.Target, stream *wire.Stream) error {
	credential, _ := h.Plan.CredentialFor(target.Host, target.Port)
	if !credential.PresentsCertificate() {
		return wire.Denied.Errorf("no credential has a client certificate for that host")
	}
	s, err := h.admitSession(ctx, target, credential.Protocol)
	if err != nil {
		return err
	}
	pair, err := tls.X509KeyPair([]byte(s.secret), []byte(s.secret))
	if err != nil {
		return s.fail(ctx, errors.New("it is not a certificate and its key"))
	}
	roots, err := readCACert(credential)
	if err != nil {
		return s.fail(ctx, err)
	}
	s.event.User = pair.Leaf.Subject.CommonName
	if len(pair.Leaf.URIs) > 0 {
		s.event.User = pair.Leaf.URIs[0].String()
	}

	grant := gateway.CertificateGrant{Chain: pair.Certificate, Roots: roots, OnlyHTTP: h.Access.get().HasRequestRules(target)}
	signed, err := signOneHandshake(stream, grant, pair.PrivateKey.(crypto.Signer))
	switch {
	case err != nil:
		s.event.Reason = err.Error()
	case signed:
		s.event.Result, s.event.Reason = record.OK, "presented certificate "+pair.Leaf.SerialNumber.Text(16)
	default:
		s.event.User, s.event.Reason = "", "the server asked for no certificate"
	}
	h.sanitizeAndLog(s.event)
	if err != nil {
		return err
	}
	return stream.Send([]byte(nil))
}

func signOneHandshake(stream *wire.Stream, grant gateway.CertificateGrant, key crypto.Signer) (signed bool, err error) {
	var answer any = grant
	for {
		var step gateway.HandshakeStep
		switch {
		case stream.Send(answer) != nil, stream.Receive(&step) != nil:
			return signed, errors.New("the connection was closed")
		case step.Failure != "":
			return signed, errors.New(step.Failure)
		case step.Sign == nil:
			return signed, nil
		case signed:
			return signed, errors.New("the gateway asked for a second signature")
		}
		answer, err = signHandshake(key, step)
		if err != nil {
			return signed, err
		}
		signed = true
	}
}

// clientContext begins what a client signs in TLS 1.3 (RFC 8446, section 4.4.3).
var clientContext = []byte(strings.Repeat(" ", 64) + "TLS 1.3, client CertificateVerify\x00")

// signHandshake signs only what a TLS client does, so that a subverted gateway cannot have the key
// sign a token, a request for another certificate, or a server's side of a handshake.
func signHandshake(key crypto.Signer, step gateway.HandshakeStep) ([]byte, error) {
	// In TLS 1.2 it is all the messages so far, of which the first is a ClientHello of version 3.3.
	const clientHello = 1
	m := step.Sign
	isTLS12 := len(m) > 6 && m[0] == clientHello && m[1] == 0 && m[4] == 3 && m[5] == 3
	if !isTLS12 && !bytes.HasPrefix(m, clientContext) {
		return nil, errors.New("the gateway asked to sign something other than a client's handshake")
	}
	// Without a hash, any key but Ed25519's would take the message itself for one.
	hashes := []crypto.Hash{crypto.SHA256, crypto.SHA384, crypto.SHA512}
	if _, ok := key.(ed25519.PrivateKey); ok {
		hashes = []crypto.Hash{0}
	}
	if !slices.Contains(hashes, step.Hash) {
		return nil, errors.New("the server wants a signature with a hash that is not accepted")
	}
	var options crypto.SignerOpts = step.Hash
	if step.PSS {
		options = &rsa.PSSOptions{SaltLength: rsa.PSSSaltLengthEqualsHash, Hash: step.Hash}
	}
	return crypto.SignMessage(key, rand.Reader, m, options)
}
