// Package sshbroker is the gateway's side of SSH. It is a server to the workload, which it lets in
// with no key, and for each command that the supervisor permits it is a client to the real host.
//
// No message is passed on. A command's text, its three streams and its exit status are all that crosses.
package sshbroker

import (
	"context"
	"crypto"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/crypto/ssh"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// handshakeTimeout is how long either peer has to get as far as a session.
	handshakeTimeout = time.Minute
	// sessionCost covers a window of 2 MiB from each peer, which package ssh buffers, and their packets.
	sessionCost = 5 * plan.MiB
	version     = "SSH-2.0-paddock"
)

// A Broker serves one connection from the workload.
type Broker struct {
	Target     proto.Target
	Credential plan.Credential
	Supervisor *wire.Client
	// HostKey is the one by which the workload knows the gateway.
	HostKey crypto.Signer

	// Dial connects to the target.
	Dial func(context.Context) (net.Conn, error)
	// Reserve sets aside memory and a stream to the supervisor, for one session.
	Reserve func(plan.Size) (release func(), err error)
	// Deny records a denial, and returns it.
	Deny func(code plan.DenialCode, reason string) error
}

// Serve returns when the connection and its commands have ended. The caller closes conn if ctx ends.
func (b Broker) Serve(ctx context.Context, conn net.Conn) {
	channels, requests, err := b.accept(conn)
	if errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || ctx.Err() != nil {
		return // as ssh-keyscan does
	}
	if err != nil {
		_ = b.Deny(plan.DenyProtocol, fmt.Sprintf("this host takes only SSH, for credential %q, and the handshake failed: %.300v; use an SSH client", b.Credential.Name, err))
		return
	}

	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		for request := range requests {
			if strings.Contains(request.Type, "forward") {
				_ = b.denyFeature("forwarding from the server")
			}
			_ = request.Reply(false, nil) // which is also the answer to a keep-alive
		}
	})
	for opening := range channels {
		if opening.ChannelType() != "session" {
			_ = opening.Reject(ssh.Prohibited, explain(b.denyFeature(fmt.Sprintf("forwarding (%.64q)", opening.ChannelType()))))
			continue
		}
		release, err := b.Reserve(sessionCost)
		if err != nil {
			_ = opening.Reject(ssh.ResourceShortage, explain(err))
			continue
		}
		running.Go(func() {
			defer release()
			b.serveSession(ctx, opening)
		})
	}
}

// accept lets the workload in, under any name and by whatever method its client tries.
func (b Broker) accept(conn net.Conn) (<-chan ssh.NewChannel, <-chan *ssh.Request, error) {
	hostKey, err := ssh.NewSignerFromSigner(b.HostKey)
	if err != nil {
		return nil, nil, err
	}
	config := &ssh.ServerConfig{
		ServerVersion:     version,
		NoClientAuth:      true,
		PublicKeyCallback: func(ssh.ConnMetadata, ssh.PublicKey) (*ssh.Permissions, error) { return new(ssh.Permissions), nil },
		PasswordCallback:  func(ssh.ConnMetadata, []byte) (*ssh.Permissions, error) { return new(ssh.Permissions), nil },
	}
	config.AddHostKey(hostKey)
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	_, channels, requests, err := ssh.NewServerConn(&prefixedConn{Conn: conn, prefix: "SSH-"}, config)
	_ = conn.SetDeadline(time.Time{})
	return channels, requests, err
}

// denyFeature records the denial of a part of SSH that no policy can permit.
func (b Broker) denyFeature(feature string) error {
	instead := "give ssh one of its commands"
	if b.Credential.Forge != nil {
		instead = "use it with git"
	}
	return b.Deny(plan.DenyCredentialScope, fmt.Sprintf("credential %q does not permit %s, and no setting does; %s", b.Credential.Name, feature, instead))
}

// explain returns an error as the workload is shown it.
func explain(err error) string { return "paddock: " + err.Error() }

// A prefixedConn fails as soon as its peer begins with anything but a prefix. Package ssh would wait for more lines.
type prefixedConn struct {
	net.Conn
	prefix string // what is yet to come of it
}

// Close only stops reads and writes. The caller of [Broker.Serve] closes the connection, once any denial is recorded.
func (c *prefixedConn) Close() error { return c.SetDeadline(time.Now()) }

func (c *prefixedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	checked := min(n, len(c.prefix))
	if string(p[:checked]) != c.prefix[:checked] {
		return 0, errors.New("the client speaks another protocol")
	}
	c.prefix = c.prefix[checked:]
	return n, err
}
