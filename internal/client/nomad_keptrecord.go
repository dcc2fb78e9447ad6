package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
)

// A KeptRecord is the original of a record, which its node serves through a record server.
type KeptRecord struct {
	records.Info
	Server RecordServer

	ctx  context.Context // for Open, whose interface has none
	mu   sync.Mutex
	conn *wire.Client // nil until its first use
}

// FindKeptRecord returns the record that ALLOC[/TASK[/ATTEMPT]] names, whether or not Nomad
// still has the allocation. Ctx governs all that is done with it.
func FindKeptRecord(ctx context.Context, name string) (*KeptRecord, error) {
	ref, ok := parseRecordRef(name)
	if !ok {
		return nil, fmt.Errorf("%q is not an allocation's ID", name)
	}
	api, err := newAPI()
	if err != nil {
		return nil, err
	}
	return (&cluster{api: api}).findKeptRecord(ctx, "", ref)
}

// findKeptRecord asks one node, or all if node is empty.
func (c *cluster) findKeptRecord(ctx context.Context, node string, ref records.Query) (*KeptRecord, error) {
	var (
		mu    sync.Mutex
		found []*KeptRecord
	)
	survey, err := c.askRecordServers(ctx, node, func(server RecordServer, conn *wire.Client) error {
		ctx, cancel := context.WithTimeout(ctx, dialTimeout)
		defer cancel()
		matches, err := records.Find.Call(ctx, conn, ref)
		mu.Lock()
		defer mu.Unlock()
		for _, match := range matches {
			found = append(found, &KeptRecord{Info: match, Server: server})
		}
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, notKept(survey)
	}
	kept := found[0]
	for _, other := range found {
		switch {
		case other.Alloc != kept.Alloc:
			return nil, fmt.Errorf("several allocations with records start with %s, such as %s and %s; give more of the ID", ref.Alloc, kept.Alloc, other.Alloc)
		case other.Task != kept.Task:
			return nil, errSeveralTasks(kept.Alloc, []string{kept.Task, other.Task})
		}
	}
	if ref.Attempt != 0 && ref.Attempt != kept.Attempt {
		return nil, errNoAttempt(kept.Task, ref.Attempt, kept.Attempts)
	}
	kept.ctx = ctx
	return kept, nil
}

// notKept says where a record was looked for in vain.
func notKept(survey Survey) error {
	if len(survey.Namespaces) == 0 {
		return fmt.Errorf("no record server answered: %w", survey.Unanswered)
	}
	err := fmt.Errorf("no node keeps such a record for the job %s in %s: it has expired, it never had a sandbox, "+
		"or that job must also run on its node in its namespace (jobs/records.nomad.hcl)", records.Job, strings.Join(survey.Namespaces, ", "))
	if survey.Unanswered != nil {
		return fmt.Errorf("%w\nThese did not answer:\n%w", err, survey.Unanswered)
	}
	return err
}

// connect returns the connection to the server, and replaces one that has broken.
func (k *KeptRecord) connect() (*wire.Client, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.conn == nil || isClosed(k.conn.Done()) {
		conn, err := k.Server.Dial(k.ctx)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(k.ctx, func() { _ = conn.Close() })
		k.conn = conn
	}
	return k.conn, nil
}

// Open implements [record.Files].
func (k *KeptRecord) Open(name string, offset int64) (io.ReadCloser, error) {
	conn, err := k.connect()
	if err != nil {
		return nil, fmt.Errorf("fetch %s of %s: %w", name, k.origin(), err)
	}
	_, stream, err := records.Read.Open(k.ctx, conn, records.ReadRequest{ID: k.ID, Name: name, Offset: offset})
	if errors.Is(err, wire.NotFound) {
		err = fs.ErrNotExist
	}
	if err != nil {
		return nil, fmt.Errorf("fetch %s of %s: %w", name, k.origin(), err)
	}
	return struct {
		io.Reader
		io.Closer
	}{stream.Reader(wire.Stdout), stream}, nil
}

func (k *KeptRecord) origin() origin {
	return origin{alloc: k.Alloc, task: k.Task, attempt: k.Attempt}
}
