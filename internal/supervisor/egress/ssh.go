package egress

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha512"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/vault"
)

// An sshSession is the supervisor's side of [gateway.OpSSH].
type sshSession struct {
	*session
	gateway.SSHCommand
	signer ssh.AlgorithmSigner

	signed, loggedIn bool
}

func (h *gatewayHandler) serveSSH(ctx context.Context, command gateway.SSHCommand, stream *wire.Stream) error {
	// This comes first, so that a refused command uses none of the credential's budget.
	if c, _ := h.Plan.CredentialFor(command.Target.Host, command.Target.Port); c.Protocol == plan.ProtocolSSH {
		if err := h.checkCommand(c, command.Command); err != nil {
			return h.refuseSSH(ctx, command, c, err)
		}
	}
	admitted, err := h.admitSession(ctx, command.Target, plan.ProtocolSSH)
	if err != nil {
		return err
	}
	s := &sshSession{session: admitted, SSHCommand: command}
	s.event.User = s.credential.SSH.User
	s.signer, err = vault.ParseSSHKey(s.secret)
	if err != nil {
		return s.fail(ctx, err)
	}
	s.logCommand(nil, "")

	var answer any = gateway.SSHGrant{PublicKey: s.signer.PublicKey().Marshal()}
	for {
		var step gateway.SSHStep
		if stream.Send(answer) != nil || stream.Receive(&step) != nil {
			step = gateway.SSHStep{Failure: "the connection was closed"}
		}
		if step.Exit != nil || step.Failure != "" {
			s.logEnd(step)
			return stream.Send(gateway.SSHAnswer{})
		}
		answer, err = s.take(step)
		if err != nil {
			return h.refuseSSH(ctx, command, s.credential, err)
		}
	}
}

// definitions returns a credential as the plan has it and, if the policy has changed, as that does. A use must suit both.
func (h *gatewayHandler) definitions(c plan.Credential) []plan.Credential {
	if now, changed := h.Access.get().Redefined(c.Name); changed {
		return []plan.Credential{c, now}
	}
	return []plan.Credential{c}
}

func (h *gatewayHandler) checkCommand(planned plan.Credential, command string) error {
	for _, c := range h.definitions(planned) {
		if err := enforce(c.Command(command)); err != nil {
			return err
		}
		if c.ChecksPushIn(command) && !planned.LimitsPushes() {
			return denyForNewPushLimit(c)
		}
	}
	return nil
}

// refuseSSH records a denial, and returns it for the gateway.
func (h *gatewayHandler) refuseSSH(ctx context.Context, command gateway.SSHCommand, c plan.Credential, err error) error {
	d, denied := errors.AsType[denial](err)
	if !denied {
		return err
	}
	event, _ := netEvent(command.Target) // a credential is bound to it
	event.Credential, event.User, event.RemoteCommand = c.Name, c.SSH.User, command.Command
	h.recordDenial(ctx, event, d)
	return wire.Denied.Wrap(err)
}

// take answers a step that does not end the command.
func (s *sshSession) take(step gateway.SSHStep) (answer gateway.SSHAnswer, err error) {
	switch {
	case step.Sign != nil && !s.signed:
		s.signed = true
		answer.Signature, err = s.sign(*step.Sign)
	case step.LoggedIn && !s.loggedIn:
		s.loggedIn = true
		event := s.event
		event.Result = record.OK
		if certificate, ok := s.signer.PublicKey().(*ssh.Certificate); ok {
			event.Reason = fmt.Sprintf("its certificate has serial %d", certificate.Serial) // as sshd logs it
		}
		s.sanitizeAndLog(event)
	case step.Push != nil && s.credential.ChecksPushIn(s.Command):
		err = s.admitPush(*step.Push)
	default:
		err = denyf(plan.DenyGatewayFault, "the gateway took a step that has no place in an SSH session")
	}
	return answer, err
}

func (s *sshSession) admitPush(push gateway.Push) error {
	for _, c := range s.definitions(s.credential) {
		if !c.LimitsPushes() {
			continue
		}
		if err := checkPush(c, push); err != nil {
			return err
		}
	}
	if len(push.Refs) > 0 {
		s.logCommand(nil, "pushes "+strings.Join(push.Refs, ", "))
	}
	return nil
}

// sign signs nothing but a login as the credential's user, in a session with a host that it pins. So
// not even a subverted gateway can use the key for another server, account or purpose.
func (s *sshSession) sign(request gateway.SSHLogin) ([]byte, error) {
	const userAuthRequest = 50
	var login struct {
		SessionID             []byte
		Type                  byte
		User, Service, Method string
		HasSignature          bool
		Algorithm             string
		PublicKey             []byte
	}
	err := ssh.Unmarshal(request.Data, &login)
	if err != nil || len(login.SessionID) > sha512.Size || login.Type != userAuthRequest || login.User != s.credential.SSH.User ||
		login.Service != "ssh-connection" || login.Method != "publickey" || !login.HasSignature || !bytes.Equal(login.PublicKey, s.signer.PublicKey().Marshal()) {
		return nil, denyf(plan.DenyGatewayFault, "the gateway asked for a signature on something other than a login as %s", s.credential.SSH.User)
	}
	if err := s.checkHost(request, login.SessionID); err != nil {
		return nil, denyf(plan.DenyGatewayFault, "the gateway asked to log in to a server that has not proved to be %s: %v", s.Target, err)
	}
	algorithm := strings.TrimSuffix(login.Algorithm, "-cert-v01@openssh.com")
	if algorithm == ssh.KeyAlgoRSA || algorithm == "" {
		return nil, denyf(plan.DenyProtocol, "%s takes RSA only with SHA-1; the operator can store an Ed25519 key, or upgrade the server", s.Target)
	}
	signature, err := s.signer.SignWithAlgorithm(rand.Reader, request.Data, algorithm)
	if err != nil {
		return nil, denyf(plan.DenyGatewayFault, "the gateway asked for a signature that the key cannot make: %v", err)
	}
	return ssh.Marshal(signature), nil
}

// checkHost verifies that a pinned host has signed a session's ID.
func (s *sshSession) checkHost(request gateway.SSHLogin, sessionID []byte) error {
	key, err := ssh.ParsePublicKey(request.HostKey)
	if err != nil {
		return err
	}
	for _, c := range s.definitions(s.credential) {
		if err := c.SSH.CheckHostKey(s.Target, key); err != nil {
			return err
		}
	}
	var signature ssh.Signature
	if err := ssh.Unmarshal(request.HostSignature, &signature); err != nil {
		return err
	}
	return key.Verify(sessionID, &signature)
}

func (s *sshSession) logCommand(exit *int, remark string) {
	event := s.event
	event.Type, event.RemoteCommand, event.ExitCode, event.Reason = record.TypeCommand, s.Command, exit, remark
	s.sanitizeAndLog(event)
}

func (s *sshSession) logEnd(step gateway.SSHStep) {
	if s.loggedIn {
		s.logCommand(step.Exit, step.Failure)
		return
	}
	s.event.Reason = step.Failure
	s.sanitizeAndLog(s.event)
}

// KnownHostsPath is the second of the two files in which OpenSSH looks for every user. The first is left to the image.
const KnownHostsPath = "/etc/ssh/ssh_known_hosts2"

// KnownHosts returns the lines by which the workload knows the gateway as each host of an SSH credential,
// or nil if there is none. The gateway's host key is that of the sandbox's CA, so clones have it too.
func (s *Service) KnownHosts() ([]byte, error) {
	var names []string
	for _, c := range s.config.Plan.Credentials {
		if c.Protocol != plan.ProtocolSSH {
			continue
		}
		for _, destination := range c.Hosts() {
			host, port, _ := plan.SplitPorts(destination.String())
			host = strings.Trim(host, "[]")
			if port != "22" {
				host = "[" + host + "]:" + port
			}
			names = append(names, host)
		}
	}
	if names == nil {
		return nil, nil
	}
	authorities, err := s.EnsureServing()
	if err != nil {
		return nil, err
	}
	block, _ := pem.Decode(authorities) // the sandbox's is first
	ca, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return nil, err
	}
	key, err := ssh.NewPublicKey(ca.PublicKey)
	if err != nil {
		return nil, err
	}
	return fmt.Appendf(nil, "%s %s\n", strings.Join(names, ","), plan.FormatSSHKey(key)), nil
}
