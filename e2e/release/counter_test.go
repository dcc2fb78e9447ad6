//go:build e2e && slow

package release_test

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

const counterPolicy = `
profile "counters" {
  namespaces = ["default"]
  isolation  = ["namespace"]
  images     = ["oci:/run/images/*"]
}`

// counter prints numbers until it gets SIGUSR1.
const counter = `
variable "image" {}
variable "namespace" {}

job "NAME" {
  type      = "batch"
  namespace = var.namespace

  group "counter" {
    restart {
      attempts = 0
    }
    reschedule {
      attempts = 0
    }
    task "counter" {
      driver = "paddock"

      config {
        image   = var.image
        command = "sh"
        args    = ["-c", "trap 'exit 0' USR1; i=0; while :; do echo $i; i=$((i+1)); sleep 0.2; done"]
      }
      resources {
        cpu = 5000
      }
    }
  }
}`

// startCounter starts a counter under the default isolation of a namespace's profile.
func startCounter(t *testing.T, nomad *cluster.Nomad, namespace, name string) *cluster.Task {
	job, err := nomad.Submit(strings.Replace(counter, "NAME", name, 1), map[string]string{
		"image": target.Image(t, "busybox", testimage.Busybox), "namespace": namespace,
	})
	must(t, err)
	tasks, err := job.Tasks(t.Context(), 1)
	must(t, err)
	must(t, testbed.Await(t.Context(), target.Patience, func() error {
		if output, _ := tasks[0].Output("stdout"); output == "" {
			return errors.New("the counter has not begun")
		}
		return nil
	}))
	return tasks[0]
}

// finishCounter checks that the task still takes signals, ran once, lost no output and left an intact record.
func finishCounter(t *testing.T, nomad *cluster.Nomad, task *cluster.Task) {
	must(t, testbed.Await(t.Context(), target.Patience, func() error {
		return nomad.Allocations().Signal(task.Alloc, &api.QueryOptions{Namespace: task.Job.Namespace}, task.Name, "SIGUSR1") // which fails until Nomad has recovered the task
	}))
	ending, err := task.Wait(t.Context())
	must(t, err)
	if ending.Failed || len(task.Records()) != 1 {
		t.Fatalf("after %d runs, the task is %s", len(task.Records()), ending.State)
	}
	for i, line := range strings.Fields(ending.Stdout) {
		if line != strconv.Itoa(i) {
			t.Fatalf("line %d of the counter is %q", i, line)
		}
	}
	_, err = record.Verify(ending.Record)
	must(t, err)
}
