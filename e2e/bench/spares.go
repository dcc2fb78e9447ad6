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
const refillTime = 400 * time.Millisecond

// spares has this process be the node, as the plugin is for a worker. The next spare is
// made between turns.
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
	until := func(name string, await func(context.Context, *sandbox.Sandbox) error) contender {
		return contender{name, func(ctx context.Context) (float64, error) {
			defer time.Sleep(refillTime)
			return b.timeTrue(ctx, n, await)
		}}
	}
	sealed := until("a node with spares, to the sealed result", func(ctx context.Context, box *sandbox.Sandbox) error {
		_, err := box.Wait(ctx)
		return err
	})
	exited := until("the same, to the command's exit", func(ctx context.Context, box *sandbox.Sandbox) error {
		_ = box.AwaitOutcome(ctx) // it fails if the sandbox has ended already
		return nil
	})
	if _, err := sealed.try(ctx); err != nil { // an image has to come twice
		return err
	}
	return b.run(ctx, race{"true in a namespace sandbox, from the request", "ms", 30, target{most: 1}}, sealed, runc, exited)
}

func (b *bench) timeTrue(ctx context.Context, n node.Node, await func(context.Context, *sandbox.Sandbox) error) (milliseconds float64, err error) {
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
	if err := await(ctx, box); err != nil {
		return 0, err
	}
	took := millisecondsSince(start)
	result, err := box.WaitAndDestroy(ctx)
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("true ended with status %d: %s", result.ExitCode, result.Message)
	}
	return took, err
}
