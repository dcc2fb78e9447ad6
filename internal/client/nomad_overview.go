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

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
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
	jobs, err := c.jobsIfCheaper(ctx, namespace, stubs, 0)
	if err != nil {
		return view, err
	}
	c.learnFromNodes(stubs, jobs, byTask)

	groups := groupTasks{}
	for _, stub := range stubs {
		isUntold := func(task Info) bool {
			_, isKnown := byTask[task.Ref()]
			return !isKnown && !isDead(stub.TaskStates[task.Task])
		}
		known, _ := c.described(stub.ID)
		if known.fromNode && survey.nodes[stub.NodeID].covers(stub.Namespace) && slices.ContainsFunc(known.tasks, isUntold) {
			c.known.Delete(stub.ID) // only the allocation can tell an idle worker from a task that has ended
		}
		tasks, err := groups.of(ctx, c, stub)
		if err != nil {
			return Overview{}, err
		}
		node := survey.nodes[stub.NodeID]
		for _, task := range tasks {
			live, isKnown := byTask[task.Ref()]
			state, status := stub.TaskStates[task.Task], Status{Info: task}
			switch {
			case isDead(state):
				continue
			case isKnown:
				task.Image = cmp.Or(live.Image, task.Image)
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
	survey, err := c.askRecordServersWithin(ctx, "", reachTimeout, func(_ RecordServer, conn *wire.Client) error {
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

// jobsIfCheaper returns the jobs that have not ended, by namespace and ID. It returns none if
// at most few of the allocations, or a tenth, are yet to be read, or if the token may not list jobs.
func (c *cluster) jobsIfCheaper(ctx context.Context, namespace string, allocs []*nomad.AllocationListStub, few int) (map[[2]string]*jobStub, error) {
	unread := map[groupVersion]bool{}
	for _, alloc := range allocs {
		if _, ok := c.described(alloc.ID); !ok {
			unread[groupOf(alloc)] = true
		}
	}
	if len(unread) <= max(few, len(allocs)/10) {
		return nil, nil
	}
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

// learnFromNodes describes the allocations that are not known yet, where their nodes and jobs say enough.
func (c *cluster) learnFromNodes(stubs []*nomad.AllocationListStub, jobs map[[2]string]*jobStub, byTask map[string]records.Live) {
	for _, stub := range stubs {
		if tasks, isWhole := tasksFromNode(stub, jobs[[2]string{stub.Namespace, stub.JobID}], byTask); isWhole {
			c.known.LoadOrStore(stub.ID, description{namespace: stub.Namespace, tasks: tasks, fromNode: true})
		}
	}
}

// tasksFromNode describes an allocation's tasks without reading it, if its node has told of them all.
func tasksFromNode(stub *nomad.AllocationListStub, job *jobStub, byTask map[string]records.Live) (tasks []Info, isWhole bool) {
	if job == nil {
		return nil, false
	}
	labels, startedByClient := job.Meta[metaLabels]
	for name := range stub.TaskStates {
		live, isKnown := byTask[Info{ID: stub.ID, Task: name}.Ref()]
		if !isKnown { // even one that is dead may be restarted
			return nil, false
		}
		task := Info{
			ID: stub.ID, Name: stub.JobID, Namespace: stub.Namespace, Image: live.Image, Task: name, Node: stub.NodeID, NodeName: stub.NodeName,
			NodePool: job.NodePool, Labels: decodeLabels(labels), CreatedAt: time.Unix(0, stub.CreateTime).UTC(), StartedByClient: startedByClient,
		}
		for label, value := range live.Labels {
			if strings.HasPrefix(label, record.MetaPrefix) {
				task.Labels[label] = value
			}
		}
		tasks = append(tasks, task)
	}
	return tasks, len(tasks) > 0
}
