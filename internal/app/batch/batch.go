// Package batch runs many trials, on this machine or on a Nomad cluster, and keeps
// one result of each whatever fails meanwhile.
//
// A batch has some slots. Each hires a [Worker], runs trials on it one after
// another, and hires another if that is lost.
package batch

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/node/trial"
)

// A Worker runs one trial at a time.
type Worker interface {
	// Node names the machine, whose workers share their images.
	Node() string
	// Run leaves the trial's record and output in dir. Any error but a [*trial.Error]
	// means that the worker is lost.
	Run(ctx context.Context, t trial.Trial, dir string) error
	Close()
}

// errUnsent is in the error of a worker that was lost before it had the trial.
var errUnsent = errors.New("the trial was not started")

// A Batch is trials to run. Zero bounds are none.
type Batch struct {
	Tasks  *Tasks
	Dir    *Dir
	Repeat int
	Seed   int64
	// Labels are every trial's, unless its task has another value.
	Labels map[string]string

	// Hire returns a new worker. If there is no room for one, its error's cause is [trial.Busy].
	Hire     func(context.Context) (Worker, error)
	Parallel int
	// Retries is how often a trial is run again after the infrastructure has failed it.
	Retries int

	// Deadline ends the running trials. The next two let those finish.
	Deadline    time.Duration
	MaxTokens   int
	MaxFailures int
	// Patience is how long to go on with no worker at all.
	Patience time.Duration

	// Show is called several times a second, and Say with news. Calls never overlap.
	Show func(Tally)
	Say  func(string)
}

// A Tally counts trials, those of earlier runs included.
type Tally struct {
	Total, Passed, Failed, Errors int
	// Earlier is how many had their result before this run.
	Earlier int
	Running int
	// Retries counts the attempts of this run that the infrastructure failed.
	Retries int
	Tokens  int
	Elapsed time.Duration
}

// Done returns how many trials have their result.
func (t Tally) Done() int { return t.Passed + t.Failed + t.Errors }

// Rate returns how many trials this run has done in a second.
func (t Tally) Rate() float64 {
	return float64(t.Done()-t.Earlier) / max(t.Elapsed, time.Millisecond).Seconds()
}

// Add counts a result.
func (t *Tally) Add(r Result) {
	switch t.Tokens += r.Tokens.Total(); r.Status {
	case Passed:
		t.Passed++
	case Failed:
		t.Failed++
	default:
		t.Errors++
	}
}

// A Bound is the error of a batch that one of its bounds has stopped.
type Bound string

func (b Bound) Error() string { return string(b) }

var errFinished = errors.New("every trial has its result")

// A run is one call of [Batch.Run].
type run struct {
	Batch
	began time.Time
	// abort ends the running trials. Halt only keeps more from starting.
	abort, halt context.CancelCauseFunc

	mu        sync.Mutex
	queue     *queue
	tally     Tally
	workers   map[string]int // by node, with no zeros
	everHired bool
	lastHeld  time.Time // when there last was a worker
	whyIdle   string
	said      map[string]time.Time
	broken    error // of the results file
}

// Run runs the trials that have no result yet. The error says why some still have none.
func (b Batch) Run(ctx context.Context) (Tally, error) {
	r := &run{Batch: b, began: time.Now(), lastHeld: time.Now(), queue: newQueue(b.Tasks, b.Repeat), workers: map[string]int{}, said: map[string]time.Time{}}
	r.tally.Total = b.Tasks.Len() * b.Repeat
	if err := b.Dir.resume(r.recall); err != nil {
		return Tally{}, err
	}
	if r.tally.Earlier = r.tally.Done(); r.tally.Earlier > 0 {
		b.Say(fmt.Sprintf("resuming: %d of %d trials have their result", r.tally.Earlier, r.tally.Total))
	}

	ctx, r.abort = context.WithCancelCause(ctx)
	defer r.abort(nil)
	if b.Deadline > 0 {
		defer time.AfterFunc(b.Deadline, func() { r.abort(Bound(fmt.Sprintf("the --deadline of %s has passed", b.Deadline))) }).Stop()
	}
	starting, halt := context.WithCancelCause(ctx)
	r.halt = halt
	r.checkBounds()

	var slots sync.WaitGroup
	for range min(b.Parallel, r.tally.Total-r.tally.Done()) {
		slots.Go(func() { r.fill(ctx, starting) })
	}
	ended := make(chan struct{})
	go func() { slots.Wait(); close(ended) }()
	for tick := time.Tick(200 * time.Millisecond); ; {
		select {
		case <-tick:
			r.watch()
		case <-ended:
			if r.tally.Elapsed = time.Since(r.began); r.tally.Done() == r.tally.Total {
				return r.tally, nil
			} else if ctx.Err() != nil {
				return r.tally, context.Cause(ctx)
			}
			return r.tally, context.Cause(starting)
		}
	}
}

// recall counts a result of an earlier run, unless its trial is no longer wanted.
func (r *run) recall(result Result) error {
	i, known := r.Tasks.find(result.ID)
	if !known || result.Trial < 1 || result.Trial > r.Repeat {
		return nil
	}
	task, err := r.Tasks.Get(i)
	done := r.queue.isDone(i, result.Trial)
	switch {
	case err != nil:
		return err
	case digestOf(task) != result.TaskDigest:
		return fmt.Errorf("the task %q, on line %d of its file, has changed since this result: give it a new id, or choose another --out", task.ID, r.Tasks.index[i].line)
	case *done:
		return fmt.Errorf("trial %d of %q has an earlier line too: remove one", result.Trial, task.ID)
	}
	*done = true
	r.tally.Add(result)
	return nil
}

// checkBounds is called with the lock held.
func (r *run) checkBounds() {
	switch t := r.tally; {
	case t.Done() == t.Total:
		r.halt(errFinished)
	case r.MaxTokens > 0 && t.Tokens >= r.MaxTokens:
		r.halt(Bound(fmt.Sprintf("%d tokens are used, and --max-tokens is %d", t.Tokens, r.MaxTokens)))
	case r.MaxFailures > 0 && t.Failed+t.Errors >= r.MaxFailures:
		r.halt(Bound(fmt.Sprintf("%d trials have not passed, and --max-failures is %d", t.Failed+t.Errors, r.MaxFailures)))
	}
}

func (r *run) watch() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.workers) > 0 {
		r.lastHeld = time.Now()
	} else if r.Patience > 0 && time.Since(r.lastHeld) > r.Patience {
		r.halt(Bound(fmt.Sprintf("there has been no worker for the --patience of %s: %s", r.Patience, r.whyIdle)))
	}
	r.tally.Elapsed = time.Since(r.began)
	r.Show(r.tally)
}

// say passes on news, unless another slot has just had the same.
func (r *run) say(format string, args ...any) {
	const quiet, remembered = time.Minute, 1000
	news := fmt.Sprintf(format, args...)
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.said) == remembered {
		clear(r.said)
	}
	if time.Since(r.said[news]) > quiet {
		r.said[news] = time.Now()
		r.Say(news)
	}
}

// seedOf gives each trial a seed that depends on nothing but its arguments, and that
// fits the narrowest type in which libraries take one.
func seedOf(batch int64, id string, number int) uint32 {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %d %s", batch, number, id))
	return binary.BigEndian.Uint32(sum[:]) >> 1
}
