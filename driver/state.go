package driver

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/paddock-sandbox/paddock/driver/internal/pb"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/atomicfile"
	"github.com/paddock-sandbox/paddock/internal/sys/versioned"
)

// The labels of a sandbox that runs a Nomad task. They are also in its result.
const (
	labelNamespace = "nomad.namespace"
	labelJob       = "nomad.job"
	labelProfile   = node.LabelProfile
	labelAlloc     = record.LabelAlloc
	labelAllocDir  = "nomad.alloc_dir"
	labelTask      = record.LabelTask
)

// sandboxID names the sandbox of one attempt at a task. It is short because it
// is part of socket paths.
func sandboxID(taskID string) string {
	sum := sha256.Sum256([]byte(taskID))
	return hex.EncodeToString(sum[:8])
}

// checkHandle refuses a later release's handle, which may name its sandbox in another way.
func checkHandle(handle *pb.TaskHandle) error {
	if err := versioned.Check(int(handle.GetVersion()), handleVersion); err != nil {
		return fmt.Errorf("the task's handle: %w", err)
	}
	return nil
}

// open finds a task's sandbox. The error is fs.ErrNotExist if there is none.
func (n *nodeSettings) open(taskID string) (*sandbox.Sandbox, error) {
	return n.Host.Open(sandboxID(taskID))
}

// recordedResult says how a task ended whose sandbox no longer exists.
func (n *nodeSettings) recordedResult(taskID string) record.Result {
	if entry, ok := n.records.Find(sandboxID(taskID)); ok {
		if result, err := record.ReadResult(entry.Dir); err == nil {
			return result
		}
	}
	return record.Result{
		Outcome:  record.Lost,
		ExitCode: record.ExitFailure,
		Message:  "the sandbox is gone and left no result; the host may have restarted",
	}
}

// sandboxesWhere returns the Nomad tasks' sandboxes whose labels match.
func (n *nodeSettings) sandboxesWhere(match func(labels map[string]string) bool) []*sandbox.Sandbox {
	// A sandbox that cannot be read is for `paddock gc` to report, and no reason to hold up the rest.
	boxes, _ := n.Host.List()
	return slices.DeleteFunc(boxes, func(box *sandbox.Sandbox) bool { return box.Labels()[labelAlloc] == "" || !match(box.Labels()) })
}

// sweep removes the sandboxes of allocations that Nomad has collected, and those of
// their records that are not to be kept. A driver is never told that recovery is
// over, so the allocation's directory is the only safe sign that nobody will ask for them.
func (n *nodeSettings) sweep(ctx context.Context) (err error) {
	for _, box := range n.sandboxesWhere(func(labels map[string]string) bool { return gone(labels[labelAllocDir]) }) {
		err = errors.Join(err, box.Destroy(ctx))
	}
	if err != nil {
		return err
	}
	_, err = n.Host.Sweep(ctx) // the trials that died with their node
	return errors.Join(err, n.records.Sweep(time.Now()), atomicfile.Sweep(filepath.Join(n.Host.StateDir, policyBackup)))
}

func gone(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}
