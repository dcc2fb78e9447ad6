package driver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
)

var (
	errWorkerStopped = errors.New("the worker was stopped")
	errWorkerOnly    = errors.New("this task is a batch's worker, which has no sandbox of its own")
)

// A worker is a task that holds its resources for the trials of a batch, which come
// over its control stream. It has no process and no file, and is the one thing that
// the driver keeps in memory. So it ends with the plugin, as its trial does, and Nomad
// is then told that it is lost. The batch makes up for both.
type worker struct {
	driver  *driver
	task    *pb.TaskConfig
	request policy.Request // which each trial amends

	life context.Context
	end  context.CancelCauseFunc
	idle *time.Timer // ends the worker
	wait time.Duration

	busy    sync.Mutex   // is held for each trial
	callers atomic.Int32 // those that hold it or wait for it
}

// workers are the tasks that are workers, by ID, from StartTask to DestroyTask.
type workers struct{ byTask sync.Map }

func (ws *workers) find(taskID string) (*worker, bool) {
	w, _ := ws.byTask.Load(taskID)
	found, ok := w.(*worker)
	return found, ok
}

// startWorker starts a task if it is a worker, and otherwise does nothing.
func (d *driver) startWorker(ctx context.Context, task *pb.TaskConfig) (isWorker bool, err error) {
	node := d.node.Load()
	request, err := node.request(task)
	if err != nil || request.Spec.Worker == nil {
		return false, nil // an error comes again, after the task's logs are opened
	}
	if _, err := node.configure(ctx, task, request); err != nil {
		return true, err
	}
	w := &worker{driver: d, task: task, request: request, wait: request.Spec.Worker.Idle()}
	w.request.Spec.Worker, w.request.Spec.Command, w.request.Spec.Args = nil, "", nil
	w.life, w.end = context.WithCancelCause(context.Background())
	w.idle = time.AfterFunc(w.wait, func() { w.end(fmt.Errorf("the worker stopped itself after %s without a word from its batch", w.wait)) })
	d.workers.byTask.Store(task.GetId(), w)
	return true, nil
}

// stop returns when nothing is left of the worker's trial.
func (w *worker) stop() {
	w.end(errWorkerStopped)
	w.idle.Stop()
	w.busy.Lock()
	defer w.busy.Unlock()
}

// await returns how the worker ended, which is never as a failure: that would have
// Nomad start another for a batch that has gone.
func (w *worker) await(ctx context.Context) (*pb.WaitTaskResponse, error) {
	select {
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	case <-w.life.Done():
	}
	w.stop()
	w.driver.announce(w.task, context.Cause(w.life).Error())
	return &pb.WaitTaskResponse{Result: &pb.ExitResult{}}, nil
}

// permit checks a request against the policy as it is now.
func (w *worker) permit(access ...policy.Access) error {
	return w.driver.node.Load().permitJob(w.task.GetNamespace(), w.task.GetJobId(), access...)
}

// serve answers a batch until either it or the worker goes.
func (w *worker) serve(ctx context.Context, argv []string, from io.Reader, to io.Writer) error {
	if argv[0] != control.Command || from == nil {
		return errWorkerOnly
	}
	if err := w.permit(policy.Control); err != nil {
		return err
	}
	mux := wire.Mux{}
	trial.Renew.Handle(mux, func(context.Context, wire.None) (wire.None, error) {
		w.idle.Reset(w.wait)
		return wire.None{}, nil
	})
	forbidden := w.driver.agent.endpoints() // too slow to ask for each trial
	trial.Run.HandleStream(mux, func(ctx context.Context, t trial.Trial, s *wire.Stream) error { return w.run(ctx, t, forbidden, s) })
	control.Stop.Handle(mux, func(context.Context, control.StopRequest) (wire.None, error) {
		w.end(errWorkerStopped)
		return wire.None{}, nil
	})
	control.Describe.Handle(mux, func(context.Context, wire.None) (control.Description, error) {
		return control.Description{Status: control.Running}, nil
	})
	serveStream(ctx, mux, from, to, w.life.Done())
	return nil
}
