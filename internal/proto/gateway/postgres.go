package gateway

import "github.com/paddock-sandbox/paddock/internal/proto/wire"

// OpPostgres asks for a session with a PostgreSQL server. The gateway then sends PostgresSteps, and
// the supervisor answers each with a PostgresAnswer. The first three are SCRAM's, the fourth ends the
// login, and the rest are for the record. The supervisor ends the stream, with the reason, once the
// session's user is no longer the task's. However it ends, the supervisor cancels what may still be running.
const OpPostgres wire.Op[PostgresLogin, PostgresGrant] = "postgres"

// A PostgresLogin says where a client wants to log in.
type PostgresLogin struct {
	Target   Target
	Database string
}

// A PostgresGrant is all that the gateway learns of a credential's secret.
type PostgresGrant struct {
	User string
	// Roots, unless they are nil, are the only PEM certificates that may vouch for the server.
	Roots []byte `json:",omitempty"`
}

// A PostgresStep is what the gateway has to say next of a session.
type PostgresStep struct {
	// Binding is the hash of the server's certificate (RFC 5929), in the first step, unless its kind has none.
	Binding []byte `json:",omitempty"`
	// Bound says that the server has offered to bind the login to that.
	Bound bool `json:",omitempty"`
	// SCRAM is the server's message in the second and third.
	SCRAM string `json:",omitempty"`
	// Backend and CancelKey, in the fourth, are the ID of the server's process and what cancels its statements.
	Backend   uint32 `json:",omitempty"`
	CancelKey []byte `json:",omitempty"`
	// Failure may take the place of any of those, and says why there is no session.
	Failure string `json:",omitempty"`

	// Statements are about to be sent to the server.
	Statements []Statement `json:",omitempty"`
	// State is the SQLSTATE of an error from the server.
	State string `json:",omitempty"`
	// Finished ends a session in which the server has answered everything. It gets no answer.
	Finished bool `json:",omitempty"`
}

// A PostgresAnswer has the client's message of SCRAM, for the first two steps.
type PostgresAnswer struct {
	SCRAM string `json:",omitempty"`
}

// A Statement is SQL without its values and comments.
type Statement struct {
	Text      string
	Truncated bool `json:",omitempty"`
}

const (
	// MaxStatement is how many bytes of a statement are recorded.
	MaxStatement = 4096
	// MaxStatementsInStep keeps a step within a frame, however its text is escaped.
	MaxStatementsInStep = 16
)
