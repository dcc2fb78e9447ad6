package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Start tries the nodes that share snapshots, if the one that has the spec's has no room or is gone.
func (c *cluster) Start(ctx context.Context, spec Spec) (Info, error) {
	box, err := c.start(ctx, spec)
	if !errors.Is(err, wire.NoRoom) || !spec.canLeaveNode() {
		return box, err
	}
	spec.Node = ""
	box, sharedErr := c.start(ctx, spec, nomad.NewConstraint("${attr."+attributeSharing+"}", nomad.ConstraintAttributeIsSet, ""))
	if errors.Is(sharedErr, wire.NoRoom) || errors.Is(sharedErr, wire.NotFound) {
		return Info{}, err
	}
	return box, sharedErr
}

// canLeaveNode reports whether all that ties the spec to its node is a snapshot or an image that may be shared.
func (s Spec) canLeaveNode() bool {
	isNamed := plan.CheckName(s.Spec.Snapshot) == nil && !plan.ContinuesTask(s.Spec.Snapshot)
	return s.Node != "" && !s.OnlyNode && len(s.Spec.Volumes) == 0 && (isNamed || plan.IsBuilt(s.Spec.Image) || s.Disposable)
}

func (c *cluster) start(ctx context.Context, spec Spec, constraints ...*nomad.Constraint) (Info, error) {
	if err := c.starts.Acquire(ctx, 1); err != nil {
		return Info{}, err
	}
	defer c.starts.Release(1)
	job := newJob(spec, c.coreMHz())
	c.placement.apply(job)
	job.Constraints = append(job.Constraints, constraints...)
	job.SetMeta(metaLabels, encodeLabels(spec.Labels))

	// Even if the caller gives up, we must learn whether there is a job to remove.
	registerCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), dialTimeout)
	defer cancel()
	evalID, err := c.register(registerCtx, job)
	if err != nil {
		return Info{}, err
	}
	box, err := c.awaitStart(ctx, spec.Namespace, evalID)
	if err == nil && spec.Spec.Worker == nil {
		err = c.awaitCommand(ctx, box)
	}
	if err != nil {
		purgeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), dialTimeout)
		defer cancel()
		purgeErr := c.Purge(purgeCtx, Info{Name: spec.Name, Namespace: spec.Namespace})
		return Info{}, errors.Join(err, purgeErr)
	}
	return box, nil
}

// register replaces no job but that of an ended sandbox that a client started.
func (c *cluster) register(ctx context.Context, job *nomad.Job) (evalID string, err error) {
	taken := fmt.Errorf("%s: %w", *job.ID, ErrExists)
	if old, _, err := c.api.Jobs().Info(*job.ID, query(ctx, *job.Namespace)); err == nil {
		if _, startedByClient := old.Meta[metaLabels]; !startedByClient || *old.Status != "dead" {
			return "", taken
		}
		// Nomad would not run the same batch job twice.
		if err := c.Purge(ctx, Info{Name: *job.ID, Namespace: *job.Namespace}); err != nil {
			return "", err
		}
	}
	reply, _, err := c.api.Jobs().EnforceRegister(job, 0, write(ctx, *job.Namespace))
	if err != nil && strings.Contains(err.Error(), nomad.RegisterEnforceIndexErrPrefix) {
		return "", taken
	}
	if err != nil {
		return "", fmt.Errorf("submit the sandbox's job: %w", err)
	}
	return reply.EvalID, nil
}

func (c *cluster) awaitStart(ctx context.Context, namespace, evalID string) (Info, error) {
	id, err := c.awaitPlacement(ctx, namespace, evalID)
	if err != nil {
		return Info{}, err
	}
	alloc, err := c.await(ctx, namespace, id, func(a *nomad.Allocation) bool { return a.ClientStatus != nomad.AllocClientStatusPending })
	if err != nil {
		return Info{}, err
	}
	if CheckStarted(alloc, taskName) != nil {
		return Info{}, startFailure(alloc, taskName)
	}
	return sandboxesOf(alloc)[0], nil
}

// startFailure says why a task did not start.
func startFailure(alloc *nomad.Allocation, task string) error {
	state := cmp.Or(alloc.TaskStates[task], new(nomad.TaskState))
	reason := cmp.Or(alloc.ClientDescription, "its allocation is "+alloc.ClientStatus)
	for _, event := range state.Events {
		reason = cmp.Or(event.DriverError, event.SetupError, event.ValidationError, reason)
	}
	if _, said, ok := strings.Cut(reason, " desc = "); ok {
		reason = said // without gRPC's wrapping
	}
	return wire.DecodeError(reason)
}

// awaitCommand waits for the command to start. When Nomad says that a task runs, only its
// sandbox is ready. A caller who cannot reach the sandbox learns no more than that.
func (c *cluster) awaitCommand(ctx context.Context, box Info) error {
	conn, err := c.Dial(ctx, box)
	if err == nil {
		defer conn.Close()
		if _, err := control.Started.Call(ctx, conn, wire.None{}); err == nil {
			return nil
		}
	} else if !errors.Is(err, wire.Ended) {
		return context.Cause(ctx)
	}
	// The task has ended, or is about to, unless it was only the connection that broke.
	endCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	alloc, err := c.await(endCtx, box.Namespace, box.ID, func(a *nomad.Allocation) bool { return isDead(a.TaskStates[taskName]) })
	if err != nil {
		return context.Cause(ctx)
	}
	for _, event := range alloc.TaskStates[taskName].Events {
		if reason, ok := strings.CutPrefix(event.Message, string(record.StartFailed)+": "); ok {
			return errors.New(reason)
		}
	}
	return nil
}

func (c *cluster) awaitPlacement(ctx context.Context, namespace, evalID string) (allocID string, err error) {
	q := query(ctx, namespace)
	for {
		eval, meta, err := c.api.Evaluations().Info(evalID, q)
		if err != nil {
			return "", fmt.Errorf("follow the sandbox's placement: %w", err)
		}
		if eval.Status == nomad.EvalStatusPending {
			q.WaitIndex = meta.LastIndex
			continue
		}
		if metric := eval.FailedTGAllocs[taskName]; metric != nil {
			return "", wire.NoRoom.Errorf("there is no room for the sandbox: %s", explainPlacement(metric))
		}
		placed, err := fromServers(c.api.Jobs().Allocations(eval.JobID, false, query(ctx, namespace)))
		if err != nil {
			return "", fmt.Errorf("follow the sandbox's placement: %w", err)
		}
		if len(placed) == 0 { // as when schedulers race for the last of a node
			return "", wire.NoRoom.Errorf("there is no room for the sandbox: its evaluation is %s: %s", eval.Status, eval.StatusDescription)
		}
		return placed[0].ID, nil
	}
}

// explainPlacement says why Nomad found no node.
func explainPlacement(m *nomad.AllocationMetric) string {
	var reasons []string
	for _, constraint := range slices.Sorted(maps.Keys(m.ConstraintFiltered)) {
		reasons = append(reasons, fmt.Sprintf("%q ruled out %d", constraint, m.ConstraintFiltered[constraint]))
	}
	for _, dimension := range slices.Sorted(maps.Keys(m.DimensionExhausted)) {
		reasons = append(reasons, fmt.Sprintf("%s is exhausted on %d", dimension, m.DimensionExhausted[dimension]))
	}
	for _, quota := range m.QuotaExhausted {
		reasons = append(reasons, "the quota is reached: "+quota)
	}
	if len(reasons) == 0 && m.NodePool != "" {
		return fmt.Sprintf("Nomad has no eligible node in the node pool %q", m.NodePool)
	}
	if len(reasons) == 0 {
		return "Nomad has no eligible node"
	}
	return fmt.Sprintf("of Nomad's %d nodes, %s", m.NodesEvaluated, strings.Join(reasons, ", and "))
}
