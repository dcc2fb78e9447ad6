package batch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxRecord bounds what a node may send back of one trial.
const maxRecord = 64 * plan.GiB

// A remoteWorker is an allocation, and the control stream to it.
type remoteWorker struct {
	cluster *Cluster
	box     *client.Sandbox
	conn    *wire.Client
	silent  atomic.Bool
}

func (w *remoteWorker) Node() string { return w.box.NodeName }

func (w *remoteWorker) Close() {
	_ = w.conn.Close()
	_ = w.cluster.purge(w.box.Name) // the cluster's Close tries again, and reports
}

// renew keeps the worker alive, and closes the connection if it does not answer, since a
// node that is cut off cannot.
func (w *remoteWorker) renew() {
	defer w.conn.Close()
	timeout := w.cluster.timeout
	for {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		_, err := trial.Renew.Call(ctx, w.conn, wire.None{})
		w.silent.Store(ctx.Err() != nil)
		cancel()
		if err != nil {
			return
		}
		select {
		case <-time.After(timeout / 6):
		case <-w.conn.Done():
			return
		}
	}
}

func (w *remoteWorker) Run(ctx context.Context, t trial.Trial, dir string) error {
	err := w.run(ctx, t, dir)
	if err != nil && w.box.IsDisplaced(ctx) {
		return client.ErrDrained
	}
	return err
}

func (w *remoteWorker) run(ctx context.Context, t trial.Trial, dir string) error {
	task, inputs, err := outbound(t.Task, w.cluster.request)
	if err != nil {
		return trial.NewError(trial.Refused, err)
	}
	done, err := skipIgnored(ctx, task, inputs)
	if err != nil {
		return trial.NewError(trial.Refused, err)
	}
	defer done()
	t.Task, t.Env = task, w.cluster.request.Env
	if size := len(encode(t)); size > wire.MaxFrame {
		return trial.NewError(trial.Refused, fmt.Errorf("with the batch's own command, variables and labels, %w", errTooLong))
	}
	reply, s, err := trial.Run.Open(ctx, w.conn, t)
	if err != nil {
		return w.explain(err, errNotStarted)
	}
	defer s.Close()
	defer context.AfterFunc(ctx, func() { _ = s.Close() })()
	if reply.Error != nil {
		return reply.Error
	}

	// The node may give up on the inputs at any time, and then reads no more.
	unreadable := make(chan error, 1)
	go func() {
		if local, ok := errors.AsType[*os.PathError](inputs.Send(s)); ok {
			unreadable <- local
			_ = s.Close()
		}
	}()
	err = s.Receive(&reply)
	if err == nil && reply.Error != nil {
		return reply.Error
	}
	if err == nil {
		err = trial.Inbox{Dir: dir, Limit: maxRecord}.Receive(s)
	}
	if len(unreadable) > 0 {
		return trial.NewError(trial.Refused, <-unreadable)
	}
	if err != nil {
		return w.explain(err, nil)
	}
	return nil
}

// explain turns the error of a call into a fault of the trial, or into the loss of the worker.
// It adds stage, unless that is nil, to the error of a loss.
func (w *remoteWorker) explain(err, stage error) error {
	_, local := errors.AsType[*os.PathError](err)
	switch {
	case local && isNoSpace(err):
		return err
	case wire.IsRemote(err) || local:
		return trial.NewError(trial.Fault, err)
	case w.silent.Load():
		err = fmt.Errorf("allocation %.8s did not answer for %s", w.box.ID, w.cluster.timeout)
	default:
		err = fmt.Errorf("the connection to allocation %.8s broke (%w)", w.box.ID, err)
	}
	if stage != nil {
		return fmt.Errorf("%w, and %w", err, stage)
	}
	return err
}
