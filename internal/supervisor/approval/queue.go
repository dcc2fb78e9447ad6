// Package approval holds requests until somebody whom the policy names decides on
// them. Decisions travel over channels that job authors can use too, so they count
// by their signature alone.
package approval

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// People read these, and a workload must not be able to flood them.
const (
	maxWaiting = 16
	maxAsked   = 1000
)

// A Queue holds one task's waiting requests. The zero value is ready, and safe for
// concurrent use.
type Queue struct {
	mu      sync.Mutex
	waiting []*Ticket // oldest first
	asked   int
}

// A Ticket is a request that has been put in a queue.
type Ticket struct {
	control.ApprovalRequest
	queue   *Queue
	rule    plan.Approval
	decided chan Outcome
}

// An Outcome says how a request's wait ended.
type Outcome struct {
	Approved bool
	// Approver is empty if nobody decided.
	Approver string
	Reason   string
}

// Submit completes a request from the rule that marks it, and puts it in the queue.
// The caller must Wait on the ticket.
func (q *Queue) Submit(r control.ApprovalRequest, rule plan.Approval) (*Ticket, error) {
	r.Nonce, r.Approvers = rand.Text(), slices.Sorted(maps.Keys(rule.Approvers))
	r.Deadline = time.Now().Add(rule.Timeout).UTC()

	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case len(q.waiting) == maxWaiting:
		return nil, fmt.Errorf("%d requests are waiting for approval, which is the limit; wait for those", maxWaiting)
	case q.asked == maxAsked:
		return nil, fmt.Errorf("the task has asked for approval %d times, which is the limit", maxAsked)
	}
	t := &Ticket{ApprovalRequest: r, queue: q, rule: rule, decided: make(chan Outcome, 1)}
	q.waiting = append(q.waiting, t)
	q.asked++
	return t, nil
}

// Wait returns the decision. Without one by the deadline, or by the end of ctx, the
// request is denied.
func (t *Ticket) Wait(ctx context.Context) Outcome {
	select {
	case outcome := <-t.decided:
		return outcome
	case <-time.After(time.Until(t.Deadline)):
		t.queue.resolve(t, Outcome{Reason: fmt.Sprintf("nobody decided within %s", t.rule.Timeout)})
	case <-ctx.Done():
		t.queue.resolve(t, Outcome{Reason: "the workload stopped waiting"})
	}
	return <-t.decided
}

// resolve takes a ticket out of the queue, and reports whether it was still there.
func (q *Queue) resolve(t *Ticket, outcome Outcome) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.Index(q.waiting, t)
	if i >= 0 {
		q.waiting = slices.Delete(q.waiting, i, i+1)
		t.decided <- outcome
	}
	return i >= 0
}

func (q *Queue) tickets() []*Ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Clone(q.waiting)
}

// Waiting lists the requests in the queue, oldest first.
func (q *Queue) Waiting() (requests []control.ApprovalRequest) {
	for _, t := range q.tickets() {
		requests = append(requests, t.ApprovalRequest)
	}
	return requests
}

// Decide ends a request's wait, if one of its approvers signed the decision.
func (q *Queue) Decide(decision control.ApprovalDecision) error {
	for _, t := range q.tickets() {
		if t.ID() != decision.ID {
			continue
		}
		name, ok := t.Signer(decision, t.rule.Approvers)
		if !ok {
			return wire.Denied.Errorf("the decision is not signed by an approver of this request: the policy names %s", strings.Join(t.Approvers, ", "))
		}
		outcome := Outcome{Approved: decision.Approve, Approver: name, Reason: name + " denied it"}
		if decision.Approve {
			outcome.Reason = name + " approved it"
		}
		wasWaiting := q.resolve(t, outcome)
		if wasWaiting {
			return nil
		}
	}
	return control.NotWaiting(decision.ID)
}
