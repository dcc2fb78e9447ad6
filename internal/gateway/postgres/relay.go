package postgres

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// relay carries messages both ways until either side, the supervisor or ctx ends the session. It
// returns what the client must be told, or nil if it cannot or need not be.
func (s *session) relay(ctx context.Context) error {
	stopped := make(chan struct{})
	context.AfterFunc(ctx, func() {
		defer close(stopped)
		_ = s.client.SetReadDeadline(time.Now())
		_ = s.client.SetWriteDeadline(time.Now().Add(farewellTimeout))
	})
	uploaded := make(chan struct{})
	go func() {
		defer close(uploaded)
		err := s.upload(ctx)
		if errors.Is(err, errMalformed) {
			err = violationf("the client sent a %v", err)
		}
		if !errors.Is(err, errServerGone) {
			s.end(err)
		}
	}()
	whole, err := s.download(ctx)
	if errors.Is(err, errMalformed) {
		err = fmt.Errorf("the server sent a %w", err)
		_, _ = s.step(ctx, proto.PostgresStep{State: stateProtocolViolation}) // the session ends either way
	}
	s.end(err)
	<-stopped
	<-uploaded
	if s.answered == s.batches {
		_ = s.stream.Send(proto.PostgresStep{Finished: true}) // if it is lost, a request to cancel does no harm
	}
	if cause := context.Cause(ctx); isWorthTelling(cause) && whole {
		return cause
	} else if r, ok := errors.AsType[*refusal](cause); ok {
		s.Deny(r.code, r.reason)
	}
	return nil
}

// isWorthTelling reports whether err is somebody's decision, and not the end of a connection.
func isWorthTelling(err error) bool {
	_, refused := errors.AsType[*refusal](err)
	_, denied := errors.AsType[proto.Refusal](err)
	return refused || denied || wire.IsRemote(err) || errors.Is(err, errMalformed)
}

// errServerGone leaves it to the download to end the session, once the client has the server's last words.
var errServerGone = errors.New("the server has gone")

type serverWriter struct{ io.Writer }

func (w serverWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if err != nil && !isWorthTelling(err) {
		err = errServerGone
	}
	return n, err
}

// download passes the server's messages on, and has the code of each error recorded. It reports
// whether the client has only whole messages.
func (s *session) download(ctx context.Context) (whole bool, err error) {
	client, server := buffer(s.client, s.server)
	for {
		h, err := readHeader(server, serverTypes)
		if err != nil {
			return client.Flush() == nil, err
		}
		if h.kind == 'Z' {
			s.answered++
		}
		if h.kind == 'E' {
			err = s.passError(ctx, h, client, server)
		} else {
			err = h.copyTo(client, server)
		}
		if err != nil {
			return false, err
		}
	}
}

func (s *session) passError(ctx context.Context, h header, client *bufio.Writer, server *bufio.Reader) error {
	start, err := h.peekBody(server)
	if err != nil {
		return err
	}
	state, r := stateOf(start), refusalBehind(start)
	if r != nil {
		state = r.state
	}
	_, _ = s.step(ctx, proto.PostgresStep{State: state}) // if the session has ended, the next read fails
	if r == nil {
		return h.copyTo(client, server)
	}
	if _, err := server.Discard(int(h.size)); err != nil {
		return err
	}
	return send(client, errorResponse("ERROR", r))
}

// upload passes the client's messages on, each after what it asks for has been recorded.
func (s *session) upload(ctx context.Context) error {
	server, client := buffer(serverWriter{s.server}, s.client)
	inBatch := false // of the extended protocol, which a Sync ends
	for {
		h, err := readHeader(client, clientTypes)
		if err != nil {
			return err
		}
		switch h.kind {
		case 'Q', 'P':
			err = s.passQuery(ctx, h, server, client)
		case 'B', 'F':
			err = s.passCall(ctx, h, server, client)
		default:
			err = h.copyTo(server, client)
		}
		if err != nil {
			return err
		}
		switch h.kind {
		case 'Q', 'F', 'S', 'P', 'B', 'D', 'E':
			if !inBatch {
				s.batches++
			}
			inBatch = h.kind != 'Q' && h.kind != 'F' && h.kind != 'S' // which ReadyForQuery answers
		}
	}
}

// passQuery passes on a Query or a Parse, or else a stand-in for it.
func (s *session) passQuery(ctx context.Context, h header, server *bufio.Writer, client *bufio.Reader) error {
	if h.size > maxQuery {
		reason := fmt.Sprintf("the query is over the limit of %s; send its values as parameters, or with COPY", maxQuery)
		return &refusal{state: stateOverLimit, code: plan.DenyGatewayLimit, reason: reason}
	}
	if h.size > bufferSize {
		release, err := s.Reserve(2 * h.size) // for it, and for another reading of it
		if err != nil {
			return err
		}
		defer release()
	}
	body, err := h.readBody(client)
	if err != nil {
		return err
	}
	name, rest := []byte(nil), body
	if h.kind == 'P' {
		name, rest, _ = bytes.Cut(body, []byte{0})
	}
	sql, rest, ended := bytes.Cut(rest, []byte{0})
	if !ended || h.kind == 'Q' && len(rest) > 0 {
		return fmt.Errorf("%w: its query does not end where it should", errMalformed)
	}

	s.unbound = h.kind == 'P' && len(name) == 0

	q, r := read(sql)
	if r == nil && s.Credential.GuardsRole() && q.mayAlterRole() {
		r = roleChange
	}
	if r != nil {
		if r.code != "" {
			s.Deny(r.code, r.reason)
		}
		if h.kind == 'P' {
			return send(server, &pgproto3.Parse{Name: string(name), Query: r.standIn})
		}
		return send(server, &pgproto3.Query{String: r.standIn})
	}
	if err := s.recordQuery(ctx, name, q); err != nil {
		return err
	}
	if err := h.writeTo(server); err != nil {
		return err
	}
	_, err = server.Write(body)
	return err
}

// recordQuery has each statement recorded. If the query has a name, it is only being prepared.
func (s *session) recordQuery(ctx context.Context, name []byte, q query) error {
	var step proto.PostgresStep
	for statement := range q.statements {
		if len(step.Statements) == proto.MaxStatementsInStep {
			if _, err := s.step(ctx, step); err != nil {
				return err
			}
			step.Statements = nil
		}
		text := string(statement.text)
		if len(name) > 0 {
			text = fmt.Sprintf("PREPARE %.63q AS %s", name, text)
		}
		step.Statements = append(step.Statements, proto.Statement{Text: text, Truncated: statement.truncated})
	}
	if step.Statements == nil {
		return nil
	}
	_, err := s.step(ctx, step)
	return err
}

// passCall passes on a Bind or a FunctionCall, whose values may be of any size. The first Bind of
// the unnamed statement is not recorded, since the Parse that it follows stands for it.
func (s *session) passCall(ctx context.Context, h header, server *bufio.Writer, client *bufio.Reader) error {
	start, err := h.peekBody(client)
	if err != nil {
		return err
	}
	var text string
	switch names := bytes.SplitN(start, []byte{0}, 3); { // of a Bind's portal and statement
	case h.kind == 'F' && len(start) >= 4:
		text = fmt.Sprintf("CALL FUNCTION WITH OID %d", binary.BigEndian.Uint32(start))
	case h.kind == 'F' || len(names) < 3:
		return fmt.Errorf("%w: it does not say within %d bytes what to run", errMalformed, peekSize)
	case len(names[1]) > 0 || !s.unbound:
		text = fmt.Sprintf("EXECUTE %.63q", names[1])
	}
	s.unbound = false
	if text != "" {
		if _, err := s.step(ctx, proto.PostgresStep{Statements: []proto.Statement{{Text: text}}}); err != nil {
			return err
		}
	}
	return h.copyTo(server, client)
}
