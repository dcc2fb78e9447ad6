//go:build e2e

package batch_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// A pacedBatch runs one trial at a time, each until the test ends it.
type pacedBatch struct {
	*command
	stateDirs []string
	// box is the current trial, and stateDir its node's.
	box      *sandbox.Sandbox
	stateDir string
}

type batchMaker func(*testing.T, plan.Isolation, string, ...string) *command

func startPaced(t *testing.T, prepare batchMaker, stateDirs []string, args ...string) *pacedBatch {
	t.Helper()
	tasks := taskFile(t, object{"id": "a", "command": []string{"sleep", "3000"}})
	return &pacedBatch{command: prepare(t, plan.Namespace, tasks, append(args, "--repeat", "1000", "--parallel", "1")...).start(), stateDirs: stateDirs}
}

func startPacedHere(t *testing.T, args ...string) *pacedBatch {
	t.Helper()
	testbed.CheckLeaks(t, local.Host().StateDir)
	return startPaced(t, here, []string{local.Host().StateDir}, args...)
}

// next ends the current trial, if there is one, and waits for the command of another.
func (b *pacedBatch) next() {
	b.t.Helper()
	last := ""
	if b.box != nil {
		last = b.box.ID()
		must(b.t, b.box.Stop(b.t.Context(), syscall.SIGTERM, time.Hour))
	}
	eventually(b.t, func() error {
		for _, dir := range b.stateDirs {
			boxes, _ := sandbox.Host{StateDir: dir}.List()
			for _, box := range boxes {
				if box.ID() != last && box.Manifest().Role == sandbox.Task {
					b.box, b.stateDir = box, dir
					return box.Started(b.t.Context())
				}
			}
		}
		return fmt.Errorf("no trial has started:\n%s", b.Err.String())
	})
}

// awaitSpare goes through trials until there is an idle spare whose machine runs.
func (b *pacedBatch) awaitSpare() (name string, pid int) {
	b.t.Helper()
	for range 2 { // an image has to come twice
		b.next()
	}
	eventually(b.t, func() error {
		spares, err := testbed.Spares(b.stateDir)
		for name, pid = range spares {
			if _, err := testbed.FindPart(b.stateDir, name, "machine"); err == nil {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("none of the spares %v has a machine", spares))
	})
	return name, pid
}

// nextOnASpare goes on to a trial that has a spare's machine, and calls before while that is idle.
func (b *pacedBatch) nextOnASpare(before func(spareDir string)) {
	b.t.Helper()
	for {
		name, _ := b.awaitSpare()
		before(filepath.Join(b.stateDir, "spares", name))
		b.next()
		if b.box.Manifest().Spare == name {
			return
		}
	}
}

// sh runs a script in the current trial, which must succeed.
func (b *pacedBatch) sh(script string) string {
	b.t.Helper()
	var output local.Buffer
	exit, err := b.box.Exec(b.t.Context(), []string{"sh", "-ec", script}, false, process.IO{Stdout: &output, Stderr: &output})
	if err != nil || exit.Code != 0 {
		b.t.Fatalf("%q gave %+v, %v: %s", script, exit, err, output.String())
	}
	return output.String()
}

func (b *pacedBatch) stop() {
	b.t.Helper()
	must(b.t, b.Process.Signal(syscall.SIGINT))
	b.expect(130)
}

func TestTrialsOnSparesShareNothing(t *testing.T) {
	b := startPacedHere(t, "-e", "TOKEN=of-the-task")
	wantSparesShareNothing(t, b)
	if spares, err := testbed.Spares(b.stateDir); len(spares) > 0 || err != nil {
		t.Errorf("the batch has ended before its spares %v: %v", spares, err)
	}
}

func sparesOfAWorker(t *testing.T, f *farm) {
	var stateDirs []string
	for _, node := range f.Nodes {
		stateDirs = append(stateDirs, node.StateDir)
	}
	wantSparesShareNothing(t, startPaced(t, f.batch, stateDirs, "-e", "TOKEN=of-the-task"))
}

func wantSparesShareNothing(t *testing.T, b *pacedBatch) {
	const (
		look  = `ls /mark /tmp/mark /dev/shm/mark 2>/dev/null | wc -l; pidof nc | wc -w; netstat -ltn | grep :7000 | wc -l`
		leave = `touch /mark /tmp/mark /dev/shm/mark; nc -l -p 7000 -e true >/dev/null 2>&1 & until netstat -ltn | grep -q :7000; do sleep 0.01; done`
	)
	authorities := map[string]bool{}
	for range 2 {
		b.nextOnASpare(func(spareDir string) {
			b.sh(leave)
			if got := b.sh(look); got != "3\n1\n1\n" {
				t.Fatalf("a trial finds only this of what it has left:\n%s", got)
			}
			wantNoTask(t, b, spareDir)
		})
		if got := b.sh(look); got != "0\n0\n0\n" {
			t.Errorf("a trial finds this of the one before:\n%s", got)
		}
		wantText(t, b.sh("echo $TOKEN"), "of-the-task")
		authorities[b.sh("sha256sum $SSL_CERT_FILE")] = true
		if taken, size := blocksOf(t, filepath.Join(b.stateDir, "sandboxes", b.box.ID(), sandbox.DiskFile)); taken < size {
			t.Errorf("%d bytes of a disk of %d are reserved", taken, size)
		}
	}
	if len(authorities) != 2 {
		t.Error("two trials trust the same CA")
	}
	b.stop()
}

// wantNoTask checks that a spare is not listed, has nothing of a task, and takes no room for a disk.
func wantNoTask(t *testing.T, b *pacedBatch, spareDir string) {
	t.Helper()
	if boxes, err := (sandbox.Host{StateDir: b.stateDir}).List(); len(boxes) != 1 || err != nil {
		t.Errorf("beside one trial, %d sandboxes are listed: %v", len(boxes), err)
	}
	files, err := os.ReadDir(spareDir)
	must(t, err)
	for _, file := range files {
		if !file.IsDir() && file.Name() != sandbox.DiskFile {
			t.Errorf("a spare has the file %s", file.Name())
		}
	}
	if taken, size := blocksOf(t, filepath.Join(spareDir, sandbox.DiskFile)); taken > size/4 {
		t.Errorf("a spare takes %d bytes for a disk of %d", taken, size)
	}
}

func blocksOf(t *testing.T, path string) (taken, size int64) {
	t.Helper()
	var stat syscall.Stat_t
	must(t, syscall.Stat(path, &stat))
	return stat.Blocks * 512, stat.Size
}

func TestATrialsSupervisorHasMountsThatCameAfterTheSpare(t *testing.T) {
	for name, propagation := range map[string]uintptr{"shared": syscall.MS_SHARED, "private": syscall.MS_PRIVATE} {
		t.Run(name, func(t *testing.T) {
			mount := func(dir string) {
				must(t, syscall.Mount("later", dir, "tmpfs", 0, ""))
				t.Cleanup(func() { must(t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
			}
			parent := t.TempDir()
			mount(parent)
			must(t, syscall.Mount("", parent, "", propagation, ""))
			work := filepath.Join(parent, "work")
			must(t, os.Mkdir(work, 0o755))

			b := startPacedHere(t)
			spare, _ := b.awaitSpare()
			mount(work)
			b.next()
			if propagation == syscall.MS_PRIVATE && b.box.Manifest().Spare == spare {
				t.Error("a trial got a spare that the mount has not reached")
			}
			supervisor, err := testbed.FindPart(b.stateDir, b.box.ID(), "supervisor")
			must(t, err)
			wantText(t, read(t, fmt.Sprintf("/proc/%d/mountinfo", supervisor)), " "+work+" ")
			b.stop()
		})
	}
}

func TestADamagedSpareIsPassedOver(t *testing.T) {
	b := startPacedHere(t)
	for _, part := range []string{"supervisor", "gateway", "machine"} {
		name, pid := b.awaitSpare()
		if part != "supervisor" {
			eventually(t, func() (err error) {
				pid, err = testbed.FindPart(b.stateDir, name, part)
				return err
			})
		}
		must(t, syscall.Kill(pid, syscall.SIGKILL))
		eventually(t, func() error {
			if _, err := os.Stat(filepath.Join(b.stateDir, "spares", name)); err == nil {
				return fmt.Errorf("the spare whose %s was killed is still there", part)
			}
			return nil
		})
	}
	b.next()
	b.stop()
	if said := b.Err.String(); strings.Contains(said, "tried again") {
		t.Error(said)
	}
}

// The check for leaks is what tests this.
func TestSparesEndWithAKilledBatch(t *testing.T) {
	t.Run("the spare cleans up", func(t *testing.T) {
		b := startPacedHere(t)
		b.awaitSpare()
		must(t, b.Process.Kill())
		b.expect(-1)
	})
	t.Run("gc does if that is killed too", func(t *testing.T) {
		b := startPacedHere(t)
		name, pid := b.awaitSpare()
		must(t, errors.Join(syscall.Kill(pid, syscall.SIGSTOP), b.Process.Kill()))
		b.expect(-1)
		must(t, syscall.Kill(pid, syscall.SIGKILL))
		dir := filepath.Join(b.stateDir, "spares", name)
		_, err := os.Stat(dir)
		must(t, err)
		eventually(t, func() error {
			said, gcErr := exec.Command(testbed.Paddock(t), "gc", "--state-dir", b.stateDir).CombinedOutput()
			if _, err := os.Stat(dir); err == nil {
				return errors.Join(fmt.Errorf("gc has left the spare: %s", said), gcErr)
			}
			return nil
		})
	})
}

func TestSparesCanBeTurnedOff(t *testing.T) {
	b := startPacedHere(t, "--spares", "0")
	for range 3 {
		b.next()
		if spares, _ := testbed.Spares(b.stateDir); len(spares) > 0 || b.box.Manifest().Spare != "" {
			t.Errorf("there are the spares %v, and a trial had %q", spares, b.box.Manifest().Spare)
		}
	}
	b.stop()
	b.again("--spares", "-1").expect(2, "--spares: -1 is not from 0 to 256")
	b.again("--nomad").expect(2, "cannot go with --nomad")
}
