package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// maxCalls is how many starts, and again how many stops, may hold a connection to Nomad.
const maxCalls = 32

// Nomad returns a client of the cluster that the NOMAD_* variables name. It starts its
// sandboxes on the nodes that placement admits.
func Nomad(placement Placement) (*Client, error) {
	api, err := newAPI()
	if err != nil {
		return nil, err
	}
	return onCluster(api, placement), nil
}

func onCluster(api *nomad.Client, placement Placement) *Client {
	return New(&cluster{
		api:       api,
		placement: placement,
		coreMHz:   sync.OnceValue(func() int { return coreMHz(context.Background(), api, placement) }),
		starts:    semaphore.NewWeighted(maxCalls),
		stops:     semaphore.NewWeighted(maxCalls),
	})
}

// A cluster is the backend that runs each sandbox as a Nomad job.
type cluster struct {
	api           *nomad.Client
	placement     Placement
	coreMHz       func() int
	starts, stops *semaphore.Weighted
	watcher       *watcher // nil unless the client watches

	// known maps the IDs of live allocations to their descriptions.
	known sync.Map
}

// Placement returns the nodes on which the client starts sandboxes.
func (c *Client) Placement() Placement {
	if cluster, ok := c.backend.(*cluster); ok {
		return cluster.placement
	}
	return Placement{}
}

// PurgeJobs deletes the Nomad jobs whose IDs start with prefix, placed or not, and does not
// wait for their sandboxes to end.
func (c *Client) PurgeJobs(ctx context.Context, namespace, prefix string) error {
	cluster, ok := c.backend.(*cluster)
	if !ok {
		return wire.Unsupported.Errorf("only Nomad has jobs")
	}
	q := query(ctx, namespace)
	q.Prefix = prefix
	jobs, err := fromServers(cluster.api.Jobs().List(q))
	if err != nil {
		return fmt.Errorf("list the jobs of the Nomad at %s, which takes list-jobs in the namespace %q: %w", cluster.api.Address(), namespace, err)
	}
	var purges errgroup.Group
	purges.SetLimit(8)
	for _, job := range jobs {
		purges.Go(func() error { return cluster.Purge(ctx, Info{Namespace: namespace, Name: job.ID}) })
	}
	return purges.Wait()
}

// FirstOnEachNode returns the ID and the Node of the first allocation that each node got of the jobs
// whose IDs start with prefix, oldest first. Those that have ended count until Nomad collects them.
// Without Nomad there are none.
func (c *Client) FirstOnEachNode(ctx context.Context, namespace, prefix string) ([]Info, error) {
	cluster, ok := c.backend.(*cluster)
	if !ok {
		return nil, nil
	}
	q := query(ctx, namespace)
	q.Filter = fmt.Sprintf("JobID matches %q", "^"+regexp.QuoteMeta(prefix))
	stubs, err := fromServers(cluster.api.Allocations().List(q))
	if err != nil {
		return nil, fmt.Errorf("list allocations: %w", err)
	}
	slices.SortStableFunc(stubs, func(a, b *nomad.AllocationListStub) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	var firsts []Info
	for _, stub := range stubs {
		if !slices.ContainsFunc(firsts, func(first Info) bool { return first.Node == stub.NodeID }) {
			firsts = append(firsts, Info{ID: stub.ID, Node: stub.NodeID})
		}
	}
	return firsts, nil
}

func isLive(clientStatus string) bool {
	return clientStatus == nomad.AllocClientStatusPending || clientStatus == nomad.AllocClientStatusRunning
}

func isDead(state *nomad.TaskState) bool { return state != nil && state.State == "dead" }

// sandboxesOf returns an allocation's Paddock tasks, but for a record server. It is never nil.
func sandboxesOf(alloc *nomad.Allocation) []Info {
	boxes := []Info{}
	encoded, startedByClient := alloc.Job.Meta[metaLabels]
	pool := cmp.Or(alloc.Job.NodePool, new(string))
	for _, task := range alloc.GetTaskGroup().Tasks {
		if task.Driver != driverName || servesRecords(task) {
			continue
		}
		image, _ := task.Config["image"].(string)
		meta := map[string]string{}
		for _, level := range []map[string]string{alloc.Job.Meta, alloc.GetTaskGroup().Meta, task.Meta} {
			maps.Copy(meta, level)
		}
		labels := decodeLabels(encoded)
		maps.Copy(labels, record.MetaLabels(meta))
		boxes = append(boxes, Info{
			ID: alloc.ID, Name: alloc.JobID, Namespace: alloc.Namespace, Image: image,
			Task: task.Name, Node: alloc.NodeID, NodeName: alloc.NodeName, NodePool: *pool,
			Labels: labels, CreatedAt: time.Unix(0, alloc.CreateTime).UTC(), StartedByClient: startedByClient,
			isWorker: task.Config["worker"] != nil,
		})
	}
	return boxes
}

func (c *cluster) Named(ctx context.Context, namespace, name string) (Info, bool, error) {
	stubs, err := fromServers(c.api.Jobs().Allocations(name, false, query(ctx, namespace)))
	if err != nil {
		return Info{}, false, fmt.Errorf("list the allocations of job %s: %w", name, err)
	}
	if len(stubs) == 0 {
		return Info{}, false, nil
	}
	latest := slices.MaxFunc(stubs, func(a, b *nomad.AllocationListStub) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	boxes, err := c.sandboxes(ctx, latest)
	if len(boxes) == 0 {
		return Info{}, false, err
	}
	return boxes[0], isLive(latest.ClientStatus), nil
}

func (c *cluster) Stop(ctx context.Context, box Info, req control.StopRequest) error {
	if err := c.stops.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.stops.Release(1)
	if !box.StartedByClient {
		return c.stopTask(ctx, box, req, dialTimeout)
	}
	// If the supervisor cannot be reached soon, stopping the job ends it.
	_ = c.stopTask(ctx, box, req, 2*time.Second)
	latest, _, err := c.Named(ctx, box.Namespace, box.Name)
	if err != nil || latest.ID != box.ID { // the name may be another sandbox's by now
		return err
	}
	if err := deregister(ctx, c.api, box.Namespace, box.Name, false); err != nil {
		return fmt.Errorf("stop job %s: %w", box.Name, err)
	}
	ended, err := c.await(ctx, box.Namespace, box.ID, func(a *nomad.Allocation) bool { return !isLive(a.ClientStatus) })
	if isMissing(err) {
		return nil
	}
	if err == nil {
		c.watcher.expect(ended.ModifyIndex)
	}
	return err
}

// stopTask asks the supervisor to stop, if it can be dialled within timeout, and waits for it.
func (c *cluster) stopTask(ctx context.Context, box Info, req control.StopRequest, timeout time.Duration) error {
	dialCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := c.Dial(dialCtx, box)
	if errors.Is(err, wire.Ended) {
		return nil
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := control.Stop.Call(ctx, conn, req); wire.IsRemote(err) {
		return err
	}
	select {
	case <-conn.Done():
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// await returns an allocation once it is as wanted.
func (c *cluster) await(ctx context.Context, namespace, id string, wanted func(*nomad.Allocation) bool) (*nomad.Allocation, error) {
	q := query(ctx, namespace)
	for {
		alloc, meta, err := readAllocation(c.api, id, q)
		if err != nil {
			return nil, fmt.Errorf("follow allocation %.8s: %w", id, err)
		}
		if wanted(alloc) {
			return alloc, nil
		}
		q.WaitIndex = meta.LastIndex
	}
}

func (c *cluster) Purge(ctx context.Context, box Info) error {
	if err := deregister(ctx, c.api, box.Namespace, box.Name, true); err != nil {
		return fmt.Errorf("purge job %s: %w", box.Name, err)
	}
	return nil
}
