package supervisor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// changeTimeout bounds a pause, a snapshot or a reset. They may copy a whole disk.
	changeTimeout = 30 * time.Minute
	// freezeTimeout is how long a workload's processes may take to stop.
	freezeTimeout = 30 * time.Second
)

// A depth says how deeply a sandbox is paused.
type depth = int32

const (
	awake depth = iota
	inMemory
	onDisk
)

var errEnding = wire.Ended.Errorf("the sandbox is ending")

func (s *supervisor) serveState(mux wire.Mux) {
	control.Pause.Handle(mux, func(ctx context.Context, req control.PauseRequest) (wire.None, error) {
		return wire.None{}, fromGuest(s.pause(ctx, req))
	})
	control.Resume.Handle(mux, func(ctx context.Context, _ wire.None) (wire.None, error) {
		return wire.None{}, fromGuest(s.withGuest(ctx, func(*wire.Client) error { return nil }))
	})
	control.Reset.Handle(mux, func(ctx context.Context, _ wire.None) (wire.None, error) {
		return wire.None{}, fromGuest(s.change(ctx, s.reset))
	})
	control.Snapshot.Handle(mux, func(ctx context.Context, req control.SnapshotRequest) (control.SnapshotResponse, error) {
		if err := plan.CheckSnapshotName(req.Name); err != nil {
			return control.SnapshotResponse{}, err
		}
		resp, err := s.snapshot(ctx, req)
		return resp, fromGuest(err)
	})
}

// change runs do with the turn. Once begun it goes on if its caller leaves, and for a
// little while if the sandbox ends, since a change that is cut short loses the machine.
func (s *supervisor) change(ctx context.Context, do func(context.Context) error) error {
	if err := s.awaitStart(ctx); err != nil {
		return err
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-s.running.Done():
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if s.running.Err() != nil {
		return errEnding
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), changeTimeout)
	defer cancel()
	defer context.AfterFunc(s.running, func() { time.AfterFunc(finishTimeout, cancel) })()
	return do(ctx)
}

// withGuest runs use on the agent of the running sandbox, which it wakes if need be, and
// which is not idle meanwhile. What use opened waits through a pause, and breaks at a reset.
func (s *supervisor) withGuest(ctx context.Context, use func(agent *wire.Client) error) error {
	return s.withLife(ctx, func(l *life) error { return use(l.agent) })
}

// withLife is withGuest for those who need more of the machine than its agent.
func (s *supervisor) withLife(ctx context.Context, use func(*life) error) error {
	var l *life
	defer s.activity.begin()()
	err := s.change(ctx, func(ctx context.Context) error {
		l = s.life
		return s.wake(ctx)
	})
	if err != nil {
		return err
	}
	return use(l)
}

// attend relays a connection to a published port, which wakes the sandbox too.
func (s *supervisor) attend(ctx context.Context, relay func()) {
	_ = s.withGuest(ctx, func(*wire.Client) error { // if it fails, the connection is closed
		relay()
		return nil
	})
}

func (s *supervisor) status() control.Status {
	switch {
	case !s.hasStarted():
		return control.Starting
	case s.activity.depth.Load() != awake:
		return control.Paused
	}
	return control.Running
}

func (s *supervisor) recordState(what string) {
	s.log.Add(record.Event{Type: record.TypeState, Source: record.Host, Reason: what})
}

// computer returns the host's cgroup in which the workload computes.
func (s *supervisor) computer() cgroup.Group {
	if s.isVM() {
		return s.groups.machine
	}
	return s.groups.workload
}

func (s *supervisor) pause(ctx context.Context, req control.PauseRequest) error {
	return s.change(ctx, func(ctx context.Context) error { return s.doze(ctx, req.ToDisk, "") })
}

// doze pauses the sandbox, unless it is paused as deeply already. Why is for the record.
func (s *supervisor) doze(ctx context.Context, toDisk bool, why string) error {
	if toDisk && s.isVM() {
		return s.suspend(ctx, why)
	}
	if s.activity.depth.Load() != awake {
		return nil
	}
	if err := s.pauseInMemory(ctx); err != nil {
		return fmt.Errorf("pause the sandbox: %w", err)
	}
	s.activity.depth.Store(inMemory)
	s.recordState("paused" + why)
	return nil
}

// pauseInMemory needs no help from the guest.
func (s *supervisor) pauseInMemory(ctx context.Context) error {
	if s.isVM() {
		return s.whileHalted(func() error { return s.machine.Pause(ctx) })
	}
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	return s.groups.workload.Freeze(ctx)
}

func (s *supervisor) resumeInMemory(ctx context.Context) error {
	if !s.isVM() {
		return s.groups.workload.Thaw()
	}
	if err := s.machine.Resume(ctx); err != nil {
		return err
	}
	// A guest that is too busy to answer is no reason to end its work.
	ctx, cancel := context.WithTimeout(ctx, freezeTimeout)
	defer cancel()
	if err := s.refreshGuest(ctx); err != nil {
		s.recordState("the guest's clock may be behind, since it did not take the time: " + fromGuest(err).Error())
	}
	return nil
}

func (s *supervisor) suspend(ctx context.Context, why string) error {
	if s.activity.depth.Load() == onDisk {
		return nil
	}
	if err := s.wake(ctx); err != nil {
		return err
	}
	if err := s.freeze(ctx); err != nil {
		return err
	}
	if err := s.whileHalted(func() error { return s.machine.Suspend(ctx) }); err != nil {
		return errors.Join(fmt.Errorf("pause the sandbox to disk: %w", err), s.thawOrEnd(ctx))
	}
	s.activity.depth.Store(onDisk)
	s.recordState("paused to disk" + why)
	return nil
}

// wake resumes the sandbox if it is paused. One that cannot be woken ends.
func (s *supervisor) wake(ctx context.Context) (err error) {
	switch s.activity.depth.Load() {
	case awake:
		return nil
	case inMemory:
		s.recordState("resumed")
		err = s.resumeInMemory(ctx)
	case onDisk:
		s.recordState("resumed from disk")
		if err = s.expectVMM(); err == nil {
			err = s.whileHalted(func() error { return s.machine.Wake(ctx) })
		}
		if err == nil {
			err = s.thaw(ctx)
		}
	}
	s.activity.depth.Store(awake)
	s.activity.touch()
	if err != nil {
		s.end(lost("the sandbox could not be resumed: %v", err))
	}
	return err
}

// wakeToEnd reports whether there is an agent to take leave of.
func (s *supervisor) wakeToEnd() bool {
	if s.life == nil || !s.ran || s.retired.Load() {
		return false
	}
	if s.activity.depth.Load() == onDisk && s.tripped.Load() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), bootTimeout)
	defer cancel()
	if err := s.wake(ctx); err != nil {
		s.result.Note("the paused sandbox could not be resumed to hand over its files: " + err.Error())
		return false
	}
	return true
}
