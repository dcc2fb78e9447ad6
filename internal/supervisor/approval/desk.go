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
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// People read these, and a workload must not be able to bury them.
const (
	maxWaiting = 16
	maxAsked   = 1000
)

// A Desk holds one task's waiting requests. The zero value is ready, and safe for
// concurrent use.
type Desk struct {
	mu      sync.Mutex
	waiting []*Ticket // oldest first
	asked   int
}

// A Ticket is a request that has been put on a desk.
type Ticket struct {
	control.ApprovalRequest
	desk    *Desk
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

// Submit completes a request from the rule that marks it, and puts it on the desk.
// The caller must Wait on the ticket.
func (d *Desk) Submit(r control.ApprovalRequest, rule plan.Approval) (*Ticket, error) {
	r.Nonce, r.Approvers = rand.Text(), slices.Sorted(maps.Keys(rule.Approvers))
	r.Deadline = time.Now().Add(rule.Timeout).UTC()

	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case len(d.waiting) == maxWaiting:
		return nil, fmt.Errorf("%d requests are waiting for approval, which is the limit; wait for those", maxWaiting)
	case d.asked == maxAsked:
		return nil, fmt.Errorf("the task has asked for approval %d times, which is the limit", maxAsked)
	}
	t := &Ticket{ApprovalRequest: r, desk: d, rule: rule, decided: make(chan Outcome, 1)}
	d.waiting = append(d.waiting, t)
	d.asked++
	return t, nil
}

// Wait returns the decision. Without one by the deadline, or by the end of ctx, the
// request is denied.
func (t *Ticket) Wait(ctx context.Context) Outcome {
	select {
	case outcome := <-t.decided:
		return outcome
	case <-time.After(time.Until(t.Deadline)):
		t.desk.settle(t, Outcome{Reason: fmt.Sprintf("nobody decided within %s", t.rule.Timeout)})
	case <-ctx.Done():
		t.desk.settle(t, Outcome{Reason: "the workload stopped waiting"})
	}
	return <-t.decided
}

// settle takes a ticket off the desk, and reports whether it was still there.
func (d *Desk) settle(t *Ticket, outcome Outcome) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := slices.Index(d.waiting, t)
	if i >= 0 {
		d.waiting = slices.Delete(d.waiting, i, i+1)
		t.decided <- outcome
	}
	return i >= 0
}

func (d *Desk) tickets() []*Ticket {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.waiting)
}

// Waiting lists the requests on the desk, oldest first.
func (d *Desk) Waiting() (requests []control.ApprovalRequest) {
	for _, t := range d.tickets() {
		requests = append(requests, t.ApprovalRequest)
	}
	return requests
}

// Decide ends a request's wait, if one of its approvers signed the decision.
func (d *Desk) Decide(decision control.ApprovalDecision) error {
	for _, t := range d.tickets() {
		if t.ID() != decision.ID {
			continue
		}
		name, ok := t.Signer(decision, t.rule.Approvers)
		if !ok {
			return fmt.Errorf("the decision is not signed by an approver of this request: the policy names %s", strings.Join(t.Approvers, ", "))
		}
		outcome := Outcome{Approved: decision.Approve, Approver: name, Reason: name + " denied it"}
		if decision.Approve {
			outcome.Reason = name + " approved it"
		}
		if d.settle(t, outcome) {
			return nil
		}
	}
	return NotWaiting(decision.ID)
}

// NotWaiting is the error for an ID that no request on a desk has.
func NotWaiting(id string) error {
	return fmt.Errorf("no request %.64q is waiting: it may have been decided, or have run out of time", id)
}
