package doctor

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/sys/tunnel"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// alertWait is how long a server gets to object to a client's certificate. In TLS 1.3 it does so after the handshake.
const alertWait = 2 * time.Second

// dial connects as the gateway would, through the operator's proxy if there is one. The connection ends with ctx.
func (p prober) dial(ctx context.Context, to plan.Endpoint) (net.Conn, error) {
	proxy, err := p.outbound.ProxyFor(to.String())
	if err != nil {
		return nil, errors.New("the proxy's address is not a URL")
	}
	address := to.String()
	if proxy != nil {
		address = net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), "80"))
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	if proxy == nil {
		return conn, nil
	}
	authorization := ""
	if password, ok := proxy.User.Password(); ok {
		authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(proxy.User.Username()+":"+password))
	}
	return tunnel.Open(conn, to.String(), authorization)
}

func (p prober) tlsConfig(to plan.Endpoint) (*tls.Config, error) {
	roots, err := p.outbound.Roots(p.CACert)
	config := &tls.Config{ServerName: string(to.Host), RootCAs: roots}
	if err != nil || p.certificate == "" {
		return config, err
	}
	pair, err := tls.X509KeyPair([]byte(p.certificate), []byte(p.certificate))
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	return config, err
}

// isAlert reports whether a server has ended TLS with an alert. The error may be only text.
func isAlert(err error) bool {
	return err != nil && strings.Contains(err.Error(), "remote error: tls: ")
}

// probeTLS leaves a web server to probeHTTP, since that may take any handshake and refuse the requests.
func (p prober) probeTLS(ctx context.Context, to plan.Endpoint) (string, error) {
	protocol, err := p.shakeHands(ctx, to)
	switch {
	case protocol != "" || p.hint != "" || len(p.Rules) > 0:
		return p.probeHTTP(ctx, to)
	case err != nil:
		return "", err
	}
	p.certificate = ""
	if _, err := p.shakeHands(ctx, to); !isAlert(err) {
		return "", uncheckedf("%s does not refuse a handshake with no certificate either; if it serves HTTP, name a path with --probe %s=/PATH", to, p.Name)
	}
	return "accepted its certificate, and refused a handshake with none", nil
}

// shakeHands returns the protocol that the server has chosen, which is HTTP or none.
func (p prober) shakeHands(ctx context.Context, to plan.Endpoint) (protocol string, err error) {
	protocol, err = p.shakeHandsOffering(ctx, to, "http/1.1")
	if isAlert(err) && strings.Contains(err.Error(), "no application protocol") {
		return p.shakeHandsOffering(ctx, to)
	}
	return protocol, err
}

func (p prober) shakeHandsOffering(ctx context.Context, to plan.Endpoint, offer ...string) (protocol string, err error) {
	config, err := p.tlsConfig(to)
	if err != nil {
		return "", err
	}
	config.NextProtos = offer
	conn, err := p.dial(ctx, to)
	if err != nil {
		return "", err
	}
	secure := tls.Client(conn, config)
	defer secure.Close()
	if err := secure.HandshakeContext(ctx); err != nil {
		return "", err
	}
	if protocol = secure.ConnectionState().NegotiatedProtocol; protocol != "" {
		return protocol, nil
	}
	_ = secure.SetReadDeadline(time.Now().Add(alertWait))
	switch _, err := secure.Read(make([]byte, 1)); {
	case errors.Is(err, io.EOF):
		return "", errors.New("the server hung up after the handshake")
	case errors.Is(err, os.ErrDeadlineExceeded):
		return "", nil
	default:
		return "", err
	}
}

// probePostgres logs in as the gateway does, with SCRAM over verified TLS.
func (p prober) probePostgres(ctx context.Context, to plan.Endpoint) (string, error) {
	config, err := pgconn.ParseConfig("host=localhost sslmode=disable require_auth=scram-sha-256")
	if err != nil {
		return "", fmt.Errorf("read the PG* variables: %w", err)
	}
	config.TLSConfig, err = p.tlsConfig(to)
	if err != nil {
		return "", err
	}
	config.User, config.Password, _ = strings.Cut(p.secret, ":")
	config.Host, config.Port, config.Database = string(to.Host), to.Port, cmp.Or(p.Postgres.Database, p.hint, "postgres")
	config.Fallbacks, config.RuntimeParams = nil, map[string]string{"application_name": "paddock doctor"}
	config.LookupFunc = func(_ context.Context, host string) ([]string, error) { return []string{host}, nil }
	config.DialFunc = func(context.Context, string, string) (net.Conn, error) { return p.dial(ctx, to) }
	conn, err := pgconn.ConnectConfig(ctx, config)
	const wrongPassword = "28P01"
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok && refusal.Code != wrongPassword && p.Postgres.Database+p.hint == "" {
		return "", uncheckedf("%s does not let it into the database postgres: %s; name another with --probe %s=DATABASE", to, refusal.Message, p.Name)
	}
	if err != nil {
		return "", err
	}
	defer conn.Close(ctx)
	return fmt.Sprintf("let %s log in to the database %s", config.User, config.Database), nil
}

// probeSSH logs in to a server whose key is pinned, and runs nothing.
func (p prober) probeSSH(ctx context.Context, to plan.Endpoint) (string, error) {
	signer, err := vault.ParseSSHKey(p.secret)
	if err != nil {
		return "", err
	}
	conn, err := p.dial(ctx, to)
	if err != nil {
		return "", err
	}
	askedForKey := false
	server, _, _, err := ssh.NewClientConn(conn, to.String(), &ssh.ClientConfig{
		User: p.SSH.User, HostKeyAlgorithms: p.SSH.HostKeyAlgorithms(),
		HostKeyCallback: func(_ string, _ net.Addr, key ssh.PublicKey) error { return p.SSH.CheckHostKey(to, key) },
		Auth: []ssh.AuthMethod{ssh.PublicKeysCallback(func() ([]ssh.Signer, error) {
			askedForKey = true
			return []ssh.Signer{signer}, nil
		})},
	})
	if err != nil {
		return "", err
	}
	defer server.Close()
	if !askedForKey {
		return "", uncheckedf("%s lets %s in without any key", to, p.SSH.User)
	}
	return fmt.Sprintf("has a pinned host key, and let %s log in", p.SSH.User), nil
}
