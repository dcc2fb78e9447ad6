package postgres

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func encode(t testing.TB, messages ...pgproto3.Message) []byte {
	var encoded bytes.Buffer
	if err := send(&encoded, messages...); err != nil {
		t.Fatal(err)
	}
	return encoded.Bytes()
}

// A script is a peer that says its text, and keeps what it is told.
type script struct {
	net.Conn
	text *bytes.Reader
	told bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)  { return s.text.Read(p) }
func (s *script) Write(p []byte) (int, error) { return s.told.Write(p) }

// scripted returns a session between two scripts, whose supervisor takes every step.
func scripted(t *testing.T, fromClient, fromServer []byte) (s *session, server *script) {
	mux := wire.Mux{}
	proto.OpPostgres.HandleStream(mux, func(_ context.Context, _ proto.PostgresLogin, stream *wire.Stream) error {
		for stream.Send(wire.None{}) == nil && stream.Receive(new(proto.PostgresStep)) == nil { //nolint:revive // it only answers
		}
		return nil
	})
	near, far := net.Pipe()
	go mux.Serve(t.Context(), far)
	client, server := &script{text: bytes.NewReader(fromClient)}, &script{text: bytes.NewReader(fromServer)}
	s = &session{client: client, server: server, end: func(error) {}, Broker: &Broker{
		Supervisor: wire.NewClient(near),
		Reserve:    func(plan.Size) (func(), error) { return func() {}, nil },
		Deny:       func(plan.DenialCode, string) {},
	}}
	if err := s.open(t.Context(), "db"); err != nil {
		t.Fatal(err)
	}
	return s, server
}

func FuzzStartup(f *testing.F) {
	f.Add(encode(f, &pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion32, Parameters: map[string]string{"user": "a", "_pq_.b": "c"}})[4:])
	f.Add(encode(f, &pgproto3.CancelRequest{ProcessID: 1, SecretKey: []byte("abcd")})[4:])
	f.Add(encode(f, &pgproto3.SSLRequest{})[4:])
	f.Fuzz(func(t *testing.T, body []byte) {
		first, _ := readStartup(bytes.NewReader(body), uint32(len(body)+4))
		startup, ok := first.(*pgproto3.StartupMessage)
		if !ok {
			return
		}
		encode(t, negotiation(startup)...)
		if parameters, err := new(Broker).parameters(startup); err == nil {
			encode(t, &pgproto3.StartupMessage{Parameters: parameters})
		}
	})
}

// FuzzClient checks that whatever the client sends, the server gets no query that could alter its role.
func FuzzClient(f *testing.F) {
	f.Add(encode(f, &pgproto3.Query{String: "select 1; alter role a"}, &pgproto3.CopyData{Data: []byte("a")}, &pgproto3.FunctionCall{Function: 1}))
	f.Add(encode(f, &pgproto3.Parse{Name: "a", Query: "do ''"}, &pgproto3.Bind{PreparedStatement: "a"}, &pgproto3.Execute{}, &pgproto3.Sync{}))
	f.Fuzz(func(t *testing.T, text []byte) {
		s, server := scripted(t, text, nil)
		_ = s.upload(t.Context()) // it always fails, if only at the end of the text
		for {
			h, err := readHeader(&server.told, clientTypes)
			if err != nil || int(h.size) > server.told.Len() {
				return
			}
			fields := bytes.Split(server.told.Next(int(h.size)), []byte{0})
			if at, ok := map[byte]int{'Q': 0, 'P': 1}[h.kind]; ok {
				if q, r := read(fields[at]); r != nil || q.mayAlterRole() {
					t.Fatalf("the server got %q", fields[at])
				}
			}
		}
	})
}

func FuzzServer(f *testing.F) {
	f.Add(encode(f, &pgproto3.AuthenticationSASL{AuthMechanisms: []string{"SCRAM-SHA-256"}}, &pgproto3.AuthenticationSASLContinue{Data: []byte("r=a")},
		&pgproto3.AuthenticationSASLFinal{Data: []byte("v=a")}, &pgproto3.AuthenticationOk{}))
	f.Add(encode(f, &pgproto3.ParameterStatus{Name: "server_version", Value: "15.1"}, &pgproto3.NoticeResponse{Message: "a"},
		&pgproto3.BackendKeyData{SecretKey: []byte("abcd")}, &pgproto3.ReadyForQuery{TxStatus: 'I'}))
	f.Add(encode(f, &pgproto3.ErrorResponse{Code: stateSyntaxError, Message: roleChange.standIn}, &pgproto3.DataRow{Values: [][]byte{{1}}}))
	f.Fuzz(func(t *testing.T, text []byte) {
		s, server := scripted(t, nil, text)
		_ = s.authenticate(t.Context(), nil) // these must only return
		_, _ = server.text.Seek(0, io.SeekStart)
		_, _ = s.awaitReady()
		_, _ = server.text.Seek(0, io.SeekStart)
		_, _ = s.download(t.Context())
	})
}
