package supervisor

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A caller is one connection to the control socket.
type caller struct {
	// operator is the name of the one who has signed in on it, if any has.
	operator atomic.Pointer[string]
	// leavesPaused is set by [control.LeavePaused].
	leavesPaused atomic.Bool
}

type (
	callerKey struct{}
	causeKey  struct{}
)

func withNewCaller(ctx context.Context) context.Context {
	return context.WithValue(ctx, callerKey{}, new(caller))
}

func callerOf(ctx context.Context) *caller { return ctx.Value(callerKey{}).(*caller) }

// mayWake reports whether work may resume the sandbox to reach its guest. The supervisor's own may.
func mayWake(ctx context.Context) bool {
	c, ok := ctx.Value(callerKey{}).(*caller)
	return !ok || !c.leavesPaused.Load()
}

// withCause names who or what is behind any pause or resumption that ctx leads to.
func withCause(ctx context.Context, cause string) context.Context {
	return context.WithValue(ctx, causeKey{}, cause)
}

func causeOf(ctx context.Context) string {
	cause, _ := ctx.Value(causeKey{}).(string)
	return cause
}

// anyonesInQuarantine lists the operations that leave a quarantined sandbox as it is. A stop ends it
// without waking it. Any operation that is not listed here or below is refused.
var anyonesInQuarantine = []string{
	string(control.Started), string(control.Ready), string(control.Release), string(control.Stop), string(control.AwaitOutcome),
	string(control.AwaitNotice), string(control.Usage), string(control.Describe), string(control.Denials), string(control.ListSnapshots),
	string(control.Approvals), string(control.Decide), string(control.HostRequests), string(control.Obey), string(control.Permit),
	string(control.SetHeaders), string(control.LeavePaused),
}

// operatorsInQuarantine lists the operations that only read files.
var operatorsInQuarantine = []string{
	string(control.Diff), string(interact.Stat), string(interact.List), string(interact.Read), string(interact.Pack),
}

// guardOperations has every operation name its caller, and holds it to a quarantine. One that
// begins breaks off the operations that it would refuse.
func guardOperations(mux wire.Mux, q *quarantine) {
	for op, handle := range mux {
		mux[op] = func(ctx context.Context, stream *wire.Stream) error {
			operator := callerOf(ctx).operator.Load()
			who := "an unnamed caller" // Nomad does not say whether that is a person or a health check
			if operator != nil {
				who = *operator
			}
			ctx = withCause(ctx, fmt.Sprintf("%s (%s)", who, op))
			if slices.Contains(anyonesInQuarantine, op) || operator != nil && slices.Contains(operatorsInQuarantine, op) {
				return handle(ctx, stream)
			}
			isOn, untilNext := q.watch()
			if isOn {
				_, _, _ = stream.ReadFrame() // the caller writes its request before it reads
				return errQuarantined
			}
			ctx, cancel := context.WithCancelCause(ctx)
			defer cancel(nil)
			defer context.AfterFunc(untilNext, func() {
				cancel(errQuarantined)
				_ = stream.Close()
			})()
			return handle(ctx, stream)
		}
	}
}
