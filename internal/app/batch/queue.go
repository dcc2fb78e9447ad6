package batch

import "slices"

// A pendingTrial is a trial that has no result yet.
type pendingTrial struct {
	task, number int
	// attempts and tokens are the totals of its earlier attempts.
	attempts int
	tokens   Tokens
	// failedOn is the node on which the last attempt failed, unless the worker was lost.
	failedOn string
}

// A queue hands out trials so that each baseline (an image or a snapshot) is pulled to as
// few nodes as possible. A node takes all the trials of one baseline, and then moves to a
// baseline that no node has started. When there is none, it shares the longest one left.
//
// It is not safe for concurrent use.
type queue struct {
	repeat    int
	done      []bool // by task, then number
	unstarted [][]int32
	current   map[string]*baselineQueue // by node
	retries   []pendingTrial
}

// A baselineQueue is the trials of one baseline that have not been handed out.
type baselineQueue struct {
	tasks  []int32
	number int // the last that was handed out of tasks[0]
}

func newQueue(tasks *Tasks, repeat int) *queue {
	return &queue{repeat: repeat, done: make([]bool, tasks.Len()*repeat), unstarted: tasks.baselines, current: map[string]*baselineQueue{}}
}

// isDone reports whether a trial had its result before this run.
func (q *queue) isDone(task, number int) bool { return q.done[task*q.repeat+number-1] }

func (q *queue) markDone(task, number int) { q.done[task*q.repeat+number-1] = true }

// requeue makes a trial the next to be taken.
func (q *queue) requeue(t pendingTrial) { q.retries = append(q.retries, t) }

// take returns a trial for a worker on a node, if any is left. A trial that has just
// failed on that node is left for the others, unless there are none: otherwise a node that
// fails everything would use up all the retries.
func (q *queue) take(node string, onlyNode bool) (pendingTrial, bool) {
	if i := slices.IndexFunc(q.retries, func(t pendingTrial) bool { return onlyNode || t.failedOn != node }); i >= 0 {
		t := q.retries[i]
		q.retries = slices.Delete(q.retries, i, i+1)
		return t, true
	}
	for {
		b := q.current[node]
		if b == nil || len(b.tasks) == 0 {
			b = q.nextBaseline()
			if b == nil {
				return pendingTrial{}, false
			}
			q.current[node] = b
		}
		t := pendingTrial{task: int(b.tasks[0]), number: b.number + 1}
		b.number++
		if b.number == q.repeat {
			b.tasks, b.number = b.tasks[1:], 0
		}
		if !q.isDone(t.task, t.number) {
			return t, true
		}
	}
}

func (q *queue) nextBaseline() (longest *baselineQueue) {
	if len(q.unstarted) > 0 {
		b := &baselineQueue{tasks: q.unstarted[0]}
		q.unstarted = q.unstarted[1:]
		return b
	}
	most := 0
	for _, b := range q.current {
		if left := len(b.tasks)*q.repeat - b.number; left > most {
			longest, most = b, left
		}
	}
	return longest
}
