package batch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strconv"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
)

// backoff is the pause after a first failure. It doubles with each further one.
const backoff = time.Second

// firstWorkerAttempts is how often a slot tries to start a worker while the batch has never had one.
const firstWorkerAttempts = 3

// runSlot runs trials until none is left to take, or until starting ends. A slot that
// requeues a trial either goes on or leaves it to a slot that does, so no slot has to wait
// for requeued trials.
func (r *run) runSlot(ctx, starting context.Context) {
	for failures := 0; starting.Err() == nil; {
		worker, err := r.NewWorker(starting)
		if err != nil {
			failures++
			r.waitForWorker(starting, err, failures)
			continue
		}
		failures = 0
		lost := r.runTrials(ctx, starting, worker)
		if lost == nil {
			return
		}
		r.notify("lost a worker on %s: %v", worker.Node(), lost)
	}
}

// waitForWorker backs off after a worker did not start. It stops the batch if the failure
// looks permanent.
func (r *run) waitForWorker(starting context.Context, err error, failures int) {
	if starting.Err() != nil {
		return
	}
	r.mu.Lock()
	temporary := r.hadWorker || causeOf(err) == trial.Busy
	r.lastStartErr = err.Error()
	r.mu.Unlock()
	if temporary {
		r.notify("waiting for a worker: %v", err)
	} else if failures >= firstWorkerAttempts {
		r.stopStarting(err)
	}
	backOff(starting, failures)
}

func causeOf(err error) trial.Cause {
	if e, ok := errors.AsType[*trial.Error](err); ok {
		return e.Cause
	}
	return ""
}

func backOff(ctx context.Context, failures int) {
	select {
	case <-time.After(backoff << min(failures-1, 4)):
	case <-ctx.Done():
	}
}

// runTrials runs trials on a worker, and closes it. The error says how the worker was lost.
func (r *run) runTrials(ctx, starting context.Context, worker Worker) (lost error) {
	defer worker.Close()
	r.mu.Lock()
	defer r.mu.Unlock()
	node := worker.Node()
	r.workers[node]++
	r.hadWorker = true
	for lost == nil && starting.Err() == nil {
		t, ok := r.queue.take(node, len(r.workers) == 1)
		if !ok {
			break
		}
		r.counts.Running++
		r.mu.Unlock()
		lost = r.attempt(ctx, worker, t)
		r.mu.Lock()
		r.counts.Running--
	}
	r.workers[node]--
	if r.workers[node] == 0 {
		delete(r.workers, node)
	}
	return lost
}

// attempt runs a trial once, and either records its result or requeues it. The error says
// how the worker was lost.
func (r *run) attempt(ctx context.Context, worker Worker, t pendingTrial) (lost error) {
	next, result, err := r.prepare(t)
	if err != nil {
		r.abort(err)
		return nil
	}
	staged, err := r.Dir.stage()
	if err != nil {
		r.abort(err)
		return nil
	}
	defer os.RemoveAll(staged)

	result.Node = worker.Node()
	err = worker.Run(ctx, next, staged)
	if err != nil && ctx.Err() != nil {
		return nil // the batch is stopping, and its next run repeats the trial
	}
	cause := causeOf(err)
	if cause == "" {
		lost = err
	}
	switch {
	case cause == trial.Busy:
		r.notify("waiting for room on %s: %v", worker.Node(), err)
		r.requeue(t)
		backOff(ctx, 1)
		return nil
	case errors.Is(err, errNotStarted):
		r.requeue(t)
		return lost
	}

	var retry bool
	if err == nil {
		retry, err = result.readRecord(staged)
	}
	if err != nil {
		retry = cause != trial.Refused
		result.setError(err, cause)
	}
	retry = retry && t.attempts < r.Retries
	if err == nil {
		name := strconv.Itoa(t.number)
		if retry {
			name += fmt.Sprintf("-attempt-%d", result.Attempts)
		}
		result.Record, err = r.Dir.keep(staged, result.ID, name)
		if err != nil {
			r.abort(err)
			return lost
		}
	}

	if !retry {
		r.finish(result)
		return lost
	}
	r.notify("trial %d of %s will be tried again: %s", t.number, result.ID, result.Message)
	if lost == nil {
		t.failedOn = worker.Node()
		backOff(ctx, result.Attempts)
	}
	t.attempts, t.tokens = result.Attempts, result.Tokens
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts.Retries++
	r.queue.requeue(t)
	return lost
}

// prepare returns the trial to send to a worker, and as much of its result as is known beforehand.
func (r *run) prepare(t pendingTrial) (trial.Trial, Result, error) {
	task, err := r.Tasks.Get(t.task)
	labels := map[string]string{}
	maps.Copy(labels, r.Labels)
	maps.Copy(labels, task.Labels)
	task.Labels = labels
	seed := seedOf(r.Seed, task.ID, t.number)
	return trial.Trial{Task: task, Batch: r.Dir.ID, Number: t.number, Seed: seed}, Result{
		Version: version, ID: task.ID, Trial: t.number, Seed: seed, Labels: labels, TaskDigest: digestOf(task),
		Attempts: t.attempts + 1, Tokens: t.tokens,
	}, err
}

func (r *run) requeue(t pendingTrial) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queue.requeue(t)
}

func (r *run) finish(result Result) {
	if result.Status == Errored {
		r.notify("trial %d of %s could not be run: %s", result.Trial, result.ID, result.Message)
	} else if r.MaxTokens > 0 && !result.metered {
		r.notify("--max-tokens has nothing to count: the trials have no credential with a model's provider or with max_tokens")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.writeErr == nil {
		r.writeErr = r.Dir.add(result)
	}
	if r.writeErr != nil {
		r.abort(r.writeErr)
		return
	}
	r.counts.Add(result)
	r.checkLimits()
}
