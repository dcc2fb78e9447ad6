package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
)

// A SetupError says how a set-up command failed. Nothing of it is kept but its record.
type SetupError struct{ Result record.Result }

func (e *SetupError) Error() string {
	return "the set-up failed: " + cmp.Or(e.Result.Message, fmt.Sprintf("its command exited with status %d", e.Result.ExitCode))
}

// ensureSetupSnapshot opens the snapshot that a task's set-up command makes, which locks it
// against removal until it is closed. If the node has none, the first task to ask runs the
// set-up and the others wait.
func ensureSetupSnapshot(ctx context.Context, host sandbox.Host, task sandbox.Config, o Options) (*snapshot.Snapshot, error) {
	commit, err := resolveRef(ctx, host, task, o)
	if err != nil {
		return nil, fmt.Errorf("set-up: %w", err)
	}
	config, err := setupConfig(host, task, commit)
	if err != nil {
		return nil, fmt.Errorf("set-up: %w", err)
	}
	store, ref := host.Snapshots(), config.SnapshotRef(config.SaveAs.Name)
	if snap, err := store.Open(ctx, ref); err == nil {
		return snap, nil
	}
	unlock, err := store.Lock(ctx, ref, sync.OnceFunc(func() { o.say("Waiting for another task's run of the same set-up") }))
	if err != nil {
		return nil, err
	}
	defer unlock()
	if snap, err := store.Open(ctx, ref); err == nil {
		return snap, nil
	}
	if err := store.Remove(ctx, ref); err != nil && !errors.Is(err, snapshot.ErrNotFound) { // it may be unreadable
		return nil, err
	}

	config, err = o.withRecord(config)
	if err != nil {
		return nil, err
	}
	o.say("Running the set-up, whose result this node keeps as %s", ref.Name)
	releaseLayer := addWorkspaceLayer(ctx, host, &config, o)
	defer releaseLayer()
	if err := runToEnd(ctx, host, config, o.SetupOutput, o); err != nil {
		return nil, err
	}
	return store.Open(ctx, ref)
}

// withRecord gives a sandbox that prepares a task the directory that the caller has for its record.
func (o Options) withRecord(config sandbox.Config) (_ sandbox.Config, err error) {
	if o.SetupRecord != nil {
		config.RecordDir, err = o.SetupRecord(config.ID)
		if err != nil {
			return config, fmt.Errorf("reserve the set-up's record: %w", err)
		}
	}
	return config, nil
}

// setupConfig describes the sandbox that runs a task's set-up.
func setupConfig(host sandbox.Host, task sandbox.Config, commit string) (sandbox.Config, error) {
	config := task.ForSetup()
	// Volumes cannot be added to a VM that is restored.
	diskOnly := task.Plan.Storage.DiskOnly || task.Plan.Storage.NamedVolumes != nil
	key, err := setupKey(host, config, commit, diskOnly)
	config.SaveAs = &control.SnapshotRequest{Name: string(snapshot.Setup) + key, DiskOnly: diskOnly}
	return config, err
}

// runToEnd runs a sandbox that prepares a task, whose command must succeed.
func runToEnd(ctx context.Context, host sandbox.Host, config sandbox.Config, output *os.File, o Options) error {
	box, err := host.Spawn(ctx, config, sandbox.Stdio{Stdout: output, Stderr: output})
	if failed, ok := errors.AsType[*sandbox.StartError](err); ok {
		return &SetupError{failed.Result}
	} else if err != nil {
		return fmt.Errorf("set-up: %w", err)
	}
	noticesErr := box.Notices(ctx, func(line string) { o.say("%s", line) })
	result, err := box.WaitAndDestroy(ctx)
	if err := errors.Join(noticesErr, err); err != nil {
		return fmt.Errorf("set-up: %w", err)
	}
	if result.Outcome != record.Exited || result.ExitCode != 0 {
		return &SetupError{result}
	}
	return nil
}
