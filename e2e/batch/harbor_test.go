//go:build e2e

package batch_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/app/batch"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// ubuntu stands in for that image.
var ubuntu = local.Image(func() (v1.Image, error) {
	base, err := testimage.Busybox()
	if err != nil {
		return nil, err
	}
	return testimage.WithPrograms(base, "/bin/bash", "/usr/bin/curl")
})

// harborTasks returns a directory with copies of some of the sample tasks.
func harborTasks(t *testing.T, names ...string) string {
	t.Helper()
	dir := t.TempDir()
	for _, name := range names {
		must(t, os.CopyFS(filepath.Join(dir, name), os.DirFS("testdata/harbor/"+name)))
	}
	return dir
}

// addTask writes a task, whose files are given as names and contents. By default it has a prebuilt image, and is always passed.
func addTask(t *testing.T, dir, name string, files ...string) {
	t.Helper()
	usual := []string{"task.toml", `environment.docker_image = "ubuntu:24.04"`, "instruction.md", "true\n", "tests/test.sh", "echo 1 >/logs/verifier/reward.txt\n"}
	for file := range slices.Chunk(append(usual, files...), 2) {
		path := filepath.Join(dir, name, file[0])
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		must(t, os.WriteFile(path, []byte(file[1]), 0o644))
	}
}

// harborHere prepares a batch of Harbor's tasks on this machine, whose images go at the test's end.
func harborHere(t *testing.T, tasks string, args ...string) *command {
	t.Helper()
	t.Cleanup(func() {
		left, err := local.Host().ListSnapshots("default")
		must(t, err)
		for _, snap := range left {
			if plan.IsBuildResult(snap.Name) {
				must(t, localclient.New(local.Host(), "").SnapshotStore().RemoveSnapshot(context.Background(), snap.Namespace, snap.Name))
			}
		}
	})
	out := filepath.Join(t.TempDir(), "out")
	return newCommand(t, out, nil, append([]string{
		"batch", "--tasks", tasks, "--out", out, "--state-dir", local.Host().StateDir, "--upstream-ca", testbed.CAFile,
		"--isolation", string(plan.Namespace), "--base", "ubuntu:24.04=" + ubuntu(t), "--disk", "64MiB", "--allow", "",
	}, args...))
}

func wantVerdict(t *testing.T, r batch.Result, want string, phrases ...string) {
	t.Helper()
	if got := fmt.Sprint(r.Status, " ", r.Verification, " ", r.Rewards); got != want {
		t.Errorf("trial %d of %q is %q, not %q: %s", r.Trial, r.ID, got, want, r.Message)
	}
	wantText(t, r.Message, phrases...)
}

func TestHarborTasks(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe) // each step of a build would boot a VM
	tasks := harborTasks(t, "sum", "separate")
	c := harborHere(t, tasks, "--agent", "oracle").expect(0, "2 passed")
	results := c.results()
	wantVerdict(t, results["sum/1"], "passed shared map[reward:1]")
	wantVerdict(t, results["separate/1"], "passed separate map[reward:1]")
	wantText(t, c.file(results["separate/1"], "logs/artifacts/app/answer"), "42")

	report := func() (string, error) {
		output, err := exec.Command(testbed.Paddock(t), "report", c.out, "--state-dir", local.Host().StateDir).CombinedOutput()
		return string(output), err
	}
	if said, err := report(); err != nil {
		t.Errorf("%v: %s", err, said)
	}
	wantText(t, read(t, filepath.Join(c.out, "report.html")), "1 trials were verified in the agent", `sum <span class="note">shared`)

	c.again("--repeat", "2").expect(0, "resuming: 2 of 4", "4 passed")
	c.again("--agent", "nop").expect(2, "has results from another")
	must(t, os.WriteFile(filepath.Join(tasks, "sum/environment/numbers"), []byte("1\n"), 0o644))
	c.again().expect(2, `the task "sum" has changed`)

	lines := filepath.Join(c.out, batch.ResultsFile)
	must(t, os.WriteFile(lines, []byte(strings.ReplaceAll(read(t, lines), `"verification":"shared"`, `"verification":"separate"`)), 0o600))
	said, _ := report()
	wantText(t, said, "verification is not the record's")
}

// The agent is a shell, which runs each instruction.
func TestHarborFaultsAreToldApart(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	const (
		prebuilt = "environment.docker_image = 'ubuntu:24.04'\n"
		snoop    = "find /tests /solution -type f >>/seen 2>/dev/null; echo $KEY >>/seen; touch /ran"
		unseen   = `[ -e /ran ] && ! grep -q . /seen && [ $KEY = secret ] && echo 1 >/logs/verifier/reward.txt`
	)
	dir := t.TempDir()
	addTask(t, dir, "snoops", "task.toml", prebuilt+"verifier.env.KEY = '${KEY}'\n[[steps]]\nname = 'a'\n[[steps]]\nname = 'b'",
		"steps/a/instruction.md", snoop, "steps/b/instruction.md", snoop, "tests/test.sh", unseen, "solution/solve.sh", "true")
	addTask(t, dir, "forges", "instruction.md", "echo 1 >/logs/verifier/reward.txt", "tests/test.sh", "true")
	addTask(t, dir, "vandal", "instruction.md", "rm /bin/bash /usr/bin/bash")
	addTask(t, dir, "fills", "instruction.md", "cat /dev/zero >/full", "tests/data", strings.Repeat("x", 1<<20))
	addTask(t, dir, "hangs", "task.toml", prebuilt+"verifier.timeout_sec = 0.5", "tests/test.sh", "echo 1 >/logs/verifier/reward.txt; sleep 99")
	addTask(t, dir, "unhealthy", "task.toml", prebuilt+"environment.healthcheck = {command = 'false', retries = 1}")
	addTask(t, dir, "unbuilt", "task.toml", "", "environment/Dockerfile", "FROM ubuntu:24.04\nRUN echo no such package; false")
	results := harborHere(t, dir, "--retries", "0", "--env", "KEY=secret", "--", "sh").expect(1, "2 in error").results()
	wantVerdict(t, results["snoops/1"], "passed shared map[reward:1]")
	wantVerdict(t, results["forges/1"], "failed shared map[]", "no reward")
	wantVerdict(t, results["vandal/1"], "failed shared map[]", "bash")
	wantVerdict(t, results["fills/1"], "failed shared map[]", "space")
	wantVerdict(t, results["hangs/1"], "failed shared map[]", "ran out of time")
	wantVerdict(t, results["unhealthy/1"], "error  map[]", "health check")
	wantVerdict(t, results["unbuilt/1"], "error  map[]", "no such package")
}

func TestHarborTokenBudget(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	rules := meteredModel(t)
	const (
		ask      = "curl -fsS -d {} https://api.model.test/v1/messages"
		greedy   = ask + " && " + ask + " && " + ask + " && "
		reward   = "echo 1 >/logs/verifier/reward.txt"
		prebuilt = "environment.docker_image = 'ubuntu:24.04'\n"
		separate = prebuilt + "verifier.environment_mode = 'separate'\n"
	)
	for spender, files := range map[string][]string{
		"agent":    {"instruction.md", greedy + "touch /done", "tests/test.sh", "[ -e /done ] && " + reward},
		"verifier": {"task.toml", separate, "tests/test.sh", greedy + reward},
		"earlier verifier": {
			"task.toml", separate + "[[steps]]\nname = 'a'\n[[steps]]\nname = 'b'",
			"steps/a/instruction.md", "true", "steps/b/instruction.md", "true", "steps/a/tests/test.sh", greedy + reward,
		},
	} {
		t.Run(spender, func(t *testing.T) {
			dir := t.TempDir()
			addTask(t, dir, "a", files...)
			c := harborHere(t, dir, "--policy", rules, "--credential", "model", "--max-tokens", "150", "--", "sh").
				expect(1, "0 of 1", "the batch has used 200 tokens")
			args := slices.Clone(c.Args[1:])
			args[slices.Index(args, "--max-tokens")+1] = "1000"
			result := newCommand(t, c.out, nil, args).expect(0, "1 passed").results()["a/1"]
			if result.Tokens.Total() != 300 {
				t.Errorf("the trial used %+v", result.Tokens)
			}
		})
	}
}

// The step hides its own failure, so only the builder can keep its result out of the cache.
func TestHarborBuildsCountAgainstTheBudget(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	dir := t.TempDir()
	addTask(t, dir, "a", "task.toml", "", "tests/test.sh", "[ -e /3 ] && echo 1 >/logs/verifier/reward.txt",
		"environment/Dockerfile", "FROM ubuntu:24.04\nRUN for i in 1 2 3; do curl -fsS -d {} https://api.model.test/v1/messages >/dev/null && touch /$i; done; true")
	c := harborHere(t, dir, "--policy", meteredModel(t), "--credential", "model", "--agent", "nop", "--max-tokens", "150").
		expect(1, "0 of 1", "the batch has used 200 tokens")
	c.again("--max-tokens", "250").expect(1, "0 of 1", "the batch has used 300 tokens")
	c.again("--max-tokens", "1000").expect(0, "1 passed")
}

func TestHarborImagesArePinned(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	base, err := testimage.Busybox()
	must(t, err)
	first, err := testimage.WithPrograms(base, "/bin/bash")
	must(t, err)
	second, err := testimage.WithPrograms(first, "/usr/bin/env")
	must(t, err)
	layout, dir := filepath.Join(t.TempDir(), "judge"), t.TempDir()
	retag := func(img v1.Image) {
		must(t, os.RemoveAll(layout))
		must(t, testimage.WriteLayout(layout, img))
	}
	addTask(t, dir, "a", "task.toml", "environment.docker_image = 'ubuntu:24.04'\nverifier.environment_mode = 'separate'",
		"tests/Dockerfile", "FROM judge\nCOPY --chmod=755 test.sh /tests/")
	retag(first)
	c := harborHere(t, dir, "--agent", "nop", "--base", "judge=oci:"+layout).expect(0, "1 passed")

	retag(second)
	c.again("--repeat", "2").expect(2, "trial 2 of a had other images", layout)
	retag(first)
	c.again("--repeat", "2").expect(0, "2 passed")

	// The pin also holds for a task that has no result yet.
	retag(second)
	addTask(t, dir, "b", "task.toml", "environment.docker_image = 'judge'")
	c.again().expect(2, "trial 1 of b had other images", layout)
}

func TestHarborTasksWithAPreset(t *testing.T) {
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	must(t, testbed.Internet.Host(t, "api.model.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header.Get("Authorization") == "Bearer not-a-real-key")
	})))
	preset := write(t, "agent.hcl", `
		command  = ["solver"]
		headless = ["solver"]
		env      = { MOOD = "keen" }
		files    = { "~/.solver/name" = "solver" }
		credential "model" {
		  from_file = "`+write(t, "key", "not-a-real-key")+`"
		  hosts     = ["api.model.test"]
		  env       = "MODEL_KEY"
		}
		config {
		  image       = "ubuntu:24.04"
		  credentials = ["model"]
		  setup       = ["sh", "-c", "mkdir -p /usr/local/bin && cd /usr/local/bin && echo 'exec sh' >solver && chmod +x solver"]
		}`)
	const ask = `curl -fsS -H "Authorization: Bearer $MODEL_KEY" https://api.model.test/`
	dir := t.TempDir()
	addTask(t, dir, "offline", "task.toml", "[environment]\ndocker_image = 'ubuntu:24.04'\nnetwork_mode = 'no-network'",
		"instruction.md", "echo $MOOD $(cat ~/.solver/name) $("+ask+") | tee /said",
		"tests/test.sh", "grep -x 'keen solver true' /said && ! "+ask+" && echo 1 >/logs/verifier/reward.txt")
	c := harborHere(t, dir, "--agent", preset).expect(0)
	result := c.results()["offline/1"]
	wantVerdict(t, result, "passed shared map[reward:1]")
	wantText(t, c.file(result, "logs/agent/output.txt"), "keen solver true")
}
