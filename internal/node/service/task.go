package service

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// The labels of a sandbox that runs a Nomad task. They are also in its result.
const (
	LabelNamespace = "nomad.namespace"
	LabelJob       = "nomad.job"
	LabelAlloc     = record.LabelAlloc
	LabelAllocDir  = "nomad.alloc_dir"
	LabelTask      = record.LabelTask
)

// RecordEntry returns the entry for a sandbox's record, given the labels of its task.
func RecordEntry(id string, labels map[string]string) retention.Entry {
	return retention.Entry{
		ID: id, Namespace: labels[LabelNamespace], Job: labels[LabelJob],
		Alloc: labels[LabelAlloc], AllocDir: labels[LabelAllocDir], Task: labels[LabelTask],
	}
}

// StartTask is [node.Node.Start], with the records of the task and its set-up kept among
// the node's. BeforeSpawn, if the options have it, finds RecordDir set.
func (s *Service) StartTask(ctx context.Context, config sandbox.Config, o node.Options) (*sandbox.Sandbox, error) {
	var setupIDs []string // the set-up may follow a resolver
	defer func() {
		for _, id := range setupIDs {
			s.Records.Publish(ctx, id)
		}
	}()
	o.SetupRecord = func(id string) (string, error) {
		setupIDs = append(setupIDs, id)
		return s.Records.Reserve(RecordEntry(id, config.Labels))
	}
	return s.Start(ctx, config, s.withTaskRecord(o))
}

// withTaskRecord returns options that reserve the task's record just before it is spawned.
func (s *Service) withTaskRecord(o node.Options) node.Options {
	next := o.BeforeSpawn
	o.BeforeSpawn = func(config *sandbox.Config) (sandbox.Stdio, error) {
		dir, err := s.Records.Reserve(RecordEntry(config.ID, config.Labels))
		if err != nil {
			return sandbox.Stdio{}, fmt.Errorf("reserve the task's record: %w", err)
		}
		config.RecordDir = dir
		if next == nil {
			return sandbox.Stdio{}, nil
		}
		return next(config)
	}
	return o
}

// Wait returns the result of a task's sandbox, even of one that has been destroyed or
// lost. The allocation has its copy of the record by then.
func (s *Service) Wait(ctx context.Context, id string) (record.Result, error) {
	var result record.Result
	box, err := s.Host.Open(id)
	if err == nil {
		s.settleArrival(ctx, box)
		result, err = box.Wait(ctx)
	}
	if errors.Is(err, fs.ErrNotExist) {
		result = s.recordedResult(id)
	} else if err != nil {
		return record.Result{}, err
	}
	s.Records.Publish(ctx, id)
	return result, nil
}

// recordedResult says how a task ended whose sandbox no longer exists.
func (s *Service) recordedResult(id string) record.Result {
	if entry, ok := s.Records.Find(id); ok {
		if result, err := record.ReadResult(entry.Dir); err == nil {
			return result
		}
	}
	return record.Result{
		Outcome:  record.Lost,
		ExitCode: record.ExitFailure,
		Message:  "the sandbox is gone and left no result; the host may have restarted",
	}
}

// SandboxesOf returns the sandboxes of all attempts at one task of an allocation.
func (s *Service) SandboxesOf(alloc, task string) []*sandbox.Sandbox {
	return slices.DeleteFunc(s.sandboxes(), func(box *sandbox.Sandbox) bool {
		return box.Labels()[LabelAlloc] != alloc || box.Labels()[LabelTask] != task
	})
}

// sandboxes returns those that belong to Nomad's tasks.
func (s *Service) sandboxes() []*sandbox.Sandbox {
	boxes, _ := s.Host.List() // `paddock gc` reports those that cannot be read
	return slices.DeleteFunc(boxes, func(box *sandbox.Sandbox) bool { return box.Labels()[LabelAlloc] == "" })
}
