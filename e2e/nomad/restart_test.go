//go:build e2e

package nomad_test

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func TestNoLogLineIsLostToARestart(t *testing.T) {
	nomad := begin(t)
	counter := job{isolation: vm(t), script: "echo begun; i=0; while :; do i=$((i+1)); echo $i; sleep 0.1; done"}.start(t)
	counter.awaitOutput("begun")
	vmm := counter.vmm()

	for _, disturb := range []func(){
		func() { whileNomadIsDown(t, syscall.SIGTERM, func() {}) },
		func() { killPlugin(t) },
		func() { whileNomadIsDown(t, syscall.SIGKILL, func() {}) },
	} {
		disturb()
		soFar := strings.Count(counter.awaitOutput("begun"), "\n")
		lines := strings.Split(counter.awaitOutput(fmt.Sprintf("\n%d\n", soFar+10)), "\n")
		for i := 1; i < len(lines)-1; i++ {
			if lines[i] != strconv.Itoa(i) {
				t.Fatalf("line %d of the counter is %q", i, lines[i])
			}
		}
		if now := counter.vmm(); now != vmm {
			t.Fatalf("the VMM was process %d and is now %d", vmm, now)
		}
	}

	must(t, nomad.Allocations().Restart(counter.Alloc, counter.Name, nil))
	counter.awaitOutput("\nbegun\n1\n2\n")
}

func TestExitWhileNomadIsDownIsReportedOnce(t *testing.T) {
	nomad := begin(t)
	batch := job{script: "trap 'echo leaving; exit 7' USR1; " + idle}.start(t)
	batch.awaitOutput("ready")

	whileNomadIsDown(t, syscall.SIGTERM, func() {
		box, err := sandbox.Host{StateDir: nomad.StateDir}.Open(batch.sandboxID())
		must(t, err)
		must(t, box.Signal(t.Context(), syscall.SIGUSR1))
		_, err = box.Wait(t.Context())
		must(t, err)
	})

	e := batch.wait()
	if e.Exit().ExitCode != 7 || e.Stdout != "ready\nleaving\n" || len(batch.Records()) != 1 {
		t.Errorf("after %d runs the task has printed %q and is %s", len(batch.Records()), e.Stdout, e.State)
	}
}

func TestRebootedHostFollowsTheRestartPolicy(t *testing.T) {
	nomad := begin(t)
	small := job{script: idle, mhz: cluster.CoreMHz / 4}
	once := small.start(t)
	small.restarts = 1
	filesKept, filesGone := small.start(t), small.start(t)
	all := []task{once, filesKept, filesGone}
	for _, k := range all {
		k.awaitOutput("ready")
	}

	whileNomadIsDown(t, syscall.SIGTERM, func() {
		for _, k := range all {
			must(t, syscall.Kill(k.supervisor(), syscall.SIGKILL))
			removeCgroups(t, cmp.Or(k.manifest().Spare, k.sandboxID()))
		}
		for _, k := range []task{once, filesGone} {
			must(t, os.RemoveAll(filepath.Join(nomad.StateDir, "sandboxes", k.sandboxID())))
		}
	})

	for _, k := range []task{filesKept, filesGone} {
		k.awaitOutput("ready\nready\n")
		wantText(t, k.await(cluster.State.Running).Exit().Message, string(record.Lost))
	}
	if e := once.wait(); !e.Failed || len(once.Records()) != 1 {
		t.Errorf("a task that may not restart has run %d times and is %s", len(once.Records()), e.State)
	}
}

// removeCgroups does to a sandbox's cgroups what a reboot would, once they are empty.
func removeCgroups(t *testing.T, id string) {
	t.Helper()
	dirs, err := filepath.Glob("/sys/fs/cgroup/*/paddock/" + id)
	must(t, err)
	for _, dir := range append(dirs, "/sys/fs/cgroup/paddock/"+id) {
		eventually(t, func() error { return cluster.RemoveCgroup(dir) })
	}
}

func TestPluginKilledDuringAStartAdoptsTheVM(t *testing.T) {
	begin(t)
	booting := job{isolation: vm(t), script: idle}.start(t)
	vmm := booting.vmm()
	// Holding the VMM keeps the start from finishing first, however fast it boots.
	must(t, syscall.Kill(vmm, syscall.SIGSTOP))
	killPlugin(t)
	must(t, syscall.Kill(vmm, syscall.SIGCONT))

	if out := booting.awaitOutput("ready"); out != "ready\n" || booting.vmm() != vmm {
		t.Errorf("the task printed %q, and its VMM was process %d and is now %d", out, vmm, booting.vmm())
	}
}

func TestTaskThatNomadNeverHeardOfRunsOnce(t *testing.T) {
	for name, pluginDies := range map[string]bool{"plugin dies too": true, "plugin lives": false} {
		t.Run(name, func(t *testing.T) {
			nomad := begin(t)
			booting := job{isolation: vm(t), script: "echo ran; exit 7"}.start(t)
			box, vmm := booting.sandboxID(), booting.vmm()
			plugin, err := nomad.PluginPID()
			must(t, err)
			// Holding the VMM keeps the start from finishing first, however fast it boots.
			must(t, syscall.Kill(vmm, syscall.SIGSTOP))
			whileNomadIsDown(t, syscall.SIGKILL, func() {
				if pluginDies {
					_ = syscall.Kill(plugin, syscall.SIGKILL) // being orphaned may have ended it
				}
				must(t, syscall.Kill(vmm, syscall.SIGCONT))
				unheard, err := sandbox.Host{StateDir: nomad.StateDir}.Open(box)
				must(t, err)
				must(t, unheard.Ready(t.Context()))
			})

			if e := booting.wait(); e.Exit().ExitCode != 7 || e.Stdout != "ran\n" {
				t.Errorf("the task has printed %q and is %s", e.Stdout, e.State)
			}
			records := booting.Records()
			for _, dir := range records {
				result, err := record.ReadResult(dir)
				must(t, err)
				if ran := !result.StartedAt.IsZero(); len(records) != 2 || ran == (result.ID == box) {
					t.Errorf("of %d attempts, the first being %s, %s has ran = %t", len(records), box, result.ID, ran)
				}
			}
		})
	}
}

func TestCollectionLeavesRecordsAndRunningTasks(t *testing.T) {
	nomad := begin(t)
	collected, kept := job{script: "true"}.start(t), job{script: idle}.start(t)
	wantSuccess(t, collected.wait())
	kept.awaitOutput("ready")

	eventually(t, func() error {
		must(t, nomad.System().GarbageCollect())
		if _, err := os.Stat(filepath.Join(nomad.DataDir, "alloc", collected.Alloc.ID)); err == nil {
			return fmt.Errorf("allocation %s remains", collected.Alloc.ID)
		}
		return nil
	})
	wantSuccess(t, job{script: "true"}.start(t).wait()) // a start looks for records to remove
	if len(collected.Records()) != 1 {
		t.Error("the record went with its allocation")
	}
	if _, _, code := kept.exec("true", ""); code != 0 || len(kept.Records()) != 1 {
		t.Error("an allocation that Nomad still has was swept too")
	}
}

func TestLongPathsDoNotMatter(t *testing.T) {
	nomad := begin(t)
	if len(nomad.DataDir) < 100 {
		t.Fatalf("the data directory %s is too short to prove anything", nomad.DataDir)
	}
	long := job{isolation: vm(t), name: strings.Repeat("n", 60), script: "echo kept >/tmp/state; " + idle}.start(t)
	long.awaitOutput("ready")
	whileNomadIsDown(t, syscall.SIGTERM, func() {})

	if stdout, stderr, _ := long.exec("cat /tmp/state", ""); stdout != "kept\n" {
		t.Errorf("exec after recovery printed %q and %q", stdout, stderr)
	}
}
