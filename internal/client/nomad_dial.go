package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// For exec, logs and files, Nomad's client first dials the node itself, and waits a second
// if a firewall hides it. With no time for that, it goes straight to the agent that the
// user named, which forwards the request. The setting is the whole process's.
func init() { nomad.ClientConnTimeout = time.Nanosecond }

// Dial takes the operators' way, on which less can be done, for a caller who may not enter the task's namespace.
func (c *cluster) Dial(ctx context.Context, box Info) (*wire.Client, error) {
	if box.evidence != "" {
		return c.reach(ctx, box)
	}
	conn, refusal := dialAllocation(ctx, c.api, box)
	if refusal == nil || !isForbidden(refusal) && !errors.Is(refusal, wire.Denied) {
		return conn, refusal
	}
	conn, err := c.reach(ctx, box)
	if errors.Is(err, errNoOperatorsServer) {
		return nil, refusal
	}
	return conn, err
}

// dialAllocation keeps trying while Nomad says that the task is there, unless it is refused.
func dialAllocation(ctx context.Context, api *nomad.Client, box Info) (*wire.Client, error) {
	for {
		conn, err := dialOnce(ctx, api, box)
		switch {
		case err == nil:
			return conn, nil
		case errors.Is(err, wire.Ended):
			return nil, ErrEnded
		case errors.Is(err, wire.Denied), isForbidden(err):
			return nil, err
		}
		select {
		case <-time.After(redialDelay):
		case <-ctx.Done():
			return nil, err
		}
	}
}

// isForbidden recognises Nomad's ACLs, for which its exec API has no error type.
func isForbidden(err error) bool {
	return strings.Contains(err.Error(), nomad.PermissionDeniedErrorContent)
}

func dialOnce(ctx context.Context, api *nomad.Client, box Info) (*wire.Client, error) {
	alloc, _, err := readAllocation(api, box.ID, query(ctx, box.Namespace))
	switch {
	case isMissing(err):
		return nil, ErrEnded
	case err != nil:
		return nil, err
	case !isLive(alloc.ClientStatus) || isDead(alloc.TaskStates[box.Task]):
		return nil, ErrEnded
	}
	if err := CheckStarted(alloc, box.Task); err != nil {
		return nil, err
	}
	conn, err := DialTask(ctx, api, alloc, box.Task)
	RefreshStaleNode(ctx, api, alloc, box.Task, err)
	return conn, err
}

// RefreshStaleNode is given the error of a request about a task that has passed [CheckStarted]. If the
// node says that the task has not started, it causes an event, so that the next request can succeed.
// Nomad's own collection of metrics can bring that state about.
func RefreshStaleNode(ctx context.Context, api *nomad.Client, alloc *nomad.Allocation, task string, err error) {
	if err != nil && strings.Contains(err.Error(), "not started yet") {
		_ = api.Allocations().Signal(alloc, query(ctx, alloc.Namespace), task, "SIGCONT") // the token may not permit it
	}
}

// CheckStarted fails unless Nomad's servers know that a task has started. Until then, ask
// its node nothing: a Nomad client that is asked about an allocation as a task starts can
// store the state from before, and refuse logs and exec until the task's next event.
func CheckStarted(alloc *nomad.Allocation, task string) error {
	if state := alloc.TaskStates[task]; state == nil || state.StartedAt.IsZero() {
		return fmt.Errorf("task %s of allocation %.8s has not started", task, alloc.ID)
	}
	return nil
}

// DialTask makes one attempt at a connection to a task's supervisor, and returns it once
// that has answered. The connection outlives ctx. It runs over Nomad's exec stream, so
// Nomad's addresses, TLS and ACLs apply, and no port opens.
func DialTask(ctx context.Context, api *nomad.Client, alloc *nomad.Allocation, task string) (*wire.Client, error) {
	ours, theirs := net.Pipe()
	conn := wire.NewClient(ours)
	stream, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		<-conn.Done()
		hangUp()
	}()
	ended := make(chan error, 1)
	go func() {
		defer theirs.Close()
		stderr := make(firstWrite, 1)
		_, err := api.Allocations().Exec(stream, alloc, task, false, []string{control.Command}, theirs, theirs, stderr, nil, query(stream, alloc.Namespace))
		if len(stderr) > 0 {
			err = wire.DecodeError(<-stderr)
		}
		ended <- err
	}()

	_, err := control.Usage.Call(ctx, conn, wire.None{})
	if err == nil || wire.IsRemote(err) {
		return conn, nil
	}
	if len(ended) > 0 {
		cause := <-ended
		err = cmp.Or(cause, err)
	}
	_ = conn.Close()
	return nil, fmt.Errorf("reach task %s of allocation %.8s: %w", task, alloc.ID, err)
}

// A firstWrite keeps the first thing written to it. It is a channel because Nomad's Exec
// may still be writing after it has returned.
type firstWrite chan string

func (w firstWrite) Write(p []byte) (int, error) {
	select {
	case w <- string(p):
	default:
	}
	return len(p), nil
}
