package client

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	nomad "github.com/hashicorp/nomad/api"
)

const (
	// pageSize bounds the memory that one listing takes on a server.
	pageSize = 2000
	// maxReads is how many allocations a listing reads, before it rather asks their nodes about them.
	maxReads = 8
)

func (c *cluster) List(ctx context.Context, namespace string) ([]Info, error) {
	stubs, err := c.liveAllocations(ctx, namespace)
	if err != nil {
		return nil, err
	}
	jobs, err := c.jobsIfCheaper(ctx, namespace, stubs, maxReads)
	if err != nil {
		return nil, err
	}
	if len(jobs) > 0 {
		byTask, _, err := c.askLive(ctx, namespace)
		if err != nil {
			return nil, err
		}
		c.learnFromNodes(stubs, jobs, byTask)
	}
	return c.liveTasks(ctx, stubs)
}

// liveTasks returns the allocations' Paddock tasks that have not ended.
func (c *cluster) liveTasks(ctx context.Context, stubs []*nomad.AllocationListStub) (boxes []Info, err error) {
	groups := groupTasks{}
	for _, stub := range stubs {
		if !isLive(stub.ClientStatus) {
			continue
		}
		tasks, err := groups.of(ctx, c, stub)
		if err != nil {
			return nil, err
		}
		for _, box := range tasks {
			if !isDead(stub.TaskStates[box.Task]) {
				boxes = append(boxes, box)
			}
		}
	}
	return boxes, nil
}

// candidates returns a part of what List would, with all that ref can match. The servers take it from their indexes.
func (c *cluster) candidates(ctx context.Context, namespace, ref string) ([]Info, error) {
	if ref == "" || path.Clean("/"+ref) != "/"+ref { // no URL can name such a job
		return c.List(ctx, namespace)
	}
	names := []string{ref}
	if i := strings.LastIndex(ref, "/"); i > 0 {
		names = append(names, ref[:i])
	}
	var stubs []*nomad.AllocationListStub
	err := eachNamespace(ctx, c.api, namespace, func(namespace string) error {
		for _, name := range names {
			found, err := fromServers(c.api.Jobs().Allocations(name, false, query(ctx, namespace)))
			if err != nil {
				return err
			}
			stubs = append(stubs, found...)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("list allocations: %w", err)
	}
	if id := strings.ToLower(names[len(names)-1]); startsAnID(id) {
		q := query(ctx, cmp.Or(namespace, nomad.AllNamespacesNamespace))
		q.Prefix = evenDigits(id)
		found, err := fromServers(c.api.Allocations().List(q))
		if err != nil {
			return nil, fmt.Errorf("list allocations: %w", err)
		}
		for _, stub := range found {
			if strings.HasPrefix(stub.ID, id) && !slices.Contains(names, stub.JobID) {
				stubs = append(stubs, stub)
			}
		}
	}
	return c.liveTasks(ctx, stubs)
}

// startsAnID reports whether an allocation's ID could start with text.
func startsAnID(text string) bool {
	const shape = "00000000-0000-0000-0000-000000000000"
	return strings.HasPrefix(shape, strings.Map(func(r rune) rune {
		if strings.ContainsRune("0123456789abcdef", r) {
			return '0'
		}
		return r
	}, text))
}

// eachNamespace calls read for a namespace or, if that is empty, for each that the token can see.
// Nomad may refuse some of those, but not all.
func eachNamespace(ctx context.Context, api *nomad.Client, namespace string, read func(namespace string) error) error {
	if namespace != "" && namespace != nomad.AllNamespacesNamespace {
		return read(namespace)
	}
	all, err := fromServers(api.Namespaces().List(query(ctx, "")))
	if err != nil {
		return err
	}
	if len(all) == 0 {
		return read(nomad.DefaultNamespace) // for Nomad's own refusal
	}
	refused := 0
	for _, namespace := range all {
		err := read(namespace.Name)
		if err == nil {
			continue
		}
		refused++
		if !isForbidden(err) || refused == len(all) {
			return err
		}
	}
	return nil
}

// liveAllocations returns the allocations that have not ended, and forgets what it knew of any other.
func (c *cluster) liveAllocations(ctx context.Context, namespace string) (stubs []*nomad.AllocationListStub, err error) {
	if w, readable := c.watcher.current(ctx, namespace); w != nil {
		stubs = w.allocations(readable)
	} else {
		stubs, _, err = listLive(ctx, c.api, namespace)
	}
	if err != nil {
		return nil, fmt.Errorf("list allocations: %w", err)
	}
	live := map[any]bool{}
	for _, stub := range stubs {
		live[stub.ID] = true
	}
	for id, known := range c.known.Range {
		if !live[id] && (namespace == "" || known.(description).namespace == namespace) {
			c.known.Delete(id)
		}
	}
	return stubs, nil
}

// listLive asks the servers for the allocations that have not ended. They have every change up to index.
func listLive(ctx context.Context, api *nomad.Client, namespace string) (stubs []*nomad.AllocationListStub, index uint64, err error) {
	q := query(ctx, cmp.Or(namespace, nomad.AllNamespacesNamespace))
	q.Filter, q.PerPage = `ClientStatus == "pending" or ClientStatus == "running"`, pageSize
	for {
		page, meta, err := api.Allocations().List(q)
		if _, err := fromServers(page, meta, err); err != nil {
			return nil, 0, err
		}
		for _, stub := range page {
			stubs = append(stubs, trim(stub))
		}
		index, q.NextToken = cmp.Or(index, meta.LastIndex), meta.NextToken
		if q.NextToken == "" {
			return stubs, index, nil
		}
	}
}

// trim drops the bulk of a stub, which no listing needs.
func trim(stub *nomad.AllocationListStub) *nomad.AllocationListStub {
	stub.AllocatedResources = nil
	for _, state := range stub.TaskStates {
		state.Events = nil
	}
	return stub
}

// A description is what is known of a live allocation, and never changes.
type description struct {
	namespace string
	tasks     []Info
	// fromNode is set if the allocation has not been read, so that nothing says which tasks are workers.
	fromNode bool
}

func (c *cluster) described(id string) (description, bool) {
	known, ok := c.known.Load(id)
	if !ok {
		return description{}, false
	}
	return known.(description), true
}

// sandboxes returns the Paddock tasks of an allocation, or nil if Nomad has collected it.
func (c *cluster) sandboxes(ctx context.Context, stub *nomad.AllocationListStub) ([]Info, error) {
	if known, ok := c.described(stub.ID); ok {
		return known.tasks, nil
	}
	alloc, _, err := readAllocation(c.api, stub.ID, query(ctx, stub.Namespace))
	if isMissing(err) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read allocation %.8s: %w", stub.ID, err)
	}
	return sandboxesOf(alloc), nil
}

// groupTasks saves reading more than one allocation of a group.
type groupTasks map[groupVersion][]Info

type groupVersion struct {
	namespace, job, group string
	version, placement    uint64
}

func groupOf(stub *nomad.AllocationListStub) groupVersion {
	group := groupVersion{namespace: stub.Namespace, job: stub.JobID, group: stub.TaskGroup, version: stub.JobVersion}
	if stub.JobVersion == unknownVersion { // those that were placed together are of one version
		group.placement = stub.CreateIndex
	}
	return group
}

// of returns the Paddock tasks of an allocation. The caller must not change them.
func (g groupTasks) of(ctx context.Context, c *cluster, stub *nomad.AllocationListStub) ([]Info, error) {
	if known, ok := c.described(stub.ID); ok {
		return known.tasks, nil
	}
	tasks, isKnown := g[groupOf(stub)]
	if !isKnown {
		read, err := c.sandboxes(ctx, stub)
		if read == nil { // it has just been collected, which says nothing of the others
			return nil, err
		}
		tasks, g[groupOf(stub)] = read, read
	}
	tasks = slices.Clone(tasks)
	for i := range tasks {
		tasks[i].ID, tasks[i].Node, tasks[i].NodeName, tasks[i].CreatedAt = stub.ID, stub.NodeID, stub.NodeName, time.Unix(0, stub.CreateTime).UTC()
	}
	if isLive(stub.ClientStatus) {
		c.known.Store(stub.ID, description{namespace: stub.Namespace, tasks: tasks})
	}
	return tasks, nil
}
