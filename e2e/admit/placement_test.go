//go:build e2e

package admit_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/client"
)

func TestCommandsPlaceTheirJobsThroughTheProxy(t *testing.T) {
	n := begin(t)
	p := startProxy(t)
	_, err := n.NodePools().Register(&nomad.NodePool{Name: "empty"}, nil)
	must(t, err)
	command := func(words string, more ...string) *exec.Cmd {
		cmd := target.Command(t, slices.Concat([]string{testbed.Paddock(t)}, strings.Fields(words), more)...)
		cmd.Env = []string{"NOMAD_ADDR=" + p.address, "NOMAD_CACERT=" + authority, "NOMAD_TOKEN=" + tokens["batch"], "NOMAD_NAMESPACE=agents"}
		return cmd
	}
	paddock := func(words string, more ...string) target.Result { return target.Run(t, command(words, more...)) }
	wantJob := func(id, pool, attribute string) {
		t.Helper()
		job, _, err := n.Jobs().Info(id, &nomad.QueryOptions{Namespace: "agents"})
		must(t, err)
		if *job.NodePool != pool || !slices.ContainsFunc(job.Constraints, func(c *nomad.Constraint) bool { return c.LTarget == attribute }) {
			t.Errorf("job %s is in the pool %s, and may lack a constraint on %s", id, *job.NodePool, attribute)
		}
	}
	const (
		sandbox = " --nomad --isolation namespace --cpus 0.5 --memory 96MiB --image " + image
		met     = "${attr.driver.paddock.isolations} set_contains namespace"
	)

	paddock("run --detach --name one --node-pool all"+sandbox, "--constraint", met).Want(0)
	wantJob("one", "all", "${attr.driver.paddock.isolations}")
	paddock("fork --nomad --name two --constraint attr.kernel.name=linux one").Want(0)
	wantJob("two", "all", "${attr.kernel.name}")
	paddock("fork --nomad --node-pool empty one").Want(2, `node pool "empty"`)
	paddock("stop --nomad --grace 0s one two").Want(0)

	paddock("run --detach --node-pool empty"+sandbox).Want(125, `node pool "empty"`)
	paddock("run --detach --node-pool absent"+sandbox).Want(125, "nonexistent node pool")
	paddock("run --detach --constraint meta.rack=r1"+sandbox).Want(125, "${meta.rack} = r1", "ruled out 1")
	paddock("run --detach --constraint rack"+sandbox).Want(125, "ATTRIBUTE OPERATOR VALUE")
	paddock("run --node-pool all --image "+image).Want(125, "need --nomad")

	keys := filepath.Join(t.TempDir(), "keys")
	must(t, os.WriteFile(keys, []byte("e2b_"+strings.Repeat("0123456789", 4)+" name=alice"), 0o600))
	serve := command("serve --listen 127.0.0.1:0 --warm 1 --node-pool all --constraint attr.cpu.numcores>=1 --api-key-file " + keys + sandbox)
	serve.Stderr = t.Output()
	must(t, serve.Start())
	eventually(t, func() error {
		for _, job := range storedJobs(t) {
			if len(job.ID) == client.NameLength && job.Status == "running" {
				wantJob(job.ID, "all", "${attr.cpu.numcores}")
				return nil
			}
		}
		return errors.New("the server has no warm sandbox")
	})
	must(t, errors.Join(serve.Process.Signal(os.Interrupt), serve.Wait()))

	tasks := filepath.Join(t.TempDir(), "tasks.jsonl")
	must(t, os.WriteFile(tasks, []byte(`{"id": "a", "command": ["true"]}`), 0o600))
	batch := "batch --parallel 1 --tasks " + tasks + sandbox
	paddock(batch, "--out", t.TempDir(), "--node-pool", "all", "--constraint", met).Want(0)
	paddock(batch, "--out", t.TempDir(), "--patience", "3s", "--constraint", "meta.rack=r1").Want(1, "${meta.rack} = r1")
}
