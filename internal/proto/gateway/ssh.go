package gateway

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// OpSSH asks to run one command on an SSH server, in a connection of its own. After the grant the gateway
// sends SSHSteps, and the supervisor answers each with an SSHAnswer, or with an error that ends the command.
const OpSSH wire.Op[SSHCommand, SSHGrant] = "ssh"

// An SSHCommand is what the workload wants to run, and where.
type SSHCommand struct {
	Target  Target
	Command string
}

// An SSHGrant has the public key or the certificate to log in with, in SSH's encoding.
type SSHGrant struct{ PublicKey []byte }

// An SSHStep has one of its fields set.
type SSHStep struct {
	// Sign may come once.
	Sign *SSHLogin `json:",omitempty"`
	// LoggedIn says that the server has accepted the login.
	LoggedIn bool `json:",omitempty"`
	// Push must be permitted before the server gets any of it.
	Push *Push `json:",omitempty"`
	// Exit or Failure is the last.
	Exit    *int   `json:",omitempty"`
	Failure string `json:",omitempty"`
}

// An SSHLogin asks for the signature of a login. All is in SSH's encoding.
type SSHLogin struct {
	// Data is what RFC 4252, section 7, has a client sign. It starts with the session's ID.
	Data []byte
	// HostSignature is the server's signature on that ID, from the key exchange. It shows whose session this is.
	HostKey, HostSignature []byte
}

// An SSHAnswer has the signature, if the step asked for one.
type SSHAnswer struct {
	Signature []byte `json:",omitempty"`
}
