//go:build e2e

// Package batch_test runs `paddock batch` on this machine, and on a real Nomad of one
// server and three clients, with ACLs and a real Vault.
package batch_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var busybox = local.Image(testimage.Busybox)

func TestMain(m *testing.M) { local.Main(m) }

type object = map[string]any

// A command is one run of `paddock batch`.
type command struct {
	*exec.Cmd
	out      string
	Out, Err local.Buffer

	t    *testing.T
	wait func() error
}

// taskFile writes tasks as JSON Lines.
func taskFile(t *testing.T, tasks ...object) string {
	t.Helper()
	var lines strings.Builder
	for _, task := range tasks {
		must(t, json.NewEncoder(&lines).Encode(task))
	}
	return write(t, "tasks.jsonl", lines.String())
}

func write(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

// longBatch is the further time that a batch of PADDOCK_BATCH_TRIALS may take.
func longBatch() time.Duration {
	trials, _ := strconv.Atoi(os.Getenv("PADDOCK_BATCH_TRIALS")) // the test that uses it checks it
	return time.Duration(trials) * time.Second
}

func newCommand(t *testing.T, out string, env, args []string) *command {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Scale(20*time.Minute+longBatch()))
	t.Cleanup(cancel)
	c := &command{t: t, out: out, Cmd: exec.CommandContext(ctx, testbed.Paddock(t), args...)}
	c.Env, c.Stdout, c.Stderr = env, &c.Out, &c.Err
	c.wait = sync.OnceValue(c.Wait)
	return c
}

// here prepares a batch on this machine.
func here(t *testing.T, isolation plan.Isolation, tasks string, args ...string) *command {
	t.Helper()
	out := filepath.Join(t.TempDir(), "out")
	return newCommand(t, out, nil, append([]string{
		"batch", "--tasks", tasks, "--out", out, "--state-dir", local.Host().StateDir, "--upstream-ca", testbed.CAFile,
		"--isolation", string(isolation), "--image", busybox(t), "--disk", "64MiB",
	}, args...))
}

// again prepares the same command, with more flags if any are given.
func (c *command) again(flags ...string) *command {
	c.t.Helper()
	return newCommand(c.t, c.out, c.Env, append(append([]string{"batch"}, c.Args[2:]...), flags...))
}

func (c *command) start() *command {
	c.t.Helper()
	must(c.t, c.Start())
	c.t.Cleanup(func() {
		_ = c.Process.Kill()
		_ = c.wait()
	})
	return c
}

// expect waits for the command, which it starts if need be, to end with a status and say some things.
func (c *command) expect(status int, phrases ...string) *command {
	c.t.Helper()
	if c.Process == nil {
		c.start()
	}
	_ = c.wait()
	said := c.Out.String() + c.Err.String()
	if got := c.ProcessState.ExitCode(); got != status {
		c.t.Fatalf("the status is %d, not %d:\n%s", got, status, said)
	}
	wantText(c.t, said, phrases...)
	return c
}

// results returns the results by ID/TRIAL, and fails the test if one is there twice.
func (c *command) results() map[string]batch.Result {
	c.t.Helper()
	all := map[string]batch.Result{}
	_, err := batch.ReadResults(c.out, func(r batch.Result) error {
		name := fmt.Sprint(r.ID, "/", r.Trial)
		if _, twice := all[name]; twice {
			return fmt.Errorf("%s is there twice", name)
		}
		all[name] = r
		return nil
	})
	if !os.IsNotExist(err) {
		must(c.t, err)
	}
	return all
}

// awaitResults returns once the running batch has that many.
func (c *command) awaitResults(count int) {
	c.t.Helper()
	var offset, got int
	must(c.t, testbed.Await(c.t.Context(), 10*time.Minute+longBatch(), func() error {
		file, err := os.Open(filepath.Join(c.out, batch.ResultsFile))
		if err != nil {
			return fmt.Errorf("%w:\n%s", err, c.Err.String())
		}
		defer file.Close()
		added, _ := io.ReadAll(io.NewSectionReader(file, int64(offset), 1<<40)) // the next try reads the rest
		offset, got = offset+bytes.LastIndexByte(added, '\n')+1, got+bytes.Count(added, []byte("\n"))
		if got < count {
			return fmt.Errorf("%d results of %d:\n%s", got, count, c.Err.String())
		}
		return nil
	}))
}

// file returns a file of a trial's record.
func (c *command) file(r batch.Result, name string) string {
	c.t.Helper()
	return read(c.t, filepath.Join(c.out, r.Record, name))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 2*time.Minute, try))
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
}

// wantResult checks a result's "STATUS OUTCOME EXIT_CODE", and phrases of its message.
func wantResult(t *testing.T, r batch.Result, want string, phrases ...string) {
	t.Helper()
	if got := fmt.Sprintf("%s %s %d", r.Status, r.Outcome, r.ExitCode); got != want {
		t.Errorf("trial %d of %q is %q, not %q: %s", r.Trial, r.ID, got, want, r.Message)
	}
	wantText(t, r.Message, phrases...)
}

func read(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}
