package supervisor

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// wakePoll is how often a sandbox that expired while paused is looked at.
const wakePoll = time.Second

// A lease is what callers have told the supervisor to remember.
type lease struct {
	mu        sync.Mutex
	labels    map[string]string // replaced, never modified
	expiry    control.Expiry
	expiresAt time.Time   // zero if there is no expiry
	timer     *time.Timer // calls expire
	held      bool
	overdue   bool // it expired while held and paused
}

func (s *supervisor) serveLease(mux wire.Mux) {
	s.lease.labels = s.Labels
	s.undo = append(s.undo, func() {
		s.result.Labels = maps.Clone(s.describe().Labels)
		maps.DeleteFunc(s.result.Labels, func(name, _ string) bool { return strings.HasPrefix(name, ".") })
	})
	control.Describe.Handle(mux, func(context.Context, wire.None) (control.Description, error) { return s.describe(), nil })
	control.Amend.Handle(mux, func(ctx context.Context, a control.Amendment) (control.Description, error) {
		if err := s.awaitStart(ctx); err != nil {
			return control.Description{}, err
		}
		err := s.amend(a)
		return s.describe(), err
	})
}

func (s *supervisor) describe() control.Description {
	d := control.Description{ID: s.ID, Status: s.status(), Plan: s.Plan, ImageDigest: s.Image.Digest, CreatedAt: s.CreatedAt}
	d.Plan.Env = nil
	if s.hasStarted() {
		d.StartedAt = s.result.StartedAt
		d.Deadline = d.StartedAt.Add(s.Plan.Limits.Timeout)
	}
	l := &s.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	d.Labels, d.ExpiresAt, d.Pauses = l.labels, d.Deadline, l.expiry.Pause
	if !l.expiresAt.IsZero() && l.expiresAt.Before(d.Deadline) {
		d.ExpiresAt = l.expiresAt.UTC()
	}
	return d
}

func (s *supervisor) amend(a control.Amendment) error {
	l := &s.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, value := range a.If {
		if l.labels[name] != value {
			return wire.Conflict.Errorf("the sandbox's labels are not as expected")
		}
	}
	labels, err := relabel(s.Labels, l.labels, a.Labels)
	if err != nil {
		return err
	}
	l.labels, l.held = labels, l.held || a.Hold

	e := a.Expiry
	if e == nil || e.Extend && time.Until(l.expiresAt) > e.After {
		return nil
	}
	l.expiry, l.expiresAt, l.overdue = *e, time.Time{}, false
	if e.After != 0 {
		l.expiresAt = time.Now().Add(e.After)
		s.expireIn(e.After)
	}
	return nil
}

// relabel returns the current labels with changes, which must leave the fixed ones alone.
func relabel(fixed, current, changes map[string]string) (map[string]string, error) {
	labels := map[string]string{}
	maps.Copy(labels, current)
	for name, value := range changes {
		if _, isFixed := fixed[name]; isFixed || strings.HasPrefix(name, "nomad.") || strings.HasPrefix(name, "paddock.") {
			return nil, wire.Invalid.Errorf("the label %.100q cannot be changed", name)
		}
		if labels[name] = value; value == "" {
			delete(labels, name)
		}
	}
	size := 0
	for name, value := range labels {
		size += len(name) + len(value)
	}
	if size > control.MaxLabelBytes {
		return nil, wire.Invalid.Errorf("the labels would take %d bytes, more than the limit of %d", size, control.MaxLabelBytes)
	}
	return labels, nil
}

// expireIn needs the lease locked.
func (s *supervisor) expireIn(d time.Duration) {
	if s.lease.timer != nil {
		s.lease.timer.Stop()
	}
	s.lease.timer = time.AfterFunc(d, s.expire)
}

func (s *supervisor) expire() {
	expiry, due := s.dueExpiry()
	if !due {
		return
	}
	message := fmt.Sprintf("the sandbox expired, having been given %s", expiry.After)
	if expiry.Pause {
		err := s.pause(s.running, control.PauseRequest{})
		if err == nil {
			s.expire() // which now waits for it to wake
			return
		}
		message += ", and could not be paused: " + err.Error()
	}
	s.end(&ending{outcome: record.Timeout, exit: outOfTime, message: message})
}

// dueExpiry reports whether the expiry is due, and otherwise sees to the next look.
func (s *supervisor) dueExpiry() (expiry control.Expiry, due bool) {
	l := &s.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	switch paused := s.status() == control.Paused; {
	case l.expiresAt.IsZero() || time.Until(l.expiresAt) > 0: // it has just been moved
	case paused && (l.held || l.expiry.Pause):
		l.overdue = true
		s.expireIn(wakePoll)
	case l.overdue:
		l.expiresAt, l.held, l.overdue = time.Now().Add(l.expiry.After), false, false
		s.expireIn(l.expiry.After)
	default:
		return l.expiry, true
	}
	return l.expiry, false
}
