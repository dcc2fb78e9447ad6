package mcp

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/paddock-sandbox/paddock/internal/app/apikey"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/memnode"
	"github.com/paddock-sandbox/paddock/policy"
)

type args = map[string]any

// newServer returns a server whose sandboxes know the commands "true", "false" and "sleep".
func newServer(t *testing.T, node *memnode.Node) *Server {
	node.Exec = func(ctx context.Context, command interact.Command, stdio process.IO) (process.Exit, error) {
		script := command.Argv[len(command.Argv)-1]
		_, err := io.WriteString(stdio.Stdout, "\x1b[1mran "+script)
		switch script {
		case "sleep":
			<-ctx.Done()
			return process.Exit{}, ctx.Err()
		case "false":
			return process.Exit{Code: 1}, err
		}
		return process.Exit{}, err
	}
	s := New(Config{
		Client: node.Client(), Request: policy.Request{Spec: policy.Spec{Image: memnode.Image}},
		Started: func(*client.Sandbox) {},
		Ended: func(_ *client.Sandbox, err error) {
			if err != nil {
				t.Errorf("stop a sandbox: %v", err)
			}
		},
	})
	t.Cleanup(s.Close)
	return s
}

type testSession struct {
	*mcp.ClientSession
	t *testing.T
}

func connect(t *testing.T, s *Server) testSession {
	t.Helper()
	near, far := mcp.NewInMemoryTransports()
	if _, err := s.mcp.Connect(t.Context(), far, nil); err != nil {
		t.Fatal(err)
	}
	return connectOver(t, near)
}

func connectOver(t *testing.T, transport mcp.Transport) testSession {
	t.Helper()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), transport, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = session.Close() })
	return testSession{session, t}
}

func (s testSession) call(tool string, arguments args, wantError bool, phrase string) (text string) {
	s.t.Helper()
	result, err := s.CallTool(s.t.Context(), &mcp.CallToolParams{Name: tool, Arguments: arguments})
	if err != nil {
		s.t.Fatalf("%s: %v", tool, err)
	}
	for _, content := range result.Content {
		text += content.(*mcp.TextContent).Text + "\n"
	}
	if result.IsError != wantError || !strings.Contains(text, phrase) {
		s.t.Errorf("%s %v: got %q with IsError %t, want %q with %t", tool, arguments, text, result.IsError, phrase, wantError)
	}
	return text
}

func (s testSession) succeeds(tool string, arguments args, phrase string) string {
	s.t.Helper()
	return s.call(tool, arguments, false, phrase)
}

func (s testSession) fails(tool string, arguments args, phrase string) {
	s.t.Helper()
	s.call(tool, arguments, true, phrase)
}

func (s testSession) works() string {
	s.t.Helper()
	return s.succeeds(commandTool, args{"command": "true"}, "ran true\n[exit status 0]")
}

func wantCount(t *testing.T, node *memnode.Node, want int) (names []string) {
	t.Helper()
	synctest.Wait()
	names = node.Running()
	if len(names) != want {
		t.Fatalf("%d sandboxes are running, want %d", len(names), want)
	}
	return names
}

func TestCommands(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := connect(t, newServer(t, node))
		if text := s.works(); strings.Contains(text, "\x1b") {
			t.Errorf("the output keeps its styling: %q", text)
		}
		s.fails(commandTool, args{"command": "false"}, "exit status 1")
		s.fails(commandTool, args{"command": "sleep", "timeout_seconds": 5}, "ran sleep\n[killed after 5s")
		s.succeeds(commandTool, args{"command": "sleep", "background": true}, "Started with pid")

		node.BeforeCall(func(op string) error {
			if op == string(interact.Start) {
				return wire.NoCommand.Errorf("not found")
			}
			return nil
		})
		s.fails(pythonTool, args{"code": "1"}, "has no python3")
	})
}

func TestFilesSnapshotsAndReset(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := connect(t, newServer(t, node))
		s.succeeds("write_file", args{"path": "/text", "content": "one\ntwo"}, "Wrote 7 bytes")
		s.succeeds("read_file", args{"path": "/text", "offset": 4}, "two")
		s.succeeds("write_file", args{"path": "/binary", "content": "AAH/", "base64": true}, "Wrote 3 bytes")
		s.succeeds("read_file", args{"path": "/binary"}, "AAH/\n[that is base64")
		s.fails("write_file", args{"path": "/binary", "content": "!", "base64": true}, "nothing was written")
		s.succeeds("wait_for", args{"path": "/text", "pattern": "^t"}, "found the line: two")
		s.fails("wait_for", args{"path": "/later", "pattern": ".", "timeout_seconds": 1}, "does not exist")

		for range maxSnapshots {
			s.succeeds("snapshot", args{}, "as snapshot mcp-")
		}
		s.fails("snapshot", args{}, "has made its")
		s.succeeds("reset", args{}, "as it was")
		s.fails("read_file", args{"path": "/text"}, "no such file")
	})
}

func TestToolsStateTheRules(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		list, err := connect(t, newServer(t, node)).ListTools(t.Context(), nil)
		if err != nil || len(list.Tools) == 0 {
			t.Fatalf("got %v, %v", list, err)
		}
		for _, tool := range list.Tools {
			if runsCode := tool.Name == commandTool || tool.Name == pythonTool; strings.Contains(tool.Description, memnode.Image) != runsCode {
				t.Errorf("%s is described as %q", tool.Name, tool.Description)
			}
		}
	})
}

func TestEachDenialIsReportedOnce(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := connect(t, newServer(t, node))
		s.works()
		node.Sandbox(wantCount(t, node, 1)[0]).Deny("evil.test:443")
		s.succeeds(commandTool, args{"command": "true"}, "- evil.test:443")
		if text := s.works(); strings.Contains(text, "evil.test") {
			t.Errorf("it is reported again: %q", text)
		}
	})
}

func TestAFailedStartIsExplainedAndTriedAgain(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		denied := newServer(t, node)
		denied.Request.Spec.Image = "registry.test/other:1"
		connect(t, denied).fails(commandTool, args{"command": "true"}, "not permitted")

		s := connect(t, newServer(t, node))
		node.BeforeStart = func(client.Spec) error { return errors.New("the registry is down") }
		s.fails(commandTool, args{"command": "true"}, "did not start: the registry is down")
		node.BeforeStart = func(client.Spec) error { return nil }
		s.works()
	})
}

func TestASandboxLastsAsLongAsItsSession(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		server := newServer(t, node)
		one, other := connect(t, server), connect(t, server)
		wantCount(t, node, 0)
		one.succeeds("write_file", args{"path": "/mine", "content": "x"}, "")
		other.fails("read_file", args{"path": "/mine"}, "no such file")
		time.Sleep(3 * sandboxTTL)
		wantCount(t, node, 2)

		_ = other.Close()
		wantCount(t, node, 1)
		one.succeeds("read_file", args{"path": "/mine"}, "x")
		server.Close()
		wantCount(t, node, 0)
	})
}

func TestASandboxThatIsNotRenewedExpires(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		connect(t, newServer(t, node)).works()
		node.BeforeCall(func(string) error { return errors.New("unreachable") })
		time.Sleep(sandboxTTL)
		wantCount(t, node, 0)
	})
}

func TestASessionGetsNoSecondSandbox(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := connect(t, newServer(t, node))
		s.works()
		box := node.Sandbox(wantCount(t, node, 1)[0])
		time.AfterFunc(time.Second, func() { box.End(record.Timeout, "its time was up") })
		for range 2 { // during a call, and before one
			s.fails(commandTool, args{"command": "sleep"}, "has ended (timeout: its time was up)")
		}
		wantCount(t, node, 0)
	})
}

func TestMaxCalls(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		server := newServer(t, node)
		server.MaxCalls = 1
		s := connect(t, server)
		s.works()
		s.fails(commandTool, args{"command": "true"}, "--max-calls")
		connect(t, server).works()
	})
}

// A handlerTransport passes requests straight to a handler, with a bearer token.
type handlerTransport struct {
	handler http.Handler
	token   string
}

func (h handlerTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+h.token)
	w := httptest.NewRecorder()
	h.handler.ServeHTTP(w, r)
	return w.Result(), nil
}

func TestAnIdleSessionEndsAndFreesItsKeysQuota(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		const secret, idle = "0123456789abcdef", 10 * time.Minute
		keys, err := apikey.Parse("keys", []byte(secret+" namespace=team max_sandboxes=1"))
		if err != nil {
			t.Fatal(err)
		}
		httpClient := &http.Client{Transport: handlerTransport{newServer(t, node).Handler(keys, idle), secret}}
		open := func() testSession {
			return connectOver(t, &mcp.StreamableClientTransport{Endpoint: "http://paddock.test" + Path, HTTPClient: httpClient, DisableStandaloneSSE: true})
		}
		open().works()
		if got := node.Sandbox(wantCount(t, node, 1)[0]).Namespace; got != "team" {
			t.Errorf("the sandbox is in the namespace %q", got)
		}
		open().fails(commandTool, args{"command": "true"}, "max_sandboxes")
		time.Sleep(idle)
		wantCount(t, node, 0)
		open().works()
	})
}
