//go:build e2e

package scale_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	nomad "github.com/hashicorp/nomad/api"
	"github.com/hashicorp/yamux"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/interact"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The first byte of a connection to a Nomad server, or of a stream in one, says what follows.
const (
	modeCall      = 1
	modeMultiplex = 6
)

type object = map[string]any

// A node is a simulated Nomad client. It registers with the real server, reports its allocations
// as running, and answers their exec streams as supervisors and record servers do. It runs nothing.
type node struct {
	id, secret, name string
	room             int // for so many sandboxes
	plan             plan.Plan

	mu      sync.Mutex
	session *yamux.Session
	token   string           // its secret, once the server knows that
	tasks   map[string]*task // by allocation
	saved   []control.SavedSandbox
}

type task struct {
	alloc *nomad.AllocationListStub
	mux   wire.Mux
	ended chan struct{}
	state control.Description
}

func newNode(name string, room int, p plan.Plan) *node {
	return &node{id: uuid.NewString(), secret: uuid.NewString(), name: name, room: room, plan: p, tasks: map[string]*task{}}
}

// join connects to the server, at first and after each of its restarts.
func (n *node) join() error {
	conn, err := net.Dial("tcp", cluster.ServerRPC)
	if err != nil {
		return err
	}
	if _, err := conn.Write([]byte{modeMultiplex}); err != nil {
		return err
	}
	config := yamux.DefaultConfig()
	config.EnableKeepAlive, config.LogOutput, config.ConnectionWriteTimeout = false, io.Discard, patience
	session, err := yamux.Client(conn, config)
	if err != nil {
		return err
	}
	n.mu.Lock()
	n.session = session
	n.mu.Unlock()
	go func() {
		for {
			stream, err := session.Accept()
			if err != nil {
				return
			}
			go n.serveExec(stream)
		}
	}()
	err = n.call("Node.Register", object{"Node": object{
		"ID": n.id, "SecretID": n.secret, "Name": n.name, "Datacenter": "dc1", "NodePool": "default", "Status": nomad.NodeStatusReady,
		"Attributes": object{"kernel.name": "linux", "nomad.version": "1.11.0", "cpu.numcores": "1000", "driver.paddock": "1"},
		"Drivers":    object{"paddock": object{"Detected": true, "Healthy": true}},
		"NodeResources": object{
			"Cpu":      object{"CpuShares": 2_000_000, "TotalCpuCores": 1, "ReservableCpuCores": []int{0}},
			"Memory":   object{"MemoryMB": 512*n.room + 100}, // and for a record server
			"Disk":     object{"DiskMB": 1 << 20},
			"Networks": []object{{"Mode": "host", "Device": "lo", "IP": "127.0.0.1", "CIDR": "127.0.0.1/32"}},
		},
	}})
	if err == nil {
		n.mu.Lock()
		n.token = n.secret
		n.mu.Unlock()
	}
	return err
}

func (n *node) call(method string, request object) error {
	n.mu.Lock()
	session, token := n.session, n.token
	n.mu.Unlock()
	stream, err := session.Open()
	if err != nil {
		return err
	}
	defer stream.Close()
	request["Region"], request["AuthToken"] = "global", token
	out := bufio.NewWriter(stream)
	if err := errors.Join(out.WriteByte(modeCall), msgpack.NewEncoder(out).EncodeMulti(object{"ServiceMethod": method, "Seq": 1}, request), out.Flush()); err != nil {
		return err
	}
	var header struct{ Error string }
	if err := msgpack.NewDecoder(stream).DecodeMulti(&header, new(msgpack.RawMessage)); err != nil {
		return err
	}
	if header.Error != "" {
		return fmt.Errorf("%s: %s", method, header.Error)
	}
	return nil
}

// report tells the server that an allocation runs, or that it is complete.
func (n *node) report(alloc *nomad.AllocationListStub, runs bool) error {
	status, state := nomad.AllocClientStatusComplete, "dead"
	if runs {
		status, state = nomad.AllocClientStatusRunning, "running"
	}
	now := time.Now()
	started, err := now.UTC().MarshalBinary()
	if err != nil {
		return err
	}
	var events []object
	for _, e := range [][2]string{{"Received", "Task received by client"}, {"Task Setup", "Building Task Directory"}, {"Started", "Task started by client"}} {
		events = append(events, object{"Type": e[0], "DisplayMessage": e[1], "Time": now.UnixNano()})
	}
	return n.call("Node.UpdateAlloc", object{"Alloc": []object{{
		"ID": alloc.ID, "NodeID": n.id, "ClientStatus": status,
		"TaskStates": object{alloc.TaskGroup: object{"State": state, "StartedAt": started, "Events": events}},
	}}})
}

// start runs the one task of an allocation, which has the name of its group.
func (n *node) start(alloc *nomad.AllocationListStub) error {
	n.mu.Lock()
	if n.tasks[alloc.ID] == nil {
		t := &task{alloc: alloc, mux: wire.Mux{}, ended: make(chan struct{})}
		handle(n, t, control.Usage, func(wire.None) summary.Usage { return summary.Usage{} })
		if alloc.JobID == records.Job {
			n.serveRecords(t)
		} else {
			n.supervise(t)
		}
		n.tasks[alloc.ID] = t
	}
	n.mu.Unlock()
	return n.report(alloc, true)
}

func (n *node) stop(alloc *nomad.AllocationListStub) error {
	n.mu.Lock()
	if t := n.tasks[alloc.ID]; t != nil {
		delete(n.tasks, alloc.ID)
		close(t.ended)
	}
	n.mu.Unlock()
	return n.report(alloc, false)
}

// handle serves an operation with the node locked.
func handle[Request, Response any](n *node, t *task, op wire.Op[Request, Response], serve func(Request) Response) {
	op.Handle(t.mux, func(_ context.Context, req Request) (Response, error) {
		n.mu.Lock()
		defer n.mu.Unlock()
		return serve(req), nil
	})
}

func (n *node) supervise(t *task) {
	now := time.Now().UTC()
	deadline := now.Add(n.plan.Limits.Timeout)
	t.state = control.Description{Status: control.Running, Plan: n.plan, CreatedAt: now, StartedAt: now, Deadline: deadline, ExpiresAt: deadline}
	stop := func() {
		go func() { _ = n.stop(t.alloc) }() // the caller waits for Nomad to know
	}
	handle(n, t, control.Started, func(wire.None) wire.None { return wire.None{} })
	handle(n, t, control.Resume, func(wire.None) wire.None { return wire.None{} })
	isSaved := false
	handle(n, t, control.Describe, func(wire.None) control.Description {
		if isSaved { // only now, so that the answer to SaveAndEnd is not cut off
			stop()
		}
		return t.state
	})
	handle(n, t, interact.Processes, func(wire.None) []interact.ProcessInfo { return nil })
	handle(n, t, control.Stop, func(control.StopRequest) wire.None {
		stop()
		return wire.None{}
	})
	handle(n, t, control.Amend, func(a control.Amendment) control.Description {
		labels := maps.Collect(maps.All(t.state.Labels)) // a copy, since answers are encoded after the unlock
		maps.Copy(labels, a.Labels)
		t.state.Labels = labels
		return t.state
	})
	handle(n, t, control.SaveAndEnd, func(wire.None) wire.None {
		n.saved = append(n.saved, control.SavedSandbox{
			Namespace: t.alloc.Namespace, Snapshot: t.alloc.ID, Labels: t.state.Labels, Limits: n.plan.Limits, SavedAt: time.Now(),
		})
		isSaved = true
		return wire.None{}
	})
}

func (n *node) serveRecords(t *task) {
	handle(n, t, records.Describe, func(wire.None) records.Server { return records.Server{} })
	handle(n, t, records.ListDisks, func(string) []control.KeptDisk { return nil })
	handle(n, t, records.RemoveSaved, func(ref records.SavedRef) wire.None {
		n.saved = slices.DeleteFunc(slices.Clone(n.saved), func(s control.SavedSandbox) bool { return s.Snapshot == ref.Snapshot })
		return wire.None{}
	})
	records.ListSaved.Handle(t.mux, func(_ context.Context, _ string, w *bufio.Writer) (wire.None, error) {
		n.mu.Lock()
		saved := n.saved
		n.mu.Unlock()
		return wire.None{}, json.NewEncoder(w).Encode(saved)
	})
	records.ListLive.Handle(t.mux, func(_ context.Context, _ string, w *bufio.Writer) (wire.None, error) {
		var all []records.Live
		n.mu.Lock()
		for id, other := range n.tasks {
			if other != t && other.alloc.Namespace == t.alloc.Namespace {
				all = append(all, records.Live{ID: id, Alloc: id, Task: other.alloc.TaskGroup, Image: n.plan.Image, State: records.StateOf(other.state)})
			}
		}
		n.mu.Unlock()
		for _, live := range all {
			if err := json.NewEncoder(w).Encode(live); err != nil {
				return wire.None{}, err
			}
		}
		return wire.None{}, nil
	})
}

// serveExec answers an exec stream that the server has passed on.
func (n *node) serveExec(stream net.Conn) {
	defer stream.Close()
	in, out := msgpack.NewDecoder(stream), msgpack.NewEncoder(stream)
	var request struct{ AllocID string }
	// The mode and the method's name come first, and the request once those are acknowledged.
	if in.DecodeMulti(new(int), new(object)) != nil || out.Encode(object{}) != nil || in.Decode(&request) != nil {
		return
	}
	n.mu.Lock()
	t := n.tasks[request.AllocID]
	n.mu.Unlock()
	if t == nil {
		return
	}
	ours, theirs := net.Pipe()
	defer ours.Close()
	go t.mux.Serve(context.Background(), theirs)
	go func() { _, _ = io.Copy(stdout{stream}, ours) }()
	hungUp := make(chan struct{})
	go func() {
		defer close(hungUp)
		for {
			var frame struct {
				Stdin struct {
					Data  []byte
					Close bool
				}
			}
			if in.Decode(&frame) != nil || frame.Stdin.Close {
				return
			}
			if len(frame.Stdin.Data) > 0 {
				_, _ = ours.Write(frame.Stdin.Data)
			}
		}
	}()
	// As the driver does, since Nomad notices that a caller has gone only when it has something to pass on.
	heartbeat, _ := msgpack.Marshal(object{"Payload": []byte("{}")})
	for beats := time.Tick(5 * time.Second); ; {
		select {
		case <-beats:
			_, _ = stream.Write(heartbeat) // the reader notices its end
		case <-hungUp:
			return
		case <-t.ended:
			return
		}
	}
}

// A stdout writes a command's output to an exec stream.
type stdout struct{ stream io.Writer }

func (s stdout) Write(p []byte) (int, error) {
	payload, _ := json.Marshal(object{"stdout": object{"data": p}}) // nothing in it can fail
	frame, _ := msgpack.Marshal(object{"Payload": payload})
	_, err := s.stream.Write(frame)
	return len(p), err
}
