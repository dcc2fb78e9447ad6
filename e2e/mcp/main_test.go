//go:build e2e

// Package mcp_test drives `paddock mcp` with the official Python client.
package mcp_test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestMain(m *testing.M) { target.Main(m) }

func busybox(t *testing.T) string { return target.Image(t, "busybox", testimage.Busybox) }

func python(t *testing.T) string {
	return target.Image(t, "python", func() (v1.Image, error) {
		base, err := testimage.Python()
		must(t, err)
		return testimage.WithPrograms(base, "git")
	})
}

// installed returns the path of something that tools/setup put under .tools/clients.
func installed(t *testing.T, pattern string) string {
	t.Helper()
	dir, err := filepath.Abs("../../.tools/clients")
	must(t, err)
	paths, _ := filepath.Glob(filepath.Join(dir, pattern))
	testenv.Need(t, len(paths) == 1, ".tools/clients/"+pattern+"; `make setup` installs it")
	return paths[0]
}

// A client is one session of the official client.
type client struct {
	requests *json.Encoder
	results  *json.Decoder
	stderr   local.Buffer // the server's too, if the client started that
	// leave ends the session as a client does.
	leave func()
}

// connect takes the arguments of client.py.
func connect(t *testing.T, mode string, server ...string) *client {
	t.Helper()
	c := new(client)
	cmd := target.Command(t, append([]string{installed(t, "python/bin/python"), "testdata/client.py", mode}, server...)...)
	cmd.Stderr = &c.stderr
	stdin, err := cmd.StdinPipe()
	must(t, err)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	c.requests, c.results = json.NewEncoder(stdin), json.NewDecoder(stdout)
	c.leave = sync.OnceFunc(func() {
		_ = stdin.Close()
		if err := cmd.Wait(); err != nil {
			t.Errorf("the client: %v\n%s", err, &c.stderr)
		}
	})
	t.Cleanup(c.leave)
	return c
}

// start has the client start `paddock mcp`.
func start(t *testing.T, v target.Target, image string, flags ...string) *client {
	t.Helper()
	return connect(t, "auto", v.Argv("mcp", v.Sandbox(image, flags...)...)...)
}

type args = map[string]any

type result struct {
	Content []struct{ Type, Text, Data, MimeType string }
	IsError bool
	Tools   []struct{ Name, Description string }

	t *testing.T
}

func (c *client) ask(t *testing.T, request args) (r result) {
	t.Helper()
	must(t, c.requests.Encode(request))
	if err := c.results.Decode(&r); err != nil {
		c.leave()
		t.Fatalf("%v: %v\n%s", request, err, &c.stderr)
	}
	r.t = t
	return r
}

// tools returns the description of each.
func (c *client) tools(t *testing.T) map[string]string {
	t.Helper()
	tools := map[string]string{}
	for _, tool := range c.ask(t, args{}).ok().Tools {
		tools[tool.Name] = tool.Description
	}
	return tools
}

func (c *client) call(t *testing.T, tool string, arguments args) result {
	t.Helper()
	return c.ask(t, args{"name": tool, "arguments": arguments})
}

var patient = testbed.Scale(time.Minute).Seconds()

func (c *client) sh(t *testing.T, command string) result {
	t.Helper()
	return c.call(t, "run_command", args{"command": command, "timeout_seconds": patient})
}

func (c *client) python(t *testing.T, code string) result {
	t.Helper()
	return c.call(t, "run_python", args{"code": code, "timeout_seconds": patient})
}

func (r result) text() string {
	var blocks []string
	for _, block := range r.Content {
		blocks = append(blocks, block.Text)
	}
	return strings.Join(blocks, "\n")
}

func (r result) ok(phrases ...string) result {
	r.t.Helper()
	return r.want(false, phrases)
}

func (r result) fails(phrases ...string) result {
	r.t.Helper()
	return r.want(true, phrases)
}

func (r result) want(isError bool, phrases []string) result {
	r.t.Helper()
	if r.IsError != isError {
		r.t.Fatalf("isError is %t: %.2000s", r.IsError, r.text())
	}
	wantText(r.t, r.text(), phrases...)
	return r
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%.2000s", phrase, got)
		}
	}
}

// awaitSandboxes waits until a namespace, or all if that is empty, has so many.
func awaitSandboxes(t *testing.T, v target.Target, namespace string, want int) {
	t.Helper()
	eventually(t, func() error {
		if names := strings.Fields(v.Do(t, "ls", "-q", "--namespace", namespace).Want(0).Stdout); len(names) != want {
			return fmt.Errorf("the sandboxes are %q, want %d", names, want)
		}
		return nil
	})
}

func writeFile(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), time.Minute, try))
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %.300q, want %.300q", fmt.Sprint(got), fmt.Sprint(want))
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
