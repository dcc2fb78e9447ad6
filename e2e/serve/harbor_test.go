//go:build e2e && slow

package serve_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestSlowHarborAndBatchGiveTheSameRewards(t *testing.T) {
	const tasks = "../batch/testdata/harbor"
	for _, host := range []string{"packages.test", "answers.test"} {
		must(t, testbed.Internet.Host(t, host).ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.URL.Path) })))
	}
	const allow = "--allow=packages.test,answers.test"
	s := serveHarness(t, ubuntu(t), allow)
	for agent, want := range map[string]float64{"oracle": 1, "nop": 0} {
		jobs, out := t.TempDir(), t.TempDir()
		said := s.runClient(t, harbor, "", "run", "--path", tasks, "--agent", agent, "--env", "e2b", "--jobs-dir", jobs, "--n-concurrent", "3", "--yes")
		theirs := harborsRewards(t, jobs)

		output, err := exec.CommandContext(t.Context(), testbed.Paddock(t), "batch", "--tasks", tasks, "--agent", agent, "--out", out, allow,
			"--state-dir", local.Host().StateDir, "--isolation", "namespace", "--base", "ubuntu:24.04="+ubuntu(t)).CombinedOutput()
		if err != nil {
			t.Errorf("%v:\n%s", err, output)
		}
		ours := 0
		_, err = batch.ReadResults(out, func(r batch.Result) error {
			ours++
			if got, scored := r.Rewards["reward"]; !scored || got != want || !maps.Equal(r.Rewards, theirs[r.ID]) {
				t.Errorf("%s by %s: Harbor gave %v and the batch %v (%s), want a reward of %v", r.ID, agent, theirs[r.ID], r.Rewards, r.Message, want)
			}
			return nil
		})
		must(t, err)
		if ours != 10 || len(theirs) != 10 {
			t.Errorf("Harbor ran %d tasks and the batch %d:\n%s", len(theirs), ours, said)
		}
	}
}

// The agent leaves a note with another service and outstays its time. The note must be there, and the agent gone.
func TestSlowBatchRunsSeveralServices(t *testing.T) {
	isolation := testbed.StrongestIsolation(t, local.Probe)
	if isolation == plan.Namespace {
		t.Skip("Docker needs a privileged VM")
	}
	must(t, testbed.Internet.Host(t, "registry.test").ServeHTTPS(443, newRegistry()))
	img, err := busyboxWith([]string{"/bin/bash"})
	must(t, err)
	tag, err := name.NewTag("registry.test/bash:1")
	must(t, err)
	must(t, remote.Write(tag, img, remote.WithTransport(testbed.Client().Transport)))
	removeBuildsAtEnd(t)

	out := t.TempDir()
	output, err := exec.CommandContext(t.Context(), testbed.Paddock(t), "batch", "--tasks", "testdata/services", "--agent", "oracle", "--out", out, "--retries", "0",
		"--state-dir", local.Host().StateDir, "--isolation", string(isolation), "--upstream-ca", testbed.CAFile, "--allow", "registry.test",
		"--docker-image", ubuntuWithDocker(t)).CombinedOutput()
	logs := filepath.Join(out, "trials/services/1/logs")
	if err != nil || !strings.Contains(string(output), "1 passed") {
		results, _ := os.ReadFile(filepath.Join(out, batch.ResultsFile))
		tests, _ := os.ReadFile(filepath.Join(logs, "verifier/test-stdout.txt"))
		t.Fatalf("%v:\n%s%s%s", err, output, results, tests)
	}
	_, err = batch.ReadResults(out, func(r batch.Result) error {
		digest, err := img.Digest()
		if !slices.Contains(r.Images, batch.ImageUse{Name: "registry.test/bash:1, in Docker", Digest: digest.String()}) {
			t.Errorf("the services' image is not among %v", r.Images)
		}
		return err
	})
	must(t, err)
	if note, err := os.ReadFile(filepath.Join(logs, "artifacts/tmp/collected")); string(note) != "hello\n" {
		t.Errorf("the other service's artifact is %q: %v", note, err)
	}
}

// harborsRewards returns those of a job, by the name of each task's directory.
func harborsRewards(t *testing.T, jobs string) map[string]map[string]float64 {
	t.Helper()
	trials, err := filepath.Glob(jobs + "/*/*/result.json")
	must(t, err)
	rewards := map[string]map[string]float64{}
	for _, trial := range trials {
		var result struct {
			Task      string                               `json:"task_name"`
			Verifier  struct{ Rewards map[string]float64 } `json:"verifier_result"`
			Exception *struct {
				Message string `json:"exception_message"`
			} `json:"exception_info"`
		}
		text, err := os.ReadFile(trial)
		must(t, err)
		must(t, json.Unmarshal(text, &result))
		rewards[filepath.Base(result.Task)] = result.Verifier.Rewards
		if result.Exception != nil {
			t.Logf("Harbor says of %s: %s", result.Task, result.Exception.Message)
		}
	}
	return rewards
}
