package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/sys/embedded"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// refillTime is long enough, on an idle machine, for the last sandbox to go and the next to be prepared.
const refillTime = 300 * time.Millisecond

// spares has this process be the node, as the plugin is for a worker. A turn is timed from the
// request until the sealed result has been read. The next spare is made between turns.
func (b *bench) spares(ctx context.Context) (err error) {
	runc, err := b.runc(ctx)
	if err != nil {
		return err
	}
	embedded.Provide(os.DirFS(filepath.Join(filepath.Dir(b.paddock), "..", "cmd", "paddock")))
	n := node.Local(b.host, "")
	n.Spares, err = sandbox.NewSpares(sandbox.DefaultSpares)
	if err != nil {
		return err
	}
	defer n.Spares.Close()
	ours := contender{"a node with spares", func(ctx context.Context) (float64, error) {
		defer time.Sleep(refillTime)
		return b.startToExit(ctx, n)
	}}
	if _, err := ours.try(ctx); err != nil { // an image has to come twice
		return err
	}
	return b.run(ctx, race{"true in a namespace sandbox, from the request to its sealed result", "ms", 30, target{most: 1}}, ours, runc)
}

func (b *bench) startToExit(ctx context.Context, n node.Node) (milliseconds float64, err error) {
	start := time.Now()
	p, err := n.Decide(ctx, policy.Request{Operator: true, Namespace: "default", Spec: policy.Spec{
		Image: b.image, Isolation: string(plan.Namespace), Command: "true", Egress: &policy.EgressSpec{Allow: []string{originName}},
	}})
	if err != nil {
		return 0, err
	}
	box, err := n.Start(ctx, sandbox.Config{ID: sandbox.NewID("bench"), Role: sandbox.Task, Lifetime: sandbox.Attached, Plan: p}, node.Options{})
	if err != nil {
		return 0, err
	}
	result, err := box.Wait(ctx)
	took := millisecondsSince(start)
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("true ended with status %d: %s", result.ExitCode, result.Message)
	}
	if err != nil {
		return 0, err
	}
	return took, box.Destroy(ctx)
}
