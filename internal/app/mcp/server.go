// Package mcp offers sandboxes as tools over the Model Context Protocol. Each
// session gets one sandbox, which starts when it is first needed and ends with the session.
package mcp

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/sys/version"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// maxRequest is the size of the largest message, and so bounds a file that is written.
	maxRequest = 4 << 20
	// maxSessions is how many one key may have open, with a sandbox or not.
	maxSessions = 1024
)

const instructions = `These tools work in one isolated Linux sandbox, which is yours until this session ends. ` +
	`Files and background commands last between calls. The description of run_command has the sandbox's rules, ` +
	`which cannot be changed from inside. When something is refused, the result says why: tell the user what to allow.`

// A Config says what sandboxes a Server starts.
type Config struct {
	Client *client.Client
	// Request is for every sandbox. An API key may replace its namespace.
	Request policy.Request
	// Decide returns the plan that a sandbox would get. If it is nil, as on Nomad, the sandbox
	// starts as soon as the tools are listed, since their descriptions include its rules.
	Decide func(context.Context, policy.Request) (plan.Plan, error)
	// MaxCalls is how many tool calls a session may make, if it is positive.
	MaxCalls int

	// Started and Ended are told of each sandbox. Ended has the error of stopping it.
	Started func(*client.Sandbox)
	Ended   func(*client.Sandbox, error)
}

// A Server serves any number of sessions.
type Server struct {
	Config
	mcp    *mcp.Server
	quotas quotas

	mu       sync.Mutex
	sessions map[*mcp.ServerSession]*session // nil once the server is closed
	open     sync.WaitGroup                  // counts sessions until their sandboxes have ended
}

// New returns a server, which the caller closes.
func New(config Config) *Server {
	s := &Server{Config: config, quotas: quotas{used: map[*apikey.Key]int{}}, sessions: map[*mcp.ServerSession]*session{}}
	s.mcp = mcp.NewServer(&mcp.Implementation{Name: "paddock", Title: "Paddock", Version: version.Version}, &mcp.ServerOptions{
		Instructions: instructions,
		Capabilities: &mcp.ServerCapabilities{Tools: &mcp.ToolCapabilities{}},
	})
	addTools(s.mcp)
	s.mcp.AddReceivingMiddleware(s.intercept)
	return s
}

// ServeStdio serves one session on standard input and output, until it or ctx ends.
func (s *Server) ServeStdio(ctx context.Context) error {
	conn, err := s.mcp.Connect(ctx, &mcp.StdioTransport{}, nil)
	if err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() { ended <- conn.Wait() }()
	select {
	case err := <-ended:
		if err != nil {
			return fmt.Errorf("talk to the client: %w", err)
		}
	case <-ctx.Done():
	}
	return nil
}

// Close ends every session, and returns when their sandboxes have ended.
func (s *Server) Close() {
	s.mu.Lock()
	for _, session := range s.sessions {
		session.end(errSessionEnded)
	}
	s.sessions = nil
	s.mu.Unlock()
	s.open.Wait()
}

type sessionKey struct{}

// intercept gives each request its session, and does what all tools have in common.
func (s *Server) intercept(next mcp.MethodHandler) mcp.MethodHandler {
	return func(ctx context.Context, method string, req mcp.Request) (mcp.Result, error) {
		session, err := s.sessionOf(req)
		if err != nil {
			return nil, err
		}
		ctx, cancel := context.WithCancelCause(context.WithValue(ctx, sessionKey{}, session))
		defer cancel(nil)
		defer context.AfterFunc(session.ctx, func() { cancel(errSessionEnded) })()

		if method == "tools/call" && s.MaxCalls > 0 {
			if calls := session.calls.Add(1); calls > int64(s.MaxCalls) {
				return failure(fmt.Sprintf("Refused: this session has made the %d tool calls that --max-calls permits, "+
					"and no further call will work. Stop, and tell the user how far you got.", s.MaxCalls)), nil
			}
		}
		result, err := next(ctx, method, req)
		if list, ok := result.(*mcp.ListToolsResult); ok && err == nil {
			err = session.describeRules(ctx, list)
		}
		return result, err
	}
}

func (s *Server) sessionOf(req mcp.Request) (*session, error) {
	conn := req.GetSession().(*mcp.ServerSession)
	s.mu.Lock()
	defer s.mu.Unlock()
	if known := s.sessions[conn]; known != nil {
		return known, nil
	}
	if s.sessions == nil {
		return nil, errors.New("the server is shutting down")
	}
	key := keyOf(req)
	if key != nil && s.countSessions(key) >= maxSessions {
		return nil, fmt.Errorf("the API key %s has %d sessions open, which is the limit; end one", key.Name, maxSessions)
	}

	session := newSession(s, key)
	s.sessions[conn] = session
	go func() {
		_ = conn.Wait() // however it ends
		session.end(errSessionEnded)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sessions, conn)
	}()
	s.open.Go(session.manageSandbox)
	return session, nil
}

func (s *Server) countSessions(key *apikey.Key) (n int) {
	for _, session := range s.sessions {
		if session.key != nil && session.key.Name == key.Name {
			n++
		}
	}
	return n
}
