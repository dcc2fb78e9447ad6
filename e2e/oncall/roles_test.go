//go:build e2e

package oncall_test

import (
	"fmt"
	"os"
	"path/filepath"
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

func TestThePolicyAndOrdersReachSetupsVerifiersAndTrials(t *testing.T) {
	const stream = "while :; do curl -sN https://paste.example.com/stream > /dev/null; sleep 0.2; done"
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
	batch := target.Command(t, testbed.Paddock(t), "batch", "--nomad", "--namespace", "agents", "--parallel", "1", "--cpus", "0.2", "--memory", "320MiB",
		"--image", curlImage(t), "--allow", "paste.example.com", "--tasks", "tasks.jsonl", "--out", "results")
	batch.Dir, batch.Env, batch.Stderr = w.dir, append(os.Environ(), w.mallory.environment()...), t.Output()
	must(t, batch.Start())
	defer func() {
		must(t, batch.Process.Signal(os.Interrupt))
		_ = batch.Wait() // it reports the interrupt
	}()
	w.paste.awaitStreams(t, 3)

	w.editPolicy(paste+", ", "")
	w.paste.awaitStreams(t, 0)
	w.editPolicy("", "")
	w.paste.awaitStreams(t, 3)

	w.alice.run("paddock revoke --nomad verified --host paste.example.com").Want(0)
	w.paste.awaitStreams(t, 2)
	w.alice.run("paddock release --nomad verified --host paste.example.com").Want(0)
	w.paste.awaitStreams(t, 3)

	w.alice.run("paddock quarantine --nomad verified").Want(0)
	w.paste.awaitStreams(t, 2)
	w.alice.run("paddock quarantine --nomad --host paste.example.com").Want(0, "prepared (", "batch-")
	w.paste.awaitStreams(t, 0)
	w.alice.run("paddock release --nomad prepared").Want(0)
	w.paste.awaitStreams(t, 1)
}
