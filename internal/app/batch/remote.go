package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// maxRecord bounds what a node may send back of one trial.
const maxRecord = 64 * plan.GiB

// A remoteWorker is an allocation, and the control stream to it.
type remoteWorker struct {
	cluster *Cluster
	box     *client.Sandbox
	client  *wire.Client
	silent  atomic.Bool
}

func (w *remoteWorker) Node() string { return w.box.NodeName }

func (w *remoteWorker) Close() {
	_ = w.client.Close()
	w.cluster.purgeQuietly(w.box.Name)
}

// renew keeps the worker alive, and hangs up on one that does not answer: a node that
// is cut off closes no connection.
func (w *remoteWorker) renew() {
	defer w.client.Close()
	timeout := w.cluster.timeout
	for {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		_, err := trial.Renew.Call(ctx, w.client, wire.None{})
		w.silent.Store(ctx.Err() != nil)
		if cancel(); err != nil {
			return
		}
		select {
		case <-time.After(timeout / 6):
		case <-w.client.Done():
			return
		}
	}
}

func (w *remoteWorker) Run(ctx context.Context, t trial.Trial, dir string) error {
	var (
		inputs trial.Parcel
		err    error
	)
	t.Env = w.cluster.request.Env
	if t.Task, inputs, err = outbound(t.Task, w.cluster.request); err == nil {
		err = skipIgnored(t.Task, inputs)
	}
	if err != nil {
		return trial.Because(trial.Refused, err)
	}
	if size := len(encode(t)); size > wire.MaxFrame {
		return trial.Because(trial.Refused, fmt.Errorf("with the batch's own command, variables and labels, %w", errTooLong))
	}
	reply, s, err := trial.Run.Open(ctx, w.client, t)
	if err != nil {
		return w.explain(err, errNotStarted)
	}
	defer s.Close()
	defer context.AfterFunc(ctx, func() { _ = s.Close() })()
	if reply.Error != nil {
		return reply.Error
	}

	// The node may give up on the inputs at any time, and then reads no more.
	unreadable := make(chan error, 1)
	go func() {
		if local, ok := errors.AsType[*os.PathError](inputs.Send(s)); ok {
			unreadable <- local
			_ = s.Close()
		}
	}()
	if err = s.Receive(&reply); err == nil && reply.Error != nil {
		return reply.Error
	} else if err == nil {
		err = trial.Inbox{Dir: dir, Limit: maxRecord}.Receive(s)
	}
	if len(unreadable) > 0 {
		return trial.Because(trial.Refused, <-unreadable)
	} else if err != nil {
		return w.explain(err, nil)
	}
	return nil
}

// explain says how the worker failed. Stage is added to the error of one that is lost.
func (w *remoteWorker) explain(err, stage error) error {
	_, answered := errors.AsType[wire.RemoteError](err)
	_, local := errors.AsType[*os.PathError](err)
	switch {
	case answered || local:
		return trial.Because(trial.Fault, err)
	case w.silent.Load():
		err = fmt.Errorf("allocation %.8s did not answer for %s", w.box.ID, w.cluster.timeout)
	default:
		err = fmt.Errorf("the connection to allocation %.8s broke (%w)", w.box.ID, err)
	}
	if stage != nil {
		return fmt.Errorf("%w, and %w", err, stage)
	}
	return err
}

// outbound returns a task as a worker needs it: with all of the batch's request that
// its job lacks, and naming this machine's files by their places in the parcel.
func outbound(task trial.Task, batch policy.Request) (trial.Task, trial.Parcel, error) {
	request, err := task.Apply(batch)
	if err != nil {
		return task, nil, err
	}
	parcel := trial.Parcel{}
	send := func(source string) string {
		// With its whole path, the node can tell if one source is inside another.
		absolute, absErr := filepath.Abs(source)
		name := filepath.Join("files", strings.ReplaceAll(absolute, ":", "%3A")) // which would end a verifier's source
		parcel[name], err = trial.Source{Path: absolute}, cmp.Or(err, absErr)
		return name
	}

	spec := request.Spec
	if task.Limits.CPUs == batch.CPUs {
		task.Limits.CPUs = 0 // all of the worker's, however its node counts a core
	}
	task.Image, task.Snapshot, task.Command = spec.Image, spec.Snapshot, spec.Args
	if spec.Command != "" {
		task.Command = append([]string{spec.Command}, spec.Args...)
	}
	if task.Workspace = spec.Workspace; spec.Workspace != nil && spec.Workspace.Local != "" {
		task.Workspace = new(*spec.Workspace)
		task.Workspace.Local = send(spec.Workspace.Local)
	}
	task.Inputs = slices.Clone(spec.Inputs)
	for i, input := range spec.Inputs {
		task.Inputs[i].Source = send(input.Source)
	}
	if spec.Verifier != nil {
		task.Verifier = new(*spec.Verifier)
		task.Verifier.Files = nil
		for _, entry := range spec.Verifier.Files {
			file := policy.ParseVerifierFile(entry)
			task.Verifier.Files = append(task.Verifier.Files, send(file.Source)+":"+file.Destination)
		}
	}
	return task, parcel, err
}

// skipIgnored keeps on this machine what a sandbox here would not get of an outbound
// task's workspace, such as ignored secrets and git's settings.
func skipIgnored(task trial.Task, parcel trial.Parcel) error {
	if task.Workspace == nil || task.Workspace.Local == "" {
		return nil
	}
	name := task.Workspace.Local
	if slices.ContainsFunc(task.Inputs, func(input policy.InputSpec) bool { return input.Source == name }) {
		return nil // an input goes whole
	}
	p := plan.Plan{Workspace: &plan.Workspace{Local: parcel[name].Path}, Verifier: &plan.Verifier{}}
	if task.Verifier != nil {
		for _, entry := range task.Verifier.Files {
			p.Verifier.Files = append(p.Verifier.Files, plan.Input{Source: parcel[policy.ParseVerifierFile(entry).Source].Path})
		}
	}
	workspace, err := sandbox.Config{Plan: p}.OpenWorkspace()
	if err != nil {
		return err
	}
	parcel[name] = trial.Source{Path: p.Workspace.Local, Skip: func(below string, isDir bool) bool {
		// The node applies the rules again, and needs the index to know what is tracked.
		return workspace.Skips(below, isDir) && (below != ".git" || !isDir) && below != ".git/index"
	}}
	return workspace.Close()
}

// CheckSources returns an error if a file of this machine that a task needs is missing, or
// if an input would show the task the results in out.
func CheckSources(request policy.Request, task trial.Task, out string) error {
	task, parcel, err := outbound(task, request)
	for _, source := range parcel {
		if _, statErr := os.Stat(source.Path); statErr != nil {
			return statErr
		}
	}
	for _, input := range task.Inputs {
		if source := parcel[input.Source].Path; isInside(out, source) {
			return fmt.Errorf("--out is inside the input %s, where each trial would see those before it: choose another", source)
		}
	}
	return err
}

// isInside reports whether a path, which need not exist, is dir or below it.
func isInside(path, dir string) bool {
	top, _ := os.Stat(dir)
	for path, _ = filepath.Abs(path); path != "/"; path = filepath.Dir(path) {
		if info, err := os.Stat(path); err == nil && os.SameFile(info, top) {
			return true
		}
	}
	return false
}
