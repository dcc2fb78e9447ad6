package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// Nomad never replaces a batch allocation that a drain ends, but it does replace any that is stopped
// through its API, whatever the job's reschedule block says. The job, and with it the task's
// identity, budgets and holds, thus stays the same. The replacement waits for the old allocation to end.

// arrivalTimeout is how long a node may take to fetch and start a sandbox.
const arrivalTimeout = time.Hour

// A leaver is one sandbox of an allocation that is to move.
type leaver struct {
	Info
	arrival records.Arrival
}

func isLeaving(alloc *nomad.Allocation) bool {
	return alloc.DesiredStatus != nomad.AllocDesiredStatusRun || alloc.DesiredTransition.ShouldMigrate()
}

// ErrDrained is for work that failed because its sandbox [Sandbox.IsDisplaced].
var ErrDrained = errors.New("its node is being drained")

// IsDisplaced reports whether an operator or a drain has told Nomad to take the sandbox off its node.
func (s *Sandbox) IsDisplaced(ctx context.Context) bool {
	cluster, ok := s.client.backend.(*cluster)
	if !ok {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	alloc, _, err := readAllocation(cluster.api, s.ID, query(ctx, s.Namespace))
	return err == nil && alloc.DesiredTransition.ShouldMigrate()
}

// awaitWithin is await with a limit. What says what was expected.
func (d *drain) awaitWithin(ctx context.Context, limit time.Duration, namespace, id, what string, wanted func(*nomad.Allocation) bool) (*nomad.Allocation, error) {
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	alloc, err := d.await(limited, namespace, id, wanted)
	if err != nil && limited.Err() != nil && ctx.Err() == nil {
		return nil, fmt.Errorf("allocation %.8s did not %s within %s", id, what, limit)
	}
	return alloc, err
}

// asOperator calls use on a new connection to a sandbox, on which the drain's key has signed in.
func (d *drain) asOperator(ctx context.Context, box Info, use func(*wire.Client) error) error {
	conn, err := d.reach(ctx, box)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := deliver(ctx, d.cluster, conn, control.Order{Kind: control.OrderSignIn}, d.key); err != nil {
		return err
	}
	return use(conn)
}

func (d *drain) order(ctx context.Context, box Info, op wire.Op[wire.None, wire.None]) error {
	return d.asOperator(ctx, box, func(conn *wire.Client) error {
		_, err := op.Call(ctx, conn, wire.None{})
		return err
	})
}

var errQuarantined = errors.New("it is quarantined, and stays so here: release it or stop it first")

// stopAllocation ends a batch's worker or a disposable sandbox, unless it is evidence.
func (d *drain) stopAllocation(ctx context.Context, alloc *nomad.Allocation) error {
	alloc, err := d.awaitSettled(ctx, alloc)
	if alloc == nil {
		return err
	}
	box := sandboxesOf(alloc)[0]
	err = d.asOperator(ctx, box, func(conn *wire.Client) error {
		described, err := control.Describe.Call(ctx, conn, wire.None{})
		if described.Status == control.Quarantined {
			return errQuarantined
		}
		return err
	})
	if err != nil && !errors.Is(err, wire.Ended) && !d.isAbandoned(ctx, alloc) { // a worker has no sandbox between two trials
		return err
	}
	// This is what IsDisplaced sees.
	if _, err := d.api.Allocations().Stop(alloc, query(ctx, alloc.Namespace)); err != nil && !isMissing(err) {
		return fmt.Errorf("stop its allocation: %w", err)
	}
	if isDisposable(alloc) { // whose replacement nobody would use
		if err := deregister(ctx, d.api, alloc.Namespace, alloc.JobID, false); err != nil {
			return fmt.Errorf("stop its job: %w", err)
		}
	}
	d.note(Move{From: box})
	return nil
}

// awaitSettled returns an allocation once it is neither starting nor stopping, or nil if it has ended.
func (d *drain) awaitSettled(ctx context.Context, alloc *nomad.Allocation) (*nomad.Allocation, error) {
	alloc, err := d.awaitWithin(ctx, settleTimeout, alloc.Namespace, alloc.ID, "finish starting or stopping", func(a *nomad.Allocation) bool {
		isPending := func(box Info) bool { return a.TaskStates[box.Task] == nil || a.TaskStates[box.Task].State == "pending" }
		return !isLive(a.ClientStatus) || !isLeaving(a) && !slices.ContainsFunc(mainSandboxes(a), isPending)
	})
	if isMissing(err) || err == nil && !isLive(alloc.ClientStatus) {
		return nil, nil
	}
	return alloc, err
}

// isAbandoned reports whether an allocation's job has been stopped or purged.
func (d *drain) isAbandoned(ctx context.Context, alloc *nomad.Allocation) bool {
	job, _, err := d.api.Jobs().Info(alloc.JobID, query(ctx, alloc.Namespace))
	return isMissing(err) || err == nil && *job.Stop
}

// moveAllocation moves all of an allocation's sandboxes, or leaves them all as they were.
func (d *drain) moveAllocation(ctx context.Context, alloc *nomad.Allocation) error {
	alloc, err := d.awaitSettled(ctx, alloc)
	if alloc == nil {
		return err
	}
	others, err := d.others(ctx)
	if err != nil {
		return err
	}
	told := []string{d.node.ID} // to which it returns if the node is opened again
	for _, node := range others {
		told = append(told, node.ID)
	}

	leavers, err := d.findLeavers(ctx, alloc)
	if err == nil {
		err = d.leave(ctx, alloc, leavers, func() error { return d.prepareNodes(ctx, alloc, leavers, others, told) })
	}
	if err != nil {
		err = d.callOff(context.WithoutCancel(ctx), alloc, leavers, told, err)
	} else {
		err = d.awaitArrival(ctx, alloc, leavers)
		if err == nil {
			d.endMove(ctx, leavers, told)
			return nil
		}
		err = fmt.Errorf("it is saved as the snapshot %s, here and in the registry, and goes on from that when Nomad next starts its task: %w",
			leavers[0].arrival.Snapshot, err)
	}
	if err != nil && d.isAbandoned(ctx, alloc) {
		return d.discard(ctx, leavers, told)
	}
	return err
}

// discard removes the snapshots of a job that its owner stopped meanwhile, so that no later job of that name goes on from them.
func (d *drain) discard(ctx context.Context, leavers []leaver, told []string) error {
	for _, l := range leavers {
		if err := tell(ctx, d, d.node.ID, records.RemoveSaved, l.arrival.SavedRef); err != nil && !errors.Is(err, wire.NotFound) {
			return fmt.Errorf("its job was stopped, but the snapshot %s is left: %w", l.arrival.Snapshot, err)
		}
	}
	d.endMove(ctx, leavers, told)
	return nil
}

// mainSandboxes leaves out the tasks that only prepare for the others or clean up after them, and so run again.
func mainSandboxes(alloc *nomad.Allocation) []Info {
	return slices.DeleteFunc(sandboxesOf(alloc), func(box Info) bool {
		return slices.ContainsFunc(alloc.GetTaskGroup().Tasks, func(t *nomad.Task) bool { return t.Name == box.Task && t.Lifecycle != nil && !t.Lifecycle.Sidecar })
	})
}

// findLeavers returns an allocation's sandboxes, if all of them can move. It changes nothing.
func (d *drain) findLeavers(ctx context.Context, alloc *nomad.Allocation) (leavers []leaver, err error) {
	if *alloc.Job.Type == nomad.JobTypeSysbatch {
		return nil, errors.New("its job is a sysbatch job, which belongs to its node: wait for it to end")
	}
	for _, task := range alloc.GetTaskGroup().Tasks {
		isDone := isDead(alloc.TaskStates[task.Name])
		switch {
		case task.Lifecycle != nil && (task.Lifecycle.Sidecar || task.Driver != driverName || alloc.TaskStates[task.Name].State != "running"):
		case task.Lifecycle != nil:
			return nil, fmt.Errorf("its group's %s task %s is still running", task.Lifecycle.Hook, task.Name)
		case isDone:
			return nil, fmt.Errorf("its group's task %s has ended, and would run again", task.Name)
		case task.Driver != driverName && *alloc.Job.Type == nomad.JobTypeBatch:
			return nil, fmt.Errorf("its group's task %s is no sandbox, and would lose its work", task.Name)
		}
	}
	for _, box := range mainSandboxes(alloc) {
		l := leaver{Info: box, arrival: records.Arrival{Job: alloc.JobID}}
		l.arrival.Namespace = alloc.Namespace
		err := d.asOperator(ctx, box, func(conn *wire.Client) error {
			described, err := control.Describe.Call(ctx, conn, wire.None{})
			if err != nil {
				return err
			}
			if described.Status == control.Quarantined {
				return errQuarantined
			}
			l.arrival.Plan = described.Plan
			l.arrival.Snapshot, err = control.CheckMove.Call(ctx, conn, wire.None{})
			return err
		})
		if err != nil {
			return leavers, err
		}
		leavers = append(leavers, l)
	}
	if leavers == nil {
		return nil, errors.New("none of its sandboxes is running")
	}
	return leavers, nil
}

// prepareNodes has the nodes expect the sandboxes. It fails unless Nomad would now place them
// on one that does, and on none that does not.
func (d *drain) prepareNodes(ctx context.Context, alloc *nomad.Allocation, leavers []leaver, others []*nomad.NodeListStub, told []string) error {
	refusals := map[string]error{}
	for _, l := range leavers {
		maps.Copy(refusals, tellAll(ctx, d, told, records.Expect, l.arrival))
	}
	delete(refusals, d.node.ID)
	if len(refusals) > 0 {
		only := nomad.NewConstraint("${node.unique.id}", nomad.ConstraintSetContainsAny, strings.Join(slices.Collect(maps.Keys(refusals)), ","))
		if err := d.checkPlacement(ctx, alloc, only); err == nil {
			return firstRefusal(others, refusals)
		} else if !errors.Is(err, wire.NoRoom) {
			return err
		}
	}
	return d.checkPlacement(ctx, alloc)
}

// withoutPin removes the constraint by which a client's job was put beside its snapshot, and reports whether it had one.
func (d *drain) withoutPin(job *nomad.Job) (wasPinned bool) {
	if _, startedByClient := job.Meta[metaLabels]; !startedByClient {
		return false
	}
	before := len(job.Constraints)
	job.Constraints = slices.DeleteFunc(job.Constraints, func(c *nomad.Constraint) bool { return *c == *pinTo(d.node.ID) })
	return len(job.Constraints) < before
}

// checkPlacement asks Nomad about a new job with one allocation like this one. The error is [wire.NoRoom] if that has no place.
func (d *drain) checkPlacement(ctx context.Context, alloc *nomad.Allocation, more ...*nomad.Constraint) error {
	job, group := *alloc.Job, *alloc.GetTaskGroup()
	group.Count, group.Scaling = new(1), nil
	job.ID, job.TaskGroups, job.Constraints = new("drain-"+NewName()), []*nomad.TaskGroup{&group}, slices.Concat(job.Constraints, more)
	job.ParentID, job.Dispatched, job.Payload, job.ParameterizedJob, job.Periodic = nil, false, nil, nil, nil
	d.withoutPin(&job)
	planned, _, err := d.api.Jobs().Plan(&job, false, write(ctx, alloc.Namespace))
	if err != nil {
		return fmt.Errorf("ask Nomad for room, which takes the role in jobs/acl/drainer.hcl: %w", err)
	}
	if metric := planned.FailedTGAllocs[alloc.TaskGroup]; metric != nil {
		return wire.NoRoom.Errorf("no other node has room for it: %s", explainPlacement(metric))
	}
	return nil
}

// leave freezes and saves the sandboxes, and has Nomad replace their allocation.
func (d *drain) leave(ctx context.Context, alloc *nomad.Allocation, leavers []leaver, prepareNodes func() error) error {
	depart := func() error {
		for _, l := range leavers {
			if err := d.order(ctx, l.Info, control.Depart); err != nil {
				return fmt.Errorf("save it: %w", err)
			}
		}
		return nil
	}
	// Saving may take long, and the room may go or a quarantine come meanwhile. The second time, the
	// nodes also see the snapshots in the registry, and so can tell if it loses them.
	for _, step := range []func() error{prepareNodes, depart, prepareNodes, depart} {
		if err := step(); err != nil {
			return err
		}
	}
	if err := d.unpin(ctx, alloc); err != nil {
		return fmt.Errorf("free its job from the node: %w", err)
	}
	now, _, err := readAllocation(d.api, alloc.ID, query(ctx, alloc.Namespace))
	if err == nil && !isLeaving(now) {
		_, err = d.api.Allocations().Stop(alloc, query(ctx, alloc.Namespace))
	}
	if err != nil {
		return fmt.Errorf("have Nomad replace its allocation: %w", err)
	}
	return nil
}

// unpin returns once Nomad has updated or replaced the allocation of a job that was pinned.
func (d *drain) unpin(ctx context.Context, alloc *nomad.Allocation) error {
	job, _, err := d.api.Jobs().Info(alloc.JobID, query(ctx, alloc.Namespace))
	if err != nil {
		return err
	}
	if wasPinned := d.withoutPin(job); !wasPinned {
		return nil
	}
	if _, _, err := d.api.Jobs().EnforceRegister(job, *job.JobModifyIndex, write(ctx, alloc.Namespace)); err != nil {
		return err
	}
	_, err = d.awaitWithin(ctx, settleTimeout, alloc.Namespace, alloc.ID, "follow its job", func(a *nomad.Allocation) bool {
		return isLeaving(a) || *a.Job.Version > *job.Version
	})
	return err
}

// callOff lets the sandboxes go on here, unless Nomad may already be replacing them. It returns cause, with what has become of them.
func (d *drain) callOff(ctx context.Context, alloc *nomad.Allocation, leavers []leaver, told []string, cause error) error {
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	now, _, err := readAllocation(d.api, alloc.ID, query(ctx, alloc.Namespace))
	if err == nil && isLeaving(now) {
		return fmt.Errorf("%w; Nomad is stopping it, so run the drain again to follow that", cause)
	}
	if err == nil {
		for _, l := range leavers {
			if stayErr := d.order(ctx, l.Info, control.Stay); !errors.Is(stayErr, wire.Ended) {
				err = errors.Join(err, stayErr)
			}
		}
	}
	if err != nil {
		return fmt.Errorf("%w; it may be frozen until the drain is run again: %w", cause, err)
	}
	d.endMove(ctx, leavers, told)
	if errors.Is(cause, wire.Ended) && len(mainSandboxes(alloc)) == 1 {
		if _, err := d.awaitWithin(ctx, settleTimeout, alloc.Namespace, alloc.ID, "end", func(a *nomad.Allocation) bool { return !isLive(a.ClientStatus) }); err == nil {
			return nil // it has finished by itself
		}
	}
	return cause
}

// endMove only tidies up. A node that does not hear of it does that by itself later.
func (d *drain) endMove(ctx context.Context, leavers []leaver, told []string) {
	for _, l := range leavers {
		tellAll(ctx, d, told, records.EndMove, l.arrival.SavedRef)
	}
}

// awaitArrival waits until the sandboxes of an allocation's replacement have started, and reports each.
func (d *drain) awaitArrival(ctx context.Context, old *nomad.Allocation, leavers []leaver) error {
	old, err := d.awaitWithin(ctx, settleTimeout, old.Namespace, old.ID, "get a replacement", func(a *nomad.Allocation) bool { return a.NextAllocation != "" })
	if err != nil {
		return err
	}
	for _, l := range leavers {
		alloc, err := d.awaitWithin(ctx, arrivalTimeout, old.Namespace, old.NextAllocation, "start", func(a *nomad.Allocation) bool {
			return !isLive(a.ClientStatus) || CheckStarted(a, l.Task) == nil
		})
		if err != nil {
			return err
		}
		if CheckStarted(alloc, l.Task) != nil {
			return fmt.Errorf("it did not start on %s: %w", alloc.NodeName, startFailure(alloc, l.Task))
		}
		box := l.Info
		box.ID, box.Node = alloc.ID, alloc.NodeID
		labels, err := d.labelsOnceStarted(ctx, box)
		if err != nil && !errors.Is(err, wire.Ended) { // whether an ended one ran shows in the snapshots that are left
			return err
		}
		if err == nil && labels[control.LabelMovedFromAlloc] != old.ID {
			return fmt.Errorf("%s did not find that, and has started the task anew", alloc.NodeName)
		}
		d.note(Move{From: l.Info, To: cmp.Or(alloc.NodeName, alloc.NodeID), With: labels[control.LabelMovedWith]})
	}
	return nil
}

func (d *drain) labelsOnceStarted(ctx context.Context, box Info) (map[string]string, error) {
	conn, err := d.reach(ctx, box)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	for {
		described, err := control.Describe.Call(ctx, conn, wire.None{})
		if err != nil && isClosed(conn.Done()) {
			return nil, ErrEnded
		}
		if err != nil || described.Status != control.Starting {
			return described.Labels, err
		}
		time.Sleep(redialDelay)
	}
}
