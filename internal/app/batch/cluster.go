package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// purgeTimeout bounds the removal of a worker's job. One that stays stops by itself.
const purgeTimeout = 15 * time.Second

// A Cluster starts workers on Nomad. Each is a job of its own, so that the batch
// decides when one is replaced, and none is replaced for a batch that has gone.
type Cluster struct {
	fleet  *client.Client
	prefix string // of the jobs' IDs
	// request is the batch's, which each task amends, and worker what the jobs ask for.
	request, worker policy.Request
	timeout         time.Duration
}

// NewCluster returns the cluster that the NOMAD_* variables name, cleared of the
// workers of the batch's earlier runs. Their jobs name the image or snapshot of the
// first task. Either side gives the other up for lost after about timeout.
func NewCluster(ctx context.Context, batchID string, placement client.Placement, request policy.Request, first trial.Task, timeout time.Duration) (_ *Cluster, err error) {
	request = withWorkerDefaults(request)
	c := &Cluster{prefix: "batch-" + batchID + "-", request: request, timeout: timeout}
	if c.worker, err = (trial.Task{Image: first.Image, Snapshot: first.Snapshot}).Apply(request); err != nil {
		return nil, err
	}
	// These come with each trial instead, so Nomad neither stores nor evaluates them.
	spec := &c.worker.Spec
	c.worker.Env, spec.Args, spec.Workspace, spec.Inputs, spec.Verifier = nil, nil, nil, nil, nil
	spec.Command, spec.Worker = "worker", &policy.WorkerSpec{IdleTimeout: timeout.String()}

	if c.fleet, err = client.Nomad(placement); err != nil {
		return nil, err
	}
	return c, c.purgeAll(ctx)
}

// withWorkerDefaults returns the request with the resources of a worker.
func withWorkerDefaults(request policy.Request) policy.Request {
	request.CPUs, request.Memory = cmp.Or(request.CPUs, 1), cmp.Or(request.Memory, 512*plan.MiB)
	return request
}

// NewWorker is for [Batch.NewWorker].
func (c *Cluster) NewWorker(ctx context.Context) (Worker, error) {
	box, err := c.fleet.Start(ctx, client.Spec{Name: c.prefix + client.NewName()[:8], Request: c.worker})
	if errors.Is(err, wire.NoRoom) {
		return nil, trial.Because(trial.Busy, err)
	} else if err != nil {
		return nil, fmt.Errorf("start a worker: %w", err)
	}
	w := &remoteWorker{cluster: c, box: box}
	if w.client, err = box.Connect(ctx); err != nil {
		c.purgeQuietly(box.Name)
		return nil, fmt.Errorf("reach the worker on %s: %w", box.NodeName, err)
	}
	go w.renew()
	return w, nil
}

func (c *Cluster) purgeQuietly(jobID string) {
	ctx, cancel := context.WithTimeout(context.Background(), purgeTimeout)
	defer cancel()
	_ = c.fleet.PurgeJobs(ctx, c.request.Namespace, jobID) // Close tries again, and reports
}

func (c *Cluster) purgeAll(ctx context.Context) error {
	return c.fleet.PurgeJobs(ctx, c.request.Namespace, c.prefix)
}

// Close removes the jobs of any workers that are left.
func (c *Cluster) Close() error {
	c.fleet.Close()
	ctx, cancel := context.WithTimeout(context.Background(), purgeTimeout)
	defer cancel()
	return c.purgeAll(ctx)
}

// CheckForCluster refuses what every node would refuse of a task, whatever its policy.
func CheckForCluster(request policy.Request, task trial.Task) error {
	asked, err := trial.Trial{Task: task}.Within(withWorkerDefaults(request))
	if err != nil {
		return err
	}
	spec, limits := asked.Spec, *asked.Spec.Limits
	// Only the nodes know their defaults, and what a snapshot was made from.
	limits.Timeout, limits.Disk = cmp.Or(limits.Timeout, "8760h"), cmp.Or(limits.Disk, "1TiB")
	rules, err := policy.Load("")
	if err != nil {
		return err
	}
	_, err = rules.Decide(policy.Request{Operator: true, Env: asked.Env, CPUs: asked.CPUs, Memory: asked.Memory, Spec: policy.Spec{
		Isolation: string(plan.Namespace), Image: cmp.Or(spec.Image, "unknown"), Command: spec.Command, Args: spec.Args,
		Limits: &limits, Workspace: spec.Workspace, Inputs: spec.Inputs, Verifier: spec.Verifier,
	}})
	return err
}
