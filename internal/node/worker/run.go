package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"syscall"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/node/trial"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/image"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// RunTrial runs t in the sandbox that config describes, and removes all of that but the
// record, which is whole if there is no error. The command's output goes to files in
// outputDir. The sandbox ends with ctx, and with this process.
func RunTrial(ctx context.Context, n node.Node, t trial.Trial, config sandbox.Config, outputDir string) *trial.Error {
	stdout, err := createLog(outputDir, record.StdoutFile)
	if err != nil {
		return trial.NewError(trial.Fault, err)
	}
	defer stdout.Close()
	stderr, err := createLog(outputDir, record.StderrFile)
	if err != nil {
		return trial.NewError(trial.Fault, err)
	}
	defer stderr.Close()

	labels := t.Labels()
	maps.Copy(labels, config.Labels)
	config.Role, config.Lifetime, config.Labels = sandbox.Task, sandbox.Attached, labels
	config.Payer.Task, config.Payer.Alloc = "", "" // a trial has budgets of its own, and not its worker's
	config.Payer.Batch = t.Claim().Budget()
	config.Commit = t.Pin.Commit
	shared, own := splitEnv(t, config.Plan.Env)
	config.Plan.Env = shared

	prepared := false
	box, err := n.Start(ctx, config, node.Options{
		Digest: t.Pin.Digest, MountDigests: t.Pin.Mounts, SetupOutput: stderr,
		BeforeSpawn: func(config *sandbox.Config) (sandbox.Stdio, error) {
			prepared = true
			config.Plan.Env, config.Files, config.HashOutput = own, t.Task.Files, true
			err := stderr.Truncate(0) // a set-up's output is no part of the trial's
			return sandbox.Stdio{Stdout: stdout, Stderr: stderr}, err
		},
	})
	if _, moved := errors.AsType[*node.MovedError](err); moved {
		return trial.NewError(trial.Moved, err)
	}
	if err != nil {
		if held := n.Host.CheckHolds(config); errors.Is(held, wire.Denied) {
			return trial.NewError(trial.Held, held)
		}
	}
	if err != nil && !prepared && !isTransient(err) {
		return trial.NewError(trial.Refused, withOutputTail(err, stderr))
	}
	if _, recorded := errors.AsType[*sandbox.StartError](err); recorded && ctx.Err() == nil {
		return nil
	}
	if err != nil {
		return trial.NewError(trial.Fault, err)
	}
	if _, err := box.WaitAndDestroy(ctx); err != nil {
		return trial.NewError(trial.Fault, err)
	}
	return nil
}

// splitEnv returns the environment of a trial's set-up, and that of its command. A set-up
// sees only what all trials share, so that one run of it serves them all.
func splitEnv(t trial.Trial, planned map[string]string) (shared, own map[string]string) {
	shared, own = map[string]string{}, map[string]string{}
	maps.Copy(shared, planned)
	for name := range t.Task.Env {
		delete(shared, name)
		if value, ok := t.Env[name]; ok {
			shared[name] = value
		}
	}
	maps.Copy(own, planned)
	maps.Copy(own, t.Vars())
	return shared, own
}

// isTransient reports whether an error in preparing a sandbox is the infrastructure's.
func isTransient(err error) bool {
	if setup, ok := errors.AsType[*node.SetupError](err); ok {
		return trial.IsFault(setup.Result)
	}
	return image.Unavailable(err) || errors.Is(err, syscall.ENOSPC)
}

func createLog(dir, name string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o600)
}

// withOutputTail adds to an error the end of some output, if there is any.
func withOutputTail(err error, output *os.File) error {
	last := make([]byte, 300)
	size, _ := output.Seek(0, io.SeekEnd)
	if n, _ := output.ReadAt(last, max(0, size-int64(len(last)))); n > 0 {
		return fmt.Errorf("%w; its output ends with %q", err, last[:n])
	}
	return err
}
