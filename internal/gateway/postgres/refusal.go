package postgres

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgproto3"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The SQLSTATE codes of the gateway's own errors.
const (
	stateConnectionFailure = "08006"
	stateProtocolViolation = "08P01"
	stateNotAuthorized     = "28000"
	stateNoPrivilege       = "42501"
	stateSyntaxError       = "42601"
	stateOverLimit         = "54000"
)

// A refusal is the gateway's answer to something that the workload sent.
type refusal struct {
	state  string
	code   plan.DenialCode // empty for a mistake that the server would refuse too
	reason string
	// standIn, if the session can go on, is sent to the server in place of the query. It is a syntax
	// error, so the server fails the transaction and skips what it should. The workload gets the
	// refusal in place of that error, and so in the right order among its replies.
	standIn string
}

func (r *refusal) Error() string { return r.reason }

var (
	malformedQuery = &refusal{
		state: stateSyntaxError, standIn: "paddock_refused_malformed",
		reason: "the query has a quote or a comment that does not end, or a backslash outside quotes",
	}
	ambiguousQuery = &refusal{
		state: stateSyntaxError, code: plan.DenyUninspectable, standIn: "paddock_refused_ambiguous",
		reason: "where this query's strings end depends on standard_conforming_strings or client_encoding, so it cannot be recorded; " +
			"pass them as parameters, or in dollar quotes with an ASCII tag",
	}
	roleChange = &refusal{
		state: stateNoPrivilege, code: plan.DenyCredentialScope, standIn: "paddock_refused_role",
		reason: "this database user outlasts the task, so ALTER ROLE is refused, as are DO, CREATE FUNCTION and CREATE PROCEDURE, which could run it; " +
			"the operator can give the credential a dynamic user, or set may_alter_role in its block",
	}
)

// refusalBehind returns the refusal whose stand-in caused an error, given how that starts, or nil.
func refusalBehind(errorStart []byte) *refusal {
	for _, r := range []*refusal{malformedQuery, ambiguousQuery, roleChange} {
		if stateOf(errorStart) == stateSyntaxError && bytes.Contains(errorStart, []byte(r.standIn)) {
			return r
		}
	}
	return nil
}

// stateOf returns the SQLSTATE of an ErrorResponse, given how its body starts.
func stateOf(errorStart []byte) string {
	for field := range bytes.SplitSeq(errorStart, []byte{0}) {
		if len(field) == len("C42601") && field[0] == 'C' {
			return string(field[1:])
		}
	}
	return "XX000" // internal_error
}

func violationf(format string, args ...any) error {
	return &refusal{state: stateProtocolViolation, code: plan.DenyProtocol, reason: fmt.Sprintf(format, args...)}
}

// A serverError is the server's reason to refuse a login. Its text, which is for the record, leaves
// out the server's message, since that may repeat a value.
type serverError struct{ pgproto3.ErrorResponse }

func (e *serverError) Error() string {
	meaning := map[string]string{
		"28P01": ": the password is wrong or has expired", stateNotAuthorized: ": pg_hba.conf or the role forbids it",
		"3D000": ": there is no such database", stateNoPrivilege: ": the user may not connect", "53300": ": there are too many connections",
	}
	return fmt.Sprintf("the server refused the login with SQLSTATE %.5s%s", e.Code, meaning[e.Code])
}

// errorResponse tells the workload of err. The severity is ERROR or FATAL.
func errorResponse(severity string, err error) *pgproto3.ErrorResponse {
	if server, ok := errors.AsType[*serverError](err); ok {
		return &server.ErrorResponse
	}
	state := stateConnectionFailure
	_, denied := errors.AsType[proto.Refusal](err)
	if r, ok := errors.AsType[*refusal](err); ok {
		state = r.state
	} else if denied || errors.Is(err, wire.Denied) {
		state = stateNotAuthorized
	}
	return &pgproto3.ErrorResponse{Severity: severity, SeverityUnlocalized: severity, Code: state, Message: "paddock: " + err.Error()}
}
