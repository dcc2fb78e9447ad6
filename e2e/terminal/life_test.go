//go:build e2e

package terminal_test

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func (b box) testList(t *testing.T) {
	rows := list(t, b.Target)
	if len(rows) != 1 || time.Until(rows[0].ExpiresAt) < time.Minute {
		t.Fatalf("got %+v, want one sandbox with time left", rows)
	}
	id := rows[0].ID
	equal(t, rows[0], row{id, b.name, "default", busybox(t), "running", string(b.Isolation), rows[0].ExpiresAt})
	b.Do(t, "ls").Want(0, "NAME ", b.name+" ", id[:8], "running")
	equal(t, b.Do(t, "ls", "-q").Stdout, b.name+"\n")
	equal(t, b.Do(t, "ls", "--json", "--namespace", "other").Stdout, "[]\n")

	b.Do(t, "exec", id[:8], "true").Want(0)
	b.Do(t, "run -d --name "+b.name, b.Sandbox(busybox(t))...).Want(125, "that name is taken")
}

// testCompletion has bash run the script that a user would install.
func (b box) testCompletion(t *testing.T) {
	const script = `
		paddock() { "$PADDOCK" "$@"; }
		_get_comp_words_by_ref() { words=("${COMP_WORDS[@]}") cword=$COMP_CWORD cur=${COMP_WORDS[-1]} prev=${COMP_WORDS[-2]}; }
		compopt() { :; }
		source <(paddock completion bash)
		COMP_WORDS=(paddock "$@") COMP_CWORD=$#
		__start_paddock
		echo "${COMPREPLY[*]}"`
	complete := func(command string, args ...string) string {
		argv := b.Argv(command, args...)
		cmd := target.Command(t, append([]string{"bash", "-c", script, "bash"}, argv[1:]...)...)
		cmd.Env = append(cmd.Environ(), "PADDOCK="+argv[0])
		return strings.TrimSpace(target.Run(t, cmd).Want(0).Stdout)
	}
	for _, command := range []string{"exec", "forward", "stop"} {
		equal(t, complete(command, "d"), b.name)
	}
	equal(t, complete("exec", "x"), "")
	equal(t, complete("stop", b.name, ""), "")
	equal(t, complete("cp", "d"), b.name+":")
	equal(t, complete("run", "--isolation", "q"), "qemu")
}

func (b box) testStop(t *testing.T) {
	var forwarded, executed local.Buffer
	forward := target.Command(t, b.Argv("forward", b.name, "0:80")...)
	exec := target.Command(t, b.Argv("exec", b.name, "sh", "-c", "echo ready; sleep 1000")...)
	forward.Stdout, exec.Stdout, exec.Stderr = &forwarded, &executed, &executed
	must(t, forward.Start())
	must(t, exec.Start())
	awaitText(t, &forwarded, "->")
	awaitText(t, &executed, "ready")

	said := b.Do(t, "stop", "absent", b.name).Want(2, "absent", b.name+" has ended; its record is").Stderr
	must(t, forward.Wait())
	if exec.Wait() == nil {
		t.Error("a command that was cut off succeeded")
	}
	awaitText(t, &executed, "has ended")
	equal(t, len(list(t, b.Target)), 0)
	b.Do(t, "exec", b.name, "true").Want(125, "no s")

	line, _, _ := strings.Cut(said, "\n")
	record := line[strings.LastIndexByte(line, ' ')+1:]
	target.Run(t, target.Command(t, testbed.Paddock(t), "audit", "show", "--type", "session", record)).Want(0, "echo ready")
}

func TestStopGivesGrace(t *testing.T) {
	v := target.Local(t)
	for script, outcome := range map[string]string{"exit 7": "exited, status 7", "": "killed"} {
		b := detach(t, v, "graceful", "--", "sh", "-c", "trap '"+script+"' TERM; touch /ready; while :; do sleep 0.1; done")
		b.awaitShell(t, "test -e /ready")
		grace := testbed.Scale(time.Minute)
		if script == "" {
			grace = 100 * time.Millisecond
		}
		_, record, _ := strings.Cut(b.Do(t, "stop", "--grace", grace.String(), b.name).Want(0).Stderr, "record is ")
		target.Run(t, target.Command(t, testbed.Paddock(t), "audit", "show", "--type", "end", strings.TrimSpace(record))).Want(0, outcome)
	}
}

func TestAttachedRunIsReachedByID(t *testing.T) {
	v := target.Local(t)
	var output local.Buffer
	run := target.Command(t, v.Argv("run", v.Sandbox(busybox(t), "--", "sh", "-c", "echo here >/mark; echo ready; exec sleep 1000")...)...)
	run.Stdout = &output
	must(t, run.Start())
	awaitText(t, &output, "ready")

	b := box{v, list(t, v)[0].ID}
	equal(t, b.sh(t, "cat /mark"), "here\n")
	b.Do(t, "stop", b.name).Want(0)
	_ = run.Wait()
	equal(t, run.ProcessState.ExitCode(), 143)
}

func TestJobsAreReachedAsThePolicyPermits(t *testing.T) {
	v, isolation := target.Nomad(t), testbed.AnyIsolation(t, local.Probe)
	for _, namespace := range []string{"default", "sealed"} {
		job, err := v.Nomad.Submit(`job "web" {
		  namespace = "`+namespace+`"
		  type      = "batch"
		  group "web" {
		    task "server" {
		      driver = "paddock"
		      config {
		        image     = "`+busybox(t)+`"
		        isolation = "`+string(isolation)+`"
		        command   = "sleep"
		        args      = ["1000"]
		        limits {
		          disk = "64MiB"
		        }
		      }
		    }
		  }
		}`, nil)
		must(t, err)
		t.Cleanup(func() { must(t, job.Stop()) })
		tasks, err := job.Tasks(t.Context(), 1)
		must(t, err)
		_, err = tasks[0].Await(t.Context(), cluster.State.Running)
		must(t, err)
	}
	v.Do(t, "ls").Want(0, "web/server", "sealed")
	v.Do(t, "exec", "web", "true").Want(125, "could be any of 2")
	v.Do(t, "exec --namespace default", "web/server", "echo", "in").Want(0, "in\n")

	v.Do(t, "exec --namespace sealed", "web", "true").Want(125, "not permitted")
	v.Do(t, "cp --namespace sealed", "web:/etc/passwd", filepath.Join(t.TempDir(), "passwd")).Want(2, "not permitted")
}

// Nomad has the task for running before this failure can be known.
func TestDetachReportsAMissingInterpreter(t *testing.T) {
	image := target.Image(t, "no-interpreter", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		if err != nil {
			return nil, err
		}
		layer, err := testimage.Layer(testimage.File{Name: "script", Body: "#!/bin/absent\n", Mode: 0o755})
		if err != nil {
			return nil, err
		}
		return mutate.AppendLayers(base, layer)
	})
	target.Each(t, func(t *testing.T, v target.Target) {
		v.Do(t, "run --detach", v.Sandbox(image, "--", "/script")...).Want(125, "/script", "interpreter")
	})
}

func TestMistakesAreExplained(t *testing.T) {
	v := target.Local(t)
	b := detach(t, v, "dev")
	v.Do(t, "run", v.Sandbox(busybox(t), "--name", "x")...).Want(125, "need --detach")
	v.Do(t, "run -d", v.Sandbox(busybox(t), "--name", "a b")...).Want(125, "cannot name a sandbox")
	v.Do(t, "run -d", v.Sandbox(busybox(t), "--publish", "8080:80")...).Want(125, "paddock forward")
	v.Do(t, "run -d", v.Sandbox(busybox(t), "--", "absent")...).Want(125, "absent")
	v.Do(t, "exec").Want(125, "name a sandbox")
	v.Do(t, "exec", "nobody", "true").Want(125, "no sandbox nobody", "--nomad")
	v.Do(t, "exec", b.name, "-it", "sh").Want(125, "go before")
	v.Do(t, "cp", "a", "b").Want(2, "SANDBOX:PATH")
	v.Do(t, "cp", "dev:a", "dev:b").Want(2, "exactly one")
	v.Do(t, "forward", b.name, "http").Want(2, "such as 8080:80")
	v.Do(t, "forward", b.name, "8080:0").Want(2, "such as 8080:80")
	v.Do(t, "forward", b.name, "8080:80", "8080:81").Want(2, "in use", "0:81")
}

func TestOtherListingsAsJSON(t *testing.T) {
	v := target.Local(t)
	equal(t, v.Do(t, "approve --json", detach(t, v, "dev").name).Want(0).Stdout, "[]\n")
	// Only namespace isolation works without a kernel, whichever is under test.
	v.Do(t, "doctor --json --kernel /absent").Want(0, `[{"status":`, `{"status":"ok","subject":"namespace",`, `{"status":"FAIL","subject":"qemu",`)
}
