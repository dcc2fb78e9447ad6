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

	"github.com/paddock-sandbox/paddock/internal/client/servers"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func (c *cluster) start(ctx context.Context, spec Spec) (Sandbox, error) {
	release, err := acquire(ctx, c.starts)
	if err != nil {
		return Sandbox{}, err
	}
	defer release()
	job := Job(spec, c.coreMHz())
	c.placement.apply(job)
	job.SetMeta(metaLabels, encodeLabels(spec.Labels))

	// A caller who gave up must still learn whether there is a job to remove.
	regardless, cancel := context.WithTimeout(context.WithoutCancel(ctx), dialTimeout)
	defer cancel()
	evalID, err := c.register(regardless, job)
	if err != nil {
		return Sandbox{}, err
	}
	box, err := c.awaitStart(ctx, spec.Namespace, evalID)
	if err == nil && spec.Spec.Worker == nil {
		err = c.awaitCommand(ctx, box)
	}
	if err != nil {
		regardless, cancel := context.WithTimeout(context.WithoutCancel(ctx), dialTimeout)
		defer cancel()
		return Sandbox{}, errors.Join(err, c.forget(regardless, Sandbox{Name: spec.Name, Namespace: spec.Namespace}))
	}
	return box, nil
}

// register replaces no job but that of a managed sandbox that has ended.
func (c *cluster) register(ctx context.Context, job *nomad.Job) (evalID string, err error) {
	taken := fmt.Errorf("%s: %w", *job.ID, ErrExists)
	if old, _, err := c.client.Jobs().Info(*job.ID, query(ctx, *job.Namespace)); err == nil {
		if _, managed := old.Meta[metaLabels]; !managed || *old.Status != "dead" {
			return "", taken
		}
		// Nomad would not run the same batch job twice.
		if err := c.forget(ctx, Sandbox{Name: *job.ID, Namespace: *job.Namespace}); err != nil {
			return "", err
		}
	}
	reply, _, err := c.client.Jobs().EnforceRegister(job, 0, write(ctx, *job.Namespace))
	if err != nil && strings.Contains(err.Error(), nomad.RegisterEnforceIndexErrPrefix) {
		return "", taken
	} else if err != nil {
		return "", fmt.Errorf("submit the sandbox's job: %w", err)
	}
	return reply.EvalID, nil
}

func (c *cluster) awaitStart(ctx context.Context, namespace, evalID string) (Sandbox, error) {
	id, err := c.awaitPlacement(ctx, namespace, evalID)
	if err != nil {
		return Sandbox{}, err
	}
	alloc, err := c.await(ctx, namespace, id, func(a *nomad.Allocation) bool { return a.ClientStatus != nomad.AllocClientStatusPending })
	if err != nil {
		return Sandbox{}, err
	}
	state := cmp.Or(alloc.TaskStates[TaskName], new(nomad.TaskState))
	if !state.StartedAt.IsZero() {
		return sandboxesOf(alloc)[0], nil
	}
	reason := cmp.Or(alloc.ClientDescription, "its allocation is "+alloc.ClientStatus)
	for _, event := range state.Events {
		reason = cmp.Or(event.DriverError, event.SetupError, event.ValidationError, reason)
	}
	if _, said, ok := strings.Cut(reason, " desc = "); ok {
		reason = said // without gRPC's wrapping
	}
	return Sandbox{}, wire.DecodeError(reason)
}

// awaitCommand covers what follows Nomad's word that a task runs, which only means that
// its sandbox is ready. A caller who may not reach the sandbox has to take that word.
func (c *cluster) awaitCommand(ctx context.Context, box Sandbox) error {
	client, err := c.dial(ctx, box)
	if err == nil {
		defer client.Close()
		_, err = control.Started.Call(ctx, client, wire.None{})
	} else if !errors.Is(err, ErrEnded) {
		return context.Cause(ctx)
	}
	if err == nil {
		return nil
	}
	// The task has ended, or is about to, unless it was only the connection that broke.
	ending, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	alloc, err := c.await(ending, box.Namespace, box.ID, func(a *nomad.Allocation) bool { return hasEnded(a.TaskStates[TaskName]) })
	if err != nil {
		return context.Cause(ctx)
	}
	for _, event := range alloc.TaskStates[TaskName].Events {
		if reason, ok := strings.CutPrefix(event.Message, string(record.StartFailed)+": "); ok {
			return errors.New(reason)
		}
	}
	return nil
}

func (c *cluster) awaitPlacement(ctx context.Context, namespace, evalID string) (allocID string, err error) {
	for q := query(ctx, namespace); ; {
		eval, meta, err := c.client.Evaluations().Info(evalID, q)
		if err != nil {
			return "", fmt.Errorf("follow the sandbox's placement: %w", err)
		}
		if eval.Status == nomad.EvalStatusPending {
			q.WaitIndex = meta.LastIndex
			continue
		}
		if metric := eval.FailedTGAllocs[TaskName]; metric != nil {
			return "", fmt.Errorf("%w: %s", ErrNoRoom, ExplainPlacement(metric))
		}
		placed, err := servers.Answer(c.client.Jobs().Allocations(eval.JobID, false, query(ctx, namespace)))
		if err != nil {
			return "", fmt.Errorf("follow the sandbox's placement: %w", err)
		}
		if len(placed) == 0 { // as when schedulers race for the last of a node
			return "", fmt.Errorf("%w: its evaluation is %s: %s", ErrNoRoom, eval.Status, eval.StatusDescription)
		}
		return placed[0].ID, nil
	}
}

// ExplainPlacement says why Nomad found no node.
func ExplainPlacement(m *nomad.AllocationMetric) string {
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
