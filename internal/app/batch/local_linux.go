package batch

import (
	"context"
	"fmt"
	"io"
	"slices"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/node/worker"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Local is the [Backend] that runs trials on this machine.
type Local struct {
	Node node.Node
	// Request is the batch's, which each task amends.
	Request policy.Request
	// Warn is told if abandoned sandboxes cannot be removed.
	Warn func(error)
}

func (l Local) decide(ctx context.Context, task trial.Task) (plan.Plan, error) {
	request, err := task.Apply(l.Request)
	if err != nil {
		return plan.Plan{}, err
	}
	return l.Node.Decide(ctx, request)
}

// ReadTasks implements [Backend].
func (l Local) ReadTasks(ctx context.Context, name string, r io.Reader, out string) (*Tasks, error) {
	isolations := map[plan.Isolation]bool{}
	tasks, err := ReadTasks(name, r, func(task *trial.Task) error {
		if err := resolveSources(l.Request, task, out); err != nil {
			return err
		}
		p, err := l.decide(ctx, *task)
		isolations[p.Isolation] = true
		return err
	})
	if err != nil {
		return nil, err
	}
	for isolation := range isolations {
		if err := node.CheckIsolation(l.Node.Host, isolation); err != nil {
			_ = tasks.Close()
			return nil, err
		}
	}
	return tasks, nil
}

// Open implements [Backend].
func (l Local) Open(ctx context.Context, _ string, _ *Tasks) error {
	if _, err := l.Node.Host.Sweep(ctx); err != nil {
		l.Warn(err)
	}
	return nil
}

// NewWorker implements [Backend].
func (l Local) NewWorker(context.Context) (Worker, error) { return localWorker{l}, nil }

// Close implements [Backend].
func (l Local) Close() error {
	l.Node.Spares.Close()
	return nil
}

type localWorker struct{ backend Local }

func (localWorker) Node() string { return "localhost" }
func (localWorker) Close()       {}

func (w localWorker) Run(ctx context.Context, t trial.Trial, dir string) error {
	p, err := w.backend.decide(ctx, t.Task)
	if err != nil {
		return trial.NewError(trial.Refused, err)
	}
	t.Env = w.backend.Request.Env
	if failure := worker.RunTrial(ctx, w.backend.Node, t, sandbox.Config{ID: sandbox.NewID("trial"), Plan: p, RecordDir: dir, ExtraExcludedPaths: []string{t.Task.File}}, dir); failure != nil {
		return failure
	}
	// No other trial would find more room.
	if result, err := record.ReadResult(dir); err == nil && slices.Contains([]string{"ENOSPC", "EDQUOT"}, result.DiskErrno()) {
		return fmt.Errorf("store the work of trial %d of %s: %w", t.Number, t.Task.ID, syscall.ENOSPC)
	}
	return nil
}
