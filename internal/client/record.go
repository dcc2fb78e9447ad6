package client

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// maxResult bounds how much of a result is read.
const maxResult = 16 << 20

// ErrNotYet is the error for an allocation that has no record, but may get one.
var ErrNotYet = errors.New("its task has not started yet")

// A Record is a handle on a sandbox's record, in a directory or on a Nomad node.
type Record struct {
	record.Files
	// Name is what [OpenRecord] takes for it: its directory, or ALLOC/TASK/ATTEMPT.
	Name string
	// Attempts is how many times Nomad has started its task. It is zero for a directory.
	Attempts int

	origin *origin // nil for a directory
}

// RecordIn returns the record in a directory of this machine.
func RecordIn(dir string) *Record { return &Record{Files: record.Dir(dir), Name: dir} }

// OpenRecord returns the record that name stands for: a directory, a file of a record, or
// else ALLOC[/TASK[/ATTEMPT]] in the cluster that the NOMAD_* variables name. The start of
// an allocation's ID will do, and the default is the latest attempt at its only Paddock
// task. Ctx governs all that is done with the record.
func OpenRecord(ctx context.Context, name string) (*Record, error) {
	info, err := os.Stat(name)
	ref, isRef := parseRecordRef(name)
	switch {
	case err == nil && info.IsDir():
		return RecordIn(name), nil
	case err == nil && slices.Contains(record.Parts(), filepath.Base(name)):
		return RecordIn(filepath.Dir(name)), nil
	case err == nil:
		return nil, fmt.Errorf("%s is not a record: give the directory that holds %s", name, record.AuditFile)
	case !isRef:
		return nil, fmt.Errorf("%w, and it is not an allocation's ID", err)
	}
	api, err := newAPI()
	if err != nil {
		return nil, fmt.Errorf("%s is not a directory, and %w", ref.Alloc, err)
	}
	found, err := (&cluster{api: api}).openNomadRecord(ctx, cmp.Or(os.Getenv("NOMAD_NAMESPACE"), nomad.AllNamespacesNamespace), ref)
	if err != nil {
		return nil, fmt.Errorf("%s is not a directory, so Nomad was asked: %w", ref.Alloc, err)
	}
	return found, nil
}

// FindRecord returns the record that a [Match] names. Unlike [OpenRecord], it opens only what the
// client's backend has, and only with the client's authority.
func (c *Client) FindRecord(ctx context.Context, name string) (*Record, error) {
	if cluster, ok := c.backend.(*cluster); ok {
		return cluster.findRecord(ctx, name)
	}
	found, err := c.Search(ctx, Query{})
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(found.Matches, func(m Match) bool { return m.Record == name }) {
		return nil, notFound(name)
	}
	return RecordIn(name), nil
}

func (r *Record) String() string { return r.Name }

// Result returns the result as it stands, without checking the seal. The error is
// fs.ErrNotExist until the sandbox has ended.
func (r *Record) Result() (record.Result, error) {
	file, err := r.Open(record.ResultFile, 0)
	if err != nil {
		return record.Result{}, err
	}
	defer file.Close()
	var result record.Result
	if err := json.NewDecoder(io.LimitReader(file, maxResult)).Decode(&result); err != nil {
		return record.Result{}, fmt.Errorf("read %s of %s: %w", record.ResultFile, r, err)
	}
	return result, nil
}

// Inspect is [record.Inspect], with a check that an allocation's record is its own: a job's
// author could put another task's record, truly sealed, in its place.
func (r *Record) Inspect(trust record.Trust, visit func(record.Event)) (record.Finding, error) {
	finding, err := record.Inspect(r.Files, trust, visit)
	if r.origin == nil || finding.Condition != record.Intact {
		return finding, err
	}
	alloc, task := finding.Result.Labels[record.LabelAlloc], finding.Result.Labels[record.LabelTask]
	if alloc != r.origin.alloc || task != r.origin.task {
		finding.Condition = record.Tampered
		finding.Reason = fmt.Sprintf("this is the record of task %q of allocation %q, in the place of %s", task, alloc, r)
	}
	return finding, err
}
