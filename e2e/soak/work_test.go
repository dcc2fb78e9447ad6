//go:build e2e && slow

package soak_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

// mayLackWork reports whether a fault can have kept a task's work from being collected. The death
// of a gateway does so only in the middle of the start, before the task could reach the witness.
func (w *world) mayLackWork(k *task) bool {
	return w.suffered(k, killSupervisor, killMachine, fillDisk) || w.suffered(k, killGateway) && len(k.seen.runs) == 0
}

// judgeWork wants the edits that a task synced to be in its patch, or else on its kept disk.
func (w *world) judgeWork(t *testing.T, k *task) error {
	t.Helper()
	omitted := len(k.result.Omitted) > 0
	switch {
	case omitted && !w.mayLackWork(k):
		return fmt.Errorf("nothing was done to cause this: %s", k.result.Explanation())
	case k.seen.words["synced"] == 0:
		return nil
	case !omitted:
		return k.checkPatch(k.record)
	}
	recovery := exec.CommandContext(t.Context(), testbed.Paddock(t), "recover", "--state-dir", w.Nomad.StateDir, k.record)
	var said strings.Builder
	recovery.Stderr = &said
	out, err := recovery.Output()
	if err != nil {
		return fmt.Errorf("its work cannot be recovered: %w: %s", err, &said)
	}
	dir := strings.TrimSpace(string(out))
	k.recovered = true
	patchErr := k.checkPatch(dir)
	return errors.Join(patchErr, os.RemoveAll(dir), os.Remove(filepath.Dir(dir)))
}

// checkPatch wants a sealed patch with the task's two edits, and no other.
func (k *task) checkPatch(recordDir string) error {
	if _, err := record.Verify(recordDir); err != nil {
		return err
	}
	data, err := os.ReadFile(filepath.Join(recordDir, record.PatchFile))
	if err != nil {
		return err
	}
	for run := range k.seen.runs {
		if patch := string(data); strings.Count(patch, "+edit "+run+"\n") != 2 || strings.Contains(patch, "untouched") {
			return fmt.Errorf("the patch in %s is not its edits:\n%s", recordDir, patch)
		}
	}
	return nil
}

// removeKeptDisks wants no disk kept but those of tasks that a fault met, and removes those.
func (w *world) removeKeptDisks(t *testing.T, tasks []*task) {
	t.Helper()
	store := sandbox.Host{StateDir: w.Nomad.StateDir}.KeptDisks()
	disks, err := store.List("")
	must(t, err)
	for _, disk := range disks {
		explains := func(k *task) bool { return k.alloc == disk.Alloc && w.mayLackWork(k) }
		if !slices.ContainsFunc(tasks, explains) {
			t.Errorf("the disk of allocation %s is kept for no reason", disk.Alloc)
		}
		must(t, store.Remove(t.Context(), disk.Namespace, disk.Name))
	}
}
