//go:build e2e

package policy_test

import (
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

func TestProcessesFilesAndPortsNeedExec(t *testing.T) {
	begin(t)
	setPolicy(t, profile(""))
	task := tasksOf(t, job{id: "worked-in", script: idle}.submit(t), 1)[0]
	await(t, task, cluster.State.Running)

	ctx, file := t.Context(), interact.Path{Path: "/tmp/note"}
	conn, err := client.DialTask(ctx, nomad.Client, task.Alloc, task.Name)
	must(t, err)
	defer conn.Close()
	c := interact.NewClient(conn)
	_, err = c.Write(ctx, file, strings.NewReader("from outside"))
	must(t, err)
	var out strings.Builder
	_, err = c.Run(ctx, interact.Command{Argv: []string{"cat", file.Path}}, process.IO{Stdout: &out})
	must(t, err)
	wantText(t, out.String(), "from outside")
	_, err = c.Dial(ctx, 1)
	wantText(t, err, "nothing in the sandbox listens")

	setPolicy(t, profile("exec = false"))
	operations := wire.Mux{}
	interact.Forward(operations, nil, nil)
	for name := range operations {
		_, err := wire.Op[wire.None, wire.None](name).Call(ctx, conn, wire.None{})
		wantText(t, err, "exec is not permitted")
	}
}
