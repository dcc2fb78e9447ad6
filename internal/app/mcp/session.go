package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
	"github.com/paddock-sandbox/paddock/policy/plan/briefing"
)

const (
	// lease is how long a sandbox outlives a server that was killed.
	lease = 2 * time.Minute
	// stopGrace is for a main command that the operator gave.
	stopGrace = 5 * time.Second
	// patience bounds all work but a start, and what a caller gives a time limit of its own.
	patience = 5 * time.Minute
)

var errSessionEnded = errors.New("the session has ended")

// A session is one client's sandbox, and what is remembered between its calls.
type session struct {
	server *Server
	key    *apikey.Key     // nil over standard input and output
	life   context.Context //nolint:containedctx // the session outlasts each request
	end    context.CancelCauseFunc
	calls  atomic.Int64

	// wanted asks keep for the sandbox, and takes the answer.
	wanted chan chan<- error
	box    *client.Sandbox // set before the first answer that is nil

	python python

	mu        sync.Mutex
	explained control.LogPosition // refusals before this have been reported
	snapshots []string
}

func newSession(server *Server, key *apikey.Key) *session {
	s := &session{server: server, key: key, wanted: make(chan chan<- error), python: python{turn: make(chan struct{}, 1)}}
	s.life, s.end = context.WithCancelCause(context.Background())
	return s
}

func (s *session) request() policy.Request {
	request := s.server.Request
	if s.key != nil {
		request.Namespace = cmp.Or(s.key.Namespace, request.Namespace)
	}
	return request
}

// keep owns the sandbox. It starts it when it is wanted, renews its lease, and stops
// it when the session ends. A caller that gives up does not interrupt the start.
func (s *session) keep() {
	var renewals <-chan time.Time // nil until the sandbox has started
	for {
		select {
		case answer := <-s.wanted:
			var err error
			if renewals == nil {
				if err = s.start(); err == nil {
					renewals = time.Tick(lease / 6)
				}
			}
			answer <- err
		case <-renewals:
			s.renew()
		case <-s.life.Done():
			if renewals != nil {
				s.stop()
			}
			return
		}
	}
}

func (s *session) start() (err error) {
	if err := s.server.quotas.take(s.key); err != nil {
		return err
	}
	spec := client.Spec{Name: "mcp-" + client.NewName()[:12], Request: s.request()}
	if s.box, err = s.server.Client.Start(s.life, spec); err != nil {
		s.server.quotas.release(s.key)
		return fmt.Errorf("the sandbox did not start: %w", err)
	}
	s.renew()
	s.server.Started(s.box)
	return nil
}

func (s *session) stop() {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.life), patience)
	defer cancel()
	err := s.box.Stop(ctx, stopGrace)
	s.server.quotas.release(s.key)
	s.server.Ended(s.box, err)
}

// renew does its best: there are more tries before the lease runs out.
func (s *session) renew() {
	ctx, cancel := context.WithTimeout(s.life, lease/6)
	defer cancel()
	_, _ = s.box.Amend(ctx, control.Amendment{Expiry: &control.Expiry{After: lease}})
}

// connect returns a connection to the sandbox's supervisor, and starts that if need be.
func (s *session) connect(ctx context.Context) (interact.Client, error) {
	answer := make(chan error, 1)
	for wanted := s.wanted; ; wanted = nil {
		select {
		case wanted <- answer:
		case err := <-answer:
			if err != nil {
				return interact.Client{}, err
			}
			guest, err := s.box.Guest(ctx)
			if errors.Is(err, wire.Ended) {
				err = s.obituary(ctx)
			}
			return guest, err
		case <-ctx.Done():
			return interact.Client{}, context.Cause(ctx)
		}
	}
}

// obituary says why the sandbox has ended. No other takes its place, or its limits would be none.
func (s *session) obituary(ctx context.Context) error {
	why := "its record does not say why"
	if files, err := s.box.Record(ctx); err == nil {
		if finding, err := record.Inspect(files, nil, func(record.Event) {}); err == nil && finding.Result != nil {
			why = strings.TrimSuffix(string(finding.Result.Outcome)+": "+finding.Result.Message, ": ")
		}
	}
	return fmt.Errorf("%w (%s). No further call will work: only a new session gets a new sandbox", client.ErrEnded, why)
}

func (s *session) plan(ctx context.Context) (plan.Plan, error) {
	if decide := s.server.Decide; decide != nil {
		return decide(ctx, s.request())
	}
	if _, err := s.connect(ctx); err != nil {
		return plan.Plan{}, err
	}
	description, err := s.box.Describe(ctx)
	return description.Plan, err
}

// stateRules adds the sandbox's rules to the descriptions of the tools that run code.
func (s *session) stateRules(ctx context.Context, list *mcp.ListToolsResult) error {
	p, err := s.plan(ctx)
	if err != nil {
		return err
	}
	rules, err := briefing.Text(p)
	if err != nil {
		return err
	}
	rules += fmt.Sprintf("\nIt runs the image %s, under %s isolation.", p.Image, p.Isolation)
	if limit := s.server.MaxCalls; limit > 0 {
		rules += fmt.Sprintf(" This session may make %d tool calls in all.", limit)
	}
	for i, tool := range list.Tools {
		if tool.Name == commandTool || tool.Name == pythonTool {
			own := *tool // the server's is shared by all sessions
			own.Description += "\n\n" + rules
			list.Tools[i] = &own
		}
	}
	list.CacheScope = "private"
	return nil
}

// refusals reports what the sandbox has been refused since it was last asked. The words
// are the supervisor's, so a program that hides the reason does not hide it from the model.
func (s *session) refusals(ctx context.Context) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	refused, err := s.box.Denials(ctx, s.explained)
	if err != nil {
		return ""
	}
	if s.explained = refused.Next; len(refused.Lines) == 0 {
		return ""
	}
	if refused.More > 0 {
		refused.Lines = append(refused.Lines, fmt.Sprintf("and %d more", refused.More))
	}
	return "Paddock refused the following. Only the sandbox's owner can change its rules.\n- " + strings.Join(refused.Lines, "\n- ")
}
