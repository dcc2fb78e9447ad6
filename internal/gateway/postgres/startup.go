package postgres

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxStartup is PostgreSQL's own limit on a client's first message.
	maxStartup = 10_000
	// tlsHandshake is the first byte of a client that starts with TLS (sslnegotiation=direct).
	tlsHandshake = 22
	// extensionPrefix marks the parameters that ask for extensions to the protocol.
	extensionPrefix = "_pq_."
)

// accept answers a client's requests for encryption. It returns the connection to go on with, and its
// StartupMessage or CancelRequest. Without one, the error is what the client must be told, if anything.
func (b *Broker) accept(ctx context.Context, conn net.Conn) (net.Conn, pgproto3.FrontendMessage, error) {
	secure, askedForGSS := false, false
	for {
		var length [4]byte
		if _, err := io.ReadFull(conn, length[:]); err != nil {
			return conn, nil, nil // pools and health checks connect and leave
		}
		var first pgproto3.FrontendMessage
		var err error
		direct := length[0] == tlsHandshake && !secure
		if direct {
			conn = rewound{conn, io.MultiReader(bytes.NewReader(length[:]), conn)}
		} else {
			first, err = readStartup(conn, binary.BigEndian.Uint32(length[:]))
		}
		_, asksForTLS := first.(*pgproto3.SSLRequest)
		_, asksForGSS := first.(*pgproto3.GSSEncRequest)

		switch {
		case err != nil:
			return conn, nil, violationf("this host takes only PostgreSQL's protocol, for credential %q, and %v; use a client of that protocol", b.Credential.Name, err)
		case asksForTLS && secure, asksForGSS && (secure || askedForGSS):
			return conn, nil, violationf("the client asked for encryption twice")
		case asksForGSS:
			askedForGSS = true
			_, _ = conn.Write([]byte("N")) // the next read fails too
		case asksForTLS, direct:
			if asksForTLS {
				_, _ = conn.Write([]byte("S"))
			}
			server := tls.Server(conn, b.TLS)
			if err := server.HandshakeContext(ctx); err != nil {
				b.Deny(plan.DenyCertificate, fmt.Sprintf("the client did not accept the gateway's certificate (%.100v); set its sslrootcert to %s", err, plan.TrustBundle))
				return conn, nil, nil
			}
			conn, secure = server, true
		default:
			return conn, first, nil
		}
	}
}

// rewound is a connection whose first bytes are read again.
type rewound struct {
	net.Conn
	r io.Reader
}

func (c rewound) Read(p []byte) (int, error) { return c.r.Read(p) }

// readStartup reads the rest of one of the messages that have no type. Its errors do not quote it.
func readStartup(r io.Reader, length uint32) (pgproto3.FrontendMessage, error) {
	if length < 8 || length > maxStartup {
		return nil, fmt.Errorf("the client's first message is not from 8 to %d bytes long", maxStartup)
	}
	packet := binary.BigEndian.AppendUint32(make([]byte, 0, length), length)[:length]
	if _, err := io.ReadFull(r, packet[4:]); err != nil {
		return nil, errors.New("the client's first message is cut short")
	}
	// Every minor version begins alike, and pgproto3 knows only some.
	version := binary.BigEndian.Uint32(packet[4:])
	if version>>16 == pgproto3.ProtocolVersion30>>16 {
		binary.BigEndian.PutUint32(packet[4:], pgproto3.ProtocolVersion30)
	}
	first, err := pgproto3.NewBackend(bytes.NewReader(packet), nil).ReceiveStartupMessage()
	if err != nil {
		return nil, errors.New("the client's first message is not one of version 3")
	}
	if startup, ok := first.(*pgproto3.StartupMessage); ok {
		startup.ProtocolVersion = version
	}
	return first, nil
}

func isExtension(parameter string) bool { return strings.HasPrefix(parameter, extensionPrefix) }

// negotiation tells a client that has asked for more that it gets version 3.0, with no extensions.
func negotiation(startup *pgproto3.StartupMessage) []pgproto3.Message {
	extensions := slices.DeleteFunc(slices.Sorted(maps.Keys(startup.Parameters)), func(name string) bool { return !isExtension(name) })
	if startup.ProtocolVersion == pgproto3.ProtocolVersion30 && len(extensions) == 0 {
		return nil
	}
	// Despite the field's name, PostgreSQL sends the major version too, and libpq insists on it.
	return []pgproto3.Message{&pgproto3.NegotiateProtocolVersion{NewestMinorProtocol: pgproto3.ProtocolVersion30, UnrecognizedOptions: extensions}}
}

// parameters returns those to log in with, except for the user.
func (b *Broker) parameters(startup *pgproto3.StartupMessage) (map[string]string, error) {
	p := maps.Clone(startup.Parameters)
	maps.DeleteFunc(p, func(name, _ string) bool { return name == "" || isExtension(name) })
	if !slices.Contains([]string{"", "0", "false", "off", "no"}, p["replication"]) {
		return nil, violationf("replication is not brokered, since its commands could not be recorded; connect without it")
	}
	// A client that is given no database asks for the one with its own user's name.
	if p["database"] == "" || p["database"] == p["user"] {
		p["database"] = cmp.Or(b.Credential.Postgres.Database, p["user"])
	}
	return p, nil
}
