//go:build e2e

package oncall_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// The job takes its ID, its image and the rest of its config.
const batchJob = `
job %q {
  type      = "batch"
  namespace = "agents"
  group "g" {
    task "t" {
      driver = "paddock"
      template {
        destination = "src/README"
        data        = "a workspace"
      }
      config {
        image   = %q
        command = "true"
        workspace { local = "src" }
        %s
      }
      resources {
        cpu    = 2000
        memory = 320
      }
    }
  }
}`

func TestThePolicyAndOrdersReachEveryKindOfSandbox(t *testing.T) {
	// It ends with the test, since Nomad's client does not shut down while a set-up runs.
	const stream = "until curl -sfN https://paste.example.com/stream > /dev/null; do sleep 0.2; done; exit 1"
	w := newWorld(t)
	write := func(name, content string) { must(t, os.WriteFile(filepath.Join(w.dir, name), []byte(content), 0o644)) }
	for id, config := range map[string]string{
		"prepared": fmt.Sprintf("setup = [\"sh\", \"-c\", %q]\negress { allow = [%s] }", stream, paste),
		"verified": fmt.Sprintf("verifier {\ncommand = \"sh\"\nargs = [\"-c\", %q]\nallow = [%s]\n}", stream, paste),
	} {
		write("job.hcl", fmt.Sprintf(batchJob, id, curlImage(t), config))
		w.mallory.run("nomad job run -detach job.hcl").Want(0)
	}
	write("tasks.jsonl", fmt.Sprintf(`{"id": "a", "command": ["sh", "-c", %q]}`, stream))
	start := func(args ...string) (interrupt func()) {
		cmd := target.Command(t, append([]string{testbed.Paddock(t)}, args...)...)
		cmd.Dir, cmd.Env, cmd.Stderr = w.dir, append(os.Environ(), w.mallory.environment()...), t.Output()
		must(t, cmd.Start())
		interrupt = sync.OnceFunc(func() {
			must(t, cmd.Process.Signal(os.Interrupt))
			_ = cmd.Wait() // it reports the interrupt
		})
		t.Cleanup(interrupt)
		return interrupt
	}
	placed := []string{"--nomad", "--namespace", "agents", "--cpus", "0.5", "--memory", "320MiB", "--allow", "paste.example.com"}
	start(append([]string{"batch", "--parallel", "1", "--image", curlImage(t), "--tasks", "tasks.jsonl", "--out", "results"}, placed...)...)
	must(t, os.Mkdir(filepath.Join(w.dir, "context"), 0o755))
	write("context/Dockerfile", fmt.Sprintf("FROM %s\nRUN %s\n", curlImage(t), stream))
	stopBuild := start(append([]string{"build", "-t", "app", "context"}, placed...)...)
	w.mallory.run("paddock run --detach --name original --image %s %s -- sh -c %q", curlImage(t), strings.Join(placed, " "), stream).Want(0)
	w.mallory.run("paddock fork --nomad --disk-only --name clone original -- sh -c %q", stream).Want(0)
	w.paste.awaitStreams(t, 6)
	w.alice.run("paddock pause --nomad original").Want(0)

	w.editPolicy(paste+", ", "")
	w.paste.awaitStreams(t, 0)
	w.alice.run("paddock ls --nomad | grep ^original").Want(0, "paused")
	w.editPolicy("", "")
	w.paste.awaitStreams(t, 5)
	stopBuild()
	w.mallory.run("paddock stop --nomad --grace 0s clone && paddock stop --nomad --grace 0s original").Want(0)
	w.paste.awaitStreams(t, 3)

	w.alice.run("paddock revoke --nomad verified --host paste.example.com").Want(0)
	w.paste.awaitStreams(t, 2)
	w.alice.run("paddock release --nomad verified --host paste.example.com").Want(0)
	w.paste.awaitStreams(t, 3)

	w.alice.run("paddock quarantine --nomad verified").Want(0)
	w.paste.awaitStreams(t, 2)
	eventually(t, func() error { // an order that meets its end would fail
		if listed := w.alice.run("paddock ls --nomad").Stdout; strings.Contains(listed, "verified/") {
			return fmt.Errorf("the task has not ended with its verifier:\n%s", listed)
		}
		return nil
	})
	w.alice.run("paddock quarantine --nomad --host paste.example.com").Want(0, "prepared (", "batch-")
	w.paste.awaitStreams(t, 0)
	w.alice.run("paddock release --nomad prepared").Want(0)
	w.paste.awaitStreams(t, 1)
}
