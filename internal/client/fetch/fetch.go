// Package fetch reads a record from the node that ran its allocation, through
// Nomad's file API. So Nomad's addresses, TLS and ACLs apply, as the usual NOMAD_*
// variables set them.
package fetch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/client/servers"
	"github.com/paddock-sandbox/paddock/internal/node/retention"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// KeyAttribute is the node attribute that holds the node's public key.
const KeyAttribute = "driver.paddock.record_key"

// ErrNotYet is the error for an allocation that has no record, but may get one.
var ErrNotYet = errors.New("its task has not started yet")

// A Ref is ALLOC[/TASK[/ATTEMPT]], where ALLOC is an allocation's ID or the start of one.
type Ref struct{ alloc, task, attempt string }

// ParseRef reports whether text has the form of a Ref.
func ParseRef(text string) (Ref, bool) {
	m := regexp.MustCompile(`^([0-9a-fA-F]{2}[0-9a-fA-F-]{0,34})(?:/([^/]+)(?:/([0-9]+))?)?/?$`).FindStringSubmatch(text)
	if m == nil {
		return Ref{}, false
	}
	return Ref{strings.ToLower(m[1]), m[2], m[3]}, true
}

// A Record is one attempt at one task. It implements [record.Files].
type Record struct {
	// Task and Attempt are the ones chosen, of Attempts.
	Task              string
	Attempt, Attempts int

	ctx    context.Context // for Open, whose interface has none
	client *nomad.Client
	alloc  *nomad.AllocationListStub
}

// Find returns the record that ref names: by default the latest attempt at the
// allocation's only Paddock task. Ctx governs all that is done with it.
func Find(ctx context.Context, ref Ref) (*Record, error) {
	client, alloc, err := Allocation(ctx, ref.alloc)
	if err != nil {
		return nil, fmt.Errorf("%s is not a directory, and %w", ref.alloc, err)
	}
	r := &Record{ctx: ctx, client: client, alloc: alloc}
	if err := r.findAttempt(ref); err != nil {
		return nil, fmt.Errorf("allocation %.8s: %w", r.alloc.ID, err)
	}
	return r, nil
}

// Allocation returns the one allocation whose ID starts with prefix, in
// NOMAD_NAMESPACE or else in any, and the client that found it.
func Allocation(ctx context.Context, prefix string) (*nomad.Client, *nomad.AllocationListStub, error) {
	client, err := nomad.NewClient(nomad.DefaultConfig())
	if err != nil {
		return nil, nil, fmt.Errorf("the NOMAD_* variables cannot be used: %w", err)
	}
	// Nomad takes only an even number of digits.
	even := strings.TrimRight(prefix, "-")
	even = strings.TrimRight(even[:len(even)-(len(even)-strings.Count(even, "-"))%2], "-")
	query := &nomad.QueryOptions{Prefix: even, Namespace: cmp.Or(os.Getenv("NOMAD_NAMESPACE"), nomad.AllNamespacesNamespace)}
	found, err := servers.Answer(client.Allocations().List(query.WithContext(ctx)))
	if err != nil {
		return nil, nil, fmt.Errorf("allocations cannot be listed: %w", explain(err, "read-job"))
	}
	found = slices.DeleteFunc(found, func(a *nomad.AllocationListStub) bool { return !strings.HasPrefix(a.ID, prefix) })
	switch len(found) {
	case 0:
		return nil, nil, fmt.Errorf("the Nomad at %s shows you no allocation %s", client.Address(), prefix)
	case 1:
		return client, found[0], nil
	}
	return nil, nil, fmt.Errorf("%d allocations start with %s, such as %s and %s; give more of the ID", len(found), prefix, found[0].ID, found[1].ID)
}

// isUntried reports whether a live allocation has yet to make an attempt at task, or at any
// if that is empty. Its node is then best left alone, for the reason at remote.CheckStarted.
func (r *Record) isUntried(task string) bool {
	for name, state := range r.alloc.TaskStates {
		if (task == "" || task == name) && (state.State != "pending" || state.Restarts > 0) {
			return false
		}
	}
	return r.isLive()
}

func (r *Record) isLive() bool {
	return r.alloc.ClientStatus == nomad.AllocClientStatusPending || r.alloc.ClientStatus == nomad.AllocClientStatusRunning
}

func (r *Record) findAttempt(ref Ref) (err error) {
	var tasks []string
	if !r.isUntried(ref.task) {
		if tasks, err = r.list(retention.PublicDir); err != nil {
			return err
		}
	}
	switch r.Task = ref.task; {
	case r.Task == "" && len(tasks) > 1:
		return fmt.Errorf("it has records of the tasks %s; name one, as in %.8s/%s", strings.Join(tasks, ", "), r.alloc.ID, tasks[0])
	case r.Task == "" && len(tasks) == 1:
		r.Task = tasks[0]
	case r.Task != "" && len(r.alloc.TaskStates) > 0 && r.alloc.TaskStates[r.Task] == nil:
		return fmt.Errorf("it has no task %q", r.Task)
	}
	var attempts []string
	if slices.Contains(tasks, r.Task) {
		if attempts, err = r.list(path.Join(retention.PublicDir, r.Task)); err != nil {
			return err
		}
	}
	for _, name := range attempts {
		n, _ := strconv.Atoi(name)
		r.Attempts = max(r.Attempts, n)
	}
	switch r.Attempt = r.Attempts; {
	case r.Attempts == 0 && r.isLive():
		return fmt.Errorf("it has no record: %w, or is not Paddock's", ErrNotYet)
	case r.Attempts == 0:
		return errors.New("it has no record: it never had a sandbox, or its node has collected it, and then only the operator may still have one")
	case ref.attempt != "" && !slices.Contains(attempts, ref.attempt):
		return fmt.Errorf("task %s has no attempt %s; its latest is %d", r.Task, ref.attempt, r.Attempts)
	case ref.attempt != "":
		r.Attempt, _ = strconv.Atoi(ref.attempt)
	}
	return nil
}

// query goes to the agent that the user named, which forwards it. Nomad's own
// helpers would dial the node first, and that is often out of a user's reach.
func (r *Record) query(params map[string]string) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: r.alloc.Namespace, Params: params}).WithContext(r.ctx)
}

// list returns the names in a directory of the allocation, or none if it does not exist.
func (r *Record) list(dir string) (names []string, err error) {
	var files []nomad.AllocFileInfo
	_, err = r.client.Raw().Query("/v1/client/fs/ls/"+r.alloc.ID, &files, r.query(map[string]string{"path": dir}))
	if err = explain(err, "read-fs"); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, file := range files {
		names = append(names, file.Name)
	}
	return names, err
}

// Open implements [record.Files].
func (r *Record) Open(name string, offset int64) (io.ReadCloser, error) {
	params := map[string]string{"path": path.Join(retention.PublicDir, r.Task, strconv.Itoa(r.Attempt), name)}
	// When a read fails, Nomad answers 200 with its complaint as the file's content.
	// So first see that there is something to read.
	var info nomad.AllocFileInfo
	_, err := r.client.Raw().Query("/v1/client/fs/stat/"+r.alloc.ID, &info, r.query(params))
	content := io.ReadCloser(http.NoBody)
	if err == nil && info.Size > offset {
		params["offset"] = strconv.FormatInt(offset, 10)
		content, err = r.client.Raw().Response("/v1/client/fs/readat/"+r.alloc.ID, r.query(params))
	}
	if err != nil {
		return nil, fmt.Errorf("fetch %s of %s: %w", name, r, explain(err, "read-fs"))
	}
	return content, nil
}

// explain puts an error of Nomad's in a user's terms.
func explain(err error, capability string) error {
	reply, ok := errors.AsType[nomad.UnexpectedResponseError](err)
	switch {
	case !ok:
		return err
	case reply.StatusCode() == http.StatusForbidden:
		return fmt.Errorf("permission denied; set NOMAD_TOKEN to a token with %s", capability)
	case strings.Contains(reply.Body(), "no such file or directory"), strings.Contains(reply.Body(), "Unknown allocation"):
		return fs.ErrNotExist // the status depends on who forwarded it
	}
	return err
}

func (r *Record) String() string { return fmt.Sprintf("%.8s/%s/%d", r.alloc.ID, r.Task, r.Attempt) }

// NodeKey returns the key that the allocation's node advertises now.
func (r *Record) NodeKey() (key record.PublicKey, err error) {
	node, _, err := r.client.Nodes().Info(r.alloc.NodeID, r.query(nil))
	if err == nil {
		err = key.UnmarshalText([]byte(node.Attributes[KeyAttribute]))
	}
	if err != nil {
		return key, fmt.Errorf("read %s of node %.8s: %w", KeyAttribute, r.alloc.NodeID, explain(err, "node:read"))
	}
	return key, nil
}

// CheckOwner fails unless a result is of this task. A job's author could put another
// task's record, truly sealed, in the place of their own.
func (r *Record) CheckOwner(result record.Result) error {
	if alloc, task := result.Labels[record.LabelAlloc], result.Labels[record.LabelTask]; alloc != r.alloc.ID || task != r.Task {
		return fmt.Errorf("this is the record of task %q of allocation %q, in the place of %s", task, alloc, r)
	}
	return nil
}
