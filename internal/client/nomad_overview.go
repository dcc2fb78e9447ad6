package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

var _ Overseer = (*cluster)(nil)

// Overview lists the allocations before it asks the nodes, so a task that Nomad says is running and
// its node does not know has ended.
func (c *cluster) Overview(ctx context.Context, namespace string) (view Overview, err error) {
	if namespace == nomad.AllNamespacesNamespace {
		namespace = ""
	}
	stubs, err := c.liveAllocations(ctx, namespace)
	if err != nil {
		return view, err
	}
	byTask, survey, err := c.askLive(ctx, namespace)
	if err != nil {
		return view, err
	}
	jobs, err := c.jobsByID(ctx, namespace)
	if err != nil {
		return view, err
	}

	groups := groupTasks{}
	for _, stub := range stubs {
		tasks, isWhole := tasksFromNode(stub, jobs[[2]string{stub.Namespace, stub.JobID}], byTask)
		if !isWhole {
			tasks, err = groups.of(ctx, c, stub)
			if err != nil {
				return Overview{}, err
			}
		}
		node := survey.nodes[stub.NodeID]
		for _, task := range tasks {
			live, isKnown := byTask[task.Ref()]
			state, status := stub.TaskStates[task.Task], Status{Info: task}
			switch {
			case isDead(state):
				continue
			case isKnown:
				status = StatusOf(task, live)
			case node.covers(stub.Namespace) && (state == nil || state.State == "pending"):
				status.Status = control.Starting
			case node.covers(stub.Namespace) && task.isWorker:
				status.Status = Idle
			case node.covers(stub.Namespace):
				continue
			case node.failures[stub.Namespace] != nil && !errors.Is(node.failures[stub.Namespace], wire.Unsupported):
				status.Status = control.Unknown
				if gap := survey.gap(stub.NodeID, stub.NodeName, stub.Namespace); !slices.Contains(view.Gaps, gap) {
					view.Gaps = append(view.Gaps, gap)
				}
			}
			view.Sandboxes = append(view.Sandboxes, status)
		}
	}
	return view, nil
}

// askLive returns what the nodes say of their sandboxes, by allocation and task.
func (c *cluster) askLive(ctx context.Context, namespace string) (map[string]records.Live, Survey, error) {
	var mu sync.Mutex
	byTask := map[string]records.Live{}
	survey, err := askRecordServersWithin(ctx, c.api, "", reachTimeout, func(_ RecordServer, conn *wire.Client) error {
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		_, err := records.ListLive.Call(ctx, conn, namespace, eachLine(func(live records.Live) {
			mu.Lock()
			defer mu.Unlock()
			ref := Info{ID: live.Alloc, Task: live.Task}.Ref()
			if live.IsSetup {
				live.Status = control.Starting
			}
			if _, known := byTask[ref]; !known || !live.IsSetup {
				byTask[ref] = live
			}
		}))
		return err
	})
	if errors.Is(err, ErrNoRecordServer) {
		err = nil
	}
	return byTask, survey, err
}

// jobsByID returns the jobs that have not ended, by namespace and ID. To a token that may not
// list jobs there are none.
func (c *cluster) jobsByID(ctx context.Context, namespace string) (map[[2]string]*jobStub, error) {
	q := query(ctx, cmp.Or(namespace, nomad.AllNamespacesNamespace))
	q.Filter, q.Params = `Status != "dead"`, map[string]string{"meta": "true"}
	var stubs []*jobStub
	if _, err := c.api.Raw().Query("/v1/jobs", &stubs, q); err != nil && !isForbidden(err) {
		return nil, fmt.Errorf("list jobs: %w", err)
	}
	jobs := map[[2]string]*jobStub{}
	for _, job := range stubs {
		jobs[[2]string{job.Namespace, job.ID}] = job
	}
	return jobs, nil
}

// A jobStub is a line of Nomad's list of jobs. The type in Nomad's client lacks the pool.
type jobStub struct {
	ID, Namespace, NodePool string
	Meta                    map[string]string
}

// tasksFromNode describes an allocation's tasks without reading it, if its node has told of them all.
func tasksFromNode(stub *nomad.AllocationListStub, job *jobStub, byTask map[string]records.Live) (tasks []Info, isWhole bool) {
	if job == nil {
		return nil, false
	}
	labels, startedByClient := job.Meta[metaLabels]
	for name, state := range stub.TaskStates {
		task := Info{
			ID: stub.ID, Name: stub.JobID, Namespace: stub.Namespace, Task: name, Node: stub.NodeID, NodeName: stub.NodeName, NodePool: job.NodePool,
			Labels: decodeLabels(labels), CreatedAt: time.Unix(0, stub.CreateTime).UTC(), StartedByClient: startedByClient,
		}
		live, isKnown := byTask[task.Ref()]
		if isKnown {
			task.Image = live.Image
			tasks = append(tasks, task)
		} else if !isDead(state) {
			return nil, false
		}
	}
	return tasks, len(tasks) > 0
}
