// Package remote reaches a supervisor on another machine, through Nomad's exec
// stream. So Nomad's addresses, TLS and ACLs apply, and no port opens.
package remote

import (
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/control"
	"github.com/paddock-sandbox/paddock/internal/fetch"
	"github.com/paddock-sandbox/paddock/internal/wire"
)

// Connect runs use on a connection to the supervisor of a task, in the allocation
// whose ID starts with prefix. Task may be empty if that has one Paddock task.
func Connect(ctx context.Context, prefix, task string, use func(*wire.Client) error) error {
	client, stub, err := fetch.Allocation(ctx, prefix)
	if err != nil {
		return err
	}
	query := (&nomad.QueryOptions{Namespace: stub.Namespace}).WithContext(ctx)
	alloc, _, err := client.Allocations().Info(stub.ID, query)
	if err != nil {
		return fmt.Errorf("read allocation %.8s: %w", stub.ID, err)
	}
	if task, err = chooseTask(alloc, task); err != nil {
		return err
	}

	ours, theirs := net.Pipe()
	broken := make(chan error, 1)
	go func() {
		defer theirs.Close()
		if _, err := client.Allocations().Exec(ctx, alloc, task, false, []string{control.Command}, theirs, theirs, io.Discard, nil, query); err != nil {
			broken <- fmt.Errorf("reach task %s of allocation %.8s: %w", task, alloc.ID, err)
		}
	}()
	supervisor := wire.NewClient(ours)
	defer supervisor.Close()
	if err = use(supervisor); err != nil && len(broken) > 0 {
		return <-broken // which says why
	}
	return err
}

func chooseTask(alloc *nomad.Allocation, wanted string) (string, error) {
	var names []string
	for _, task := range alloc.GetTaskGroup().Tasks {
		if task.Driver == "paddock" {
			names = append(names, task.Name)
		}
	}
	switch {
	case slices.Contains(names, wanted):
		return wanted, nil
	case len(names) == 0:
		return "", fmt.Errorf("allocation %.8s has no Paddock task", alloc.ID)
	case len(names) == 1 && wanted == "":
		return names[0], nil
	}
	return "", fmt.Errorf("name one of the Paddock tasks of allocation %.8s with --task: %s", alloc.ID, strings.Join(names, ", "))
}
