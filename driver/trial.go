package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	trials "github.com/paddock-sandbox/paddock/internal/node/worker"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
)

// run serves [trial.Run]. The trial ends if its caller hangs up, or the worker ends.
func (w *worker) run(ctx context.Context, t trial.Trial, forbidden []netip.AddrPort, s *wire.Stream) error {
	defer w.callers.Add(-1)
	if w.callers.Add(1) > 2 { // each that waits holds its trial in the plugin's memory
		return s.Send(trial.Reply{Error: trial.Because(trial.Busy, errors.New("the worker has a trial, and another is waiting"))})
	}
	w.busy.Lock() // a trial whose caller has gone may still be on its way out
	defer w.busy.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(w.life, cancel)()
	defer context.AfterFunc(ctx, func() { _ = s.Close() })()
	if err := cmp.Or(context.Cause(w.life), ctx.Err()); err != nil {
		return err
	}

	node := w.driver.node.Load()
	config, refusal := w.decide(ctx, node, t)
	if refusal != nil {
		return s.Send(trial.Reply{Error: refusal})
	}
	config.ID = sandbox.NewID("trial")
	starter := node.Node
	starter.Forbidden = func() []netip.AddrPort { return forbidden }
	release, err := node.Reserve(config)
	if err != nil {
		return s.Send(trial.Reply{Error: trial.Because(trial.Busy, err)})
	}
	defer release()
	// What a dead plugin leaves here goes with the allocation.
	scratch, err := os.MkdirTemp(w.task.GetAllocDir(), ".paddock-trial-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if err := s.Send(trial.Reply{}); err != nil {
		return err
	}

	config.FilesDir = filepath.Join(scratch, "inputs")
	if err := os.Mkdir(config.FilesDir, 0o700); err != nil {
		return err
	}
	if err := (trial.Inbox{Dir: config.FilesDir, Limit: config.Plan.Limits.Disk, Links: true}).Receive(s); err != nil {
		return s.Send(trial.Reply{Error: trial.Because(trial.Refused, fmt.Errorf("the trial's inputs: %w", err))})
	}
	// To the archive the scratch directory is the trial's allocation. In the real one its patch
	// and artifacts would reach the next trial, and its record would be outside records.max_size.
	if config.RecordDir, err = node.records.Reserve(retention.Entry{
		ID: config.ID, Namespace: w.task.GetNamespace(), Job: w.task.GetJobId(),
		Alloc: w.task.GetAllocId(), AllocDir: scratch, Task: w.task.GetName(),
	}); err != nil {
		return err
	}
	defer node.records.Publish(context.WithoutCancel(ctx), config.ID) // so that nothing writes there as it is removed
	failure := trials.RunTrial(ctx, starter, t, config, scratch)
	if ctx.Err() != nil {
		return ctx.Err() // and whatever became of the trial was not its own doing
	}
	if err := s.Send(trial.Reply{Error: failure}); err != nil || failure != nil {
		return err
	}
	return trial.Parcel{
		".":              {Path: config.RecordDir},
		trial.StdoutFile: {Path: filepath.Join(scratch, trial.StdoutFile)},
		trial.StderrFile: {Path: filepath.Join(scratch, trial.StderrFile)},
	}.Send(s)
}

// decide puts a trial to the policy, as though it were the worker's own task.
func (w *worker) decide(ctx context.Context, node *nodeSettings, t trial.Trial) (sandbox.Config, *trial.Error) {
	request, err := t.Within(w.request)
	if err := cmp.Or(w.permit(policy.Control, policy.Exec), err); err != nil {
		return sandbox.Config{}, trial.Because(trial.Refused, err)
	}
	config, err := node.configure(ctx, w.task, request)
	if _, refused := errors.AsType[policy.Problems](err); refused {
		return config, trial.Because(trial.Refused, err)
	} else if err != nil {
		return config, trial.Because(trial.Fault, err) // another node may have its snapshot
	}
	return config, nil
}
