//go:build e2e

// Package policy_test shows that a node under a real Nomad enforces its policy on
// jobs that nothing has checked before, and follows edits of it.
package policy_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

const (
	busybox  = "oci:/run/images/busybox"
	datasets = "/run/datasets"
	docker   = "/run/docker-config"

	hostVolumes = `
host_volume "dataset" { path = "` + datasets + `/current" }
host_volume "escape"  { path = "` + datasets + `/escape" }`
)

// nomad is nil until a test needs it.
var (
	shared *cluster.Cluster
	nomad  *cluster.Nomad
)

func TestMain(m *testing.M) { testbed.Main(suite{m}) }

type suite struct{ *testing.M }

func (s suite) Run() int {
	code := s.M.Run()
	if shared != nil {
		if err := shared.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
	}
	return code
}

// begin starts every test, and checks for leaks once its jobs have stopped.
func begin(t *testing.T) {
	t.Helper()
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	if shared == nil {
		base, err := testimage.Busybox()
		must(t, err)
		must(t, errors.Join(
			testimage.WriteLayout(strings.TrimPrefix(busybox, "oci:"), base),
			os.MkdirAll(datasets+"/v1", 0o755), os.Symlink("v1", datasets+"/current"), os.Symlink("../images", datasets+"/escape"),
			os.Mkdir(docker, 0o700), os.Setenv("DOCKER_CONFIG", docker),
		))
		shared, err = cluster.Options{ClientConfig: hostVolumes}.Start(context.Background(), map[string]string{"policy.hcl": profile("")})
		must(t, err)
		nomad = shared.Nomad
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of Nomad's log:\n%s", nomad.Log())
		}
	})
	testbed.CheckLeaks(t, nomad.StateDir)
}

func profile(settings string) string { return namedProfile("tests", settings) }

func namedProfile(name, settings string) string {
	return fmt.Sprintf(`profile %q {
  namespaces = ["default"]
  isolation  = ["namespace"]
  images     = ["oci:/run/images/*", "registry.test/**"]
  %s
}
`, name, settings)
}

func setPolicy(t *testing.T, text string) {
	t.Helper()
	must(t, os.WriteFile(filepath.Join(nomad.Policy, "policy.hcl"), []byte(text), 0o644))
}

// A job has one task, which runs a script. Its other strings are HCL.
type job struct {
	id, image, script string
	job, group, task  string
}

func (j job) submit(t *testing.T) *cluster.Job {
	t.Helper()
	if j.image == "" {
		j.image = busybox
	}
	if !strings.Contains(j.group, "restart") {
		j.group += "\nrestart { attempts = 0 }"
	}
	submitted, err := nomad.Submit(fmt.Sprintf(`job %q {
  type = "batch"
  %s
  group "g" {
    reschedule { attempts = 0 }
    %s
    task "t" {
      driver = "paddock"
      config {
        image   = %q
        command = "sh"
        args    = ["-c", %q]
      }
      resources { cpu = 2000 }
      %s
    }
  }
}`, j.id, j.job, j.group, j.image, j.script, j.task), nil)
	must(t, err)
	return submitted
}

func (j job) run(t *testing.T) cluster.Ending {
	t.Helper()
	return wait(t, tasksOf(t, j.submit(t), 1)[0])
}

// idle runs until it is stopped.
const idle = "trap exit TERM; sleep 600 & wait"

// tasksOf also stops the job when the test ends.
func tasksOf(t *testing.T, j *cluster.Job, count int) []*cluster.Task {
	t.Helper()
	tasks, err := j.Tasks(t.Context(), count)
	must(t, err)
	t.Cleanup(func() {
		must(t, j.Stop())
		for _, task := range tasks {
			_, err := task.Await(context.Background(), cluster.State.Dead)
			must(t, err)
		}
	})
	return tasks
}

func await(t *testing.T, task *cluster.Task, done func(cluster.State) bool) cluster.State {
	t.Helper()
	state, err := task.Await(t.Context(), done)
	must(t, err)
	return state
}

func wait(t *testing.T, task *cluster.Task) cluster.Ending {
	t.Helper()
	e, err := task.Wait(t.Context())
	must(t, err)
	return e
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

func wantText(t *testing.T, got any, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(fmt.Sprint(got), phrase) {
			t.Errorf("%q is missing from:\n%v", phrase, got)
		}
	}
}

func wantSuccess(t *testing.T, e cluster.Ending) {
	t.Helper()
	if e.Failed || e.StartedAt.IsZero() {
		t.Fatalf("the task is %s\n%s", e.State, e.Stderr)
	}
}

func wantRefusal(t *testing.T, e cluster.Ending, phrases ...string) {
	t.Helper()
	if !e.Failed || !e.StartedAt.IsZero() {
		t.Errorf("the task is %s", e.State)
	}
	wantText(t, e.State, phrases...)
}
