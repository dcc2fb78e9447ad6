package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sys/printable"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// LabelStep holds the title of the step that a sandbox was started for.
const LabelStep = "build.step"

const (
	// lease is how long a sandbox outlives a builder that is killed.
	lease = 2 * time.Minute
	// roomTimeout is how long a step waits for a full node or cluster.
	roomTimeout = 2 * time.Minute
	stopTimeout = time.Minute
)

// A stepSandbox is a sandbox that lasts only while its builder renews it.
type stepSandbox struct {
	*client.Sandbox
	stopRenewing func()
	keep         bool // its job and its record outlast it
}

// request returns that of a sandbox which starts from a snapshot's files, leaves them as they
// are, and has no network.
func (b *Builder) request(snapshot string) policy.Request {
	r, asked := b.options.Request, b.options.Request.Spec
	r.User, r.Env, r.Mounts, r.ForeignImage = "0", nil, nil, false
	r.Spec = policy.Spec{
		Snapshot: snapshot, SnapshotDiskOnly: snapshot != "",
		Entrypoint: []string{""}, Command: plan.IdleCommand, Args: []string{plan.KeepFiles}, WorkDir: "/",
		Isolation: asked.Isolation, Limits: asked.Limits, CPUHardLimit: asked.CPUHardLimit,
		Audit: asked.Audit, Syscalls: asked.Syscalls, Privileged: asked.Privileged,
	}
	return r
}

// reachStore starts a sandbox, unless there is one.
func (b *Builder) reachStore(ctx context.Context) error {
	if b.box != nil {
		return nil
	}
	request := b.request("")
	request.Spec.Image = plan.Scratch
	return b.start(ctx, request)
}

// start replaces the builder's sandbox. The first decides the node.
func (b *Builder) start(ctx context.Context, request policy.Request) error {
	b.Close()
	spec := client.Spec{Node: b.options.Node, OnlyNode: b.hasRun, Disposable: true, Batch: b.options.Batch, Request: request, Labels: Merged(b.options.Labels, map[string]string{LabelStep: b.step})}
	said := false
	box, err := backoff.RetryWithData(func() (*client.Sandbox, error) {
		spec.Name = b.namePrefix() + client.NewName()
		box, err := b.client.Start(ctx, spec)
		if !errors.Is(err, wire.NoRoom) {
			return box, backoff.Permanent(err)
		}
		if !said {
			b.say("waiting: %v", err)
			said = true
		}
		return nil, err
	}, backoff.WithContext(backoff.NewExponentialBackOff(backoff.WithMaxElapsedTime(roomTimeout), backoff.WithMaxInterval(10*time.Second)), ctx))
	if err != nil {
		return err
	}
	b.hold(ctx, box)
	if spec.Node == "" {
		b.join(ctx, spec)
	}
	return nil
}

// hold makes a sandbox the builder's, and its node the build's.
func (b *Builder) hold(ctx context.Context, box *client.Sandbox) {
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	go renew(renewing, box)
	b.hasRun = true
	b.box, b.options.Node = &stepSandbox{Sandbox: box, stopRenewing: stop}, box.Node
}

func renew(ctx context.Context, box *client.Sandbox) {
	for ctx.Err() == nil {
		_, _ = box.Amend(ctx, control.Amendment{Expiry: &control.Expiry{After: lease}}) // the next may succeed
		select {
		case <-ctx.Done():
		case <-time.After(lease / 6):
		}
	}
}

// use returns the guest of the builder's sandbox, for a step to run in.
func (b *Builder) use(ctx context.Context) (interact.Client, error) {
	b.box.keep = true
	name := b.box.Name
	if kept, err := b.box.Record(ctx); err == nil {
		name = kept.Name
	}
	b.say("record %s", name)
	return b.box.Guest(ctx)
}

// A CutOffError says that a step was refused a request because its batch's tokens had run out.
type CutOffError string

func (e CutOffError) Error() string { return string(e) }

// checkBudget returns a step's error. One that was cut off fails whatever its command made of that, so that it is not cached.
func (b *Builder) checkBudget(ctx context.Context, stepErr error) error {
	if b.options.Batch.MaxTokens == 0 {
		return stepErr
	}
	report, err := b.box.Denials(ctx, control.LogPosition{})
	if report.CutOff != "" {
		return CutOffError(report.CutOff)
	}
	return cmp.Or(stepErr, err)
}

// explain adds to a step's error what its sandbox was denied, or why it ended.
func (b *Builder) explain(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if errors.As(err, new(CutOffError)) {
		return err
	}
	if b.box.IsDisplaced(ctx) {
		return client.ErrDrained
	}
	if b.box.HasEnded(ctx) {
		if kept, recordErr := b.box.Record(ctx); recordErr == nil {
			if result, resultErr := kept.Result(); resultErr == nil {
				return fmt.Errorf("its sandbox ended: %s", printable.String(result.Explanation()))
			}
		}
	}
	if report, _ := b.box.Denials(ctx, control.LogPosition{}); len(report.Lines) > 0 {
		return fmt.Errorf("%w\n%s", err, strings.Join(report.Lines, "\n"))
	}
	return err
}

// Close ends the builder's sandbox. One that cannot be ended expires.
func (b *Builder) Close() {
	if b.box == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	b.box.stopRenewing()
	var err error
	if b.box.keep {
		err = b.box.Stop(ctx, time.Second)
	} else {
		err = b.box.Remove(ctx)
	}
	if err != nil {
		b.say("the sandbox %s is left to expire: %v", b.box.Name, err)
	}
	b.box.Disconnect()
	b.box = nil
}
