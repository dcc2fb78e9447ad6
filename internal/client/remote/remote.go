// Package remote reaches a supervisor on another machine, through Nomad's exec
// stream. So Nomad's addresses, TLS and ACLs apply, and no port opens.
package remote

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

// CheckStarted fails unless Nomad's servers know that a task has started. Until then, ask
// its node nothing: a Nomad client that is asked about an allocation as a task starts can
// store the state from before, and refuse logs and exec until the task's next event.
func CheckStarted(alloc *nomad.Allocation, task string) error {
	if state := alloc.TaskStates[task]; state == nil || state.StartedAt.IsZero() {
		return fmt.Errorf("task %s of allocation %.8s has not started", task, alloc.ID)
	}
	return nil
}

// Dial returns a connection to the supervisor of a task, once that has answered on
// it. The connection outlives ctx.
func Dial(ctx context.Context, client *nomad.Client, alloc *nomad.Allocation, task string) (*wire.Client, error) {
	ours, theirs := net.Pipe()
	supervisor := wire.NewClient(ours)
	stream, hangUp := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		<-supervisor.Done()
		hangUp()
	}()
	ended := make(chan error, 1)
	go func() {
		defer theirs.Close()
		query := (&nomad.QueryOptions{Namespace: alloc.Namespace}).WithContext(stream)
		var refusal strings.Builder
		_, err := client.Allocations().Exec(stream, alloc, task, false, []string{control.Command}, theirs, theirs, &refusal, nil, query)
		if refusal.Len() > 0 {
			err = wire.DecodeError(refusal.String())
		}
		ended <- err
	}()

	_, err := control.Usage.Call(ctx, supervisor, wire.None{})
	if _, answered := errors.AsType[wire.RemoteError](err); err == nil || answered {
		return supervisor, nil
	}
	if len(ended) > 0 {
		err = cmp.Or(<-ended, err) // which says why
	}
	_ = supervisor.Close()
	return nil, fmt.Errorf("reach task %s of allocation %.8s: %w", task, alloc.ID, err)
}
