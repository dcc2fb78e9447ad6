package cluster

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// A Task is one task of one allocation.
type Task struct {
	Job   *Job
	Alloc *nomad.Allocation // as it was placed
	Name  string
}

// Await waits for a state of the task that satisfies done. It is an error for
// the task to end in another.
func (t *Task) Await(ctx context.Context, done func(State) bool) (state State, err error) {
	var ended bool
	err = testbed.Await(ctx, patience, func() error {
		alloc, _, err := t.Job.nomad.Allocations().Info(t.Alloc.ID, t.Job.query())
		if err != nil {
			return err
		}
		if alloc.TaskStates[t.Name] == nil {
			return fmt.Errorf("task %s has no state yet", t.Name)
		}
		state = State{*alloc.TaskStates[t.Name]}
		ended = state.Dead()
		if !ended && !done(state) {
			return fmt.Errorf("task %s is %s", t.Name, state)
		}
		return nil
	})
	if ended && !done(state) {
		return state, fmt.Errorf("task %s is already %s", t.Name, state)
	}
	return state, err
}

// Output returns what Nomad has collected of "stdout" or "stderr". It is an error for
// the task not to have started.
func (t *Task) Output(stream string) (string, error) {
	alloc, _, err := t.Job.nomad.Allocations().Info(t.Alloc.ID, t.Job.query())
	if err != nil {
		return "", err
	}
	if err := client.CheckStarted(alloc, t.Name); err != nil {
		return "", err
	}
	path := fmt.Sprintf("/v1/client/fs/logs/%s?task=%s&type=%s&origin=start&plain=true", t.Alloc.ID, t.Name, stream)
	body, err := t.Job.nomad.Raw().Response(path, t.Job.query())
	if err != nil {
		client.RefreshStaleNode(context.Background(), t.Job.nomad.Client, alloc, t.Name, err)
		return "", err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	return string(data), err
}

// Records returns the directory of the record of each attempt of the task and its siblings, in no particular order.
func (t *Task) Records() []string {
	dirs, _ := filepath.Glob(filepath.Join(t.Job.nomad.StateDir, "records", t.Alloc.ID, strings.Repeat("[0-9a-f]", 16)))
	return dirs
}

// An Ending is all there is to know of a task that is dead.
type Ending struct {
	State
	Stdout, Stderr string
	// Record and Result are the last attempt's, and zero if none made a sandbox.
	Record string
	Result record.Result
}

// Wait returns once the task is dead and Nomad has its last output.
func (t *Task) Wait(ctx context.Context) (e Ending, err error) {
	e.State, err = t.Await(ctx, State.Dead)
	if err != nil {
		return e, err
	}
	for _, dir := range t.Records() {
		result, err := record.ReadResult(dir)
		if err == nil && result.Labels[record.LabelTask] == t.Name && result.CreatedAt.After(e.Result.CreatedAt) {
			e.Record, e.Result = dir, result
		}
	}
	if e.Result.StartedAt.IsZero() {
		return e, nil
	}
	written := min(e.Result.Usage.Output, int64(e.Result.Plan.Limits.Output))
	err = testbed.Await(ctx, patience, func() (err error) {
		e.Stdout, err = t.Output("stdout")
		if err != nil {
			return err
		}
		e.Stderr, err = t.Output("stderr")
		if err != nil {
			return err
		}
		if got := int64(len(e.Stdout) + len(e.Stderr)); got < written {
			return fmt.Errorf("task %s wrote %d bytes, and its logs have %d", t.Name, written, got)
		}
		return nil
	})
	return e, err
}

// A State is what `nomad alloc status` says of a task.
type State struct{ nomad.TaskState }

// Running reports whether the task's command has started and not ended.
func (s State) Running() bool { return s.State == "running" }

// Dead reports whether the task has ended for good.
func (s State) Dead() bool { return s.State == "dead" }

// Exit returns the event of the task's latest exit, which is empty if there is none.
func (s State) Exit() (exit nomad.TaskEvent) {
	for _, event := range s.Events {
		if event.Type == nomad.TaskTerminated {
			exit = *event
		}
	}
	return exit
}

// String gives the state and the recent events, as Nomad words them.
func (s State) String() string {
	var b strings.Builder
	b.WriteString(s.State)
	for _, event := range s.Events {
		fmt.Fprintf(&b, "\n  %-16s %s", event.Type, event.DisplayMessage)
	}
	return b.String()
}
