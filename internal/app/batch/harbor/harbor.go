// Package harbor is the backend of a batch whose tasks are directories in Harbor's format.
//
// A trial has several phases in one running sandbox, so it is driven from here through a client,
// and needs no worker on a node. Its verdict is sealed in a label of its last sandbox.
package harbor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"time"

	"github.com/paddock-sandbox/paddock/internal/app/batch"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Options describe how a directory of tasks is run.
type Options struct {
	// Request has the isolation, the hosts, the credentials, the variables, and the limits of tasks that state none.
	Request policy.Request
	// HasPublic says that the user has chosen what Harbor's public network reaches, if only nothing.
	HasPublic bool
	Agent     Agent
	// Bases maps an image, as a task names it, to one to use in its place.
	Bases map[string]string
	// DockerImage has Docker Engine and Compose, for tasks with several services.
	DockerImage string
	// OnNomad says that the client is a cluster's.
	OnNomad bool
	// Patience is how long trials wait for room on a cluster while none runs, or 0 for ever.
	Patience time.Duration
}

// An Agent is what works on the tasks. The zero one does nothing.
type Agent struct {
	// Oracle runs each task's own solution.
	Oracle bool
	// Command gets the instruction on its standard input.
	Command []string
	// Preset has what that command needs, or is zero.
	Preset policy.AgentPreset
}

func (a Agent) isReal() bool { return len(a.Command) > 0 }

func (o *Options) isolation() plan.Isolation {
	return cmp.Or(plan.Isolation(o.Request.Spec.Isolation), o.Request.DefaultIsolation)
}

// agentTimeout returns the time of an agent whose task gives none, or 0 for no limit.
func (o *Options) agentTimeout() time.Duration {
	asked := cmp.Or(o.Request.Spec.Limits, new(policy.LimitsSpec)).Timeout
	timeout, _ := time.ParseDuration(cmp.Or(asked, "30m")) // New has checked it
	return timeout
}

// A Backend is a [batch.Backend].
type Backend struct {
	Options
	client *client.Client
	prefix string   // of its sandboxes' names
	images sync.Map // of *imageSlot, by name

	mu sync.Mutex
	// running counts the trials that have a sandbox, and idleSince is when that last changed.
	running   int
	idleSince time.Time
}

// New refuses a request that has a setting which is each task's own.
func New(c *client.Client, o Options) (*Backend, error) {
	spec := o.Request.Spec
	for flag, value := range map[string]any{
		"image": spec.Image, "snapshot": spec.Snapshot, "setup": spec.Setup, "entrypoint": spec.Entrypoint, "work-dir": spec.WorkDir,
		"user": o.Request.User, "workspace": spec.Workspace, "input": spec.Inputs, "verifier": spec.Verifier,
	} {
		if !reflect.ValueOf(value).IsZero() {
			return nil, fmt.Errorf("--%s does not apply to Harbor's tasks, which have their own environments and tests", flag)
		}
	}
	if limits := spec.Limits; limits != nil && limits.Timeout != "" && limits.Timeout != "none" {
		if timeout, err := time.ParseDuration(limits.Timeout); err != nil || timeout <= 0 {
			return nil, fmt.Errorf("--timeout %s: write a duration such as 90m, or none", limits.Timeout)
		}
	}
	return &Backend{Options: o, client: c, idleSince: time.Now()}, nil
}

// ReadTasks implements [batch.Backend], for the directory of that name: a task, or one that holds tasks.
func (b *Backend) ReadTasks(ctx context.Context, name string, _ io.Reader, _ string) (*batch.Tasks, error) {
	const maxProblems = 20
	dirs, err := findTasks(name)
	if err != nil {
		return nil, err
	}
	var (
		tasks    []trial.Task
		problems []error
	)
	for _, dir := range dirs {
		if len(problems) == maxProblems {
			problems = append(problems, errors.New("and perhaps more"))
			break
		}
		t, err := b.readTask(dir)
		if err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", dir, err))
		}
		tasks = append(tasks, t)
	}
	if err := errors.Join(append(problems, context.Cause(ctx))...); err != nil {
		return nil, err
	}
	return batch.NewTasks(tasks)
}

func (b *Backend) readTask(dir string) (trial.Task, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return trial.Task{}, err
	}
	resolved, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return trial.Task{}, err
	}
	t, err := b.load(resolved)
	if err != nil {
		return trial.Task{}, err
	}
	return trial.Task{ID: filepath.Base(dir), Harbor: resolved, Labels: t.labels, Image: plan.BuiltImage(b.imageName(t, t.environment, true))}, nil
}

// findTasks also returns a directory that has lost its task.toml, so that it is refused and not skipped.
func findTasks(top string) (dirs []string, err error) {
	isTask := func(dir string) bool {
		for _, name := range []string{configFile, "instruction.md"} {
			if _, err := os.Lstat(filepath.Join(dir, name)); err == nil || errors.Is(err, fs.ErrPermission) {
				return true
			}
		}
		return false
	}
	if isTask(top) {
		return []string{top}, nil
	}
	entries, err := os.ReadDir(top)
	for _, entry := range entries {
		if dir := filepath.Join(top, entry.Name()); isTask(dir) {
			dirs = append(dirs, dir)
		}
	}
	if err == nil && dirs == nil {
		err = fmt.Errorf("%s has no tasks: neither it nor a directory in it has a %s", top, configFile)
	}
	return dirs, err
}

// Open implements [batch.Backend].
func (b *Backend) Open(ctx context.Context, batchID string, _ *batch.Tasks) error {
	b.prefix = "batch-" + batchID + "-"
	return b.removeSandboxes(ctx)
}

// Close implements [batch.Backend].
func (b *Backend) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	return b.removeSandboxes(ctx)
}

func (b *Backend) removeSandboxes(ctx context.Context) error {
	if b.OnNomad {
		return b.client.PurgeJobs(ctx, b.Request.Namespace, b.prefix)
	}
	boxes, err := b.client.List(ctx, b.Request.Namespace)
	for _, box := range boxes {
		if strings.HasPrefix(box.Name, b.prefix) {
			err = errors.Join(err, box.Remove(ctx))
		}
	}
	return err
}

// NewWorker implements [batch.Backend].
func (b *Backend) NewWorker(context.Context) (batch.Worker, error) { return worker{b}, nil }

type worker struct{ backend *Backend }

func (w worker) Node() string {
	if w.backend.OnNomad {
		return "the cluster"
	}
	return "localhost"
}

func (worker) Close() {}

func (w worker) Run(ctx context.Context, t trial.Trial, dir string) error {
	loaded, err := w.backend.load(t.Task.Harbor)
	if err != nil {
		return trial.NewError(trial.Refused, err)
	}
	err = (&run{Backend: w.backend, trial: t, task: loaded, dir: dir}).run(ctx)
	if errors.Is(err, wire.NoRoom) && w.backend.isOutOfPatience() { // the task may fit on no node
		return trial.NewError(trial.Refused, fmt.Errorf("there has been no room for the --patience of %s: %w", w.backend.Patience, err))
	}
	return withCause(err)
}

func (b *Backend) addRunning(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running, b.idleSince = b.running+n, time.Now()
}

func (b *Backend) isOutOfPatience() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.OnNomad && b.Patience > 0 && b.running == 0 && time.Since(b.idleSince) > b.Patience
}
