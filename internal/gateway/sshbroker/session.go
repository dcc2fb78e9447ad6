package sshbroker

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/crypto/ssh"

	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The exit statuses of a command that did not run: a shell's for one that it may not, and ssh's own.
const (
	statusRefused = 126
	statusFailed  = 255
)

// The payloads of requests on a session (RFC 4254, section 6).
type (
	execRequest struct{ Command string }
	envRequest  struct{ Name, Value string }
	exitStatus  struct{ Status uint32 }
)

// gitProtocol is the only variable that reaches a server. With it git lists just the refs that it needs.
var gitProtocol = envRequest{"GIT_PROTOCOL", "version=2"}

// sentUnasked matches the variables that git, and the usual configurations of OpenSSH, send by themselves.
var sentUnasked = lazy.Regexp(`^(?:LANG|LANGUAGE|LC_[A-Z_]+|XMODIFIERS|COLORTERM|NO_COLOR|GIT_PROTOCOL)$`)

// A session is a channel on which the workload may run one command.
type session struct {
	Broker
	client        ssh.Channel
	gitProtocolV2 bool
	// wanted ends when the workload closes the session.
	wanted context.Context
	// terminal says that the client has asked for one, and so has its own in raw mode.
	terminal bool
}

func (b Broker) serveSession(ctx context.Context, opening ssh.NewChannel) {
	client, requests, err := opening.Accept()
	if err != nil {
		return
	}
	s := &session{Broker: b, client: client}
	command, err := s.awaitCommand(requests)

	// The session keeps its memory until the workload has closed its end too.
	wanted, hungUp := context.WithCancel(ctx)
	s.wanted = wanted
	defer func() { <-wanted.Done() }()
	defer client.Close()
	go func() {
		defer hungUp()
		ssh.DiscardRequests(requests)
	}()

	status := 0
	if err == nil {
		status, err = s.run(ctx, command)
	}
	if err != nil {
		s.tell(err)
		status = statusFailed
		if _, refused := errors.AsType[proto.Refusal](err); refused || errors.Is(err, wire.Denied) {
			status = statusRefused
		}
	}
	_ = client.CloseWrite()
	_, _ = client.SendRequest("exit-status", false, ssh.Marshal(exitStatus{uint32(status)}))
}

// awaitCommand answers the requests that set a session up, until one starts it. That one succeeds
// even if it is refused, since a client shows no reason for a request that fails.
func (s *session) awaitCommand(requests <-chan *ssh.Request) (string, error) {
	for request := range requests {
		switch request.Type {
		case "exec":
			_ = request.Reply(true, nil)
			if s.terminal {
				return "", s.denyFeature("a terminal (ssh -t)")
			}
			var exec execRequest
			if ssh.Unmarshal(request.Payload, &exec) != nil {
				return "", s.Deny(plan.DenyProtocol, "the request to run a command is malformed; use an SSH client")
			}
			return exec.Command, nil
		case "shell":
			_ = request.Reply(true, nil)
			return "", s.denyFeature("a shell")
		case "subsystem":
			_ = request.Reply(true, nil)
			return "", s.denyFeature("subsystems, which scp and sftp use")
		case "env":
			var env envRequest
			_ = ssh.Unmarshal(request.Payload, &env) // a malformed one is refused like any other
			s.gitProtocolV2 = s.gitProtocolV2 || env == gitProtocol
			if !sentUnasked().MatchString(env.Name) {
				s.tell(s.denyFeature(fmt.Sprintf("setting the variable %.64q", env.Name)))
			}
		case "pty-req":
			// Its command is refused. If this request failed, ssh would give up with that command already sent.
			s.terminal = true
			_ = request.Reply(true, nil)
			continue
		case "x11-req":
			s.tell(s.denyFeature("forwarding of X11"))
		case "auth-agent-req@openssh.com", "agent-req":
			s.tell(s.denyFeature("forwarding of an agent"))
		}
		_ = request.Reply(false, nil)
	}
	return "", errors.New("the session was closed")
}

// tell writes to the workload's standard error. Nothing else may be writing there.
func (s *session) tell(err error) {
	end := "\n"
	if s.terminal {
		end = "\r\n"
	}
	_, _ = fmt.Fprint(s.client.Stderr(), explain(err), end)
}
