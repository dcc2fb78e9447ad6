package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

const (
	// reachTimeout is how long a search or a listing tries to reach a node. Somebody is waiting,
	// and is told of a node that it gave up on.
	reachTimeout = 10 * time.Second
	// searchTimeout is how long one node may search.
	searchTimeout = 2 * time.Minute
)

var _ Searcher = (*cluster)(nil)

func (c *cluster) Search(ctx context.Context, q Query) (found Findings, err error) {
	if q.Namespace == nomad.AllNamespacesNamespace {
		q.Namespace = ""
	}
	var mu sync.Mutex
	survey, err := c.askRecordServersWithin(ctx, "", reachTimeout, func(server RecordServer, conn *wire.Client) error {
		ctx, cancel := context.WithTimeout(ctx, searchTimeout)
		defer cancel()
		searched, err := records.Search.Call(ctx, conn, q, eachLine(func(m records.Match) {
			mu.Lock()
			defer mu.Unlock()
			found.Matches = append(found.Matches, Match{m, server.Node, server.NodeName})
		}))
		mu.Lock()
		defer mu.Unlock()
		gap := Gap{Node: server.Node, NodeName: server.NodeName, Reason: fmt.Sprintf("it cannot tell whose %d of its records are; Nomad's log there names them", searched.Unreadable)}
		if searched.Unreadable > 0 && !slices.Contains(found.Gaps, gap) {
			found.Gaps = append(found.Gaps, gap)
		}
		return err
	})
	if err != nil {
		return Findings{}, err
	}
	if q.Namespace != "" {
		found.Namespaces = []string{q.Namespace}
	} else if !survey.hasAllNamespaces() {
		found.Namespaces = append([]string{}, survey.Namespaces...)
	}
	gaps, err := c.gapsOf(ctx, survey, q.Namespace)
	found.Gaps = append(found.Gaps, gaps...)
	return found, err
}

// eachLine is the reading function of a download of JSON values.
func eachLine[T any](visit func(T)) func(io.Reader) error {
	return func(r io.Reader) error {
		for decoder := json.NewDecoder(r); ; {
			var value T
			if err := decoder.Decode(&value); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			visit(value)
		}
	}
}

// gapsOf returns where a survey lacks an answer about a namespace or, if that is empty, about any.
// A node with no record server is asked nothing, so this goes by all that the caller can see: the
// nodes that have the driver, and the allocations of Paddock's tasks.
func (c *cluster) gapsOf(ctx context.Context, survey Survey, namespace string) (Gaps, error) {
	gaps := map[Gap]bool{}
	for id, node := range survey.nodes {
		if !node.covers(namespace) {
			gaps[survey.gap(id, node.name, namespace)] = true
		}
		for failed := range node.failures {
			if namespace == "" && !node.covers(failed) {
				gaps[survey.gap(id, node.name, failed)] = true
			}
		}
	}

	nodes, err := fromServers(c.api.Nodes().List(query(ctx, "")))
	if err != nil && !isForbidden(err) {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	for _, node := range nodes {
		if node.Drivers[driverName] != nil && !survey.nodes[node.ID].covers(namespace) {
			gaps[survey.gap(node.ID, node.Name, namespace)] = true
		}
	}

	q := query(ctx, nomad.AllNamespacesNamespace)
	q.Params = map[string]string{"task_states": "false"}
	stubs, err := fromServers(c.api.Allocations().List(q))
	if err != nil {
		return nil, fmt.Errorf("list allocations: %w", err)
	}
	groups := groupTasks{}
	for _, stub := range stubs {
		if namespace != "" && stub.Namespace != namespace || survey.nodes[stub.NodeID].covers(stub.Namespace) {
			continue
		}
		gap := survey.gap(stub.NodeID, stub.NodeName, stub.Namespace)
		if gaps[gap] {
			continue
		}
		tasks, err := groups.of(ctx, c, stub)
		if err != nil {
			return nil, err
		}
		if len(tasks) > 0 || stub.JobID == records.Job {
			gaps[gap] = true
		}
	}
	return slices.SortedFunc(maps.Keys(gaps), func(a, b Gap) int { return cmp.Compare(a.Error(), b.Error()) }), nil
}
