package driver

import (
	"context"
	"sync"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/node/worker"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

// workers are the tasks that are a batch's workers, from StartTask to DestroyTask. Unlike
// a sandbox, a worker exists only in memory, and so ends with the plugin.
type workers struct{ byTask sync.Map }

func (ws *workers) find(taskID string) (*worker.Worker, bool) {
	w, _ := ws.byTask.Load(taskID)
	found, ok := w.(*worker.Worker)
	return found, ok
}

func (d *driver) startWorker(ctx context.Context, task *pb.TaskConfig, request policy.Request) error {
	current := func() *service.Service { return d.node.Load().Service }
	configure := func(ctx context.Context, request policy.Request) (sandbox.Config, error) {
		return d.node.Load().configForRequest(ctx, task, request)
	}
	w, err := worker.New(ctx, current, configure, request)
	if err != nil {
		return err
	}
	d.workers.byTask.Store(task.GetId(), w)
	return nil
}

// waitWorker never reports a failure, on which Nomad would start another worker for a
// batch that has gone.
func (d *driver) waitWorker(ctx context.Context, taskID string, w *worker.Worker) (*pb.WaitTaskResponse, error) {
	reason, err := w.Wait(ctx)
	if err != nil {
		return nil, err
	}
	d.announce(taskOf(taskID, w.Labels()), reason)
	return &pb.WaitTaskResponse{Result: &pb.ExitResult{}}, nil
}
