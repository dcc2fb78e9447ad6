//go:build e2e && slow

package serve_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

const (
	harbor        sdkClient = "harnesses/bin/harbor"
	harnessPython sdkClient = "harnesses/bin/python"
)

// ubuntu stands in for that image, with the programs for which the harnesses need more than busybox's.
var ubuntu = local.Image(func() (v1.Image, error) {
	base, err := testimage.Busybox()
	if err != nil {
		return nil, err
	}
	return testimage.WithPrograms(base, "/bin/bash", "/bin/tar", "/usr/sbin/userdel")
})

func serveHarness(t *testing.T, flags ...string) *server {
	s := serveBuilds(t, append(flags, hubWith(t, ubuntu(t), "library/ubuntu:24.04"))...)
	s.Env = []string{"HOME=" + t.TempDir(), "HARBOR_TELEMETRY=off", "DO_NOT_TRACK=1", "LITELLM_LOCAL_MODEL_COST_MAP=true"}
	return s
}

// The key may have one sandbox, so one of each run's two trials has to wait.
func TestSlowHarborRunsUnmodified(t *testing.T) {
	must(t, testbed.Internet.Host(t, "packages.test").ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.URL.Path) })))
	s := serveHarness(t, "--allow", "packages.test:80", "--api-key-file", write(t, "keys", alice+" max_sandboxes=1"))
	for agent, want := range map[string]float64{"oracle": 1, "nop": 0} {
		jobs := t.TempDir()
		output := s.runClient(t, harbor, "", "run", "--path", "testdata/harbor", "--agent", agent, "--env", "e2b", "--jobs-dir", jobs, "--yes")
		trials, err := filepath.Glob(jobs + "/*/*/result.json")
		must(t, err)
		if len(trials) != 2 {
			t.Fatalf("there are %d trials:\n%s", len(trials), output)
		}
		for _, trial := range trials {
			var result struct {
				Verifier  struct{ Rewards map[string]float64 } `json:"verifier_result"`
				Exception any                                  `json:"exception_info"`
			}
			text, err := os.ReadFile(trial)
			must(t, err)
			must(t, json.Unmarshal(text, &result))
			if got, scored := result.Verifier.Rewards["reward"]; !scored || got != want || result.Exception != nil {
				t.Errorf("%s by %s: got %+v, want a reward of %v", filepath.Base(filepath.Dir(trial)), agent, result, want)
			}
		}
	}
}

// providersFaults are the self-checks that Inspect's E2B provider fails against any server.
var providersFaults = map[string]string{}

func TestSlowInspectRunsUnmodified(t *testing.T) {
	output := serveHarness(t, "--disk", "512MiB").run(t, harnessPython, "inspect/checks.py")
	var failed []string
	for _, m := range regexp.MustCompile(`(?m)^failed (\w+)$`).FindAllStringSubmatch(output, -1) {
		failed = append(failed, m[1])
	}
	isOurs := func(check string) bool { return providersFaults[check] == "" }
	if slices.ContainsFunc(failed, isOurs) || !strings.Contains(output, "checks 50\n") {
		t.Errorf("not only the provider's own faults failed:\n%s", output)
	}
}

// Under a VM the start command is not run again: it is still running from the build.
func TestSlowATemplateKeepsItsProcesses(t *testing.T) {
	isolation := testbed.StrongestIsolation(t, local.Probe)
	s := serveBuilds(t, "--isolation", string(isolation))
	b := s.register(alice, `{"name": "t", "tags": ["a", "b"], "cpuCount": 1, "memoryMB": 512}`)
	s.startBuild(alice, b, `{"fromTemplate": "base", "startCmd": "head -c 16 /dev/urandom | md5sum >id; echo $$ >pid; exec sleep 9999", "readyCmd": "test -s pid"}`)
	s.awaitBuild(alice, b).want(http.StatusOK, `"status":"ready"`)
	started := func(body string) string { return s.sh(s.create(alice, body), "kill -0 $(cat pid) && cat id") }
	first, second, smaller := started(`{"templateID": "t:a"}`), started(`{"templateID": "t:b"}`), started(`{"templateID": "t:a", "memoryMB": 384}`)
	if isShared := isolation != "namespace"; len(first) != 35 || len(smaller) != 35 || (first == second) != isShared || first == smaller {
		t.Errorf("the start commands wrote %q, %q and %q", first, second, smaller)
	}
}
