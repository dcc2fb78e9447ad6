//go:build e2e

package nomad_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// idle ends a script that says when it is ready, and then runs its traps promptly.
const idle = "echo ready; while :; do sleep 0.2; done"

// A job is a batch job of one task. Every field has a default.
type job struct {
	script    string // for sh; without one, config names the command
	isolation plan.Isolation
	image     string
	name      string // of the task
	count     int
	restarts  int
	mhz       int
	cores     int // in place of mhz
	memory    int // MiB

	// More HCL for these blocks.
	job, group, task, config string
}

var jobCount int

func (j job) hcl() string {
	isolation, mhz, memory := cmp.Or(j.isolation, plan.Namespace), cluster.CoreMHz/25, 96
	if isolation != plan.Namespace {
		mhz, memory = cluster.CoreMHz, 384
	}
	if j.script != "" {
		j.config += fmt.Sprintf("\ncommand = \"sh\"\nargs = [\"-c\", %q]", j.script)
	}
	if j.count <= 1 {
		mhz = max(mhz, cluster.CoreMHz/2)
	}
	cpu := fmt.Sprint("cpu = ", cmp.Or(j.mhz, mhz))
	if j.cores > 0 {
		cpu = fmt.Sprint("cores = ", j.cores)
	}
	jobCount++
	return fmt.Sprintf(`
		job "test-%d" {
		  type = "batch"
		  %s
		  group "group" {
		    count = %d
		    restart {
		      attempts = %d
		      delay    = "1s"
		    }
		    reschedule { attempts = 0 }
		    %s
		    task %q {
		      driver = "paddock"
		      config {
		        image     = %q
		        isolation = %q
		        %s
		      }
		      resources {
		        %s
		        memory = %d
		      }
		      logs { max_files = 2 }
		      %s
		    }
		  }
		}`, jobCount, j.job, max(j.count, 1), j.restarts, j.group, cmp.Or(j.name, "task"),
		cmp.Or(j.image, "oci:/run/images/busybox"), isolation, j.config, cpu, cmp.Or(j.memory, memory), j.task)
}

// submit hands the job to Nomad, which places it when the node has room.
func (j job) submit(t *testing.T) *cluster.Job {
	t.Helper()
	submitted, err := shared.Nomad.Submit(j.hcl(), nil)
	must(t, err)
	return submitted
}

// start returns the job's first task once it is placed.
func (j job) start(t *testing.T) task {
	t.Helper()
	return tasksOf(t, j.submit(t), 1)[0]
}

// run returns how the job ends.
func (j job) run(t *testing.T) cluster.Ending {
	t.Helper()
	return j.start(t).wait()
}

// A task fails its test instead of returning errors, and is stopped at its end.
type task struct {
	*cluster.Task
	t *testing.T
}

func tasksOf(t *testing.T, job *cluster.Job, count int) (tasks []task) {
	t.Helper()
	placed, err := job.Tasks(t.Context(), count)
	t.Cleanup(func() {
		must(t, job.Stop())
		for _, p := range placed {
			if _, err := os.Stat(filepath.Join(shared.Nomad.DataDir, "alloc", p.Alloc.ID)); err == nil { // not yet collected
				_, err := p.Await(context.Background(), cluster.State.Dead)
				must(t, err)
			}
		}
	})
	must(t, err)
	for _, p := range placed {
		tasks = append(tasks, task{p, t})
	}
	return tasks
}

func (k task) await(done func(cluster.State) bool) cluster.State {
	k.t.Helper()
	state, err := k.Await(k.t.Context(), done)
	must(k.t, err)
	return state
}

// awaitEvent waits until `nomad alloc status` shows a phrase.
func (k task) awaitEvent(phrase string) {
	k.t.Helper()
	k.await(func(s cluster.State) bool { return strings.Contains(s.String(), phrase) })
}

// awaitOutput waits until the task runs and has printed a phrase, and returns its output.
func (k task) awaitOutput(phrase string) (stdout string) {
	k.t.Helper()
	var readErr error
	_, err := k.Await(k.t.Context(), func(s cluster.State) bool {
		if !s.Running() {
			return false
		}
		stdout, readErr = k.Output("stdout")
		return strings.Contains(stdout, phrase)
	})
	if err != nil {
		k.t.Fatalf("want %q in the output, which is %q: %v", phrase, stdout, errors.Join(readErr, err))
	}
	return stdout
}

func (k task) wait() cluster.Ending {
	k.t.Helper()
	ending, err := k.Wait(k.t.Context())
	must(k.t, err)
	return ending
}

// exec runs a script as `nomad alloc exec` would without a terminal.
func (k task) exec(script, stdin string) (stdout, stderr string, code int) {
	k.t.Helper()
	var out, errs bytes.Buffer
	code, err := shared.Nomad.Allocations().Exec(k.t.Context(), k.Alloc, k.Name, false,
		[]string{"sh", "-c", script}, strings.NewReader(stdin), &out, &errs, nil, nil)
	must(k.t, err)
	return out.String(), errs.String(), code
}

// sandboxID returns the ID of the task's only sandbox, once it has one.
func (k task) sandboxID() (id string) {
	k.t.Helper()
	eventually(k.t, func() error {
		records := k.Records()
		if len(records) != 1 {
			return fmt.Errorf("the task has %d records", len(records))
		}
		id = filepath.Base(records[0])
		return nil
	})
	return id
}

// vmm returns the process ID of the task's VMM, once it has one.
func (k task) vmm() int {
	k.t.Helper()
	id := k.sandboxID()
	return findProcess(k.t, func(p testbed.Process) bool {
		program, _, _ := strings.Cut(p.Command, " ")
		return p.Sandbox == id && (strings.Contains(program, "qemu") || strings.Contains(program, "cloud-hypervisor"))
	})
}

func (k task) supervisor() int {
	k.t.Helper()
	command := "supervise " + filepath.Join(shared.Nomad.StateDir, "sandboxes", k.sandboxID())
	return findProcess(k.t, func(p testbed.Process) bool { return strings.HasSuffix(p.Command, command) })
}

func findProcess(t *testing.T, match func(testbed.Process) bool) (pid int) {
	t.Helper()
	eventually(t, func() error {
		all, err := testbed.Processes()
		for _, p := range all {
			if match(p) {
				pid = p.PID
				return nil
			}
		}
		return cmp.Or(err, errors.New("no such process"))
	})
	return pid
}

// killPlugin returns once Nomad has started another.
func killPlugin(t *testing.T) {
	t.Helper()
	must(t, shared.Nomad.KillPlugin(t.Context()))
}

// whileNomadIsDown ends the client with a signal, calls f, and starts it again.
func whileNomadIsDown(t *testing.T, sig syscall.Signal, f func()) {
	t.Helper()
	shared.Nomad.StopClient(sig)
	defer func() { must(t, shared.Nomad.StartClient(context.Background())) }()
	f()
}

func wantSuccess(t *testing.T, e cluster.Ending) {
	t.Helper()
	if e.Failed || e.Result.Outcome != record.Exited || e.Exit().ExitCode != 0 {
		t.Fatalf("the task did not succeed; it is %s\nstdout: %s\nstderr: %s", e.State, e.Stdout, e.Stderr)
	}
}

// wantFailure checks that Nomad shows an outcome as a failure, with the record's reason.
func wantFailure(t *testing.T, e cluster.Ending, outcome record.Outcome) {
	t.Helper()
	exit := e.Exit()
	if !e.Failed || e.Result.Outcome != outcome || exit.ExitCode == 0 || e.Result.Message == "" {
		t.Fatalf("the outcome is %q, want a failure by %q; the task is %s\nstderr: %s", e.Result.Outcome, outcome, e.State, e.Stderr)
	}
	wantText(t, exit.Message, e.Result.Message)
	if oom := exit.Details["oom_killed"] == "true"; oom != (outcome == record.OOM) {
		t.Errorf("oom_killed is %t for the outcome %s", oom, outcome)
	}
}
