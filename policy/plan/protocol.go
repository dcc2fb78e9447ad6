package plan

import "cmp"

// A Protocol is what a credential's hosts speak, and so how its secret is used.
type Protocol string

// The protocols. HTTP is the zero value, which plans leave out.
const (
	ProtocolHTTP     Protocol = ""
	ProtocolPostgres Protocol = "postgres"
	ProtocolSSH      Protocol = "ssh"
	ProtocolTLS      Protocol = "tls" // with a client certificate
)

// String returns the protocol as a policy writes it.
func (p Protocol) String() string { return cmp.Or(string(p), "http") }

// HoldsKey reports whether the credential's secret may be a private key, which has several lines.
func (c Credential) HoldsKey() bool { return c.Protocol == ProtocolSSH || c.Protocol == ProtocolTLS }
