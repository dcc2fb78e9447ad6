package batch

import "slices"

// A ticket is a trial that has no result yet.
type ticket struct {
	task, number int
	// attempts and tokens are what earlier tries have come to.
	attempts int
	tokens   Tokens
	// failedOn is the node of the last try, if that kept its worker.
	failedOn string
}

// A queue hands out trials so that each baseline is pulled to as few nodes as can
// be. A node stays with a baseline until its trials are all taken, and then opens
// one that no node has. Only when there is none does it help another node.
//
// It is not safe for concurrent use.
type queue struct {
	repeat   int
	done     []bool // by task, then number
	unopened [][]int32
	at       map[string]*lane // by node
	again    []ticket
}

// A lane is the trials of one baseline that have not been handed out.
type lane struct {
	tasks  []int32
	number int // the last that was handed out of tasks[0]
}

func newQueue(tasks *Tasks, repeat int) *queue {
	return &queue{repeat: repeat, done: make([]bool, tasks.Len()*repeat), unopened: tasks.baselines, at: map[string]*lane{}}
}

// isDone points to whether a trial had its result before this run.
func (q *queue) isDone(task, number int) *bool { return &q.done[task*q.repeat+number-1] }

// putBack makes a trial the next to be taken.
func (q *queue) putBack(t ticket) { q.again = append(q.again, t) }

// take returns a trial for a worker on a node, if any is left. Unless that is the only
// node at work, it leaves to the others what has just failed there: a node that fails
// everything would use up all the retries.
func (q *queue) take(node string, only bool) (ticket, bool) {
	if i := slices.IndexFunc(q.again, func(t ticket) bool { return only || t.failedOn != node }); i >= 0 {
		t := q.again[i]
		q.again = slices.Delete(q.again, i, i+1)
		return t, true
	}
	for {
		l := q.at[node]
		if l == nil || len(l.tasks) == 0 {
			if l = q.nextLane(); l == nil {
				return ticket{}, false
			}
			q.at[node] = l
		}
		t := ticket{task: int(l.tasks[0]), number: l.number + 1}
		if l.number++; l.number == q.repeat {
			l.tasks, l.number = l.tasks[1:], 0
		}
		if !*q.isDone(t.task, t.number) {
			return t, true
		}
	}
}

func (q *queue) nextLane() (longest *lane) {
	if len(q.unopened) > 0 {
		l := &lane{tasks: q.unopened[0]}
		q.unopened = q.unopened[1:]
		return l
	}
	most := 0
	for _, l := range q.at {
		if left := len(l.tasks)*q.repeat - l.number; left > most {
			longest, most = l, left
		}
	}
	return longest
}
