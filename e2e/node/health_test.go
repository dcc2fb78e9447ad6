//go:build e2e

package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine/kernel"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func permitting(isolation plan.Isolation) string {
	return fmt.Sprintf("profile \"p\" {\nnamespaces = [\"default\"]\nisolation = [%q]\nimages = [\"oci:/run/images/*\"]\n}\n", isolation)
}

// awaitHealth waits until the driver's description has the phrase.
func awaitHealth(t *testing.T, n *cluster.Nomad, phrase string) (driver *nomad.DriverInfo) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 2*time.Minute, func() error {
		node, err := n.Node()
		if err != nil {
			return err
		}
		driver = node.Drivers["paddock"]
		if !strings.Contains(driver.HealthDescription, phrase) {
			return fmt.Errorf("the driver says %q, not %q", driver.HealthDescription, phrase)
		}
		return nil
	}))
	return driver
}

func TestNodeIsHealthyOnlyOnceASandboxHasRun(t *testing.T) {
	if !slices.Contains(testbed.Isolations(t), plan.QEMU) {
		t.Skip("qemu is not under test")
	}
	testbed.NeedIsolation(t, plan.QEMU, testbed.DefaultProbe)
	good, err := kernel.Find("")
	must(t, err)
	whole, err := os.ReadFile(good.Image)
	must(t, err)
	root := t.TempDir()
	image := write(t, filepath.Join(root, "boot/vmlinuz"), string(whole[:len(whole)/2]))
	must(t, os.MkdirAll(filepath.Join(root, "lib/modules"), 0o755))
	must(t, os.Symlink(good.Modules, filepath.Join(root, "lib/modules", good.Release)))
	if _, err := node.IsolationVersion(sandbox.Host{Kernel: root}, plan.QEMU); err != nil {
		t.Fatalf("half a kernel must pass the checks that start nothing: %v", err)
	}

	n := startCluster(t, cluster.Options{PluginConfig: fmt.Sprintf("kernel = %q", root)}, map[string]string{"p.hcl": permitting(plan.Namespace)}).Nomad
	busybox := target.Image(t, "busybox", testimage.Busybox)
	if log := n.Log(); strings.Contains(log, "probe sandbox failed") {
		t.Errorf("an isolation that nobody may use was probed:\n%s", log)
	}

	write(t, filepath.Join(n.Policy, "p.hcl"), permitting(plan.QEMU))
	driver := awaitHealth(t, n, "No qemu: a probe sandbox failed")
	wantText(t, driver.HealthDescription, "Check the guest kernel, "+image)
	if driver.Healthy || driver.Attributes["driver.paddock.isolations"] != "none" {
		t.Errorf("with a broken kernel the driver is %+v", driver)
	}

	write(t, image, string(whole))
	write(t, filepath.Join(n.Policy, "p.hcl"), strings.Replace(permitting(plan.QEMU), `"p"`, `"q"`, 1)) // makes the driver look now
	job := submit(t, n, "early", busybox, "echo placed")
	wantBlocked(t, n, job)
	wantOutput(t, job, "placed\n")
	if driver := awaitHealth(t, n, "Ready: qemu."); !driver.Healthy {
		t.Errorf("with a whole kernel the driver is %+v", driver)
	}
}

// wantBlocked waits until Nomad has found no node for the job.
func wantBlocked(t *testing.T, n *cluster.Nomad, job *cluster.Job) {
	t.Helper()
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		evals, _, err := n.Jobs().Evaluations(job.ID, nil)
		if err == nil && !slices.ContainsFunc(evals, func(e *nomad.Evaluation) bool { return e.BlockedEval != "" }) {
			err = fmt.Errorf("none of the job's %d evaluations was blocked", len(evals))
		}
		return err
	}))
}

func TestRestartsAndFailedProbesLeaveTasksAlone(t *testing.T) {
	n := startCluster(t, cluster.Options{}, map[string]string{"p.hcl": permitting(plan.Namespace)}).Nomad
	busybox := target.Image(t, "busybox", testimage.Busybox)
	tasks, err := submit(t, n, "running", busybox, "sleep 3600").Tasks(t.Context(), 1)
	must(t, err)
	_, err = tasks[0].Await(t.Context(), cluster.State.Running)
	must(t, err)

	// The node's success is still good after a restart, so it has no need to store another.
	probes := filepath.Join(n.StateDir, "probes")
	before, err := os.Stat(filepath.Join(probes, "namespace"))
	must(t, err)
	n.StopClient(syscall.SIGTERM)
	must(t, n.StartClient(t.Context()))
	wantOutput(t, submit(t, n, "next", busybox, "echo ran"), "ran\n")
	if after, err := os.Stat(filepath.Join(probes, "namespace")); err != nil || !os.SameFile(before, after) {
		t.Errorf("the node probed again: %v", err)
	}

	// With a file in the directory's place, the success is lost and every probe fails.
	must(t, os.RemoveAll(probes))
	write(t, probes, "")
	pid, err := n.PluginPID()
	must(t, err)
	must(t, syscall.Kill(pid, syscall.SIGKILL))
	if driver := awaitHealth(t, n, "No namespace: record that a sandbox ran"); driver.Healthy {
		t.Errorf("the driver is %+v", driver)
	}
	job := submit(t, n, "early", busybox, "echo placed")
	wantBlocked(t, n, job)
	must(t, os.Remove(probes))
	wantOutput(t, job, "placed\n")

	state, err := tasks[0].Await(t.Context(), cluster.State.Running)
	must(t, err)
	if state.Restarts > 0 {
		t.Errorf("the task was restarted: %v", state)
	}
}
