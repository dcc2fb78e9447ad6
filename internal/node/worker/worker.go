// Package worker runs the trials of a batch, each in a sandbox that nothing else has used.
package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

var (
	errStopped   = errors.New("the worker was stopped")
	errNoSandbox = wire.Invalid.Errorf("this task is a batch's worker, which has no sandbox of its own")
)

// A Configure puts a request to the policy as though it were the worker's own task, and
// describes its sandbox.
type Configure func(context.Context, policy.Request) (sandbox.Config, error)

// A Worker is a Nomad task that holds its resources for the trials of a batch, which come
// over its control stream. It has no process and no file. So it ends with the plugin, as
// its trial does, and Nomad is then told that it is lost. The batch then replaces the
// worker, and runs the trial again.
type Worker struct {
	service   func() *service.Service
	configure Configure
	labels    map[string]string // of the worker's task
	request   policy.Request    // which each trial amends

	running     context.Context
	end         context.CancelCauseFunc
	idle        *time.Timer // ends the worker
	idleTimeout time.Duration

	busy    sync.Mutex   // is held for each trial
	callers atomic.Int32 // those that hold it or wait for it
}

// New starts a worker, if the policy permits its request. Current returns the node's
// service, which is replaced whenever Nomad configures the plugin.
func New(ctx context.Context, current func() *service.Service, configure Configure, request policy.Request) (*Worker, error) {
	config, err := configure(ctx, request)
	if err != nil {
		return nil, err
	}
	w := &Worker{service: current, configure: configure, labels: config.Labels, request: request, idleTimeout: request.Spec.Worker.ParsedIdleTimeout()}
	w.request.Spec.Worker, w.request.Spec.Command, w.request.Spec.Args = nil, "", nil
	w.running, w.end = context.WithCancelCause(context.Background())
	w.idle = time.AfterFunc(w.idleTimeout, func() {
		w.end(fmt.Errorf("the worker stopped itself after %s without a word from its batch", w.idleTimeout))
	})
	return w, nil
}

// Labels returns the labels of the worker's task.
func (w *Worker) Labels() map[string]string { return w.labels }

// Stop returns when nothing is left of the worker's trial.
func (w *Worker) Stop() {
	w.end(errStopped)
	w.idle.Stop()
	w.busy.Lock()
	defer w.busy.Unlock()
}

// Wait returns why the worker ended, once nothing is left of its trial.
func (w *Worker) Wait(ctx context.Context) (reason string, err error) {
	select {
	case <-ctx.Done():
		return "", context.Cause(ctx)
	case <-w.running.Done():
	}
	w.Stop()
	return context.Cause(w.running).Error(), nil
}

// Serve answers a batch until either it or the worker goes. The only command that a
// worker runs is [control.Command].
func (w *Worker) Serve(ctx context.Context, command string, from io.Reader, to io.Writer) error {
	if command != control.Command || from == nil {
		return errNoSandbox
	}
	if err := w.service().Permit(w.labels, policy.Control); err != nil {
		return err
	}
	mux := wire.Mux{}
	trial.Renew.Handle(mux, func(context.Context, wire.None) (wire.None, error) {
		w.idle.Reset(w.idleTimeout)
		return wire.None{}, nil
	})
	forbidden := sync.OnceValue(w.service().Forbidden) // too slow to ask for each trial
	trial.Run.HandleStream(mux, func(ctx context.Context, t trial.Trial, s *wire.Stream) error {
		return w.serveTrial(ctx, t, forbidden, s)
	})
	control.Stop.Handle(mux, func(context.Context, control.StopRequest) (wire.None, error) {
		w.end(errStopped)
		return wire.None{}, nil
	})
	control.Describe.Handle(mux, func(context.Context, wire.None) (control.Description, error) {
		return control.Description{Status: control.Running}, nil
	})
	service.ServeStream(ctx, mux, from, to, w.running.Done())
	return nil
}
