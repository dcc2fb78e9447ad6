package sshbroker

import (
	"bytes"
	"errors"
	"io"
	"net"
	"slices"
	"sync"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/ssh"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxKeyExchange bounds what a server may send before it has proved who it is.
const maxKeyExchange = 128 << 10

// logIn has the server prove that it is a pinned host, and only then tells it anything.
func (c *command) logIn(conn net.Conn, grant proto.SSHGrant) (*ssh.Client, error) {
	key, err := ssh.ParsePublicKey(grant.PublicKey)
	if err != nil {
		return nil, err
	}
	tap := &keyExchangeTap{Conn: conn}
	pins := c.Credential.SSH
	config := &ssh.ClientConfig{
		ClientVersion:     version,
		User:              pins.User,
		Auth:              []ssh.AuthMethod{ssh.PublicKeys(supervisorSigner{c, key, tap})},
		HostKeyAlgorithms: pins.HostKeyAlgorithms(),
		HostKeyCallback: func(_ string, _ net.Addr, key ssh.PublicKey) error {
			tap.stop()
			return pins.CheckHostKey(c.Target, key)
		},
	}
	// Group exchange has its signature in another message than the rest.
	config.KeyExchanges = slices.DeleteFunc(ssh.SupportedAlgorithms().KeyExchanges, func(name string) bool { return name == ssh.KeyExchangeDHGEXSHA256 })
	server, channels, requests, err := ssh.NewClientConn(tap, c.Target.String(), config)
	if err != nil {
		return nil, err
	}
	client := ssh.NewClient(server, channels, requests) // which refuses all that the server opens or asks
	_, err = c.ask(proto.SSHStep{LoggedIn: true})
	return client, err
}

// A supervisorSigner stands for a private key that the gateway does not have.
type supervisorSigner struct {
	command *command
	key     ssh.PublicKey
	tap     *keyExchangeTap
}

func (s supervisorSigner) PublicKey() ssh.PublicKey { return s.key }

func (s supervisorSigner) Sign(_ io.Reader, data []byte) (*ssh.Signature, error) {
	reply, err := findKeyExchangeReply(s.tap.stop())
	if err != nil {
		return nil, err
	}
	answer, err := s.command.ask(proto.SSHStep{Sign: &proto.SSHLogin{Data: data, HostKey: reply.HostKey, HostSignature: reply.Signature}})
	if err != nil {
		return nil, err
	}
	signature := new(ssh.Signature)
	return signature, ssh.Unmarshal(answer.Signature, signature)
}

// SignWithAlgorithm is Sign, since the data names the algorithm.
func (s supervisorSigner) SignWithAlgorithm(random io.Reader, data []byte, _ string) (*ssh.Signature, error) {
	return s.Sign(random, data)
}

// A keyExchangeTap keeps what a server sends first, which is not yet encrypted. The supervisor
// needs the host's signature from there, and package ssh does not give that out.
type keyExchangeTap struct {
	net.Conn

	mu      sync.Mutex
	seen    []byte
	stopped bool
}

func (t *keyExchangeTap) Read(p []byte) (int, error) {
	n, err := t.Conn.Read(p)
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stopped {
		return n, err
	}
	if len(t.seen)+n > maxKeyExchange {
		return 0, errors.New("the server's key exchange is over the limit of " + plan.Size(maxKeyExchange).String())
	}
	t.seen = append(t.seen, p[:n]...)
	return n, err
}

// stop returns all that was kept, and keeps no more.
func (t *keyExchangeTap) stop() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
	return t.seen
}

// A keyExchangeReply has one layout for every method with a fixed group (RFC 4253, section 8; RFC 5656, section 4).
type keyExchangeReply struct {
	HostKey   []byte `sshtype:"31"`
	Ephemeral []byte
	Signature []byte
}

// findKeyExchangeReply reads the start of what a server sent: lines up to that with its version, and then packets.
func findKeyExchangeReply(sent []byte) (reply keyExchangeReply, err error) {
	for line := range bytes.Lines(sent) {
		sent = sent[len(line):]
		if bytes.HasPrefix(line, []byte("SSH-")) {
			break
		}
	}
	for packets := cryptobyte.String(sent); ; {
		var length uint32
		var packet []byte
		// A packet has the length of its padding, its payload, and that padding.
		if !packets.ReadUint32(&length) || !packets.ReadBytes(&packet, int(length)) || len(packet) == 0 || int(packet[0]) >= len(packet) {
			return reply, errors.New("the server's key exchange has no signature")
		}
		if ssh.Unmarshal(packet[1:len(packet)-int(packet[0])], &reply) == nil {
			return reply, nil
		}
	}
}
