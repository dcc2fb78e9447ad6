//go:build e2e

// Package state tests pausing, resetting and cloning sandboxes.
package state

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { local.Main(m) }

var busybox = local.Image(testimage.Busybox)

const waitForEver = "echo ready; exec sleep 1d"

// sh prepares a run of a shell script in busybox.
func sh(t *testing.T, isolation plan.Isolation, script string, flags ...string) *local.Run {
	t.Helper()
	return local.Command(t, isolation, busybox(t), append(flags, "--", "sh", "-c", script)...)
}

// eachVM is local.EachIsolation for what only a VM can do.
func eachVM(t *testing.T, test func(*testing.T, plan.Isolation)) {
	t.Helper()
	for _, isolation := range testbed.Isolations(t) {
		if isolation == plan.Namespace {
			continue
		}
		t.Run(string(isolation), func(t *testing.T) {
			testbed.NeedIsolation(t, isolation, local.Probe)
			testbed.CheckLeaks(t, local.Host().StateDir)
			test(t, isolation)
		})
	}
}

// try performs a control operation on a run's sandbox.
func try[Request, Response any](t *testing.T, r *local.Run, op wire.Op[Request, Response], req Request) error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Scale(2*time.Minute))
	defer cancel()
	return r.Sandbox().Connect(func(c *wire.Client) error {
		_, err := op.Call(ctx, c, req)
		return err
	})
}

func do[Request, Response any](t *testing.T, r *local.Run, op wire.Op[Request, Response], req Request) {
	t.Helper()
	if err := try(t, r, op, req); err != nil {
		t.Fatalf("%s: %v\n%s", op, err, r)
	}
}

// shell runs a script that must succeed in a run's sandbox.
func shell(t *testing.T, r *local.Run, script string) string {
	t.Helper()
	output, status := r.Shell(t, script)
	if status != 0 {
		t.Fatalf("%q ended with status %d:\n%s", script, status, output)
	}
	return strings.TrimSpace(output)
}

// history returns what the record says of the sandbox's state.
func history(r *local.Run) string {
	var changes []string
	for _, e := range r.Events(record.TypeState) {
		changes = append(changes, e.Reason)
	}
	return strings.Join(changes, "; ")
}

func tempFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
