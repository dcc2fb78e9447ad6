package worker

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/internal/node/service"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
)

// serveTrial serves [trial.Run]. The trial ends if its caller hangs up, or the worker ends.
func (w *Worker) serveTrial(ctx context.Context, t trial.Trial, forbidden func() []netip.AddrPort, s *wire.Stream) error {
	callers := w.callers.Add(1)
	defer w.callers.Add(-1)
	if callers > 2 { // each that waits holds its trial in the plugin's memory
		return s.Send(trial.Reply{Error: trial.NewError(trial.Busy, errors.New("the worker has a trial, and another is waiting"))})
	}
	w.busy.Lock() // a trial whose caller has gone may still be on its way out
	defer w.busy.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(w.running, cancel)()
	defer context.AfterFunc(ctx, func() { _ = s.Close() })()
	if err := context.Cause(w.running); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}

	svc := w.service()
	config, refusal := w.decide(ctx, t)
	if refusal != nil {
		return s.Send(trial.Reply{Error: refusal})
	}
	config.ID = sandbox.NewID("trial")
	unreserve, err := svc.Reserve(config)
	if err != nil {
		return s.Send(trial.Reply{Error: trial.NewError(trial.Busy, err)})
	}
	defer unreserve()
	// What a dead plugin leaves here goes with the allocation.
	scratch, err := os.MkdirTemp(w.labels[service.LabelAllocDir], ".paddock-trial-")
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
		return s.Send(trial.Reply{Error: trial.NewError(trial.Refused, fmt.Errorf("the trial's inputs: %w", err))})
	}
	// The record store is told that the scratch directory is the trial's allocation, so that the
	// record counts towards records.max_size once the trial is over. The batch gets the only copy.
	entry := service.RecordEntry(config.ID, w.labels)
	entry.AllocDir, entry.Unpublished = scratch, true
	config.RecordDir, err = svc.Records.Reserve(entry)
	if err != nil {
		return fmt.Errorf("reserve the trial's record: %w", err)
	}
	n := svc.Node
	n.Forbidden = forbidden
	failure := RunTrial(ctx, n, t, config, scratch)
	if ctx.Err() != nil {
		return ctx.Err() // the trial was cut short, so its result says nothing of the task
	}
	if err := s.Send(trial.Reply{Error: failure}); err != nil || failure != nil {
		return err
	}
	return trial.Files{
		".":               {Path: config.RecordDir},
		record.StdoutFile: {Path: filepath.Join(scratch, record.StdoutFile)},
		record.StderrFile: {Path: filepath.Join(scratch, record.StderrFile)},
	}.Send(s)
}

// decide puts a trial to the policy as it is now.
func (w *Worker) decide(ctx context.Context, t trial.Trial) (sandbox.Config, *trial.Error) {
	if err := w.service().Permit(w.labels, policy.Control, policy.Exec); err != nil {
		return sandbox.Config{}, trial.NewError(trial.Refused, err)
	}
	request, err := t.RequestOn(w.request)
	if err != nil {
		return sandbox.Config{}, trial.NewError(trial.Refused, err)
	}
	config, err := w.configure(ctx, request)
	if _, refused := errors.AsType[policy.Problems](err); refused {
		return config, trial.NewError(trial.Refused, err)
	} else if errors.Is(err, wire.Limit) { // the namespace's records are full here, so the trial waits or goes elsewhere
		return config, trial.NewError(trial.Busy, err)
	} else if err != nil {
		return config, trial.NewError(trial.Fault, err) // another node may have its snapshot
	}
	return config, nil
}
