package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/client/fetch"
	"github.com/paddock-sandbox/paddock/internal/client/remote"
	"github.com/paddock-sandbox/paddock/internal/client/servers"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

const (
	// maxCalls is how many starts and stops may each hold a connection to Nomad.
	maxCalls = 32
	// redialDelay is the pause between attempts to reach a task that Nomad says is running.
	redialDelay = 250 * time.Millisecond
)

// Nomad returns the fleet of the cluster that the NOMAD_* variables name.
func Nomad() (*Fleet, error) { return NomadWith(Placement{}) }

// NomadWith is like [Nomad], for a fleet that starts its sandboxes on some nodes only.
func NomadWith(placement Placement) (*Fleet, error) {
	client, err := nomad.NewClient(nomad.DefaultConfig())
	if err != nil {
		return nil, fmt.Errorf("the NOMAD_* variables cannot be used: %w", err)
	}
	return newFleet(&cluster{
		client: client, placement: placement, starts: make(chan struct{}, maxCalls), stops: make(chan struct{}, maxCalls),
		coreMHz: sync.OnceValue(func() int { return CoreMHz(context.Background(), client, placement) }),
	}), nil
}

type cluster struct {
	client        *nomad.Client
	placement     Placement
	coreMHz       func() int
	starts, stops chan struct{} // hold a token for each in progress

	// known maps the IDs of live allocations to their []Sandbox, which never change.
	known sync.Map
}

func query(ctx context.Context, namespace string) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: namespace}).WithContext(ctx)
}

func write(ctx context.Context, namespace string) *nomad.WriteOptions {
	return (&nomad.WriteOptions{Namespace: namespace}).WithContext(ctx)
}

func isLive(clientStatus string) bool {
	return clientStatus == nomad.AllocClientStatusPending || clientStatus == nomad.AllocClientStatusRunning
}

func hasEnded(state *nomad.TaskState) bool { return state != nil && state.State == "dead" }

// sandboxesOf returns an allocation's Paddock tasks.
func sandboxesOf(alloc *nomad.Allocation) (boxes []Sandbox) {
	labels, managed := alloc.Job.Meta[metaLabels]
	pool := cmp.Or(alloc.Job.NodePool, new(string))
	for _, task := range alloc.GetTaskGroup().Tasks {
		if task.Driver != driverName {
			continue
		}
		image, _ := task.Config["image"].(string)
		boxes = append(boxes, Sandbox{
			ID: alloc.ID, Name: alloc.JobID, Namespace: alloc.Namespace, Image: image,
			Task: task.Name, Node: alloc.NodeID, NodeName: alloc.NodeName, NodePool: *pool,
			Labels: decodeLabels(labels), CreatedAt: time.Unix(0, alloc.CreateTime).UTC(), Managed: managed,
		})
	}
	return boxes
}

func (c *cluster) sandboxes(ctx context.Context, stub *nomad.AllocationListStub) ([]Sandbox, error) {
	if boxes, ok := c.known.Load(stub.ID); ok {
		return boxes.([]Sandbox), nil
	}
	alloc, _, err := servers.Allocation(c.client, stub.ID, query(ctx, stub.Namespace))
	if servers.IsMissing(err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("read allocation %.8s: %w", stub.ID, err)
	}
	return sandboxesOf(alloc), nil
}

func (c *cluster) list(ctx context.Context, namespace string) (boxes []Sandbox, err error) {
	q := query(ctx, cmp.Or(namespace, nomad.AllNamespacesNamespace))
	q.Filter = `ClientStatus == "pending" or ClientStatus == "running"`
	stubs, err := servers.Answer(c.client.Allocations().List(q))
	if err != nil {
		return nil, fmt.Errorf("list allocations: %w", err)
	}
	live := map[any]bool{}
	for _, stub := range stubs {
		tasks, err := c.sandboxes(ctx, stub)
		if err != nil {
			return nil, err
		}
		c.known.Store(stub.ID, tasks)
		live[stub.ID] = true
		for _, box := range tasks {
			if !hasEnded(stub.TaskStates[box.Task]) {
				boxes = append(boxes, box)
			}
		}
	}
	for id, known := range c.known.Range {
		if tasks := known.([]Sandbox); !live[id] && (namespace == "" || len(tasks) == 0 || tasks[0].Namespace == namespace) {
			c.known.Delete(id)
		}
	}
	return boxes, nil
}

func (c *cluster) named(ctx context.Context, namespace, name string) (Sandbox, bool, error) {
	stubs, err := servers.Answer(c.client.Jobs().Allocations(name, false, query(ctx, namespace)))
	if err != nil || len(stubs) == 0 {
		return Sandbox{}, false, err
	}
	latest := slices.MaxFunc(stubs, func(a, b *nomad.AllocationListStub) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	boxes, err := c.sandboxes(ctx, latest)
	if len(boxes) == 0 {
		return Sandbox{}, false, err
	}
	return boxes[0], isLive(latest.ClientStatus), nil
}

// dial keeps trying while Nomad says that the task is there, unless it is refused.
func (c *cluster) dial(ctx context.Context, box Sandbox) (*wire.Client, error) {
	for {
		alloc, _, err := servers.Allocation(c.client, box.ID, query(ctx, box.Namespace))
		if servers.IsMissing(err) || err == nil && (!isLive(alloc.ClientStatus) || hasEnded(alloc.TaskStates[box.Task])) {
			return nil, ErrEnded
		}
		if err == nil {
			err = remote.CheckStarted(alloc, box.Task)
		}
		if err == nil {
			var client *wire.Client
			if client, err = remote.Dial(ctx, c.client, alloc, box.Task); err == nil {
				return client, nil
			}
		}
		if errors.Is(err, wire.Ended) {
			return nil, ErrEnded
		} else if errors.Is(err, wire.Denied) || strings.Contains(err.Error(), nomad.PermissionDeniedErrorContent) {
			return nil, err
		}
		select {
		case <-time.After(redialDelay):
		case <-ctx.Done():
			return nil, err
		}
	}
}

func (c *cluster) stop(ctx context.Context, box Sandbox, grace time.Duration) error {
	release, err := acquire(ctx, c.stops)
	if err != nil {
		return err
	}
	defer release()
	if err = c.stopTask(ctx, box, grace); !box.Managed {
		return err
	}
	// This also ends one that could not be reached. But the name may be another's by now.
	if latest, _, err := c.named(ctx, box.Namespace, box.Name); err != nil || latest.ID != box.ID {
		return err
	}
	if err := servers.Deregister(ctx, c.client, box.Namespace, box.Name, false); err != nil {
		return fmt.Errorf("stop job %s: %w", box.Name, err)
	}
	_, err = c.await(ctx, box.Namespace, box.ID, func(a *nomad.Allocation) bool { return !isLive(a.ClientStatus) })
	if servers.IsMissing(err) {
		return nil
	}
	return err
}

func (c *cluster) stopTask(ctx context.Context, box Sandbox, grace time.Duration) error {
	patience := dialTimeout
	if box.Managed {
		patience = 2 * time.Second // Nomad can stop it too
	}
	dialing, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	client, err := c.dial(dialing, box)
	if errors.Is(err, ErrEnded) {
		return nil
	} else if err != nil {
		return err
	}
	defer client.Close()
	_, err = control.Stop.Call(ctx, client, control.StopRequest{Signal: stopSignal(grace), Grace: grace})
	if _, refused := errors.AsType[wire.RemoteError](err); refused {
		return err
	}
	select {
	case <-client.Done():
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// await returns an allocation once it is as wanted.
func (c *cluster) await(ctx context.Context, namespace, id string, wanted func(*nomad.Allocation) bool) (*nomad.Allocation, error) {
	for q := query(ctx, namespace); ; {
		alloc, meta, err := servers.Allocation(c.client, id, q)
		if err != nil || wanted(alloc) {
			return alloc, err
		}
		q.WaitIndex = meta.LastIndex
	}
}

func (c *cluster) forget(ctx context.Context, box Sandbox) error {
	if err := servers.Deregister(ctx, c.client, box.Namespace, box.Name, true); err != nil {
		return fmt.Errorf("purge job %s: %w", box.Name, err)
	}
	return nil
}

func (c *cluster) record(ctx context.Context, box Sandbox) (record.Files, error) {
	ref, _ := fetch.ParseRef(box.ref())
	found, err := fetch.Find(ctx, ref)
	if err != nil {
		return nil, err
	}
	return found, nil
}

func acquire(ctx context.Context, tokens chan struct{}) (release func(), err error) {
	select {
	case tokens <- struct{}{}:
		return func() { <-tokens }, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}
