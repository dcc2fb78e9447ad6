package service

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"

	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy"
)

// A RecordServer is the task through which callers reach a node's records once their own
// allocations are gone. Nomad admits a caller to the task's namespace, and so that decides
// what is served. The policy is asked again at each operation.
type RecordServer struct {
	*Service
	// Request is the server's own task.
	Request policy.Request
}

// Check returns why the policy refuses the server, or nil.
func (s RecordServer) Check() error {
	_, err := s.scope()
	return err
}

// A scope is the namespaces that a record server serves.
type scope struct {
	own string
	all bool
	// readOnly is set for auditors.
	readOnly bool
}

func (s scope) covers(namespace string) bool { return s.all || namespace == s.own }

func (s RecordServer) scope() (scope, error) {
	rules, err := s.currentPolicy()
	if err != nil {
		return scope{}, err
	}
	return s.scopeUnder(rules)
}

func (s RecordServer) scopeUnder(rules *policy.Policy) (scope, error) {
	if rules == nil {
		return scope{}, ErrNoPolicy
	}
	if err := rules.DecideRecordServer(s.Request); err != nil {
		return scope{}, err
	}
	own := s.Request.Namespace
	return scope{own: own, all: rules.IsOperators(own) || rules.IsAuditors(own), readOnly: rules.IsAuditors(own)}, nil
}

// refuseAuditors wraps the handler of an operation that does more than read.
func (s RecordServer) refuseAuditors(handle func(context.Context, *wire.Stream) error) func(context.Context, *wire.Stream) error {
	return func(ctx context.Context, stream *wire.Stream) error {
		served, err := s.scopeUnder(s.source.LastGood())
		if err != nil {
			return err
		}
		if served.readOnly {
			return wire.Denied.Errorf("namespace %s is the auditors', who may only read records", served.own)
		}
		return handle(ctx, stream)
	}
}

// Serve answers the operations of package records, until the caller hangs up or done is closed.
func (s RecordServer) Serve(ctx context.Context, from io.Reader, to io.Writer, done <-chan struct{}) {
	mux := wire.Mux{}
	records.RemoveDisk.Handle(mux, s.removeDisk)
	records.ListSaved.Handle(mux, s.listSaved)
	records.ListImages.Handle(mux, s.listImages) // with their variables
	records.RemoveSaved.Handle(mux, s.removeSaved)
	records.Reach.HandleStream(mux, s.reach)
	records.Spread.Handle(mux, s.spread)
	records.ListVolumes.Handle(mux, s.listVolumes)
	records.RemoveVolume.Handle(mux, s.removeVolume)
	s.handleDrain(mux)
	for op, handle := range mux {
		mux[op] = s.refuseAuditors(handle)
	}

	// Auditors may call only what follows.
	records.Describe.Handle(mux, func(context.Context, wire.None) (records.Server, error) {
		served, err := s.scopeUnder(s.source.LastGood()) // so that a broken edit stops no order
		return records.Server{AllNamespaces: served.all, ReadOnly: served.readOnly}, err
	})
	records.Find.Handle(mux, s.find)
	records.Read.HandleStream(mux, s.read)
	records.ListDisks.Handle(mux, s.listDisks)
	records.ListHolds.Handle(mux, s.listHolds)
	records.Search.Handle(mux, s.search)
	records.ListLive.Handle(mux, s.listLive)
	ServeStream(ctx, mux, from, to, done)
}

func (s RecordServer) find(_ context.Context, q records.Query) ([]records.Info, error) {
	served, err := s.scope()
	if err != nil {
		return nil, err
	}
	entries := s.Records.Select(func(e retention.Entry) bool {
		return served.covers(e.Namespace) && strings.HasPrefix(e.Alloc, q.Alloc) && (q.Task == "" || e.Task == q.Task)
	})
	slices.SortFunc(entries, func(a, b retention.Entry) int {
		return cmp.Or(cmp.Compare(a.Alloc, b.Alloc), cmp.Compare(a.Task, b.Task), cmp.Compare(b.Attempt, a.Attempt))
	})
	var found []records.Info
	for _, e := range entries { // each task's latest attempt comes first
		last := len(found) - 1
		switch {
		case last < 0 || found[last].Alloc != e.Alloc || found[last].Task != e.Task:
			found = append(found, records.Info{
				ID: e.ID, Namespace: e.Namespace, Job: e.Job, Alloc: e.Alloc, Task: e.Task, Attempt: e.Attempt, Attempts: e.Attempt,
			})
		case e.Attempt == q.Attempt:
			found[last].ID, found[last].Attempt = e.ID, e.Attempt
		}
	}
	return found[:min(len(found), records.MaxFound)], nil
}

// entry returns the entry of a record that the server serves. Every operation on one record starts here.
func (s RecordServer) entry(id string) (retention.Entry, error) {
	served, err := s.scope()
	if err != nil {
		return retention.Entry{}, err
	}
	e, ok := s.Records.Find(id)
	if !ok || !served.covers(e.Namespace) {
		return retention.Entry{}, wire.NotFound.Errorf("the node has no record %.64q", id)
	}
	return e, nil
}

func (s RecordServer) read(_ context.Context, req records.ReadRequest, stream *wire.Stream) error {
	e, err := s.entry(req.ID)
	if err != nil {
		return err
	}
	missing := wire.NotFound.Errorf("the record has no file %.200q", req.Name)
	if !slices.Contains(record.PartsOf(e.Dir), req.Name) {
		return missing
	}
	file, err := record.Dir(e.Dir).Open(req.Name, req.Offset)
	if errors.Is(err, fs.ErrNotExist) {
		return missing
	} else if err != nil {
		return err
	}
	defer file.Close()
	if err := stream.Send(wire.None{}); err != nil {
		return err
	}
	return stream.SendOutput(func(w *bufio.Writer) error {
		_, err := io.Copy(w, file)
		return err
	})
}
