//go:build e2e

package upgrade_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// counter prints 1, 2, 3 and so on, until it is given a last script to run.
const counter = `i=0; until [ -e /tmp/last ]; do i=$((i+1)); echo $i; sleep 0.5; done; . /tmp/last`

const jobTemplate = `job %q {
  type = "batch"
  group "group" {
    restart { attempts = 0 }
    reschedule { attempts = 0 }
    task "task" {
      driver = "paddock"
      identity {
        name     = "paddock"
        aud      = ["paddock"]
        ttl      = "1h"
        file     = true
        filepath = "private/paddock.jwt"
      }
      config {
        image       = %q
        isolation   = %q
        args        = ["sh", "-c", %q]
        credentials = ["api"]
        egress { allow = ["web.test"] }
        verifier { command = "cat answer >$PADDOCK_SCORE" }
        limits {
          disk    = "64MiB"
          output  = "1MiB"
          timeout = "4h"
        }
      }
      resources {
        cpu    = %d
        memory = 384
      }
    }
  }
}`

// A task runs the counter.
type task struct {
	*cluster.Task
	node *node
}

func (n *node) start(t *testing.T, isolation plan.Isolation, mhz int) task {
	t.Helper()
	image := target.Image(t, "curl", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(t, err)
		return testimage.WithPrograms(base, "/usr/bin/curl")
	})
	n.jobs++
	job, err := n.Nomad.Submit(fmt.Sprintf(jobTemplate, fmt.Sprint(isolation, "-", n.jobs), image, isolation, counter, mhz), nil)
	must(t, err)
	placed, err := job.Tasks(t.Context(), 1)
	must(t, err)
	_, err = placed[0].Await(t.Context(), cluster.State.Running)
	must(t, err)
	return task{placed[0], n}
}

// do runs a paddock command on the task.
func (k task) do(t *testing.T, command string, args ...string) target.Result {
	t.Helper()
	return k.node.paddock(t, command, append([]string{k.Job.ID}, args...)...)
}

// sh runs a script as `nomad alloc exec` does, and returns all that it printed.
func (k task) sh(t *testing.T, script string) (string, error) {
	var out strings.Builder
	_, err := k.node.Nomad.Allocations().Exec(t.Context(), k.Alloc, k.Name, false,
		[]string{"sh", "-c", "exec 2>&1; " + script}, strings.NewReader(""), &out, &out, nil, nil)
	return out.String(), err
}

func (k task) wantReply(t *testing.T, script, phrase string) {
	t.Helper()
	reply, err := k.sh(t, script)
	must(t, errors.Join(err, lacking(reply, phrase)))
}

// awaitRecovery waits until the plugin, which may be new, lets commands in.
func (k task) awaitRecovery(t *testing.T) {
	t.Helper()
	eventually(t, func() error {
		reply, err := k.sh(t, "echo here")
		client.RefreshStaleNode(t.Context(), k.node.Nomad.Client, k.Alloc, k.Name, err)
		return errors.Join(err, lacking(reply, "here"))
	})
}

// wantCounting waits for the log to grow, and checks that it has no gap. It must have begun
// so many times.
func (k task) wantCounting(t *testing.T, runs int) {
	t.Helper()
	before, err := k.Output("stdout")
	must(t, err)
	eventually(t, func() error {
		log, err := k.Output("stdout")
		begun, last := 0, 0
		for line := range strings.Lines(log[:strings.LastIndex(log, "\n")+1]) {
			if line == "1\n" {
				begun, last = begun+1, 0
			}
			if last++; line != strconv.Itoa(last)+"\n" {
				t.Fatalf("line %d of run %d is %q", last, begun, line)
			}
		}
		if len(log) <= len(before) || begun != runs {
			return errors.Join(err, fmt.Errorf("the log has %d runs, not %d, and has gone from %d bytes to %d", begun, runs, len(before), len(log)))
		}
		return nil
	})
}

// wantRelease checks what the task's supervisor and gateway are running.
func (k task) wantRelease(t *testing.T, want int64) {
	t.Helper()
	id, found := filepath.Base(k.Records()[0]), 0
	all, err := testbed.Processes()
	must(t, err)
	for _, p := range all {
		if strings.Contains(p.Command, " supervise ") && strings.HasSuffix(p.Command, id) || p.Sandbox == id && p.Command == "paddock-gateway" {
			found++
			if got := k.node.releaseOf(t, p.PID); got != want {
				t.Errorf("%q is of release %d, want %d", p.Command, got, want)
			}
		}
	}
	if found < 2 {
		t.Errorf("found %d processes for the supervisor and the gateway", found)
	}
}

// end has the task run a last script. It checks that the task ran once, was verified and
// left a sealed record, which it returns.
func (k task) end(t *testing.T, script string, outcome record.Outcome, status int) string {
	t.Helper()
	_, _ = k.sh(t, fmt.Sprintf("echo %q >/tmp/next; mv /tmp/next /tmp/last", "echo 42 >answer; "+script)) // the task may end first
	e, err := k.Wait(t.Context())
	must(t, err)
	if _, err := record.Verify(e.Record); err != nil || len(k.Records()) != 1 || e.Restarts != 0 {
		t.Fatalf("the task has %d records (%v), and is %s", len(k.Records()), err, e.State)
	}
	if e.Result.Outcome != outcome || e.Exit().ExitCode != status {
		t.Errorf("the outcome is %s, want %s with status %d; the task is %s", e.Result.Outcome, outcome, status, e.State)
	}
	if v := e.Result.Verifier; v == nil || v.Status != summary.Passed || v.Score == nil || *v.Score != 42 {
		t.Errorf("the verdict is %+v", v)
	}
	return e.Record
}
