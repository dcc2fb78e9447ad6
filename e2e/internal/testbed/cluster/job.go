package cluster

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// patience bounds each wait for Nomad or a task, before scaling.
const patience = 3 * time.Minute

// A Job is a job that Nomad has accepted.
type Job struct {
	ID, Namespace string
	nomad         *Nomad
}

// Submit runs the text of a job file, as `nomad job run` would, in a namespace
// that it makes if need be.
func (n *Nomad) Submit(source string, variables map[string]string) (*Job, error) {
	var assignments strings.Builder
	for name, value := range variables {
		fmt.Fprintf(&assignments, "%s = %q\n", name, value)
	}
	job, err := n.Jobs().ParseHCLOpts(&nomad.JobsParseRequest{JobHCL: source, Variables: assignments.String(), Canonicalize: true})
	if err != nil {
		return nil, fmt.Errorf("parse job: %w", err)
	}
	if _, err := n.Namespaces().Register(&nomad.Namespace{Name: *job.Namespace}, nil); err != nil {
		return nil, err
	}
	if _, _, err := n.Jobs().Register(job, nil); err != nil {
		return nil, fmt.Errorf("register job %s: %w", *job.ID, err)
	}
	return &Job{*job.ID, *job.Namespace, n}, nil
}

// Job returns a job that was submitted in some other way.
func (n *Nomad) Job(namespace, id string) *Job { return &Job{id, namespace, n} }

func (j *Job) query() *nomad.QueryOptions { return &nomad.QueryOptions{Namespace: j.Namespace} }
func (j *Job) write() *nomad.WriteOptions { return &nomad.WriteOptions{Namespace: j.Namespace} }

// Dispatch starts an instance of a parameterized job.
func (j *Job) Dispatch(payload []byte) (*Job, error) { return j.DispatchWith(nil, payload) }

// DispatchWith is like Dispatch, with metadata.
func (j *Job) DispatchWith(meta map[string]string, payload []byte) (*Job, error) {
	reply, _, err := j.nomad.Jobs().Dispatch(j.ID, meta, payload, "", j.write())
	if err != nil {
		return nil, err
	}
	return &Job{reply.DispatchedJobID, j.Namespace, j.nomad}, nil
}

// Stop asks Nomad to stop the job.
func (j *Job) Stop() error {
	_, _, err := j.nomad.Jobs().Deregister(j.ID, false, j.write())
	return err
}

// Purge has Nomad stop the job and forget it.
func (j *Job) Purge() error {
	_, _, err := j.nomad.Jobs().Deregister(j.ID, true, j.write())
	return err
}

// Tasks waits until the job has count allocations, and returns a task of each.
// It is for jobs whose groups have one task.
func (j *Job) Tasks(ctx context.Context, count int) (tasks []*Task, err error) {
	err = testbed.Await(ctx, patience, func() error {
		stubs, _, err := j.nomad.Jobs().Allocations(j.ID, false, j.query())
		if err != nil || len(stubs) != count {
			return errors.Join(fmt.Errorf("job %s has %d allocations, not %d", j.ID, len(stubs), count), err)
		}
		tasks = nil
		for _, stub := range stubs {
			alloc, _, err := j.nomad.Allocations().Info(stub.ID, j.query())
			if err != nil {
				return err
			}
			tasks = append(tasks, &Task{Job: j, Alloc: alloc, Name: alloc.GetTaskGroup().Tasks[0].Name})
		}
		return nil
	})
	return tasks, err
}
