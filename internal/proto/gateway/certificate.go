package gateway

import (
	"crypto"

	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// OpCertificate asks for the client certificate of one TLS handshake with a target. The gateway then
// sends one or two HandshakeSteps, of which only the first may ask for a signature. The supervisor
// answers each with bytes, which are that signature or nothing.
const OpCertificate wire.Op[Target, CertificateGrant] = "certificate"

// A CertificateGrant is all that the gateway gets of a client certificate.
type CertificateGrant struct {
	// Chain has DER certificates, the client's first.
	Chain [][]byte
	// Roots, unless they are nil, are the only PEM certificates that may vouch for the server.
	Roots []byte `json:",omitempty"`
	// OnlyHTTP says that rules apply to the target's requests, so it may take nothing else.
	OnlyHTTP bool `json:",omitempty"`
}

// A HandshakeStep asks for a signature, or else says that the handshake is over.
type HandshakeStep struct {
	// Sign is the whole message that a client signs in TLS, and not its hash.
	Sign []byte      `json:",omitempty"`
	Hash crypto.Hash `json:",omitempty"`
	PSS  bool        `json:",omitempty"`

	// Failure is empty if the handshake has succeeded.
	Failure string `json:",omitempty"`
}
