package sshbroker

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/internal/gateway/gitpush"
	proto "github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxFailure bounds the text of an error, which may quote the server.
const maxFailure = 600

// A command is one that the supervisor has permitted.
type command struct {
	*session
	text   string
	stream *wire.Stream // of [proto.OpSSH]
}

// run runs a command if the supervisor permits it, and has its end recorded before the workload learns of that.
func (s *session) run(ctx context.Context, text string) (status int, err error) {
	text = text[:min(len(text), plan.MaxCommand+1)] // enough to be refused
	// The call keeps its reservation even if the workload hangs up.
	grant, stream, err := proto.OpSSH.Open(context.WithoutCancel(ctx), s.Supervisor, proto.SSHCommand{Target: s.Target, Command: text})
	if err != nil {
		return 0, err
	}
	defer stream.Close()
	c := &command{session: s, text: text, stream: stream}
	status, err = c.execute(ctx, grant)
	end := proto.SSHStep{Exit: &status}
	if err != nil {
		end = proto.SSHStep{Failure: fmt.Sprintf("%.*v", maxFailure, err)}
	}
	_, _ = c.ask(end) // which fails if the supervisor has ended the command itself
	return status, err
}

func (c *command) ask(step proto.SSHStep) (answer proto.SSHAnswer, err error) {
	if err := c.stream.Send(step); err != nil {
		return answer, err
	}
	err = c.stream.Receive(&answer)
	return answer, err
}

func (c *command) execute(ctx context.Context, grant proto.SSHGrant) (int, error) {
	conn, err := c.Dial(ctx)
	if err != nil {
		return 0, err
	}
	hangUp := func() { _ = conn.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout))
	server, err := c.logIn(conn, grant)
	if err != nil {
		return 0, fmt.Errorf("log in to %s as %s: %w", c.Target, c.Credential.SSH.User, err)
	}
	// Only now can the workload have it cut, since a server holds an unfinished login against the whole node.
	if c.wanted.Err() != nil {
		return 0, errors.New("the session was closed")
	}
	defer context.AfterFunc(c.wanted, hangUp)()
	remote, err := c.start(server)
	if err != nil {
		return 0, fmt.Errorf("start the command on %s: %w", c.Target, err)
	}
	_ = conn.SetDeadline(time.Time{})

	var input io.Reader = c.client
	if c.Credential.ChecksPushIn(c.text) {
		var push *gitpush.Push
		push, input, err = c.checkPush(remote.done)
		if err != nil {
			hangUp()
			<-remote.done
			return c.rejectPush(push, err)
		}
	}
	go func() {
		if _, err := io.Copy(remote, input); err == nil {
			_ = remote.CloseWrite()
		}
	}()
	<-remote.done
	if remote.status == nil {
		return 0, fmt.Errorf("the command ended with no exit status: a signal killed it, or the connection to %s was closed", c.Target)
	}
	return *remote.status, nil
}

// A remoteCommand is the server's end of a session.
type remoteCommand struct {
	ssh.Channel
	// done is closed when the session has ended, and the workload has been sent all of its output.
	done   chan struct{}
	status *int // nil if the server sent none
}

// start starts the command, and relays its output.
func (c *command) start(server *ssh.Client) (*remoteCommand, error) {
	channel, requests, err := server.OpenChannel("session", nil)
	if err != nil {
		return nil, err
	}
	remote := &remoteCommand{Channel: channel, done: make(chan struct{})}
	var relays sync.WaitGroup
	relays.Go(func() {
		for request := range requests {
			var exit exitStatus
			if request.Type == "exit-status" && ssh.Unmarshal(request.Payload, &exit) == nil {
				remote.status = new(int(exit.Status))
			}
			_ = request.Reply(false, nil)
		}
	})
	if c.gitProtocolV2 && c.Credential.Forge != nil && strings.HasPrefix(c.text, "git-upload-pack ") {
		_, _ = channel.SendRequest("env", false, ssh.Marshal(gitProtocol)) // the next request fails too
	}
	started, err := channel.SendRequest("exec", true, ssh.Marshal(execRequest{c.text}))
	if err != nil {
		return nil, err
	}
	if !started {
		return nil, errors.New("the server refused it")
	}
	relays.Go(func() { _, _ = io.Copy(c.client, channel) })
	relays.Go(func() { _, _ = io.Copy(c.client.Stderr(), channel.Stderr()) })
	go func() {
		relays.Wait()
		close(remote.done)
	}()
	return remote, nil
}

// checkPush holds the workload's input back until the supervisor has judged the push that it starts
// with, and then returns all of it. It returns none if the server ends first, or if there is none.
func (c *command) checkPush(serverEnded <-chan struct{}) (*gitpush.Push, io.Reader, error) {
	var (
		input = bufio.NewReader(c.client)
		read  = make(chan error, 1)
		push  *gitpush.Push
	)
	go func() {
		_, err := input.Peek(1)
		if err == nil {
			push, err = gitpush.Read(input)
		}
		read <- err
	}()
	select {
	case <-serverEnded:
		return nil, new(bytes.Buffer), nil
	case err := <-read:
		if errors.Is(err, io.EOF) {
			return nil, new(bytes.Buffer), nil
		}
		if err != nil {
			return nil, nil, c.Deny(plan.DenyUninspectable, gitpush.Unreadable(err))
		}
	}
	_, err := c.ask(proto.SSHStep{Push: &proto.Push{Refs: push.Refs, Options: push.Options}})
	return push, io.MultiReader(bytes.NewReader(push.Head), input), err
}

// rejectPush refuses each ref as a server would, if the client reads such a report.
func (c *command) rejectPush(push *gitpush.Push, why error) (int, error) {
	if !push.WantsStatus() {
		return 0, why
	}
	push.Reject(c.client, explain(why))
	_, _ = io.Copy(io.Discard, c.client) // git fails with another error if it cannot send its pack
	return statusRefused, nil
}
