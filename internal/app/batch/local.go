package batch

import (
	"context"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/node/worker"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Local runs trials on this machine. It serves as any number of workers.
type Local struct {
	Host  sandbox.Host
	Rules *policy.Policy
	// Request is the batch's, which each task amends.
	Request policy.Request
}

func (l Local) node() node.Node {
	return node.Node{Host: l.Host, Policy: func() (*policy.Policy, error) { return l.Rules, nil }}
}

// Decide returns the plan of a task's trials.
func (l Local) Decide(ctx context.Context, task trial.Task) (plan.Plan, error) {
	request, err := task.Apply(l.Request)
	if err != nil {
		return plan.Plan{}, err
	}
	return l.node().Decide(ctx, request)
}

// NewWorker is for [Batch.NewWorker].
func (l Local) NewWorker(context.Context) (Worker, error) { return l, nil }

// Node implements [Worker].
func (Local) Node() string { return "localhost" }

// Close implements [Worker].
func (Local) Close() {}

// Run implements [Worker].
func (l Local) Run(ctx context.Context, t trial.Trial, dir string) error {
	p, err := l.Decide(ctx, t.Task)
	if err != nil {
		return trial.Because(trial.Refused, err)
	}
	t.Env = l.Request.Env
	if failure := worker.RunTrial(ctx, l.node(), t, sandbox.Config{ID: sandbox.NewID("trial"), Plan: p, RecordDir: dir}, dir); failure != nil {
		return failure
	}
	return nil
}
