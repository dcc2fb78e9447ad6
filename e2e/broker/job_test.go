//go:build e2e

package broker_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A job is a batch job of one task with a workload identity. Every field has a default.
type job struct {
	id, namespace string
	credentials   string // separated by spaces
	script        string // without one, the task waits to be stopped
	isolation     plan.Isolation
	image         string
	mhz, mib      int

	retries int // of each kind: restarts, and then reschedules

	// More HCL for these blocks.
	job, identity, task, config string
}

var jobCount int

func anyIsolation(t *testing.T) plan.Isolation {
	t.Helper()
	return testbed.AnyIsolation(t, testbed.DefaultProbe)
}

func (j job) submit(t *testing.T) *cluster.Job {
	t.Helper()
	jobCount++
	if j.image == "" {
		j.image = curlImage(t)
	}
	if j.isolation == "" {
		j.isolation = anyIsolation(t)
	}
	retries := "restart { attempts = 0 }\nreschedule { attempts = 0 }"
	if j.retries > 0 {
		retries = fmt.Sprintf("restart {\nattempts = %[1]d\ndelay = \"1s\"\n}\nreschedule {\nattempts = %[1]d\ndelay = \"5s\"\n}", j.retries)
	}
	submitted, err := shared.Nomad.Submit(fmt.Sprintf(`
		job %q {
		  type      = "batch"
		  namespace = %q
		  %s
		  group "group" {
		    %s
		    task "task" {
		      driver = "paddock"
		      identity {
		        name     = "paddock"
		        aud      = ["paddock"]
		        ttl      = "15m"
		        file     = true
		        filepath = "private/paddock.jwt"
		        %s
		      }
		      config {
		        image       = %q
		        isolation   = %q
		        credentials = compact(split(" ", %q))
		        command     = "sh"
		        args        = ["-c", %q]
		        %s
		      }
		      resources {
		        cpu    = %d
		        memory = %d
		      }
		      %s
		    }
		  }
		}`, cmp.Or(j.id, fmt.Sprint("test-", jobCount)), cmp.Or(j.namespace, "default"), j.job, retries, j.identity,
		j.image, j.isolation, j.credentials,
		cmp.Or(j.script, "trap exit TERM; sleep 86400 & wait"), j.config, cmp.Or(j.mhz, cluster.CoreMHz/3), cmp.Or(j.mib, 384), j.task), nil)
	must(t, err)
	return submitted
}

// place returns the job's task, which may yet be refused.
func (j job) place(t *testing.T) task {
	t.Helper()
	return taskOf(t, j.submit(t))
}

// start returns the job's task once it runs.
func (j job) start(t *testing.T) task {
	t.Helper()
	k := j.place(t)
	_, err := k.Await(t.Context(), cluster.State.Running)
	must(t, err)
	return k
}

// A task fails its test instead of returning errors, and is stopped at its end.
type task struct {
	*cluster.Task
	t *testing.T
}

func taskOf(t *testing.T, job *cluster.Job) task {
	t.Helper()
	placed, err := job.Tasks(t.Context(), 1)
	must(t, err)
	t.Cleanup(func() {
		must(t, job.Stop())
		e, err := placed[0].Wait(context.Background())
		must(t, err)
		if t.Failed() {
			t.Logf("job %s is %s\n%s%s", job.ID, e.State, e.Stdout, e.Stderr)
		}
	})
	return task{placed[0], t}
}

func (k task) wait() cluster.Ending {
	k.t.Helper()
	ending, err := k.Wait(k.t.Context())
	must(k.t, err)
	return ending
}

// output waits for the task to succeed, and returns what it printed.
func (k task) output() string {
	k.t.Helper()
	e := k.wait()
	if e.Failed || e.Result.Outcome != record.Exited {
		k.t.Fatalf("the task is %s\n%s%s", e.State, e.Stdout, e.Stderr)
	}
	return e.Stdout
}

// wantRefusal checks that the task's command never ran, and that its events say why.
func (k task) wantRefusal(phrases ...string) {
	k.t.Helper()
	e := k.wait()
	if !e.Failed || !e.Result.StartedAt.IsZero() {
		k.t.Errorf("the task is %s", e.State)
	}
	wantText(k.t, e.String(), phrases...)
}

func (k task) sandbox() *sandbox.Sandbox {
	k.t.Helper()
	all, err := sandbox.Host{StateDir: shared.Nomad.StateDir}.List()
	i := slices.IndexFunc(all, func(s *sandbox.Sandbox) bool { return slices.Contains(k.Records(), s.RecordDir()) })
	if i < 0 {
		k.t.Fatalf("the task has no sandbox (%v)", err)
	}
	return all[i]
}

// sh runs a script beside the task's command, and returns all that it printed.
func (k task) sh(script string) string {
	k.t.Helper()
	ctx, cancel := context.WithTimeout(k.t.Context(), testbed.Scale(2*time.Minute))
	defer cancel()
	var out local.Buffer
	_, err := k.sandbox().Exec(ctx, []string{"sh", "-c", script}, false, process.IO{Stdout: &out, Stderr: &out})
	must(k.t, err)
	return out.String()
}

// awaitReply requests a URL until the reply has the phrases.
func (k task) awaitReply(url string, phrases ...string) {
	k.t.Helper()
	eventually(k.t, func() error { return lacking(k.sh("sleep 0.2; curl -sS "+url), phrases...) })
}

func (k task) events(kind record.Type) []record.Event { return eventsIn(k.t, k.Records()[0], kind) }

func eventsIn(t *testing.T, dir string, kind record.Type) (events []record.Event) {
	t.Helper()
	_, err := record.Read(dir, func(e record.Event) {
		if e.Type == kind {
			events = append(events, e)
		}
	})
	must(t, err)
	return events
}

func summaries(events []record.Event) string {
	var lines strings.Builder
	for _, e := range events {
		fmt.Fprintln(&lines, e.Summary())
	}
	return lines.String()
}

// accessors lists the task's Vault tokens, oldest first.
func (k task) accessors() (accessors []string) {
	for _, e := range k.events(record.TypeCredential) {
		if strings.HasPrefix(e.Reason, "logged in") {
			accessors = append(accessors, e.Accessor)
		}
	}
	return accessors
}

// pid finds the task's "supervisor", "gateway" or "machine".
func (k task) pid(part string) int {
	k.t.Helper()
	pid, err := testbed.FindPart(shared.Nomad.StateDir, k.sandbox().ID(), part)
	must(k.t, err)
	return pid
}
