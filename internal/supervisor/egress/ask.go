package egress

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/gateway"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// People read requests for hosts, and a workload must not be able to flood them.
const (
	maxWaitingAsks = 8
	maxAsks        = 100
	askBurst       = 8
	askInterval    = 30 * time.Second
	// askTimeout is how long a request waits for an operator. A refusal stands for as long.
	askTimeout = 15 * time.Minute
)

// A HostRequests holds a workload's requests for hosts. A request outlasts the connection that
// made it, since an agent's tools time out, and asking again joins it. It is safe for concurrent use.
type HostRequests struct {
	access *liveAccess
	// offered is false for a sandbox that nobody watches, such as a verifier or a trial.
	offered bool
	log     func(record.Event)
	limiter *rate.Limiter

	mu  sync.Mutex
	all []*hostRequest // oldest first
}

type hostRequest struct {
	control.HostRequest
	to      plan.Endpoint
	decided chan struct{}
	// These are set before decided is closed.
	answer    string
	granted   bool
	refusedAt time.Time // zero unless a person refused
}

func newHostRequests(access *liveAccess, offered bool, log func(record.Event)) *HostRequests {
	return &HostRequests{access: access, offered: offered, log: log, limiter: rate.NewLimiter(rate.Every(askInterval), askBurst)}
}

// check fails unless somebody could grant a destination.
func (q *HostRequests) check(d plan.Destination) error {
	access := q.access.get()
	if p := access.Permission; !q.offered || p != nil && !p.HasOperators {
		return wire.Denied.Errorf("nobody can grant this sandbox a host while it runs")
	}
	return wire.Denied.Wrap(access.CheckGrant(d))
}

// hint returns what to add to a denial, if asking could change it.
func (q *HostRequests) hint(code plan.DenialCode, to plan.Endpoint) string {
	if code != plan.DenyNotAllowed {
		return ""
	}
	for _, entry := range []string{to.Entry(), to.String()} { // a profile may permit only one of the web's ports
		if d, err := plan.ParseDestination(entry); err == nil && q.check(d) == nil {
			return "; or, " + plan.RequestHint(d.String())
		}
	}
	return ""
}

// parseAsked takes one host, with one port or none, so that an operator grants no more than meets the eye.
func parseAsked(entry string) (plan.Destination, plan.Endpoint, error) {
	d, err := plan.ParseDestination(entry)
	if err != nil {
		return d, plan.Endpoint{}, wire.Invalid.Wrap(err)
	}
	to, single := d.WithDefaultHTTPSPort().Endpoint()
	if !single {
		return d, to, wire.Invalid.Errorf("ask for one host and at most one port, and not for %q", d)
	}
	return d, to, nil
}

// serveAsk answers when the request is decided, or the gateway has stopped waiting.
func (q *HostRequests) serveAsk(ctx context.Context, ask gateway.Ask, stream *wire.Stream) error {
	d, to, err := parseAsked(ask.Host)
	if err != nil {
		return err
	}
	reason := strings.Join(strings.Fields(ask.Reason), " ")
	if reason == "" || len(reason) > 3*gateway.MaxAskReason { // JSON has replaced each invalid byte with three
		return wire.Invalid.Errorf("give a reason of at most %d bytes as the request's body", gateway.MaxAskReason)
	}
	if q.access.get().Connect(to).Allow {
		return stream.Send(d.String() + " is allowed already")
	}
	if err := q.check(d); err != nil {
		return err
	}
	r, isNew, err := q.submit(control.HostRequest{Host: d, Reason: printable(reason, gateway.MaxAskReason)}, to)
	if err != nil {
		return err
	}
	if isNew {
		q.log(r.event(fmt.Sprintf("the workload says %q", r.Reason)))
		time.AfterFunc(askTimeout, func() {
			q.decide(func(other *hostRequest) bool { return other == r }, false, "", "nobody decided within "+plan.FormatDuration(askTimeout))
		})
	}
	select {
	case <-r.decided:
	case <-stream.UntilHangUp(ctx).Done():
		return nil
	}
	if !r.granted {
		return wire.Denied.Errorf("%s is not granted: %s", d, r.answer)
	}
	return stream.Send(fmt.Sprintf("%s is granted: %s", d, r.answer))
}

func (q *HostRequests) submit(asked control.HostRequest, to plan.Endpoint) (r *hostRequest, isNew bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range q.all {
		if r.Host == asked.Host && (r.isWaiting() || time.Since(r.refusedAt) < askTimeout) {
			return r, false, nil
		}
	}
	switch {
	case len(q.waitingLocked()) == maxWaitingAsks:
		return nil, false, wire.Limit.Errorf("%d requests for hosts are waiting, which is the limit; wait for those", maxWaitingAsks)
	case len(q.all) == maxAsks:
		return nil, false, wire.Limit.Errorf("the task has asked for a host %d times, which is the limit", maxAsks)
	case !q.limiter.Allow():
		return nil, false, wire.Limit.Errorf("the task asks for hosts too often; try again in %s", askInterval)
	}
	asked.ID, asked.At = strings.ToLower(rand.Text()[:12]), time.Now().UTC()
	asked.Deadline = asked.At.Add(askTimeout)
	r = &hostRequest{HostRequest: asked, to: to, decided: make(chan struct{})}
	q.all = append(q.all, r)
	return r, true, nil
}

func (r *hostRequest) isWaiting() bool { return r.answer == "" }

func (r *hostRequest) event(reason string) record.Event {
	return record.Event{Type: record.TypeHostRequest, Source: record.Host, Approval: r.ID, Host: string(r.to.Host), Port: r.to.Port, Reason: reason}
}

// Waiting lists the requests that nobody has decided on, oldest first.
func (q *HostRequests) Waiting() []control.HostRequest {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.waitingLocked()
}

func (q *HostRequests) waitingLocked() (waiting []control.HostRequest) {
	for _, r := range q.all {
		if r.isWaiting() {
			waiting = append(waiting, r.HostRequest)
		}
	}
	return waiting
}

// Answer decides the requests for the hosts of a grant or a refusal.
func (q *HostRequests) Answer(o control.CheckedOrder) {
	granted, answer := o.Kind == control.OrderGrant, o.By+" refused it"
	if granted {
		answer = fmt.Sprintf("%s granted it for %s", o.By, plan.FormatDuration(o.For))
	}
	if o.Reason != "" {
		answer += fmt.Sprintf(" (%s)", printable(o.Reason, control.MaxReason))
	}
	q.decide(func(r *hostRequest) bool { return o.Answers(r.HostRequest) }, granted, o.By, answer)
}

func (q *HostRequests) decide(match func(*hostRequest) bool, granted bool, by, answer string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range q.all {
		if !r.isWaiting() || !match(r) {
			continue
		}
		r.granted, r.answer = granted, answer
		e := r.event(answer)
		e.Verdict, e.Approver = record.Allow, by
		if !granted {
			e.Verdict, e.Code = record.Deny, plan.DenyNotGranted
		}
		if !granted && by != "" {
			r.refusedAt = time.Now()
		}
		q.log(e)
		close(r.decided)
	}
}
