package postgres

import (
	"context"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// maxGreeting is how many messages a server may send before it is ready.
const maxGreeting = 128

// A session is one login to the server, and the client that it is for.
type session struct {
	*Broker
	client net.Conn
	end    context.CancelCauseFunc

	// These are set by open.
	grant   proto.PostgresGrant
	stream  *wire.Stream
	answers chan proto.PostgresAnswer
	asking  sync.Mutex // held from a step to its answer

	// These are set by logIn.
	server net.Conn
	key    pgproto3.BackendKeyData

	// These are kept by relay: the batches of messages that the server was sent, and those that it has answered.
	batches, answered int
	// unbound says that the unnamed statement has just been parsed, and no Bind has followed.
	unbound bool
}

// open asks the supervisor for the session, and ends that when the supervisor does.
func (s *session) open(ctx context.Context, database string) (err error) {
	s.grant, s.stream, err = proto.OpPostgres.Open(ctx, s.Supervisor, proto.PostgresLogin{Target: s.Target, Database: database})
	if err != nil {
		return err
	}
	s.answers = make(chan proto.PostgresAnswer, 1)
	go func() {
		for {
			var answer proto.PostgresAnswer
			if err := s.stream.Receive(&answer); err != nil {
				s.end(err)
				return
			}
			s.answers <- answer
		}
	}()
	return nil
}

// step returns once the supervisor has acted on a step.
func (s *session) step(ctx context.Context, step proto.PostgresStep) (proto.PostgresAnswer, error) {
	s.asking.Lock()
	defer s.asking.Unlock()
	if ctx.Err() != nil { // an answer that is waiting now is to an earlier step
		return proto.PostgresAnswer{}, context.Cause(ctx)
	}
	_ = s.stream.Send(step) // if the stream has ended, its reader says why
	select {
	case answer := <-s.answers:
		return answer, nil
	case <-ctx.Done():
		return proto.PostgresAnswer{}, context.Cause(ctx)
	}
}

// connect returns verified TLS to the server, which is closed when ctx ends. Its deadline is that of a login.
func (s *session) connect(ctx context.Context) (*tls.Conn, error) {
	roots, err := s.roots()
	if err != nil {
		return nil, fmt.Errorf("load the trusted CAs: %w", err)
	}
	conn, err := s.Dial(ctx)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	_ = conn.SetDeadline(time.Now().Add(loginTimeout))

	if err := send(conn, &pgproto3.SSLRequest{}); err != nil {
		return nil, fmt.Errorf("ask the server for TLS: %w", err)
	}
	var answer [1]byte // and no more, since nothing that precedes TLS can be trusted
	if _, err := io.ReadFull(conn, answer[:]); err != nil {
		return nil, fmt.Errorf("ask the server for TLS: %w", err)
	}
	if answer[0] != 'S' {
		return nil, errors.New("the server does not offer PostgreSQL's TLS, and gets no login without it; its administrator can set ssl = on")
	}
	server := tls.Client(conn, &tls.Config{ServerName: string(s.Target.Host), RootCAs: roots, NextProtos: []string{ALPN}})
	err = server.HandshakeContext(ctx)
	if _, unverified := errors.AsType[*tls.CertificateVerificationError](err); unverified {
		return nil, fmt.Errorf("the server's identity is not verified: %w; the operator can name a private CA with ca_cert in the credential's block", err)
	} else if err != nil {
		return nil, fmt.Errorf("start TLS with the server: %w", err)
	}
	return server, nil
}

func (s *session) roots() (*x509.CertPool, error) {
	if s.grant.Roots == nil {
		return s.Roots()
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(s.grant.Roots)
	return roots, nil
}

// logIn returns the settings and notices with which the server greets the session.
func (s *session) logIn(ctx context.Context, parameters map[string]string) (greeting []pgproto3.Message, err error) {
	secure, err := s.connect(ctx)
	if err != nil {
		return nil, err
	}
	s.server = secure
	parameters["user"] = s.grant.User
	if err := send(s.server, &pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: parameters}); err != nil {
		return nil, fmt.Errorf("log in: %w", err)
	}
	if err := s.authenticate(ctx, bindingOf(secure.ConnectionState().PeerCertificates[0])); err != nil {
		return nil, err
	}
	greeting, err = s.awaitReady()
	if err != nil {
		return nil, err
	}
	if slices.ContainsFunc(greeting, canWatchClient) {
		// Otherwise the server sees that a session is gone only when its statement is done.
		if err := send(s.server, &pgproto3.Query{String: "SET client_connection_check_interval = '1s'"}); err != nil {
			return nil, fmt.Errorf("log in: %w", err)
		}
		_, err := s.awaitReady()
		if _, refused := errors.AsType[*serverError](err); refused { // as it is on Windows
			_, err = s.awaitReady()
		}
		if err != nil {
			return nil, err
		}
	}
	_, err = s.step(ctx, proto.PostgresStep{Backend: s.key.ProcessID, CancelKey: s.key.SecretKey})
	return greeting, errors.Join(err, s.server.SetDeadline(time.Time{}))
}

// bindingOf returns the hash that binds a login to a certificate (RFC 5929), or nil if its kind has none.
func bindingOf(cert *x509.Certificate) []byte {
	var h hash.Hash
	switch cert.SignatureAlgorithm {
	case x509.SHA256WithRSA, x509.ECDSAWithSHA256:
		h = sha256.New()
	case x509.SHA384WithRSA, x509.ECDSAWithSHA384:
		h = sha512.New384()
	case x509.SHA512WithRSA, x509.ECDSAWithSHA512:
		h = sha512.New()
	default:
		return nil
	}
	h.Write(cert.Raw)
	return h.Sum(nil)
}

// canWatchClient reports whether m gives a version that has client_connection_check_interval.
func canWatchClient(m pgproto3.Message) bool {
	status, ok := m.(*pgproto3.ParameterStatus)
	if !ok || status.Name != "server_version" {
		return false
	}
	rest := strings.TrimLeft(status.Value, "0123456789")
	major, _ := strconv.Atoi(strings.TrimSuffix(status.Value, rest)) // zero if there is none
	return major >= 14
}

// authenticate carries SCRAM between the server and the supervisor. It returns once the server
// has proved that it knows the password too.
func (s *session) authenticate(ctx context.Context, binding []byte) error {
	var offer pgproto3.AuthenticationSASL
	if err := s.receiveAuthentication(pgproto3.AuthTypeSASL, &offer); err != nil {
		return err
	}
	mechanism, start := "SCRAM-SHA-256", proto.PostgresStep{Binding: binding}
	if binding != nil && slices.Contains(offer.AuthMechanisms, mechanism+"-PLUS") {
		mechanism, start.Bound = mechanism+"-PLUS", true
	}
	if !slices.Contains(offer.AuthMechanisms, mechanism) {
		return errNotSCRAM
	}
	answer, err := s.step(ctx, start)
	if err != nil {
		return err
	}
	if err := send(s.server, &pgproto3.SASLInitialResponse{AuthMechanism: mechanism, Data: []byte(answer.SCRAM)}); err != nil {
		return fmt.Errorf("log in: %w", err)
	}

	var challenge pgproto3.AuthenticationSASLContinue
	if err := s.receiveAuthentication(pgproto3.AuthTypeSASLContinue, &challenge); err != nil {
		return err
	}
	answer, err = s.step(ctx, proto.PostgresStep{SCRAM: string(challenge.Data)})
	if err != nil {
		return err
	}
	if err := send(s.server, &pgproto3.SASLResponse{Data: []byte(answer.SCRAM)}); err != nil {
		return fmt.Errorf("log in: %w", err)
	}

	var proof pgproto3.AuthenticationSASLFinal
	if err := s.receiveAuthentication(pgproto3.AuthTypeSASLFinal, &proof); err != nil {
		return err
	}
	if _, err := s.step(ctx, proto.PostgresStep{SCRAM: string(proof.Data)}); err != nil {
		return err
	}
	return s.receiveAuthentication(pgproto3.AuthTypeOk, &pgproto3.AuthenticationOk{})
}

var errNotSCRAM = errors.New("the server does not log this user in with SCRAM, and gets no password in any other way; " +
	"its administrator can put scram-sha-256 in pg_hba.conf, and set the password again with password_encryption = scram-sha-256")

func (s *session) receiveAuthentication(want uint32, m pgproto3.Message) error {
	_, body, err := s.receive("R")
	if err != nil {
		return err
	}
	if len(body) >= 4 && binary.BigEndian.Uint32(body) != want {
		return errNotSCRAM
	}
	return decode(m, body)
}

// awaitReady returns the settings and notices that precede ReadyForQuery, and keeps the key.
func (s *session) awaitReady() (greeting []pgproto3.Message, err error) {
	for range maxGreeting {
		kind, body, err := s.receive("CKNSZ")
		if err != nil {
			return nil, err
		}
		switch kind {
		case 'Z':
			return greeting, nil
		case 'K':
			err = decode(&s.key, body)
		case 'N':
			greeting = append(greeting, new(pgproto3.NoticeResponse))
			err = decode(greeting[len(greeting)-1], body)
		case 'S':
			greeting = append(greeting, new(pgproto3.ParameterStatus))
			err = decode(greeting[len(greeting)-1], body)
		}
		if err != nil {
			return nil, err
		}
	}
	return nil, fmt.Errorf("the server sent more than the limit of %d messages before it was ready", maxGreeting)
}

// receive reads a message of the login that has one of the types, or returns the server's error.
func (s *session) receive(types string) (kind byte, body []byte, err error) {
	h, err := readHeader(s.server, types+"E")
	if err == nil && h.size > maxLoginMessage {
		err = fmt.Errorf("it is over the limit of %s", maxLoginMessage)
	}
	if err == nil {
		body, err = h.readBody(s.server)
	}
	if err != nil {
		return 0, nil, fmt.Errorf("read the server's answer to the login: %w", err)
	}
	if h.kind != 'E' {
		return h.kind, body, nil
	}
	refused := new(serverError)
	if err := decode(&refused.ErrorResponse, body); err != nil {
		return 0, nil, err
	}
	return 0, nil, refused
}

func decode(m pgproto3.Message, body []byte) error {
	if m.Decode(body) != nil { // its error may quote the message
		return fmt.Errorf("read the server's answer to the login: %w", errMalformed)
	}
	return nil
}
