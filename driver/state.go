package driver

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/record"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
)

// The labels of a sandbox that runs a Nomad task. They are also in its result.
const (
	labelNamespace = "nomad.namespace"
	labelJob       = "nomad.job"
	labelAlloc     = "nomad.alloc"
	labelAllocDir  = "nomad.alloc_dir"
	labelTask      = "nomad.task"
)

// allocLink, beside an allocation's records, points at the allocation's directory.
const allocLink = "allocation"

// sandboxID names the sandbox of one attempt at a task. It is short because it
// is part of socket paths.
func sandboxID(taskID string) string {
	sum := sha256.Sum256([]byte(taskID))
	return hex.EncodeToString(sum[:8])
}

// open finds a task's sandbox. The error is fs.ErrNotExist if there is none.
func (n *node) open(taskID string) (*sandbox.Sandbox, error) { return n.host.Open(sandboxID(taskID)) }

func (n *node) records() string { return filepath.Join(n.host.StateDir, "records") }

// reserveRecord returns where a task's record belongs, and ties the place to the
// life of the allocation.
func (n *node) reserveRecord(task *pb.TaskConfig) (string, error) {
	dir := filepath.Join(n.records(), task.GetAllocId())
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	if err := os.Symlink(task.GetAllocDir(), filepath.Join(dir, allocLink)); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return filepath.Join(dir, sandboxID(task.GetId())), nil
}

// recordedResult says how a task ended whose sandbox no longer exists.
func (n *node) recordedResult(taskID string) record.Result {
	dirs, _ := fs.Glob(os.DirFS(n.records()), "*/"+sandboxID(taskID)) // the pattern is valid
	for _, dir := range dirs {
		if result, err := record.ReadResult(filepath.Join(n.records(), dir)); err == nil {
			return result
		}
	}
	return record.Result{
		Outcome:  record.Lost,
		ExitCode: record.ExitFailure,
		Message:  "the sandbox is gone and left no result; the host may have restarted",
	}
}

// destroyWhere destroys the Nomad tasks' sandboxes whose labels match.
func (n *node) destroyWhere(ctx context.Context, match func(labels map[string]string) bool) error {
	boxes, err := n.host.List()
	errs := []error{err}
	for _, box := range boxes {
		if labels := box.Labels(); labels[labelAlloc] != "" && match(labels) {
			errs = append(errs, box.Destroy(ctx))
		}
	}
	return errors.Join(errs...)
}

// sweep removes the sandboxes and records of allocations that Nomad has
// collected. A driver is never told that recovery is over, so the allocation's
// directory is the only safe sign that nobody will ask for them.
func (n *node) sweep(ctx context.Context) error {
	if err := n.destroyWhere(ctx, func(labels map[string]string) bool { return gone(labels[labelAllocDir]) }); err != nil {
		return err
	}
	entries, err := os.ReadDir(n.records())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	errs := []error{err}
	for _, entry := range entries {
		dir := filepath.Join(n.records(), entry.Name())
		if allocDir, err := os.Readlink(filepath.Join(dir, allocLink)); err == nil && gone(allocDir) {
			errs = append(errs, os.RemoveAll(dir))
		}
	}
	return errors.Join(errs...)
}

func gone(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
