package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/internal/proto/records"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/lazy"
)

var (
	recordRefSyntax = lazy.Regexp(`^([0-9a-fA-F]{2}[0-9a-fA-F-]{0,34})(?:/([^/]+)(?:/([1-9][0-9]{0,8}))?)?/?$`)

	errNoAllocation = errors.New("shows you no allocation")
	errCollected    = errors.New("its node has collected it, or it never had a sandbox")
	errForbidden    = errors.New("permission denied")
)

// parseRecordRef reads ALLOC[/TASK[/ATTEMPT]], where ALLOC is an allocation's ID or the start of one.
func parseRecordRef(text string) (records.Query, bool) {
	m := recordRefSyntax().FindStringSubmatch(text)
	if m == nil {
		return records.Query{}, false
	}
	attempt, _ := strconv.Atoi(m[3]) // zero if there is none
	return records.Query{Alloc: strings.ToLower(m[1]), Task: m[2], Attempt: attempt}, true
}

func (c *cluster) Record(ctx context.Context, box Info) (*Record, error) {
	return c.openNomadRecord(ctx, box.Namespace, records.Query{Alloc: box.ID, Task: box.Task})
}

func (c *cluster) findRecord(ctx context.Context, name string) (*Record, error) {
	ref, ok := parseRecordRef(name)
	if !ok {
		return nil, notFound(name)
	}
	found, err := c.openNomadRecord(ctx, nomad.AllNamespacesNamespace, ref)
	if errors.Is(err, ErrNotYet) { // the trials of a worker have no copies in its allocation
		if kept, err := c.findKeptRecord(ctx, "", ref); err == nil {
			return kept.origin().record(kept, kept.Attempts), nil
		}
	}
	return found, err
}

// openNomadRecord opens the copy of a record in its allocation. Where that is gone, or closed
// to the caller, it opens the original through a record server.
func (c *cluster) openNomadRecord(ctx context.Context, namespace string, ref records.Query) (*Record, error) {
	var (
		found *Record
		node  string
	)
	alloc, err := findAllocation(ctx, c.api, namespace, ref.Alloc)
	if err == nil {
		node, ref.Alloc = alloc.NodeID, alloc.ID
		found, err = c.openAllocRecord(ctx, alloc, ref)
	}
	if !errors.Is(err, errNoAllocation) && !errors.Is(err, errCollected) && (alloc == nil || !errors.Is(err, errForbidden)) {
		return found, err
	}
	kept, keptErr := c.findKeptRecord(ctx, node, ref)
	if keptErr != nil {
		return nil, fmt.Errorf("%w; %w", err, keptErr)
	}
	return kept.origin().record(kept, kept.Attempts), nil
}

// An origin is the attempt at a Nomad task that a record is said to be of.
type origin struct {
	alloc, task string
	attempt     int
}

func (o origin) String() string { return fmt.Sprintf("%.8s/%s/%d", o.alloc, o.task, o.attempt) }

func (o origin) record(files record.Files, attempts int) *Record {
	return &Record{Files: files, Name: o.String(), Attempts: attempts, origin: &o}
}

func errSeveralTasks(alloc string, tasks []string) error {
	return fmt.Errorf("it has records of the tasks %s; name one, as in %.8s/%s", strings.Join(tasks, ", "), alloc, tasks[0])
}

func errNoAttempt(task string, attempt, latest int) error {
	return fmt.Errorf("task %s has no attempt %d; its latest is %d", task, attempt, latest)
}

// findAllocation returns the one allocation whose ID starts with prefix.
func findAllocation(ctx context.Context, api *nomad.Client, namespace, prefix string) (*nomad.AllocationListStub, error) {
	q := query(ctx, namespace)
	q.Prefix = evenDigits(prefix)
	found, err := fromServers(api.Allocations().List(q))
	if err != nil {
		return nil, fmt.Errorf("allocations cannot be listed: %w", explain(err, "read-job"))
	}
	found = slices.DeleteFunc(found, func(a *nomad.AllocationListStub) bool { return !strings.HasPrefix(a.ID, prefix) })
	switch len(found) {
	case 0:
		return nil, fmt.Errorf("the Nomad at %s %w %s", api.Address(), errNoAllocation, prefix)
	case 1:
		return found[0], nil
	}
	return nil, fmt.Errorf("%d allocations start with %s, such as %s and %s; give more of the ID", len(found), prefix, found[0].ID, found[1].ID)
}

// evenDigits shortens the start of an ID to an even number of digits, as Nomad requires.
func evenDigits(prefix string) string {
	prefix = strings.TrimRight(prefix, "-")
	digits := len(prefix) - strings.Count(prefix, "-")
	return strings.TrimRight(prefix[:len(prefix)-digits%2], "-")
}

// allocFiles reads the record of one attempt at a task from its node, through Nomad's file
// API. So Nomad's addresses, TLS and ACLs apply.
type allocFiles struct {
	ctx     context.Context // for Open, whose interface has none
	cluster *cluster
	alloc   *nomad.AllocationListStub
	task    string
	attempt int
	kept    atomic.Pointer[KeptRecord] // set once the allocation is gone
}

func (c *cluster) openAllocRecord(ctx context.Context, alloc *nomad.AllocationListStub, ref records.Query) (*Record, error) {
	files := &allocFiles{ctx: ctx, cluster: c, alloc: alloc, task: ref.Task}
	attempts, err := files.choose(ref.Attempt)
	if err != nil {
		return nil, fmt.Errorf("allocation %.8s: %w", alloc.ID, err)
	}
	return files.origin().record(files, attempts), nil
}

// choose sets the attempt, and the task if that is empty. It returns the latest attempt.
func (f *allocFiles) choose(attempt int) (latest int, err error) {
	tasks, err := f.listTasks()
	if err != nil {
		return 0, err
	}
	switch {
	case f.task == "" && len(tasks) > 1:
		return 0, errSeveralTasks(f.alloc.ID, tasks)
	case f.task == "" && len(tasks) == 1:
		f.task = tasks[0]
	case f.task != "" && len(f.alloc.TaskStates) > 0 && f.alloc.TaskStates[f.task] == nil:
		return 0, fmt.Errorf("it has no task %q", f.task)
	}
	var attempts []string
	if slices.Contains(tasks, f.task) {
		attempts, err = f.list(path.Join(record.PublicDir, f.task))
		if err != nil {
			return 0, err
		}
	}
	for _, name := range attempts {
		n, _ := strconv.Atoi(name)
		latest = max(latest, n)
	}
	switch {
	case latest == 0 && isLive(f.alloc.ClientStatus):
		return 0, fmt.Errorf("it has no record: %w, or is not Paddock's", ErrNotYet)
	case latest == 0:
		return 0, errCollected
	case attempt == 0:
		f.attempt = latest
	case slices.Contains(attempts, strconv.Itoa(attempt)):
		f.attempt = attempt
	default:
		return 0, errNoAttempt(f.task, attempt, latest)
	}
	return latest, nil
}

// listTasks returns the tasks that have records. It does not ask the node of a live
// allocation before the task's first attempt, for the reason given at [CheckStarted].
func (f *allocFiles) listTasks() ([]string, error) {
	tried := !isLive(f.alloc.ClientStatus)
	for name, state := range f.alloc.TaskStates {
		if (f.task == "" || f.task == name) && (state.State != "pending" || state.Restarts > 0) {
			tried = true
		}
	}
	if !tried {
		return nil, nil
	}
	return f.list(record.PublicDir)
}

func (f *allocFiles) query(params map[string]string) *nomad.QueryOptions {
	return (&nomad.QueryOptions{Namespace: f.alloc.Namespace, Params: params}).WithContext(f.ctx)
}

// list returns the names in a directory of the allocation, or none if it does not exist.
func (f *allocFiles) list(dir string) (names []string, err error) {
	var files []nomad.AllocFileInfo
	_, err = f.cluster.api.Raw().Query("/v1/client/fs/ls/"+f.alloc.ID, &files, f.query(map[string]string{"path": dir}))
	err = explain(err, "read-fs")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, file := range files {
		names = append(names, file.Name)
	}
	return names, err
}

// Open implements [record.Files].
func (f *allocFiles) Open(name string, offset int64) (io.ReadCloser, error) {
	if kept := f.kept.Load(); kept != nil {
		return kept.Open(name, offset)
	}
	content, err := f.openCopy(name, offset)
	if !errors.Is(err, fs.ErrNotExist) {
		return content, err
	}
	if err := f.switchIfCollected(); err != nil {
		return nil, err
	}
	if kept := f.kept.Load(); kept != nil {
		return kept.Open(name, offset)
	}
	return nil, err
}

func (f *allocFiles) openCopy(name string, offset int64) (io.ReadCloser, error) {
	params := map[string]string{"path": path.Join(record.PublicDir, f.task, strconv.Itoa(f.attempt), name)}
	// When a read fails, Nomad answers 200 with its complaint as the file's content.
	// So first see that there is something to read.
	var info nomad.AllocFileInfo
	_, err := f.cluster.api.Raw().Query("/v1/client/fs/stat/"+f.alloc.ID, &info, f.query(params))
	content := io.ReadCloser(http.NoBody)
	if err == nil && info.Size > offset {
		params["offset"] = strconv.FormatInt(offset, 10)
		content, err = f.cluster.api.Raw().Response("/v1/client/fs/readat/"+f.alloc.ID, f.query(params))
	}
	if err != nil {
		return nil, fmt.Errorf("fetch %s of %s: %w", name, f.origin(), explain(err, "read-fs"))
	}
	return content, nil
}

// switchIfCollected turns to the original if Nomad has collected the allocation since the
// record was opened, which on a busy node it does as soon as the task ends.
func (f *allocFiles) switchIfCollected() error {
	if attempts, err := f.list(path.Join(record.PublicDir, f.task)); err != nil || len(attempts) > 0 {
		return err
	}
	kept, err := f.cluster.findKeptRecord(f.ctx, f.alloc.NodeID, records.Query{Alloc: f.alloc.ID, Task: f.task, Attempt: f.attempt})
	if err != nil {
		return fmt.Errorf("allocation %.8s has just been collected; %w", f.alloc.ID, err)
	}
	f.kept.Store(kept)
	return nil
}

func (f *allocFiles) origin() origin {
	return origin{alloc: f.alloc.ID, task: f.task, attempt: f.attempt}
}

// explain puts an error of Nomad's in a user's terms.
func explain(err error, capability string) error {
	reply, ok := errors.AsType[nomad.UnexpectedResponseError](err)
	switch {
	case !ok:
		return err
	case reply.StatusCode() == http.StatusForbidden:
		return fmt.Errorf("%w; set NOMAD_TOKEN to a token with %s", errForbidden, capability)
	case strings.Contains(reply.Body(), "no such file or directory"), strings.Contains(reply.Body(), "Unknown allocation"):
		return fs.ErrNotExist // Nomad's status for these depends on who forwarded the request
	}
	return err
}
