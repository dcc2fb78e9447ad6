package supervisor

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

func TestHeldCommandWaitsForItsClaim(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(*supervisor)
		want      string // empty if the command may start
	}{
		"claimed":   {func(s *supervisor) { close(s.claimed) }, ""},
		"unclaimed": {func(*supervisor) {}, "nobody asked for the command"},
		// A release may come just after a stop.
		"stopped": {func(s *supervisor) { s.stop(control.StopRequest{}); close(s.claimed) }, "stopped before"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := &supervisor{ready: make(chan struct{}), claimed: make(chan struct{})}
				s.running, s.decide = context.WithCancelCause(t.Context())
				s.Lifetime = sandbox.Detached
				held := make(chan error, 1)
				go func() { held <- s.awaitClaim(s.running) }()

				if err := s.awaitReady(t.Context()); err != nil {
					t.Fatal(err)
				}
				if time.Sleep(sandbox.ReleaseWindow - time.Second); len(held) > 0 {
					t.Fatalf("the wait ended early: %v", <-held)
				}
				c.meanwhile(s)
				if err := <-held; (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
					t.Errorf("got %v, want %q", err, c.want)
				}
			})
		})
	}
}
