package batch

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"reflect"
	"strconv"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// An attempt is one try at a trial.
type attempt struct {
	pendingTrial
	sent   trial.Trial
	result Result
	// staged is the directory that has the attempt's record, if it left one.
	staged    string
	hasRecord bool
}

// attempt runs a trial once, and records its result, requeues it or stops the batch. The
// error says how the worker was lost.
func (r *run) attempt(ctx context.Context, worker Worker, t pendingTrial) (lost error) {
	a, err := r.prepare(t, worker.Node())
	if err != nil {
		r.stopStarting(r.Dir.explain(err))
		return nil
	}
	defer os.RemoveAll(a.staged)

	err = worker.Run(ctx, a.sent, a.staged)
	cause := causeOf(err)
	switch {
	case err != nil && ctx.Err() != nil:
		return nil // the batch is stopping, and its next run repeats the trial
	case isNoSpace(err):
		r.abort(r.Dir.explain(err))
		return nil
	case cause == trial.Moved:
		r.stopStarting(fmt.Errorf("on %s, %w, so the trials would not all start alike: put it back, or choose another --out", worker.Node(), err))
		return nil
	case cause == trial.Held: // which says nothing of the trial, so a later run repeats it
		r.stopStarting(fmt.Errorf("on %s, %w", worker.Node(), err))
		return nil
	case cause == trial.CutOff: // likewise
		r.stopStarting(LimitError(err.Error()))
		return nil
	case cause == trial.Busy:
		r.notify("waiting for room on %s: %v", worker.Node(), err)
		r.requeue(t)
		backOff(ctx, 1)
		return nil
	case errors.Is(err, client.ErrDrained): // which uses up none of its attempts
		_, _ = a.result.readRecord(a.staged, record.AnyKey) // only for its tokens, if it left a record
		t.tokens = a.result.Tokens
		r.requeue(t)
		return err
	case errors.Is(err, errNotStarted):
		r.requeue(t)
		return err
	case cause == "":
		lost = err
	}

	if err == nil {
		_, err = a.result.readRecord(a.staged, record.AnyKey)
		a.hasRecord = err == nil
	}
	if err != nil {
		a.result.setError(err, cause)
	}
	if lost == nil {
		a.failedOn = worker.Node()
	}
	if err := r.conclude(ctx, a, cause != trial.Refused); err != nil {
		r.abort(r.Dir.explain(err))
	}
	return lost
}

// prepare fills in the trial to send to a worker, and as much of its result as is known beforehand.
func (r *run) prepare(t pendingTrial, node string) (*attempt, error) {
	task, err := r.Tasks.Get(t.task)
	if err != nil {
		return nil, err
	}
	content, err := r.contents.digest(task)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(r.contents.checkUnchanged(task), r.Dir.checkRoom()); err != nil {
		return nil, err
	}
	labels := map[string]string{}
	maps.Copy(labels, r.Labels)
	maps.Copy(labels, task.Labels)
	task.Labels = labels
	seed, id := seedOf(r.Seed, task.ID, t.number), identifyTask(task)

	t.failedOn = ""
	a := &attempt{pendingTrial: t, sent: trial.Trial{Task: task, Batch: r.Dir.ID, Number: t.number, Seed: seed}, result: Result{
		Version: version, ID: task.ID, Trial: t.number, Seed: seed, Labels: labels, TaskDigest: id.digest, EnvFingerprint: id.fingerprint, ContentDigest: content,
		Node: node, Attempts: t.attempts + 1, Tokens: t.tokens,
	}}
	r.mu.Lock()
	a.sent.Pin = r.pins.lookUp(task, node)
	a.sent.MaxTokens, a.sent.UsedTokens, a.sent.BudgetSecret = r.MaxTokens, r.counts.Tokens, r.budgetSecret
	r.mu.Unlock()
	a.staged, err = r.Dir.stage()
	return a, err
}

// conclude decides whether an attempt counts. The error means that no other can count either.
func (r *run) conclude(ctx context.Context, a *attempt, mayRetry bool) error {
	if a.result.cutOff != "" { // which says nothing of the agent, so a later run repeats the trial
		r.stopStarting(LimitError(a.result.cutOff))
		r.mu.Lock()
		r.counts.Tokens += a.result.Tokens.Total()
		r.mu.Unlock()
		return r.keepAside(a)
	}
	if a.result.Status == Errored {
		if err := r.Dir.checkRoom(); err != nil {
			return err
		}
		if mayRetry && a.attempts < r.Retries {
			return r.retry(ctx, a, a.result.Message)
		}
		return r.finish(a)
	}

	if err := r.contents.checkUnchanged(a.sent.Task); err != nil {
		r.stopStarting(err)
		return r.keepAside(a)
	}
	r.mu.Lock()
	agrees, moved := r.pins.add(a.sent.Task, a.result), r.pins.addImages(a.result)
	wasPinned := reflect.DeepEqual(r.pins.lookUp(a.sent.Task, a.result.Node), a.sent.Pin)
	r.mu.Unlock()
	switch {
	case moved != nil:
		r.stopStarting(moved)
		return r.keepAside(a)
	case agrees:
		return r.finish(a)
	case a.sent.Task.Harbor != "":
		r.stopStarting(fmt.Errorf("%s has built another image for %s than its earlier trials had, as when a base's tag moves: "+
			"put that back, or choose another --out", a.result.Node, a.result.ID))
		return r.keepAside(a)
	case wasPinned:
		r.stopStarting(fmt.Errorf("%s ran trial %d of %s from another image or commit than the batch's: upgrade Paddock there", a.result.Node, a.number, a.result.ID))
		return r.keepAside(a)
	}
	return r.retry(ctx, a, "its image or repository moved as the batch began")
}

// keepAside keeps the record of an attempt that does not count.
func (r *run) keepAside(a *attempt) error {
	if !a.hasRecord {
		return nil
	}
	_, err := r.Dir.keep(a.staged, a.result.ID, fmt.Sprintf("%d-attempt-%d", a.number, a.result.Attempts))
	return err
}

func (r *run) retry(ctx context.Context, a *attempt, why string) error {
	if err := r.keepAside(a); err != nil {
		return err
	}
	r.notify("trial %d of %s will be tried again: %s", a.number, a.result.ID, why)
	if a.failedOn != "" {
		backOff(ctx, a.result.Attempts)
	}
	a.attempts, a.tokens = a.result.Attempts, a.result.Tokens
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts.Retries++
	r.queue.requeue(a.pendingTrial)
	return nil
}

func (r *run) requeue(t pendingTrial) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.queue.requeue(t)
}

// finish makes an attempt its trial's result.
func (r *run) finish(a *attempt) (err error) {
	result := a.result
	if a.hasRecord {
		result.Record, err = r.Dir.keep(a.staged, result.ID, strconv.Itoa(a.number))
		if err != nil {
			return err
		}
	}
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
		return r.writeErr
	}
	r.count(a.task, result)
	r.checkLimits()
	return nil
}
