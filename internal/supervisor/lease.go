package supervisor

import (
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// resumePoll is how often a sandbox that expired while paused is checked for having resumed.
const resumePoll = time.Second

// A lease is a sandbox's labels and expiry, which callers change together. It ends or
// pauses the sandbox when the expiry is due. It is safe for concurrent use.
type lease struct {
	lifecycle *lifecycle
	fixed     map[string]string // the labels that the sandbox started with

	mu        sync.Mutex
	labels    map[string]string // replaced, never modified
	expiry    control.Expiry
	expiresAt time.Time   // zero if there is no expiry
	timer     *time.Timer // calls expire
	// overdue is set if the expiry came while the clock was stopped. It starts again on resuming.
	overdue bool
}

func newLease(l *lifecycle, labels map[string]string) *lease {
	return &lease{lifecycle: l, fixed: labels, labels: labels}
}

// describe fills in the labels and the expiry of a description that has its deadline.
func (l *lease) describe(d *control.Description) {
	l.mu.Lock()
	defer l.mu.Unlock()
	d.Labels, d.ExpiresAt, d.Pauses = l.labels, d.Deadline, l.expiry.Pause
	if !l.expiresAt.IsZero() && l.expiresAt.Before(d.Deadline) {
		d.ExpiresAt = l.expiresAt.UTC()
	}
}

// save puts in a move the labels that callers have set, and the expiry.
func (l *lease) save(move *snapshot.Move) {
	l.mu.Lock()
	defer l.mu.Unlock()
	move.Labels, move.Expiry = maps.Clone(l.labels), l.expiry
	maps.DeleteFunc(move.Labels, func(name, _ string) bool {
		_, isFixed := l.fixed[name]
		return isFixed
	})
	if !l.expiresAt.IsZero() {
		move.ExpiresIn = time.Until(l.expiresAt)
		if move.ExpiresIn <= 0 { // it fell due while the clock was stopped, and so starts again
			move.ExpiresIn = l.expiry.After
		}
	}
}

// inheritLabels is called before any other method.
func (l *lease) inheritLabels(move *snapshot.Move) {
	l.labels = maps.Collect(maps.All(move.Labels))
	maps.Copy(l.labels, l.fixed)
}

// resumeExpiry lets the expiry of a sandbox that has moved run on, unless a caller has just set one.
func (l *lease) resumeExpiry(move *snapshot.Move) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if move.ExpiresIn > 0 && l.timer == nil {
		l.expiry, l.expiresAt = move.Expiry, time.Now().Add(move.ExpiresIn)
		l.setTimer(move.ExpiresIn)
	}
}

// allLabels returns the labels, which the caller must not change.
func (l *lease) allLabels() map[string]string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.labels
}

// recordedLabels returns the labels for the result, which are those without a leading dot.
func (l *lease) recordedLabels() map[string]string {
	labels := maps.Clone(l.allLabels())
	maps.DeleteFunc(labels, func(name, _ string) bool { return strings.HasPrefix(name, ".") })
	return labels
}

// amend makes all of an amendment's changes, or none.
func (l *lease) amend(a control.Amendment) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for name, value := range a.If {
		if l.labels[name] != value {
			return wire.Conflict.Errorf("the sandbox's labels are not as expected")
		}
	}
	labels, err := l.changedLabels(a.Labels)
	if err != nil {
		return err
	}
	if a.ReplaceSaved {
		if err := l.lifecycle.saver.discardOrigin(); err != nil {
			return err
		}
	}
	l.labels = labels

	e := a.Expiry
	if e == nil || e.Extend && time.Until(l.expiresAt) > e.After {
		return nil
	}
	l.expiry, l.expiresAt, l.overdue = *e, time.Time{}, false
	if e.After != 0 {
		l.expiresAt = time.Now().Add(e.After)
		l.setTimer(e.After)
	}
	return nil
}

// changedLabels returns a copy of the labels with changes made. The caller holds mu.
func (l *lease) changedLabels(changes map[string]string) (map[string]string, error) {
	labels := map[string]string{}
	maps.Copy(labels, l.labels)
	for name, value := range changes {
		_, isFixed := l.fixed[name]
		switch {
		case isFixed || strings.HasPrefix(name, "nomad.") || strings.HasPrefix(name, "paddock."):
			return nil, wire.Invalid.Errorf("the label %.100q cannot be changed", name)
		case value == "":
			delete(labels, name)
		default:
			labels[name] = value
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

// setTimer has expire called after d. The caller holds mu.
func (l *lease) setTimer(d time.Duration) {
	if l.timer != nil {
		l.timer.Stop()
	}
	l.timer = time.AfterFunc(d, l.expire)
}

func (l *lease) expire() {
	expiry, due := l.advanceExpiry()
	if !due {
		return
	}
	state := l.lifecycle.state
	message := fmt.Sprintf("the sandbox expired, having been given %s", expiry.After)
	if expiry.Pause {
		ctx := withCause(state.untilOutcome, "its expiry")
		var err error
		if expiry.DropMemory {
			err = l.lifecycle.saveAndEnd(ctx)
		} else {
			err = l.lifecycle.pause(ctx, true)
		}
		if state.hasOutcome() {
			return
		}
		if err != nil {
			l.lifecycle.logState("could not pause: " + sanitize(err).Error())
			err = l.lifecycle.pause(ctx, false)
		}
		if err == nil {
			l.expire() // which now waits for the sandbox to resume
			return
		}
		message += ", and could not be paused: " + err.Error()
	}
	state.end(&ending{outcome: record.Timeout, exit: exitTimeLimit, message: message})
}

// advanceExpiry is called when the timer fires, and reports whether the expiry is due. It
// defers the expiry during a pause and restarts it afterwards, and sets the timer for both.
func (l *lease) advanceExpiry() (expiry control.Expiry, due bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, isStopped := l.lifecycle.clock.stoppedFor()
	switch {
	case l.expiresAt.IsZero() || time.Until(l.expiresAt) > 0: // it was changed just as the timer fired
	case isStopped || l.lifecycle.quarantine.isOn():
		l.overdue = true
		l.setTimer(resumePoll)
	case l.overdue:
		l.expiresAt, l.overdue = time.Now().Add(l.expiry.After), false
		l.setTimer(l.expiry.After)
	default:
		return l.expiry, true
	}
	return l.expiry, false
}
