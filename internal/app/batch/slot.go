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
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// backoff is the pause after a first failure. It grows with each one more.
const backoff = time.Second

// firstHires is how often a slot tries for a worker while the batch has never had one.
const firstHires = 3

// fill keeps one slot at work until no trial is left to take, or starting ends. A slot
// that puts a trial back goes on, or leaves it to one that does, so none need wait for it.
func (r *run) fill(ctx, starting context.Context) {
	for failures := 0; starting.Err() == nil; {
		worker, err := r.Hire(starting)
		if err == nil {
			failures = 0
			if err = r.employ(ctx, starting, worker); err == nil {
				return
			}
			r.say("lost a worker on %s: %v", worker.Node(), err)
			continue
		}
		if starting.Err() != nil {
			return
		}
		failures++
		r.mu.Lock()
		mayPass := r.everHired || causeOf(err) == trial.Busy
		r.whyIdle = err.Error()
		r.mu.Unlock()
		if mayPass {
			r.say("waiting for a worker: %v", err)
		} else if failures >= firstHires {
			r.halt(err)
		}
		pause(starting, failures)
	}
}

func causeOf(err error) trial.Cause {
	if e, ok := errors.AsType[*trial.Error](err); ok {
		return e.Cause
	}
	return ""
}

func pause(ctx context.Context, failures int) {
	select {
	case <-time.After(backoff << min(failures-1, 4)):
	case <-ctx.Done():
	}
}

// employ runs trials on a worker, and closes it. The error says how it was lost.
func (r *run) employ(ctx, starting context.Context, worker Worker) (lost error) {
	defer worker.Close()
	r.mu.Lock()
	defer r.mu.Unlock()
	node := worker.Node()
	r.workers[node]++
	r.everHired = true
	for lost == nil && starting.Err() == nil {
		t, ok := r.queue.take(node, len(r.workers) == 1)
		if !ok {
			break
		}
		r.tally.Running++
		r.mu.Unlock()
		lost = r.attempt(ctx, worker, t)
		r.mu.Lock()
		r.tally.Running--
	}
	if r.workers[node]--; r.workers[node] == 0 {
		delete(r.workers, node)
	}
	return lost
}

// attempt tries a trial once, and either gives it its result or puts it back. The
// error says how the worker was lost.
func (r *run) attempt(ctx context.Context, worker Worker, t ticket) (lost error) {
	next, result, err := r.prepare(t)
	staged, stageErr := r.Dir.stage()
	if err := errors.Join(err, stageErr); err != nil {
		r.abort(err)
		return nil
	}
	defer os.RemoveAll(staged)

	result.Node = worker.Node()
	err = worker.Run(ctx, next, staged)
	if err != nil && ctx.Err() != nil {
		return nil // it is the next run's
	}
	cause := causeOf(err)
	if err != nil && cause == "" {
		lost = err
	}
	if cause == trial.Busy {
		r.say("waiting for room on %s: %v", worker.Node(), err)
		r.putBack(t)
		pause(ctx, 1)
		return nil
	} else if errors.Is(err, errUnsent) {
		r.putBack(t)
		return lost
	}

	var retry bool
	if err == nil {
		retry, err = result.readRecord(staged)
	}
	if err != nil {
		retry, result.Status, result.ExitCode, result.Message = cause != trial.Refused, Errored, record.ExitFailure, err.Error()
		if result.Outcome = record.StartFailed; cause == "" {
			result.Outcome = record.Lost
		}
	}
	retry = retry && t.attempts < r.Retries
	if err == nil {
		name := strconv.Itoa(t.number)
		if retry {
			name += fmt.Sprintf("-attempt-%d", result.Attempts)
		}
		if result.Record, err = r.Dir.keep(staged, result.ID, name); err != nil {
			r.abort(err)
			return lost
		}
	}

	if !retry {
		r.finish(result)
		return lost
	}
	r.say("trial %d of %s will be tried again: %s", t.number, result.ID, result.Message)
	if lost == nil {
		t.failedOn = worker.Node()
		pause(ctx, result.Attempts)
	}
	t.attempts, t.tokens = result.Attempts, result.Tokens
	r.mu.Lock()
	r.tally.Retries++
	r.mu.Unlock()
	r.putBack(t)
	return lost
}

// prepare returns a ticket's trial, and as much of its result as is known beforehand.
func (r *run) prepare(t ticket) (trial.Trial, Result, error) {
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

func (r *run) putBack(t ticket) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queue.putBack(t)
}

func (r *run) finish(result Result) {
	if result.Status == Errored {
		r.say("trial %d of %s could not be run: %s", result.Trial, result.ID, result.Message)
	} else if r.MaxTokens > 0 && !result.metered {
		r.say("--max-tokens has nothing to count: the trials have no credential with a model's provider or with max_tokens")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.broken == nil {
		r.broken = r.Dir.add(result)
	}
	if r.broken != nil {
		r.abort(r.broken)
		return
	}
	r.tally.Add(result)
	r.checkBounds()
}
