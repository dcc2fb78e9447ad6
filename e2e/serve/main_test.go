//go:build e2e

// Package serve_test drives `paddock serve` with the unmodified E2B SDKs, and with plain
// HTTP where they hide what matters.
package serve_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/client"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

// The keys of every server. Alice's is the one that clients get.
const (
	alice = "e2b_a11ce00000000000000000000000000000000000"
	bob   = "e2b_b0b0000000000000000000000000000000000000" // in Alice's namespace, with a quota of 2
	carol = "e2b_ca20100000000000000000000000000000000000" // in another, and slow

	keyFile = alice + " name=alice max_sandboxes=60\n" +
		bob + " name=bob max_sandboxes=2\n" +
		carol + " name=carol namespace=other requests_per_second=10\n"

	patience = 3 * time.Minute
)

func TestMain(m *testing.M) { local.Main(m) }

// image has busybox, bash, which the SDKs run commands with, and git.
var image = local.Image(func() (v1.Image, error) {
	base, err := testimage.Busybox()
	if err != nil {
		return nil, err
	}
	return testimage.WithPrograms(base, "/bin/bash", "git")
})

// A server is one `paddock serve`, and after a restart the next.
type server struct {
	URL string
	// Env is added to its environment, and to its clients'.
	Env []string

	t     testing.TB
	fleet *client.Client
	args  []string
	cmd   *exec.Cmd
	log   *local.Buffer
	http  *http.Client
}

// serve starts a server on this machine, whose base template is image under any
// isolation. Later flags override earlier ones. Nothing may be left when the test ends.
func serve(t testing.TB, flags ...string) *server {
	t.Helper()
	testbed.Paddock(t)
	isolation := testbed.AnyIsolation(t, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	return newServer(t, localclient.New(local.Host(), ""), slices.Concat([]string{
		"--state-dir", local.Host().StateDir, "--upstream-ca", testbed.CAFile,
		"--isolation", string(isolation), "--image", image(t), "--disk", "64MiB",
	}, flags)).start()
}

func newServer(t testing.TB, f *client.Client, flags []string) *server {
	s := &server{t: t, fleet: f, http: testbed.Client(), args: append([]string{"--api-key-file", write(t, "keys", keyFile)}, flags...)}
	t.Cleanup(func() {
		if s.stop(syscall.SIGTERM); t.Failed() {
			t.Logf("the server's log:\n%s", s.log)
		}
		removeAll(t, f)
	})
	return s
}

// start keeps the address that the server had before, if any.
func (s *server) start() *server {
	s.t.Helper()
	addr := "127.0.0.1:0"
	if s.URL != "" {
		_, addr, _ = strings.Cut(s.URL, "://")
	}
	s.cmd, s.log = exec.Command(testbed.Paddock(s.t), append([]string{"serve", "--listen", addr}, s.args...)...), new(local.Buffer)
	s.cmd.Env, s.cmd.Stderr = append(os.Environ(), s.Env...), s.log
	must(s.t, s.cmd.Start())
	m := s.awaitLog(`listening addr=(\S+) tls=(\w+)|paddock: `)
	if m[1] == "" {
		s.t.Fatal("the server did not start")
	}
	s.URL = map[string]string{"false": "http://", "true": "https://"}[m[2]] + m[1]
	return s
}

func (s *server) stop(signal syscall.Signal) {
	if s.cmd != nil && s.cmd.ProcessState == nil {
		_ = s.cmd.Process.Signal(signal)
		_ = s.cmd.Wait()
	}
}

func (s *server) awaitLog(pattern string) (match []string) {
	s.t.Helper()
	eventually(s.t, func() error {
		match = regexp.MustCompile(pattern).FindStringSubmatch(s.log.String())
		if match == nil {
			return fmt.Errorf("the server has not logged %q", pattern)
		}
		return nil
	})
	return match
}

func removeAll(t testing.TB, f *client.Client) {
	defer f.Close()
	boxes, err := f.List(context.Background(), "")
	must(t, err)
	var removals sync.WaitGroup
	for _, box := range boxes {
		removals.Go(func() {
			if err := box.Remove(context.Background()); err != nil {
				t.Error(err)
			}
		})
	}
	removals.Wait()
	for _, namespace := range []string{"default", "other"} {
		left, err := f.Saved(context.Background(), namespace)
		if err != nil {
			t.Logf("list the saved sandboxes of %s: %v", namespace, err) // a cluster may lack it
		}
		for _, saved := range left {
			must(t, f.RemoveSaved(context.Background(), saved))
		}
	}
}

// An sdkClient is the path of an interpreter that has an SDK, below .tools/clients.
type sdkClient string

const (
	python    sdkClient = "python/bin/python"
	oldPython sdkClient = "python-old/bin/python" // with e2b 2.31
	node      sdkClient = "javascript/bin/node"
)

// run runs a script of testdata as Alice, and returns its output. It must succeed.
// JavaScript gets the SDK with require("e2b"), so its scripts are .cjs files.
func (s *server) run(t testing.TB, c sdkClient, script string) string {
	t.Helper()
	return s.runClient(t, c, "", filepath.Join("testdata", script))
}

// installed returns the path of something that tools/setup put under .tools/clients.
func installed(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(filepath.Dir(testbed.Paddock(t)), "../.tools/clients", name)
	_, err := os.Stat(path)
	testenv.Need(t, err == nil, ".tools/clients/"+name+"; `make setup` installs it")
	return path
}

// runClient is run with any input and arguments.
func (s *server) runClient(t testing.TB, c sdkClient, input string, args ...string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Scale(patience))
	defer cancel()
	cmd := s.clientCommand(ctx, t, c, args...)
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", args, err, output)
	}
	return string(output)
}

// clientCommand returns a client that has Alice's key, and knows only this server.
func (s *server) clientCommand(ctx context.Context, t testing.TB, c sdkClient, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(ctx, installed(t, string(c)), args...)
	cmd.Env = slices.Concat(os.Environ(), s.Env, []string{
		"E2B_API_URL=" + s.URL, "E2B_SANDBOX_URL=" + s.URL, "E2B_VOLUME_API_URL=" + s.URL, "E2B_API_KEY=" + alice,
		"E2B_DOMAIN=e2b.invalid", "E2B_DEBUG=", "LANGSMITH_TRACING=false", "LANGCHAIN_TRACING_V2=false",
		"OPENAI_AGENTS_DISABLE_TRACING=1", "NO_UPDATE_NOTIFIER=1", "DO_NOT_TRACK=1",
		"NODE_PATH=" + installed(t, "javascript/node_modules"), "PYTHONDONTWRITEBYTECODE=1",
	})
	return cmd
}

// A reply is a server's answer.
type reply struct {
	t      testing.TB
	status int
	header http.Header
	body   []byte
}

// do makes a request such as "GET /sandboxes", with headers given as names and values.
// It may be called from any goroutine.
func (s *server) do(request, body string, headers ...string) reply {
	s.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.URL+path, strings.NewReader(body))
	if err != nil {
		return reply{t: s.t, body: []byte(err.Error())}
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := s.http.Do(req)
	if err != nil {
		return reply{t: s.t, body: []byte(err.Error())}
	}
	defer resp.Body.Close()
	content, err := io.ReadAll(resp.Body)
	if err != nil {
		s.t.Errorf("%s: %v", request, err)
	}
	return reply{s.t, resp.StatusCode, resp.Header, content}
}

// as is do with an API key.
func (s *server) as(key, request, body string) reply {
	s.t.Helper()
	return s.do(request, body, "X-API-Key", key)
}

func (r reply) want(status int, phrases ...string) reply {
	r.t.Helper()
	if r.status != status {
		r.t.Fatalf("got status %d, want %d: %s", r.status, status, r.body)
	}
	for _, phrase := range phrases {
		if !bytes.Contains(r.body, []byte(phrase)) {
			r.t.Errorf("%q is missing from %s", phrase, r.body)
		}
	}
	return r
}

func (r reply) into(v any) {
	r.t.Helper()
	must(r.t, json.Unmarshal(r.body, v))
}

// A sandbox is what a server says of one that it has created.
type sandbox struct {
	ID           string `json:"sandboxID"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

func (b sandbox) path() string { return "/sandboxes/" + b.ID }

func (s *server) create(key, body string) (b sandbox) {
	s.t.Helper()
	s.as(key, "POST /v2/sandboxes", body).want(http.StatusCreated).into(&b)
	return b
}

// sh runs a script as the SDKs would, but without a login, and returns all its output.
func (s *server) sh(b sandbox, script string) string {
	s.t.Helper()
	start, err := json.Marshal(map[string]any{"process": map[string]any{"cmd": "sh", "args": []string{"-c", "exec 2>&1; " + script}}})
	must(s.t, err)
	envelope := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(start))), start...)
	stream := s.do("POST /process.Process/Start", string(envelope), "Content-Type", "application/connect+json",
		"E2b-Sandbox-Id", b.ID, "X-Access-Token", b.AccessToken).want(http.StatusOK, `"end"`).body

	var output []byte
	for len(stream) > 0 {
		var message struct {
			Event struct{ Data struct{ Stdout []byte } }
		}
		end := 5 + binary.BigEndian.Uint32(stream[1:])
		must(s.t, json.Unmarshal(stream[5:end], &message))
		output, stream = append(output, message.Event.Data.Stdout...), stream[end:]
	}
	return strings.TrimSpace(string(output))
}

func (s *server) wantOutput(b sandbox, script, want string) {
	s.t.Helper()
	if got := s.sh(b, script); got != want {
		s.t.Errorf("%s: got %q, want %q", script, got, want)
	}
}

// list returns the IDs of a key's sandboxes, newest first.
func (s *server) list(key string) (ids []string) {
	s.t.Helper()
	var boxes []sandbox
	s.as(key, "GET /v2/sandboxes", "").want(http.StatusOK).into(&boxes)
	for _, b := range boxes {
		ids = append(ids, b.ID)
	}
	return ids
}

// running returns the names of the sandboxes of the server's fleet, whoever's they are.
func (s *server) running() (names []string) {
	s.t.Helper()
	boxes, err := s.fleet.List(s.t.Context(), "")
	must(s.t, err)
	for _, box := range boxes {
		names = append(names, box.Name)
	}
	return names
}

func wantIDs(t testing.TB, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Errorf("got the sandboxes %v, want %v", got, want)
	}
}

func write(t testing.TB, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func eventually(t testing.TB, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), patience, try))
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
