//go:build e2e && slow

package drain_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The first node is drained while the agent of "overtime" works there.
func TestSlowHarborTasksOutlastADrain(t *testing.T) {
	testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
		ubuntu := target.Image(t, "bash", func() (v1.Image, error) {
			base, err := testimage.Busybox()
			must(t, err)
			return testimage.WithPrograms(base, "/bin/bash")
		})
		w := newWorld(t, isolation)
		for _, name := range []string{"overtime", "prebuilt", "separate", "sum"} {
			must(t, os.CopyFS(filepath.Join(w.dir, "tasks", name), os.DirFS("../batch/testdata/harbor/"+name)))
		}
		w.write("tasks/overtime/task.toml", "agent.timeout_sec = 30")

		var said local.Buffer
		run := w.command(w.admin, testbed.Paddock(t), "batch", "--nomad", "--tasks", "tasks", "--out", "out", "--agent", "oracle", "--allow", "",
			"--isolation", string(isolation), "--base", "ubuntu:24.04="+ubuntu, "--parallel", "2", "--retries", "0", "--disk", "64MiB")
		run.Stdout, run.Stderr = &said, &said
		must(t, run.Start())
		must(t, testbed.Await(t.Context(), 3*time.Minute, func() error {
			logs, _ := filepath.Glob(filepath.Join(w.Nodes[0].StateDir, "records/*/*/audit.jsonl"))
			for _, log := range logs {
				if text, _ := os.ReadFile(log); strings.Contains(string(text), `"sleep","600"`) {
					return nil
				}
			}
			return errors.New("the agent has not begun:\n" + said.String())
		}))
		w.open("node1", "node2")
		want(t, w.drain("node1"), 0, "a batch runs its trial again elsewhere")
		if err := errors.Join(run.Wait(), lacking(said.String(), "4 passed")); err != nil || !w.isNode1Drained() {
			t.Fatalf("%v:\n%s", err, said.String())
		}
		_, err := batch.ReadResults(filepath.Join(w.dir, "out"), func(r batch.Result) error {
			if r.Rewards["reward"] != 1 || r.ID == "overtime" && r.Node != "node2" {
				t.Errorf("%s got %v on %s, in %d attempts", r.ID, r.Rewards, r.Node, r.Attempts)
			}
			return nil
		})
		must(t, err)
		if left, _, err := w.Nomad.Jobs().PrefixList("batch-"); err != nil || len(left) > 0 {
			t.Errorf("%d jobs are left: %v", len(left), err)
		}
	})
}
