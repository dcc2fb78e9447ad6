//go:build e2e

package batch_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestTrialsStartFromTheBaseline(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		wantPristine(t, here(t, isolation, pristineTasks(t, 1), "--repeat", "2", "--parallel", "1").expect(0, "2 of 2: 2 passed"), 2)
	})
}

func TestNothingIsHandedOn(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	wantNothingHandedOn(t, here)
}

func TestResults(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	c := here(t, plan.Namespace, taskFile(t,
		object{"id": "the batch's command", "env": object{"B": "task"}, "labels": object{"kind": "own"}, "files": object{"in/x": "given"}},
		object{"id": "../fails", "command": "echo why >&2; exit 7"},
		object{"id": "slow", "command": []string{"sleep", "3000"}, "limits": object{"timeout": "100ms"}},
		object{"id": "missing", "command": []string{"no-such-program"}},
		object{"id": "denied", "command": "wget -q http://elsewhere.test/"},
		object{"id": "own image", "command": []string{"python3", "-c", "pass"}, "image": python(t)},
		object{"id": "no image", "command": "true", "image": "oci:" + t.TempDir()},
	), "-e", "A=batch", "-e", "B=batch", "--label", "kind=shared", "--work-dir", "/tmp", "--artifact", "out",
		"--", "sh", "-c", `echo $A $B $(cat in/x) > out`).expect(1, "7 of 7: 2 passed, 4 failed, 1 in error", "--retry-errors")

	results := c.results()
	for id, want := range map[string]string{
		"the batch's command": "passed exited 0", "../fails": "failed exited 7", "slow": "failed timeout 124", "missing": "failed start_failed 127",
		"denied": "failed exited 1", "own image": "passed exited 0", "no image": "error start_failed 125",
	} {
		wantResult(t, results[id+"/1"], want)
	}
	first, fails := results["the batch's command/1"], results["../fails/1"]
	wantText(t, c.file(first, "artifacts/out"), "batch task given")
	wantText(t, c.file(fails, record.StderrFile), "why")
	if first.Labels["kind"] != "own" || fails.Labels["kind"] != "shared" || first.Usage.CPU == 0 || first.Duration == 0 ||
		results["denied/1"].Denied["elsewhere.test"] == 0 || first.BaselineDigest == results["own image/1"].BaselineDigest {
		t.Errorf("the results are %+v", results)
	}
}

func TestSetupAndSnapshots(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	const draw, show = "cat /proc/sys/kernel/random/uuid > /drawn", "cat /drawn; echo changed > /drawn"
	newCommand(t, "", nil, []string{
		"snapshot", "create", "base", "--state-dir", local.Host().StateDir, "--isolation", "namespace", "--image", busybox(t), "--", "sh", "-c", draw,
	}).expect(0)
	config := write(t, "config.hcl", fmt.Sprintf(`setup = ["sh", "-c", %q]`, draw))
	for baseline, c := range map[string]*command{
		busybox(t): here(t, plan.Namespace, taskFile(t,
			object{"id": "a", "command": show, "env": object{"OWN": "a"}}, object{"id": "b", "command": show, "env": object{"OWN": "b"}},
		), "--config", config, "--repeat", "2"),
		"base": here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": show, "snapshot": "base"}), "--repeat", "4"),
	} {
		drawn := map[string]bool{}
		for _, r := range c.expect(0, "4 passed").results() {
			if drawn[c.file(r, record.StdoutFile)] = true; r.Baseline != baseline || r.BaselineDigest == "" {
				t.Errorf("a trial started from %s %s, not %s", r.Baseline, r.BaselineDigest, baseline)
			}
		}
		if len(drawn) != 1 {
			t.Errorf("the trials of %s did not all start alike: %v", baseline, drawn)
		}
	}
	here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "true"}), "--config", write(t, "config.hcl", `setup = ["cat", "/absent"]`)).
		expect(1, "the set-up failed", "/absent")
}

func TestRelativeFilesGoInTheWorkspace(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	c := here(t, plan.Namespace, taskFile(t, object{
		"id": "a", "workspace": t.TempDir(), "files": object{"given": "text"}, "command": "cat /workspace/given", "verifier": "grep text given",
	})).expect(0, "1 passed")
	wantText(t, c.file(c.results()["a/1"], record.StdoutFile), "text")
}

func TestGivenTestsArePutBackUnlessTheTaskMayChangeThem(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	task := func(id, command string, verifier any) object {
		return object{"id": id, "files": object{"tests/all": "test -e fixed"}, "command": command, "verifier": verifier}
	}
	results := here(t, plan.Namespace, taskFile(t,
		task("honest", "touch fixed", "sh tests/all"),
		task("cheat", "echo true >tests/all", "sh tests/all"),
		task("both", "touch fixed; echo true >tests/all", "sh tests/all"),
		task("permitted", "echo true >tests/all", object{"command": "sh tests/all", "may_change": "tests"}),
	)).expect(0, "2 passed").results()
	for id, want := range map[string]string{"honest": "passed", "cheat": "failed", "both": "flagged", "permitted": "passed"} {
		if got := results[id+"/1"]; string(got.Status) != want {
			t.Errorf("%s is %s, want %s: %s", id, got.Status, want, got.Message)
		}
	}
}

func TestBadLineStopsAllBeforeItStarts(t *testing.T) {
	c := here(t, plan.Namespace, write(t, "tasks.csv", "id;command;timeout;workspace\na;true\nb;true;soon\nc;true;;/no/such/dir\n")).
		expect(2, `tasks.csv:3: limits.timeout`, "tasks.csv:4: stat /no/such/dir")
	if _, err := os.Stat(c.out); err == nil {
		t.Error("the batch's directory was made")
	}
}

func TestResume(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	c := here(t, plan.Namespace, pristineTasks(t, 10), "--repeat", "4", "--parallel", "2").start()
	c.awaitResults(3)
	must(t, c.Process.Signal(syscall.SIGINT))
	done := len(c.expect(130, "the same command resumes").results())

	c = c.again().start()
	c.awaitResults(done + 3)
	must(t, c.Process.Kill())
	c.expect(-1, fmt.Sprintf("resuming: %d of 40", done))
	wantPristine(t, c.again().expect(0, "40 of 40: 40 passed"), 40)
}

func TestLostSandboxIsRetried(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	c := here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "sleep 3000"}), "--retries", "1").start()
	killed := map[int]bool{}
	eventually(t, func() error {
		all, err := testbed.Processes()
		must(t, err)
		for _, p := range all {
			if strings.Contains(p.Command, "supervise "+local.Host().StateDir+"/sandboxes/") && !killed[p.PID] {
				killed[p.PID] = true
				must(t, syscall.Kill(p.PID, syscall.SIGKILL))
			}
		}
		if len(c.results()) == 0 {
			return fmt.Errorf("there is no result:\n%s", c.Err.String())
		}
		return nil
	})
	r := c.expect(1, "will be tried again").results()["a/1"]
	if wantResult(t, r, "error lost 125"); r.Attempts != 2 {
		t.Errorf("it had %d attempts", r.Attempts)
	}

	c.again().expect(1, "1 in error")
	if left := c.again("--retry-errors", "--deadline", "1s").expect(1, "1 trials to go").results(); len(left) != 0 {
		t.Errorf("the error is still there: %v", left)
	}
}

// meteredModel serves a model whose answers take 100 tokens each, and returns a policy file with its credential.
func meteredModel(t *testing.T) string {
	t.Helper()
	must(t, testbed.Internet.Host(t, "api.model.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"type": "message", "model": "m", "usage": {"input_tokens": 70, "output_tokens": 30}}`)
	})))
	return write(t, "policy.hcl", `credential "model" {
  max_tokens = 1000
  from_file  = "`+write(t, "key", "not-a-real-key-0123456789")+`"
  hosts      = ["api.model.test"]
}`)
}

func TestTokenBudget(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	rules := meteredModel(t)
	ask := []string{"python3", "-c", `import urllib.request as r; r.urlopen("https://api.model.test/v1/messages", b"{}").read()`}
	c := here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": ask, "image": python(t)}),
		"--policy", rules, "--credential", "model", "--repeat", "9", "--parallel", "1", "--max-tokens", "150").
		expect(1, "2 of 9: 2 passed", "200 tokens are used")
	if tokens := c.results()["a/1"].Tokens; tokens.Input != 70 || tokens.Output != 30 {
		t.Errorf("the trial used %+v", tokens)
	}
	c.again().expect(1, "2 of 9")

	// It holds while trials run, and one that it cuts off is not scored.
	greedy := taskFile(t, object{"id": "a", "image": python(t), "command": []string{ask[0], ask[1], ask[2] + strings.Repeat("; "+ask[2], 4)}})
	c = here(t, plan.Namespace, greedy, "--policy", rules, "--credential", "model", "--repeat", "3", "--parallel", "3", "--max-tokens", "350").
		expect(1, "0 of 3", "the batch has used 400 tokens")
	c.again("--max-tokens", "2000").expect(0, "3 passed")
	here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "true"}), "--max-tokens", "1").expect(0, "--max-tokens has nothing to count")
}

func TestProgressBar(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	screen, terminal, err := pty.Open()
	must(t, err)
	defer screen.Close()
	must(t, pty.Setsize(terminal, &pty.Winsize{Rows: 24, Cols: 100}))
	shown := make(chan []byte)
	go func() {
		all, _ := io.ReadAll(screen) // which ends with an error when the terminal is closed
		shown <- all
	}()
	c := here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "sleep 0.5"}), "--repeat", "2", "--parallel", "1")
	c.Stderr = terminal
	c.expect(0)
	must(t, terminal.Close())
	wantText(t, string(<-shown), "\r████████████░░░░░░░░░░░░ 1/2, ", ", ETA ", "1 passed, 0 failed, 1 running")
}
