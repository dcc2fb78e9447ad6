//go:build e2e

package snapshot_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const nodePolicy = `
profile "default" {
  namespaces = ["default", "neighbour"]
  isolation  = ["cloud-hypervisor", "qemu", "namespace"]
  images     = [%q, %q]
  egress {
    allow = ["web.test"]
  }
}

profile "other-images" {
  namespaces = ["default"]
  jobs       = ["picky-*"]
  isolation  = ["cloud-hypervisor", "qemu", "namespace"]
}
`

const jobTemplate = `
job %q {
  type      = "batch"
  namespace = %q
  group "g" {
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }
    task "t" {
      driver = "paddock"
      env {
        COLOUR = "green"
      }
      config {
        %s
        command = "sh"
        args    = ["-c", %q]
        limits {
          disk = "64MiB"
        }
      }
      resources {
        cpu    = %d
        memory = 256
      }
    }
  }
}`

// share leaves the node room for forks, and does not starve an emulated guest.
const share = cluster.CoreMHz / 3

func TestOnNomad(t *testing.T) {
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	toolkit := writeToolkit(t, filepath.Join(t.TempDir(), "kit"), "one")
	c, err := cluster.Start(context.Background(), map[string]string{
		"tests.hcl":  fmt.Sprintf(nodePolicy, busybox(t), toolkit),
		"trials.hcl": strings.NewReplacer("docker.io/library/*", busybox(t), `"qemu"`, `"qemu", "namespace"`).Replace(jobs.SetupPolicy),
	})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	t.Setenv("NOMAD_ADDR", c.Nomad.Address())

	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		t.Run("example", func(t *testing.T) { testExample(t, c.Nomad, isolation) })
		t.Run("mount", func(t *testing.T) { testImageMount(t, c.Nomad, isolation, toolkit) })
		t.Run("alloc", func(t *testing.T) { testAllocStaysBehind(t, c.Nomad, isolation) })
		t.Run("fork", func(t *testing.T) { testForksAndSnapshots(t, c.Nomad, isolation) })
	})
}

func only(t *testing.T, job *cluster.Job, err error) *cluster.Task {
	t.Helper()
	must(t, err)
	tasks, err := job.Tasks(t.Context(), 1)
	must(t, err)
	return tasks[0]
}

func testExample(t *testing.T, nomad *cluster.Nomad, isolation plan.Isolation) {
	example := strings.Replace(jobs.Setup, "cpu    = 500", fmt.Sprint("cpu = ", cluster.CoreMHz), 1)
	job, err := nomad.Submit(example, map[string]string{"image": busybox(t), "isolation": string(isolation)})
	must(t, err)
	var endings []cluster.Ending
	for _, setups := range []int{1, 0} {
		run, err := job.Dispatch(nil)
		task := only(t, run, err)
		e, err := task.Wait(t.Context())
		must(t, err)
		if got, _ := filepath.Glob(filepath.Join(filepath.Dir(e.Record), "setup-*", record.ResultFile)); len(got) != setups {
			t.Fatalf("the set-up's records are %q, want %d; the task is %s\n%s", got, setups, e.State, e.Stderr)
		}
		endings = append(endings, e)
	}
	first, second := endings[0], endings[1]
	wantText(t, first.Stdout, "run 1 with build ")
	wantSame(t, second.Stdout, strings.Replace(first.Stdout, "run 1", "run 2", 1))
	wantSame(t, first.Stderr+second.Stderr, "building the tools\n")
	start(t, "volume", "rm", "--state-dir", nomad.StateDir, "--namespace", "trials", "trial-history").want(0)
}

// testAllocStaysBehind saves a task which, like its set-up, has written to its group's directory.
func testAllocStaysBehind(t *testing.T, nomad *cluster.Nomad, isolation plan.Isolation) {
	submit := func(config, script string) *cluster.Task {
		job, err := nomad.Submit(fmt.Sprintf(jobTemplate, unique(), "default", fmt.Sprintf("isolation = %q\n%s", isolation, config), script, share), nil)
		return only(t, job, err)
	}
	task := submit(fmt.Sprintf("image = %q\nsetup = [\"touch\", \"/built\", \"/alloc/built\"]", busybox(t)), "touch /alloc/data/left; ls /alloc/built; exec sleep 600")
	must(t, testbed.Await(t.Context(), patience, func() error {
		if out, err := task.Output("stdout"); out != "/alloc/built\n" {
			return errors.Join(errors.New("the task is not up"), err)
		}
		return nil
	}))
	name := unique()
	start(t, "snapshot", "save", "--nomad", task.Alloc.ID, name).want(0)
	start(t, "stop", "--nomad", "--grace", "0s", task.Alloc.ID).want(0)

	next := submit(fmt.Sprintf("snapshot = %q", name), "touch /alloc/own; find /built /alloc -type f")
	e, err := next.Wait(t.Context())
	must(t, err)
	wantSame(t, e.Stdout, "/built\n/alloc/own\n")
}

func testForksAndSnapshots(t *testing.T, nomad *cluster.Nomad, isolation plan.Isolation) {
	submit := func(id, namespace, config, script string) *cluster.Task {
		t.Helper()
		job, err := nomad.Submit(fmt.Sprintf(jobTemplate, id, namespace, config, script, share), nil)
		return only(t, job, err)
	}
	cli := func(words string) *command { return start(t, append(strings.Fields(words), "--nomad")...) }
	task := submit(unique(), "default", fmt.Sprintf("image = %q\nisolation = %q\negress {\nallow = [\"web.test\"]\n}", busybox(t), isolation), original)
	must(t, testbed.Await(t.Context(), patience, func() error {
		if out, err := task.Output("stdout"); out != "up\n" {
			return errors.Join(errors.New("the task is not up"), err)
		}
		return nil
	}))
	f, err := client.Nomad(client.Placement{})
	must(t, err)
	defer f.Close()
	box, err := f.Find(t.Context(), "default", task.Alloc.ID)
	must(t, err)
	exerciseForks(t, f, box, isolation, cli)

	name := unique()
	cli("snapshot save " + box.ID + " " + name).want(0)
	from := fmt.Sprintf("snapshot = %q\nisolation = %q", name, isolation)
	e, err := submit(unique(), "default", from, "cat /file").Wait(t.Context())
	must(t, err)
	wantSame(t, e.Stdout, "before\n")
	refused := func(id, namespace, why string) {
		t.Helper()
		state, err := submit(id, namespace, from, "cat /file").Await(t.Context(), cluster.State.Dead)
		must(t, err)
		wantText(t, state.String(), why)
	}
	refused(unique(), "neighbour", "does not exist on this node")
	refused("picky-"+unique(), "default", `not permitted by profile "other-images"`)

	wantText(t, cli("snapshot ls --through "+box.ID).want(0), name)
	cli("snapshot rm --through " + box.ID + " " + name).want(0)
	refused(unique(), "default", "does not exist on this node")
	must(t, box.Stop(t.Context(), 0))
}
