package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/crypto/ssh"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	// attributeSharing is the same on the nodes that share snapshots with one another.
	attributeSharing = "driver." + driverName + ".sharing"
	// settleTimeout is how long a drain waits for a task to start or end, or for Nomad to place one.
	settleTimeout = 5 * time.Minute
)

// ErrNotDrained is the error of a drain that has left work on its node, and reported what.
var ErrNotDrained = errors.New("the node takes no new work, but is not drained")

// A Move is what a drain did with one sandbox, worker or saved sandbox.
type Move struct {
	From Info
	// To is the name of the node that has it now. It is empty for what is only stopped: a batch's worker, or a disposable sandbox.
	To string
	// With is [control.MovedWithMemory] or [control.MovedWithFiles], if the sandbox runs there.
	With string
	// Err says why it was not moved, and what has become of it.
	Err error
}

// A drain is one run of [Client.Drain].
type drain struct {
	*cluster
	key    ssh.Signer
	node   *nomad.Node
	report func(Move)
	failed bool
}

// Drain keeps new work off a node, given by its name or the start of its ID, and moves its sandboxes
// to others, one allocation at a time. Only if all have gone does it have Nomad drain the rest,
// but for system jobs, within the deadline. It keeps no state, and so can be run again.
func (c *Client) Drain(ctx context.Context, node string, key ssh.Signer, deadline time.Duration, report func(Move)) (err error) {
	cluster, ok := c.backend.(*cluster)
	if !ok {
		return wire.Unsupported.Errorf("only Nomad has nodes")
	}
	if key == nil {
		return ErrNoKey
	}
	d := &drain{cluster: cluster, key: key, report: report}
	d.node, err = cluster.findNode(ctx, node)
	if err != nil {
		return err
	}
	if _, err := d.api.Nodes().ToggleEligibility(d.node.ID, false, write(ctx, "")); err != nil {
		return fmt.Errorf("keep new work off the node, which takes the role in jobs/acl/drainer.hcl: %w", err)
	}
	if err := d.moveAllocations(ctx); err != nil {
		return err
	}
	if err := d.moveSaved(ctx); err != nil {
		return err
	}
	if d.failed {
		return ErrNotDrained
	}
	if _, err := d.api.Nodes().UpdateDrain(d.node.ID, &nomad.DrainSpec{Deadline: deadline, IgnoreSystemJobs: true}, false, write(ctx, "")); err != nil {
		return fmt.Errorf("have Nomad drain the node: %w", err)
	}
	return nil
}

func (d *drain) note(m Move) {
	d.failed = d.failed || m.Err != nil
	d.report(m)
}

func (c *cluster) findNode(ctx context.Context, ref string) (*nomad.Node, error) {
	stubs, err := fromServers(c.api.Nodes().List(query(ctx, "")))
	if err != nil {
		return nil, fmt.Errorf("list the nodes, which takes the role in jobs/acl/drainer.hcl: %w", err)
	}
	stubs = slices.DeleteFunc(stubs, func(n *nomad.NodeListStub) bool {
		return n.Status != nomad.NodeStatusReady || n.Name != ref && !abbreviates(ref, n.ID)
	})
	switch len(stubs) {
	case 0:
		return nil, wire.NotFound.Errorf("no node that is ready has the name or the ID %.100q: see `nomad node status`", ref)
	case 1:
		node, _, err := c.api.Nodes().Info(stubs[0].ID, query(ctx, ""))
		return node, err
	}
	return nil, fmt.Errorf("%s could be any of %d nodes: give its ID", ref, len(stubs))
}

// moveAllocations takes those that it only stops last, since their batches at once ask for room elsewhere.
func (d *drain) moveAllocations(ctx context.Context) error {
	allocs, err := fromServers(d.api.Nodes().Allocations(d.node.ID, query(ctx, "")))
	if err != nil {
		return fmt.Errorf("list the node's allocations: %w", err)
	}
	var toMove, toStop []*nomad.Allocation
	for _, alloc := range allocs {
		boxes := sandboxesOf(alloc)
		switch {
		case !isLive(alloc.ClientStatus) || *alloc.Job.Type == nomad.JobTypeSystem || len(boxes) == 0:
		case boxes[0].isWorker || isDisposable(alloc):
			toStop = append(toStop, alloc)
		default:
			toMove = append(toMove, alloc)
		}
	}
	for _, alloc := range slices.Concat(toMove, toStop) {
		move := d.moveAllocation
		if slices.Contains(toStop, alloc) {
			move = d.stopAllocation
		}
		if err := move(ctx, alloc); err != nil {
			d.note(Move{From: sandboxesOf(alloc)[0], Err: err})
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
	}
	return nil
}

func isDisposable(alloc *nomad.Allocation) bool { return alloc.Job.Meta[metaDisposable] != "" }

// others returns the other nodes on which Nomad could place a sandbox.
func (d *drain) others(ctx context.Context) ([]*nomad.NodeListStub, error) {
	stubs, err := fromServers(d.api.Nodes().List(query(ctx, "")))
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	return slices.DeleteFunc(stubs, func(n *nomad.NodeListStub) bool {
		return n.ID == d.node.ID || n.Status != nomad.NodeStatusReady || n.SchedulingEligibility != nomad.NodeSchedulingEligible || n.Drivers[driverName] == nil
	}), nil
}

// tell performs an operation on a node that shares snapshots with the one that is being drained.
func tell[Request any](ctx context.Context, d *drain, nodeID string, op wire.Op[Request, wire.None], req Request) error {
	node, _, err := d.api.Nodes().Info(nodeID, query(ctx, ""))
	if err != nil {
		return err
	}
	if node.Attributes[attributeSharing] != d.node.Attributes[attributeSharing] {
		return fmt.Errorf("its plugin's sharing block does not have the repository and the key of %s's", d.node.Name)
	}
	conn, err := d.dialOperatorsServer(ctx, nodeID)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = op.Call(ctx, conn, req)
	return err
}

// tellAll is tell for several nodes. It returns the errors by their IDs.
func tellAll[Request any](ctx context.Context, d *drain, nodeIDs []string, op wire.Op[Request, wire.None], req Request) map[string]error {
	var (
		mu     sync.Mutex
		group  errgroup.Group
		failed = map[string]error{}
	)
	group.SetLimit(maxDials)
	for _, id := range nodeIDs {
		group.Go(func() error {
			if err := tell(ctx, d, id, op, req); err != nil {
				mu.Lock()
				defer mu.Unlock()
				failed[id] = err
			}
			return nil
		})
	}
	_ = group.Wait() // failed has the errors
	return failed
}

// firstRefusal explains one of the errors of tellAll.
func firstRefusal(nodes []*nomad.NodeListStub, failed map[string]error) error {
	id := slices.Min(slices.Collect(maps.Keys(failed)))
	if i := slices.IndexFunc(nodes, func(n *nomad.NodeListStub) bool { return n.ID == id }); i >= 0 {
		return fmt.Errorf("%s would not take it: %w", nodes[i].Name, failed[id])
	}
	return failed[id]
}

// moveSaved gives other nodes the node's named snapshots, and its saved sandboxes that no longer have an allocation.
func (d *drain) moveSaved(ctx context.Context) error {
	saved, err := d.shareAll(ctx)
	isMoving := func(s records.SavedRef) bool { return strings.HasPrefix(s.Snapshot, plan.MovePrefix) }
	// An earlier drain may have left one on its way.
	for began := time.Now(); err == nil && !d.failed && slices.ContainsFunc(saved, isMoving) && time.Since(began) < settleTimeout; {
		time.Sleep(time.Second)
		saved, err = d.shareAll(ctx)
	}
	if err != nil {
		d.note(Move{From: Info{Name: "the snapshots of " + d.node.Name}, Err: err})
		return context.Cause(ctx)
	}
	others, err := d.others(ctx)
	if err != nil {
		return err
	}
	for _, s := range saved {
		move := Move{From: Info{Name: s.Snapshot, Namespace: s.Namespace}}
		if isMoving(s) {
			move.Err = errors.New("no node has started it yet: make room for its job, or remove the snapshot if that has been stopped")
		} else {
			move.To, move.Err = d.handOver(ctx, s, others)
		}
		d.note(move)
	}
	return nil
}

func (d *drain) shareAll(ctx context.Context) (saved []records.SavedRef, err error) {
	conn, err := d.dialOperatorsServer(ctx, d.node.ID)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	_, err = records.ShareAll.Call(ctx, conn, wire.None{}, func(r io.Reader) error { return json.NewDecoder(r).Decode(&saved) })
	return saved, err
}

// handOver gives a saved sandbox to the first node of its pool that takes it, and returns that one's name.
func (d *drain) handOver(ctx context.Context, saved records.SavedRef, others []*nomad.NodeListStub) (string, error) {
	conn, err := d.dialOperatorsServer(ctx, d.node.ID)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	refusal := errors.New("its node pool has no other node")
	for _, node := range others {
		if node.NodePool != d.node.NodePool {
			continue
		}
		handover, err := records.GiveShares.Call(ctx, conn, saved)
		if err != nil {
			return "", err
		}
		err = tell(ctx, d, node.ID, records.TakeSaved, handover)
		if err == nil {
			return node.Name, tell(ctx, d, d.node.ID, records.RemoveSaved, saved)
		}
		refusal = fmt.Errorf("%s would not take it: %w", node.Name, err)
	}
	return "", refusal
}
