package client

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// ErrNoRecordServer is the error when the caller sees no record server where one is needed.
var ErrNoRecordServer = errors.New("the job " + records.Job + ", which serves the records that nodes keep, is not running where you can see it: " +
	"start it with `nomad job run -namespace NAMESPACE jobs/records.nomad.hcl`, from Paddock's checkout or /usr/share/doc/paddock")

// A RecordServer is the task through which one node serves its records to one namespace.
type RecordServer struct {
	Namespace      string
	Node, NodeName string

	api   *nomad.Client
	alloc string
}

// recordServers returns the running servers that the caller can see, by node. Given a node's
// ID, it returns only that one's.
func (c *cluster) recordServers(ctx context.Context, node string) (map[string][]RecordServer, error) {
	var stubs []*nomad.AllocationListStub
	if w, readable := c.watcher.current(ctx, ""); w != nil {
		stubs = w.allocations(readable)
	} else {
		q := query(ctx, nomad.AllNamespacesNamespace)
		q.Filter = fmt.Sprintf("JobID == %q and ClientStatus == %q", records.Job, nomad.AllocClientStatusRunning)
		var err error
		stubs, err = fromServers(c.api.Allocations().List(q))
		if err != nil {
			return nil, fmt.Errorf("look for the job %s: %w", records.Job, explain(err, "read-job"))
		}
	}
	byNode := c.serversAmong(stubs)
	maps.DeleteFunc(byNode, func(id string, _ []RecordServer) bool { return node != "" && id != node })
	if len(byNode) == 0 {
		return nil, ErrNoRecordServer
	}
	return byNode, nil
}

// serversAmong returns the allocations that are running record servers, by node.
func (c *cluster) serversAmong(stubs []*nomad.AllocationListStub) map[string][]RecordServer {
	byNode := map[string][]RecordServer{}
	for _, stub := range stubs {
		if stub.JobID == records.Job && stub.ClientStatus == nomad.AllocClientStatusRunning {
			byNode[stub.NodeID] = append(byNode[stub.NodeID], RecordServer{stub.Namespace, stub.NodeID, stub.NodeName, c.api, stub.ID})
		}
	}
	return byNode
}

// servesRecords reports whether a task is a record server, which is Paddock's own code.
func servesRecords(task *nomad.Task) bool {
	return task.Driver == driverName && task.Config["serve_records"] == true
}

// Dial returns a connection for the operations of package records, which the caller closes.
// It outlasts a restart of the plugin or of Nomad.
func (s RecordServer) Dial(ctx context.Context) (*wire.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	alloc, _, err := readAllocation(s.api, s.alloc, query(ctx, s.Namespace))
	if err != nil {
		return nil, err
	}
	tasks := alloc.GetTaskGroup().Tasks
	i := slices.IndexFunc(tasks, servesRecords)
	if i < 0 { // any author can give a job that ID
		return nil, errors.New("the job has no task with serve_records")
	}
	conn, err := dialAllocation(ctx, s.api, Info{ID: s.alloc, Namespace: s.Namespace, Task: tasks[i].Name})
	if err != nil && isForbidden(err) {
		return nil, fmt.Errorf("%w; set NOMAD_TOKEN to a token with alloc-exec", errForbidden)
	}
	return conn, err
}

// A Survey says who answered [AskRecordServers].
type Survey struct {
	// Namespaces are those whose servers answered, in order.
	Namespaces []string
	// Unanswered names each server that did not, and why. It is nil if all did.
	Unanswered error

	nodes map[string]nodeAnswer // by ID, those that have a server
}

// A nodeAnswer is how one node's servers answered. The zero value is for a node that has none.
type nodeAnswer struct {
	name       string
	all        bool // one answered for all namespaces
	namespaces []string
	failures   map[string]error // by namespace
}

// covers reports whether the node answered for a namespace or, if that is empty, for any.
func (a nodeAnswer) covers(namespace string) bool {
	return a.all || slices.Contains(a.namespaces, namespace) || namespace == "" && len(a.namespaces) > 0
}

// hasFailed reports whether a server did not answer that the caller may ask.
func (a nodeAnswer) hasFailed() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(a.failures)), func(err error) bool { return !errors.Is(err, errForbidden) })
}

func (s Survey) hasAllNamespaces() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(s.nodes)), func(a nodeAnswer) bool { return a.all })
}

// gap says why a node did not answer for a namespace. One that answered for none has a single gap.
func (s Survey) gap(node, nodeName, namespace string) Gap {
	answer := s.nodes[node]
	gap := Gap{Node: node, NodeName: nodeName, Namespace: namespace, Reason: "it is down, or does not run the job " + records.Job + " where you can see it"}
	failure := answer.failures[namespace]
	if !answer.covers("") {
		gap.Namespace, failure = "", nil
		for _, failed := range slices.Sorted(maps.Keys(answer.failures)) {
			if failure == nil || errors.Is(failure, errForbidden) { // any other failure says more
				failure = answer.failures[failed]
			}
		}
	} else {
		gap.Reason = "it does not run the job " + records.Job + " in that namespace, or you cannot see it there"
	}
	if failure != nil {
		gap.Reason = failure.Error()
	}
	return gap
}

// AskRecordServers calls ask for every record server that the caller can reach, in the cluster
// that the NOMAD_* variables name. The calls for different nodes overlap. A node is asked no
// further once it has answered for all namespaces, so a record may be met once or twice.
func AskRecordServers(ctx context.Context, ask func(RecordServer, *wire.Client) error) (Survey, error) {
	api, err := newAPI()
	if err != nil {
		return Survey{}, err
	}
	return (&cluster{api: api}).askRecordServers(ctx, "", ask)
}

func (c *cluster) askRecordServers(ctx context.Context, node string, ask func(RecordServer, *wire.Client) error) (Survey, error) {
	return c.askRecordServersWithin(ctx, node, dialTimeout, ask)
}

// askRecordServersWithin gives up on a node whose servers it has not reached within patience.
func (c *cluster) askRecordServersWithin(ctx context.Context, node string, patience time.Duration, ask func(RecordServer, *wire.Client) error) (Survey, error) {
	byNode, err := c.recordServers(ctx, node)
	if err != nil {
		return Survey{}, err
	}
	return askNodes(ctx, byNode, patience, ask), nil
}

// askNodes asks the given servers, which are by node.
func askNodes(ctx context.Context, byNode map[string][]RecordServer, patience time.Duration, ask func(RecordServer, *wire.Client) error) Survey {
	s := &surveyor{ask: ask, patience: patience, described: map[string]records.Server{}, forbidden: map[string]error{}}
	survey := Survey{nodes: map[string]nodeAnswer{}}
	var nodes errgroup.Group
	nodes.SetLimit(maxDials)
	for id, servers := range byNode {
		nodes.Go(func() error {
			answer := s.askNode(ctx, servers)
			s.mu.Lock()
			defer s.mu.Unlock()
			survey.nodes[id] = answer
			return nil
		})
	}
	_ = nodes.Wait() // the answers have the errors

	var failures []error
	for _, answer := range survey.nodes {
		survey.Namespaces = append(survey.Namespaces, answer.namespaces...)
		for namespace, err := range answer.failures {
			failures = append(failures, fmt.Errorf("%s in namespace %s on node %s: %w", records.Job, namespace, answer.name, err))
		}
	}
	slices.Sort(survey.Namespaces)
	slices.SortFunc(failures, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	survey.Namespaces, survey.Unanswered = slices.Compact(survey.Namespaces), errors.Join(failures...)
	return survey
}

// A surveyor is one run of askNodes. What it learns of a namespace on one node saves asking on others.
type surveyor struct {
	ask      func(RecordServer, *wire.Client) error
	patience time.Duration

	mu        sync.Mutex
	described map[string]records.Server // by namespace
	forbidden map[string]error          // likewise
}

// askNode asks the servers in turn, until one has answered for all namespaces. An auditors'
// server comes last, since it would refuse what the caller may be able to do through another.
func (s *surveyor) askNode(ctx context.Context, servers []RecordServer) nodeAnswer {
	s.mu.Lock()
	if i := slices.IndexFunc(servers, func(server RecordServer) bool {
		return s.described[server.Namespace] == records.Server{AllNamespaces: true}
	}); i > 0 {
		servers[0], servers[i] = servers[i], servers[0]
	}
	s.mu.Unlock()

	answer := nodeAnswer{name: servers[0].NodeName, failures: map[string]error{}}
	ask := func(server RecordServer, conn *wire.Client, described records.Server) {
		if err := s.ask(server, conn); err != nil {
			answer.failures[server.Namespace] = err
			return
		}
		answer.namespaces, answer.all = append(answer.namespaces, server.Namespace), described.AllNamespaces
		if answer.all {
			clear(answer.failures)
		}
	}
	lastResort := func() {}
	var unreachable error // set once the node has taken all of the patience
	for _, server := range servers {
		if unreachable != nil {
			answer.failures[server.Namespace] = unreachable
			continue
		}
		started := time.Now()
		conn, described, err := s.connect(ctx, server)
		if err != nil {
			answer.failures[server.Namespace] = err
			if time.Since(started) >= s.patience {
				unreachable = err
			}
			continue
		}
		defer conn.Close()
		if described.ReadOnly {
			lastResort = func() { ask(server, conn, described) }
			continue
		}
		ask(server, conn, described)
		if answer.all {
			return answer
		}
	}
	lastResort()
	return answer
}

func (s *surveyor) connect(ctx context.Context, server RecordServer) (conn *wire.Client, described records.Server, err error) {
	s.mu.Lock()
	err = s.forbidden[server.Namespace]
	s.mu.Unlock()
	if err != nil {
		return nil, described, err
	}
	ctx, cancel := context.WithTimeout(ctx, s.patience)
	defer cancel()
	conn, err = server.Dial(ctx)
	if err == nil {
		described, err = records.Describe.Call(ctx, conn, wire.None{})
		if err != nil {
			_ = conn.Close()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if errors.Is(err, errForbidden) {
		s.forbidden[server.Namespace] = err
	} else if err == nil {
		s.described[server.Namespace] = described
	}
	return conn, described, err
}
