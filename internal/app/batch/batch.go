// Package batch runs many trials, on this machine or on a Nomad cluster, and keeps
// one result of each whatever fails meanwhile.
//
// A batch has one slot for each trial that may run at once. A slot starts a [Worker],
// runs trials on it one after another, and starts another if that worker is lost.
package batch

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/policy"
)

// A Backend is where a batch's trials run: on this machine, or on a cluster.
type Backend interface {
	// ReadTasks reads a task file, and refuses by its line each task that is sure to be
	// refused later. Out is the batch's directory.
	ReadTasks(ctx context.Context, name string, r io.Reader, out string) (*Tasks, error)
	// Open clears away what earlier runs of the batch left, and prepares for its workers.
	Open(ctx context.Context, batchID string, tasks *Tasks) error
	// NewWorker is for [Batch.NewWorker].
	NewWorker(context.Context) (Worker, error)
	// Close removes any workers that are left. Call it only after Open has succeeded.
	Close() error
}

// A Worker runs one trial at a time.
type Worker interface {
	// Node names the worker's node. Workers on one node share its image cache.
	Node() string
	// Run leaves the trial's record and output in dir. Any error but a [*trial.Error]
	// means that the worker is lost.
	Run(ctx context.Context, t trial.Trial, dir string) error
	Close()
}

// errNotStarted marks the error of a worker that was lost before it received the trial.
var errNotStarted = errors.New("the trial was not started")

// A Batch is a set of trials to run. A limit of zero means no limit.
type Batch struct {
	Tasks *Tasks
	// Request is the batch's, which each task amends.
	Request policy.Request
	Dir     *Dir
	Repeat  int
	Seed    int64
	// Labels go on every trial. A task's own label of the same name wins.
	Labels map[string]string

	// NewWorker returns a new worker. If there is no room for one, its error's cause is [trial.Busy].
	NewWorker func(context.Context) (Worker, error)
	Parallel  int
	// Retries is how often a trial is run again after the infrastructure has failed it.
	Retries int

	// Deadline ends the running trials. MaxTokens refuses their further requests, and MaxFailures lets them finish.
	Deadline    time.Duration
	MaxTokens   int
	MaxFailures int
	// Patience is how long to go on with no worker at all.
	Patience time.Duration

	// Progress is called several times a second, and Notify with messages for the user. Calls never overlap.
	Progress func(Counts)
	Notify   func(string)
}

// Counts are a batch's totals, which include the trials of earlier runs.
type Counts struct {
	Total, Passed, Flagged, Failed, Errors int
	// Earlier is how many had their result before this run.
	Earlier int
	Running int
	// Retries counts the attempts of this run that the infrastructure failed.
	Retries int
	Tokens  int
	Elapsed time.Duration
}

// Done returns how many trials have their result.
func (c Counts) Done() int { return c.Judged() + c.Errors }

// Judged returns how many trials say something of their task.
func (c Counts) Judged() int { return c.Passed + c.Flagged + c.Failed }

// Rate returns how many trials this run has done in a second.
func (c Counts) Rate() float64 {
	return float64(c.Done()-c.Earlier) / max(c.Elapsed, time.Millisecond).Seconds()
}

// Add counts a result.
func (c *Counts) Add(r Result) {
	c.Tokens += r.Tokens.Total()
	switch r.Status {
	case Passed:
		c.Passed++
	case Flagged:
		c.Flagged++
	case Errored:
		c.Errors++
	default:
		c.Failed++
	}
}

// A Summary is what a batch has come to.
type Summary struct {
	Counts
	PassRate PassRate
}

// A LimitError is the error of a batch that one of its limits has stopped.
type LimitError string

func (e LimitError) Error() string { return string(e) }

var errFinished = errors.New("every trial has its result")

// A tally counts one task's results in little memory.
type tally struct{ passed, others, errors int32 }

// A run is one call of [Batch.Run].
type run struct {
	Batch
	budgetSecret string
	began        time.Time
	// abort ends the running trials. stopStarting only keeps more from starting.
	abort, stopStarting context.CancelCauseFunc
	contents            *contents

	mu           sync.Mutex
	queue        *queue
	counts       Counts
	byTask       []tally
	pins         pins
	workers      map[string]int // by node, with no zeros
	hadWorker    bool
	lastWorkerAt time.Time // when there last was a worker
	lastStartErr string
	notified     map[string]time.Time // when each message was last sent
	writeErr     error                // from writing the results file
}

// Run runs the trials that have no result yet. The error says why some still have none.
func (b Batch) Run(ctx context.Context) (Summary, error) {
	r := &run{Batch: b, began: time.Now(), lastWorkerAt: time.Now(), queue: newQueue(b.Tasks, b.Repeat), workers: map[string]int{}, notified: map[string]time.Time{}}
	r.counts.Total = b.Tasks.Len() * b.Repeat
	r.contents, r.pins = &contents{request: b.Request, known: map[hash]fingerprint{}}, pins{b.Request, map[hash]string{}}
	if b.MaxTokens > 0 {
		r.budgetSecret = budgetSecret(b.Dir.ID)
	}
	r.byTask = make([]tally, b.Tasks.Len())
	if err := r.readContents(ctx); err != nil {
		return Summary{}, err
	}
	if err := b.Dir.resume(r.countEarlier); err != nil {
		return Summary{}, err
	}
	r.counts.Earlier = r.counts.Done()
	if r.counts.Earlier > 0 {
		b.Notify(fmt.Sprintf("resuming: %d of %d trials have their result", r.counts.Earlier, r.counts.Total))
	}

	ctx, r.abort = context.WithCancelCause(ctx)
	defer r.abort(nil)
	if b.Deadline > 0 {
		timer := time.AfterFunc(b.Deadline, func() { r.abort(LimitError(fmt.Sprintf("the --deadline of %s has passed", b.Deadline))) })
		defer timer.Stop()
	}
	starting, stopStarting := context.WithCancelCause(ctx)
	r.stopStarting = stopStarting
	r.checkLimits()

	var slots sync.WaitGroup
	for range min(b.Parallel, r.counts.Total-r.counts.Done()) {
		slots.Go(func() { r.runSlot(ctx, starting) })
	}
	ended := make(chan struct{})
	go func() { slots.Wait(); close(ended) }()
	for tick := time.Tick(200 * time.Millisecond); ; {
		select {
		case <-tick:
			r.tick()
		case <-ended:
			if r.counts.Done() == r.counts.Total {
				return r.summary(), nil
			}
			if ctx.Err() != nil {
				return r.summary(), context.Cause(ctx)
			}
			return r.summary(), context.Cause(starting)
		}
	}
}

// readContents notes what every task is given before any runs, so that an edit cannot fall between two.
func (r *run) readContents(ctx context.Context) error {
	for i := range r.Tasks.Len() {
		task, err := r.Tasks.Get(i)
		if err != nil {
			return err
		}
		if _, err := r.contents.digest(task); err != nil {
			return fmt.Errorf("read the files of the task %q: %w", task.ID, err)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

// count adds the result of the i'th task to the totals. The caller holds r.mu.
func (r *run) count(i int, result Result) {
	r.counts.Add(result)
	switch result.Status {
	case Passed:
		r.byTask[i].passed++
	case Errored:
		r.byTask[i].errors++
	default:
		r.byTask[i].others++
	}
}

func (r *run) summary() Summary {
	s := Summary{Counts: r.counts}
	s.Elapsed = time.Since(r.began)
	for _, t := range r.byTask {
		s.PassRate.AddTask(Counts{Passed: int(t.passed), Failed: int(t.others), Errors: int(t.errors)})
	}
	return s
}

// countEarlier counts a result of an earlier run, unless its trial is no longer wanted.
func (r *run) countEarlier(result Result) error {
	i, known := r.Tasks.find(result.ID)
	if !known || result.Trial < 1 || result.Trial > r.Repeat {
		return nil
	}
	task, err := r.Tasks.Get(i)
	if err != nil {
		return err
	}
	content, err := r.contents.digest(task)
	switch {
	case err != nil:
		return err
	case task.Harbor != "" && (result.ContentDigest != content || !identifyTask(task).matches(result.TaskDigest, result.EnvFingerprint)):
		return fmt.Errorf("the task %q has changed or moved since this result: undo that, or choose another --out", task.ID)
	case result.ContentDigest != "" && result.ContentDigest != content:
		return fmt.Errorf("the workspace, an input or a verifier's file of the task %q has changed since this result: undo that, or choose another --out", task.ID)
	case !identifyTask(task).matches(result.TaskDigest, result.EnvFingerprint):
		return fmt.Errorf("the task %q, on line %d of its file, has changed since this result: give it a new id, or choose another --out", task.ID, r.Tasks.index[i].line)
	case r.queue.isDone(i, result.Trial):
		return fmt.Errorf("trial %d of %q has an earlier line too: remove one", result.Trial, task.ID)
	}
	r.queue.markDone(i, result.Trial)
	r.count(i, result)
	if result.Status != Errored {
		r.pins.add(task, result)
		return r.pins.addImages(result)
	}
	return nil
}

// checkLimits stops starting trials once a limit is reached. The caller holds r.mu.
func (r *run) checkLimits() {
	switch t := r.counts; {
	case t.Done() == t.Total:
		r.stopStarting(errFinished)
	case r.MaxTokens > 0 && t.Tokens >= r.MaxTokens:
		r.stopStarting(LimitError(fmt.Sprintf("%d tokens are used, and --max-tokens is %d", t.Tokens, r.MaxTokens)))
	case r.MaxFailures > 0 && t.Done()-t.Passed >= r.MaxFailures:
		r.stopStarting(LimitError(fmt.Sprintf("%d trials have not passed, and --max-failures is %d", t.Done()-t.Passed, r.MaxFailures)))
	}
}

// tick reports progress, and gives up if there has been no worker for too long.
func (r *run) tick() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.workers) > 0 {
		r.lastWorkerAt = time.Now()
	} else if r.Patience > 0 && time.Since(r.lastWorkerAt) > r.Patience {
		r.stopStarting(LimitError(fmt.Sprintf("there has been no worker for the --patience of %s: %s", r.Patience, r.lastStartErr)))
	}
	r.counts.Elapsed = time.Since(r.began)
	r.Progress(r.counts)
}

// notify sends the user a message, unless the same one was sent in the last minute.
func (r *run) notify(format string, args ...any) {
	const quiet, remembered = time.Minute, 1000
	message := fmt.Sprintf(format, args...)
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.notified) == remembered {
		clear(r.notified)
	}
	if time.Since(r.notified[message]) > quiet {
		r.notified[message] = time.Now()
		r.Notify(message)
	}
}

// seedOf gives each trial a seed that depends on nothing but its arguments, and that
// fits the narrowest type in which libraries take one.
func seedOf(batch int64, id string, number int) uint32 {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %s", batch, number, id))
	return binary.BigEndian.Uint32(sum[:]) >> 1
}
