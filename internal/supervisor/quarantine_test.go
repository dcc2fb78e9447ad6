package supervisor

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func (f *fakeSandbox) setQuarantine(on bool) {
	f.t.Helper()
	f.quarantine.set(on)
	f.must(f.applyQuarantine(func() error { return nil }))
}

func (f *fakeSandbox) readFiles() {
	f.t.Helper()
	f.must(f.withAgent(f.t.Context(), func(*instance) error { return f.note("read") }))
}

func TestAQuarantinedVMIsReadAndEndedWithoutBeingThawed(t *testing.T) {
	whileRunning(t, func(t *testing.T, f *fakeSandbox) {
		f.setQuarantine(true)
		f.wantCalls("freeze pause")
		for _, err := range []error{f.resume(t.Context()), f.reset(t.Context()), f.signal(t.Context(), syscall.SIGTERM), f.whileFrozen(t.Context(), nil)} {
			if !errors.Is(err, errQuarantined) {
				t.Errorf("an operation got %v", err)
			}
		}
		f.must(f.pause(t.Context(), true))
		f.wantCalls("")

		f.readFiles()
		f.wantCalls("resume freeze read pause")
		f.stop(control.StopRequest{Grace: time.Hour})
		f.wantEnding(record.Killed, "without being woken")
		f.wantCalls("resume freeze finish close")
	})
}

func TestAGuestThatWillNotFreezeIsStoppedAndNotRead(t *testing.T) {
	whileRunning(t, func(t *testing.T, f *fakeSandbox) {
		f.inject("freeze", errHang)
		f.setQuarantine(true)
		f.wantCalls("freeze pause")
		f.inject("freeze", errors.New("no"))
		if err := f.withAgent(t.Context(), nil); err == nil {
			t.Error("its files were read")
		}
		f.wantCalls("resume freeze pause")
	})
}

func TestAQuarantinedVMWithAPrivilegedWorkloadNeverRuns(t *testing.T) {
	inBubble(t, sandbox.Config{Lifetime: sandbox.Attached, Plan: plan.Plan{Privileged: true}}, func(t *testing.T, f *fakeSandbox) {
		f.runUntilStarted()
		f.setQuarantine(true)
		f.wantCalls("freeze pause")
		if err := f.withAgent(t.Context(), nil); !errors.Is(err, errWouldRun) {
			t.Errorf("a read got %v", err)
		}
		f.stop(control.StopRequest{})
		f.wantEnding(record.Killed, "without being woken")
		f.wantCalls("missing-events close")
	})
}

func TestAReleaseLeavesASandboxAsItWas(t *testing.T) {
	whileRunning(t, func(t *testing.T, f *fakeSandbox) {
		f.setQuarantine(true)
		f.must(f.withAgent(t.Context(), func(*instance) error {
			f.setQuarantine(false)
			return nil
		}))
		f.wantCalls("freeze pause resume freeze thaw")
		f.wantState(running)

		f.must(f.pause(t.Context(), true))
		f.takeCalls()
		f.setQuarantine(true)
		f.readFiles()
		f.setQuarantine(false)
		f.wantCalls("restore freeze read pause")
		f.wantState(paused)
		f.must(f.resume(t.Context()))
		f.wantCalls("resume thaw")
	})
}

func TestNoClockEndsAQuarantine(t *testing.T) {
	whileRunning(t, func(_ *testing.T, f *fakeSandbox) {
		go watchClock(f.lifecycle, plan.Limits{Timeout: time.Hour, Paused: time.Minute})
		f.must(newLease(f.lifecycle, nil).amend(control.Amendment{Expiry: &control.Expiry{After: 10 * time.Minute}}))
		f.setQuarantine(true)
		time.Sleep(3 * time.Hour)
		f.wantState(paused)

		f.setQuarantine(false)
		time.Sleep(5 * time.Minute)
		f.wantState(running)
		f.wantEnding(record.Timeout, "expired")
	})
}
