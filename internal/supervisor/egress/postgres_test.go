package egress

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/xdg-go/scram"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// These servers inject faults. e2e/broker has the tests with PostgreSQL itself.

const databasePassword = "pa:ss-0123456789"

// A databasePeer is either end of a connection.
type databasePeer struct {
	net.Conn
	*pgproto3.Backend
}

func (p databasePeer) say(messages ...pgproto3.Message) {
	for _, m := range messages {
		_, _ = p.Write(must(m.Encode(nil))) // the gateway may have hung up
	}
}

// serveDatabase runs a server that starts TLS, reads the StartupMessage and calls handle. What it gets after that is sent on rest.
func serveDatabase(t *testing.T, handle func(databasePeer)) (u *upstream, rest <-chan string) {
	got := make(chan string, 8)
	return serveTCP(t, func(conn net.Conn) {
		_, _ = io.CopyN(io.Discard, conn, 8)
		_, _ = conn.Write([]byte("S"))
		secure := tls.Server(conn, &tls.Config{Certificates: serverTLS().Certificates})
		p := databasePeer{secure, pgproto3.NewBackend(secure, secure)}
		if _, err := p.ReceiveStartupMessage(); err == nil {
			handle(p)
		}
		text, _ := io.ReadAll(secure)
		got <- string(text)
	}), got
}

// challenge runs SCRAM up to the server's proof, which it returns.
func (p databasePeer) challenge(iterations int) (proof string) {
	stored := must(must(scram.SHA256.NewClient("", databasePassword, "")).GetStoredCredentialsWithError(scram.KeyFactors{Salt: "salt", Iters: 4096}))
	stored.Iters = iterations
	conversation := must(scram.SHA256.NewServer(func(string) (scram.StoredCredentials, error) { return stored, nil })).NewConversation()
	p.say(&pgproto3.AuthenticationSASL{AuthMechanisms: []string{"SCRAM-SHA-256"}})
	_ = p.SetAuthType(pgproto3.AuthTypeSASL)
	first := must(p.Receive()).(*pgproto3.SASLInitialResponse)
	p.say(&pgproto3.AuthenticationSASLContinue{Data: []byte(must(conversation.Step(string(first.Data))))})
	_ = p.SetAuthType(pgproto3.AuthTypeSASLContinue)
	final, err := p.Receive()
	if err != nil {
		return ""
	}
	return must(conversation.Step(string(final.(*pgproto3.SASLResponse).Data)))
}

func (p databasePeer) admit() {
	p.say(&pgproto3.AuthenticationSASLFinal{Data: []byte(p.challenge(4096))}, &pgproto3.AuthenticationOk{},
		&pgproto3.BackendKeyData{ProcessID: 7, SecretKey: []byte("real")}, &pgproto3.ReadyForQuery{TxStatus: 'I'})
}

func startForDatabase(t *testing.T, host string, settings ...string) *testSandbox {
	s := start(t, withCredential(host, append(settings, `protocol = "postgres"`)...))
	s.secret.Store("app:" + databasePassword)
	return s
}

func startupFor(parameters ...string) string {
	startup := pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": "root"}}
	for i := 0; i < len(parameters); i += 2 {
		startup.Parameters[parameters[i]] = parameters[i+1]
	}
	return string(must(startup.Encode(nil)))
}

// wantFatal sends text, and checks that the connection ends with an error that has the phrases.
func wantFatal(t *testing.T, conn net.Conn, text string, phrases ...string) {
	t.Helper()
	must(io.WriteString(conn, text))
	for client := pgproto3.NewFrontend(conn, conn); ; {
		m, err := client.Receive()
		if err != nil {
			t.Fatalf("got %v, want an error with %q", err, phrases)
		}
		if e, ok := m.(*pgproto3.ErrorResponse); ok {
			if e.Severity != "FATAL" || !containsAll(e.Message, phrases) {
				t.Fatalf("got %+v, want %q", e, phrases)
			}
			equal(t, "what follows the error", string(must(io.ReadAll(conn))), "")
			return
		}
	}
}

func TestADatabaseThatMisbehavesGetsNoPassword(t *testing.T) {
	says := func(m pgproto3.Message) func(databasePeer) { return func(p databasePeer) { p.say(m) } }
	writes := func(text string) func(databasePeer) { return func(p databasePeer) { _, _ = io.WriteString(p, text) } }
	for name, c := range map[string]struct {
		handle func(databasePeer)
		want   string
	}{
		"cleartext":           {says(&pgproto3.AuthenticationCleartextPassword{}), "scram-sha-256 in pg_hba.conf"},
		"MD5":                 {says(&pgproto3.AuthenticationMD5Password{}), "with SCRAM"},
		"trust":               {says(&pgproto3.AuthenticationOk{}), "with SCRAM"},
		"another mechanism":   {says(&pgproto3.AuthenticationSASL{AuthMechanisms: []string{"OAUTHBEARER"}}), "with SCRAM"},
		"too few iterations":  {func(p databasePeer) { p.challenge(1) }, "4096 to 1000000 iterations"},
		"too many iterations": {func(p databasePeer) { p.challenge(1 << 30) }, "4096 to 1000000 iterations"},
		"no proof":            {func(p databasePeer) { p.challenge(4096); p.say(&pgproto3.AuthenticationOk{}) }, "with SCRAM"},
		"a wrong proof": {func(p databasePeer) {
			p.challenge(4096)
			p.say(&pgproto3.AuthenticationSASLFinal{Data: []byte("v=" + base64.StdEncoding.EncodeToString(make([]byte, 32)))})
		}, "failed SCRAM"},
		"oversized":       {writes("R\x00\x10\x00\x00"), "over the limit"},
		"negative length": {writes("R\x00\x00\x00\x01"), "malformed"},
		"not PostgreSQL":  {writes("HTTP/1.1 400"), "malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			u, rest := serveDatabase(t, c.handle)
			s := startForDatabase(t, u.as("a.test"))
			wantFatal(t, s.dial(u.as("a.test")), startupFor(), c.want)
			equal(t, "what the server got next", <-rest, "")
			logins := s.recorded(func(e record.Event) bool { return e.Type == record.TypeLogin })
			if len(logins) != 1 || logins[0].Result != "" || !strings.Contains(logins[0].Reason, c.want) {
				t.Errorf("recorded %+v", logins)
			}
		})
	}
}

func TestADatabaseOfTheWrongIdentityGetsNothing(t *testing.T) {
	u, rest := serveDatabase(t, func(databasePeer) { t.Error("the server got a user's name") })
	wantFatal(t, startForDatabase(t, u.as("other.test")).dial(u.as("other.test")), startupFor(), "identity is not verified", "ca_cert")
	equal(t, "what the server got", <-rest, "")

	// Its own authority takes the place of the others, which would have vouched for this server.
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, start(t, allow("a.test")).caPEM, 0o600); err != nil {
		t.Fatal(err)
	}
	wantFatal(t, startForDatabase(t, u.as("a.test"), fmt.Sprintf("ca_cert = %q", ca)).dial(u.as("a.test")), startupFor(), "unknown authority")
	equal(t, "what the server got", <-rest, "")

	got := make(chan []byte, 1)
	plain := serveTCP(t, func(conn net.Conn) {
		_, _ = conn.Write([]byte("N"))
		text, _ := io.ReadAll(conn)
		got <- text
	})
	wantFatal(t, startForDatabase(t, plain.as("a.test")).dial(plain.as("a.test")), startupFor(), "ssl = on")
	equal(t, "what a server without TLS got", string(<-got), string(must(new(pgproto3.SSLRequest).Encode(nil))))
}

func TestADatabasesClientIsToldWhatIsWrong(t *testing.T) {
	u, _ := serveDatabase(t, databasePeer.admit)
	s := startForDatabase(t, u.as("a.test"), `database = "orders"`)
	for text, want := range map[string]string{
		"GET / HTTP/1.1\r\n\r\n":                   "takes only PostgreSQL's protocol",
		"\x00\x01\x00\x00":                         "not from 8 to 10000 bytes",
		"\x00\x00\x00\x09\x00\x02\x00\x00\x00":     "not one of version 3",
		startupFor("database", "payroll"):          `is for the database "orders", not "payroll"`,
		startupFor("replication", "database"):      "replication is not brokered",
		startupFor() + "p\x00\x00\x00\x04":         "its type is 'p'",
		startupFor() + "Q\x00\x00\x00\x03":         "its length is 3 bytes",
		startupFor() + "d\xff\xff\xff\xff":         "its length is 4294967295 bytes",
		startupFor() + "Q\x02\x00\x00\x00":         "over the limit of 16MiB",
		startupFor() + "Q\x00\x00\x00\x07a\x00b":   "does not end where it should",
		startupFor() + "B\x00\x00\x00\x06a\x00":    "what to run",
		startupFor() + "F\x00\x00\x00\x06\x00\x00": "what to run",
	} {
		wantFatal(t, s.dial(u.as("a.test")), text, want)
		s.wantDenial("a.test", want)
	}

	before := u.conns.Load()
	conn := s.dial(u.as("a.test"))
	databasePeer{Conn: conn}.say(&pgproto3.CancelRequest{ProcessID: 7, SecretKey: []byte("real")})
	must(io.ReadAll(conn))
	s.wantDenial("a.test", "key of no session")
	equal(t, "connections for somebody else's key", u.conns.Load(), before)
}

func TestADatabaseSessionEnds(t *testing.T) {
	t.Run("with a malformed reply", func(t *testing.T) {
		u, _ := serveDatabase(t, func(p databasePeer) {
			p.admit()
			_, _ = io.WriteString(p, "D\x7f\xff\xff\xff")
		})
		wantFatal(t, startForDatabase(t, u.as("a.test")).dial(u.as("a.test")), startupFor(), "the server sent a malformed message")
	})
	t.Run("with its user", func(t *testing.T) {
		queried := make(chan struct{})
		u, rest := serveDatabase(t, func(p databasePeer) {
			p.admit()
			must(p.Receive())
			close(queried)
		})
		s := startForDatabase(t, u.as("a.test"))
		go func() {
			<-queried
			s.secret.Store("other:password")
		}()
		wantFatal(t, s.dial(u.as("a.test")), startupFor()+string(must((&pgproto3.Query{String: "select 'a'"}).Encode(nil))), "has another user now")
		equal(t, "what the server got next", <-rest, "")
		statement := s.recorded(func(e record.Event) bool { return e.Type == record.TypeStatement })[0]
		equal(t, "the record", statement.Summary(), u.as("a.test")+"/root select ?  (backend 7)")
	})
}

func TestEachRunOfTheUnnamedStatementIsRecorded(t *testing.T) {
	synced := make(chan struct{})
	u, _ := serveDatabase(t, func(p databasePeer) {
		p.admit()
		for range 5 {
			must(p.Receive())
		}
		close(synced)
	})
	s := startForDatabase(t, u.as("a.test"))
	client := databasePeer{Conn: s.dial(u.as("a.test"))}
	must(io.WriteString(client.Conn, startupFor()))
	client.say(&pgproto3.Parse{Query: "call pay()"}, &pgproto3.Bind{}, &pgproto3.Parse{Name: "other", Query: "select"}, &pgproto3.Bind{}, &pgproto3.Sync{})
	<-synced
	var statements []string
	for _, e := range s.recorded(func(e record.Event) bool { return e.Type == record.TypeStatement }) {
		statements = append(statements, e.Statement)
	}
	equal(t, "the record", strings.Join(statements, "; "), `call pay(); PREPARE "other" AS select; EXECUTE ""`)
}

func TestSCRAMSaysWhetherItCouldHaveBeenBound(t *testing.T) {
	hash := []byte("hash")
	for want, client := range map[string]*scramClient{
		"n,,":                          newSCRAMClient("a", nil, false),
		"y,,":                          newSCRAMClient("a", hash, false),
		"p=tls-server-end-point,,hash": newSCRAMClient("a", hash, true),
	} {
		answer, _, _ := strings.Cut(must(client.prove("r="+client.nonce+"b,s=c2FsdA==,i=4096")), ",")
		equal(t, "the binding", answer, "c="+base64.StdEncoding.EncodeToString([]byte(want)))
	}
}

func FuzzSCRAM(f *testing.F) {
	f.Add("r=ab,s=c2FsdA==,i=4096", "v=a")
	f.Fuzz(func(t *testing.T, challenge, outcome string) {
		client := newSCRAMClient(databasePassword, nil, false)
		client.nonce = "a"
		if _, err := client.prove(challenge); err == nil && client.verify(outcome) == nil {
			t.Error("a server without the password was believed")
		}
	})
}
