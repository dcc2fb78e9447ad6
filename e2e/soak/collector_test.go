//go:build e2e && slow

package soak_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
)

// hasCollector reports whether a process has a log open. An agent that is killed before it has
// noted a task's logmon starts another, and stops only that. So a dead task's log is still open
// if it had two, which shared its output between them and wrote it in either order.
func hasCollector(log string) bool {
	fds, _ := filepath.Glob("/proc/[0-9]*/fd/*")
	return slices.ContainsFunc(fds, func(fd string) bool {
		target, _ := os.Readlink(fd)
		return target == log
	})
}

func sorted(text string) string { return string(slices.Sorted(slices.Values([]byte(text)))) }

// numbers returns what seq prints.
func numbers(last int) string {
	var lines strings.Builder
	for i := range last {
		fmt.Fprintln(&lines, i+1)
	}
	return lines.String()
}

const countingJob = `job "count-%d" {
  type = "batch"
  group "task" {
    task "task" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "for i in $(seq 100); do echo $i; sleep 0.005; done"]
      }
    }
  }
}`

// This is the one case in which the soak accepts a log in another order. No part of Paddock
// touches the output here. Once Nomad no longer does this, the soak can drop the exception.
func TestNomadReordersALogWithTwoCollectors(t *testing.T) {
	c, err := cluster.Options{RawExec: true}.Start(t.Context(), map[string]string{"soak.hcl": policySource})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	pipes := filepath.Join(c.Nomad.DataDir, "alloc", "*", "alloc", "logs", ".task.stdout.fifo")
	want := numbers(100)

	// run kills the agent, if it is to, as soon as the first collector has made its pipe.
	run := func(attempt int, kill bool) (log string, twoCollectors bool) {
		before, _ := filepath.Glob(pipes)
		job, err := c.Nomad.Submit(fmt.Sprintf(countingJob, attempt), nil)
		must(t, err)
		for now, end := before, time.Now().Add(testbed.Scale(time.Minute)); kill && len(now) == len(before) && time.Now().Before(end); {
			now, _ = filepath.Glob(pipes)
		}
		if kill {
			c.Nomad.StopClient(syscall.SIGKILL)
			must(t, c.Nomad.StartClient(t.Context()))
		}
		tasks, err := job.Tasks(t.Context(), 1)
		must(t, err)
		_, err = tasks[0].Wait(t.Context())
		must(t, err)
		path := filepath.Join(c.Nomad.DataDir, "alloc", tasks[0].Alloc.ID, "alloc", "logs", "task.stdout.0")
		must(t, testbed.Await(t.Context(), 10*time.Second, func() error {
			out, err := os.ReadFile(path)
			if log = string(out); err == nil && sorted(log) != sorted(want) {
				return fmt.Errorf("the log has other bytes than were printed: %q", log)
			}
			return err
		}))
		return log, hasCollector(path)
	}

	if log, _ := run(0, false); log != want {
		t.Fatalf("undisturbed, the log is %q", log)
	}
	for attempt := 1; attempt <= 10; attempt++ {
		if log, twoCollectors := run(attempt, true); log != want {
			t.Logf("attempt %d gave a log of the right length in another order: %.60q", attempt, log)
			if !twoCollectors {
				t.Error("it had only one collector")
			}
			return
		}
	}
	t.Error("no log was reordered")
}
