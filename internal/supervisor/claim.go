package supervisor

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/agent"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

var errNotStarted = errors.New("the command did not start")

// awaitClaim holds back the command of a detached sandbox until somebody waits for its
// result. Before that its starter may die, and the start be reported as failed or be
// made again, which must not be so of a command that has run.
func (s *supervisor) awaitClaim(ctx context.Context) error {
	if !s.isHeld() {
		return context.Cause(ctx)
	}
	close(s.ready)
	select {
	case <-s.claimed:
	case <-ctx.Done():
	case <-time.After(sandbox.ReleaseWindow):
		return fmt.Errorf("nobody asked for the command within %s of the sandbox being ready", sandbox.ReleaseWindow)
	}
	return context.Cause(ctx)
}

// rehearse lets the starter hear of a command that is missing, as of any other failed start.
func (s *supervisor) rehearse(ctx context.Context) error {
	if !s.isHeld() {
		return nil
	}
	argv, err := s.argv()
	if err != nil {
		return err
	}
	stream, err := spawn(ctx, s.agent, agent.RunRequest{Argv: argv, Main: true, DryRun: true})
	if err == nil {
		_ = stream.Close()
	}
	return err
}

// awaitReady waits until the command has started, or is held back for a claim or for Vault.
func (s *supervisor) awaitReady(ctx context.Context) error {
	select {
	case <-s.ready:
	case <-s.delayed:
	case <-s.started:
	case <-s.running.Done():
	case <-ctx.Done():
	}
	if s.hasStarted() || (isClosed(s.ready) || isClosed(s.delayed)) && s.running.Err() == nil {
		return nil
	}
	return errNotStarted
}

func (s *supervisor) awaitStart(ctx context.Context) error {
	select {
	case <-s.started:
	case <-s.running.Done():
	case <-ctx.Done():
	}
	if !s.hasStarted() {
		return errNotStarted
	}
	return nil
}

func (s *supervisor) isHeld() bool { return s.Lifetime != sandbox.Attached && !isClosed(s.claimed) }

// wasReleased reports whether a command that was held back has been let go. Its starter
// takes it to be running, which it may be.
func (s *supervisor) wasReleased() bool { return isClosed(s.ready) && isClosed(s.claimed) }

func (s *supervisor) hasStarted() bool { return isClosed(s.started) }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
