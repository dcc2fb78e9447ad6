//go:build e2e

package nomad_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// It runs on cgroups of either version.
func TestTasksStayOffReservedCores(t *testing.T) {
	testenv.Need(t, runtime.NumCPU() >= 2, "two CPUs")
	begin(t)
	shareFile := privateShare(t)
	early := job{script: idle, mhz: 1000}.start(t)
	early.awaitOutput("ready")
	all := early.cpus()

	owner := job{script: idle, cores: 1}.start(t)
	owner.awaitOutput("ready")
	reserved := owner.cpus()
	text, err := os.ReadFile(shareFile)
	must(t, err)
	rest := strings.TrimSpace(string(text))
	if rest == all || rest == reserved || strings.ContainsAny(reserved, ",-") {
		t.Fatalf("of the CPUs %s, %s is reserved and %s shared", all, reserved, rest)
	}
	early.awaitCPUs(rest)

	late := job{script: "grep Cpus_allowed_list /proc/self/status", mhz: 1000}.run(t)
	if want := "Cpus_allowed_list:\t" + rest + "\n"; late.Stdout != want {
		t.Errorf("a later task started with %q, want %q", late.Stdout, want)
	}

	// Nomad starts a plugin that dies again at once, so this one is frozen.
	plugin, err := shared.Nomad.PluginPID()
	must(t, err)
	func() {
		must(t, syscall.Kill(plugin, syscall.SIGSTOP))
		defer func() { must(t, syscall.Kill(plugin, syscall.SIGCONT)) }()
		for _, cpus := range []string{reserved, rest} {
			must(t, os.WriteFile(shareFile, []byte(cpus), 0))
			early.awaitCPUs(cpus)
		}
	}()
	owner.awaitCPUs(reserved)

	must(t, owner.Job.Stop())
	early.awaitCPUs(all)
}

// privateShare returns the file in which Nomad lists the CPUs that nobody has reserved. All
// of a machine's agents write that file, so another cgroup's covers it in this testbed.
func privateShare(t *testing.T) string {
	t.Helper()
	share := "/sys/fs/cgroup/cpuset/nomad/share"
	if _, err := os.Stat("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		share = "/sys/fs/cgroup/nomad.slice/share.slice"
	}
	own, err := os.MkdirTemp(filepath.Dir(share), "test-")
	must(t, err)
	t.Cleanup(func() { must(t, os.Remove(own)) })
	file := filepath.Join(share, "cpuset.cpus")
	must(t, syscall.Mount(filepath.Join(own, "cpuset.cpus"), file, "", syscall.MS_BIND, ""))
	t.Cleanup(func() { must(t, syscall.Unmount(file, syscall.MNT_DETACH)) })
	return file
}

// cpus returns the list of CPUs that all of the task's processes may run on, as the host sees it.
func (k task) cpus() (list string) {
	k.t.Helper()
	id := k.sandboxID()
	eventually(k.t, func() error {
		processes, err := testbed.Processes()
		lists := map[string]bool{}
		for _, p := range processes {
			if p.Sandbox != id {
				continue
			}
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID)) // it may have ended
			if _, after, ok := strings.Cut(string(status), "Cpus_allowed_list:\t"); ok {
				list, _, _ = strings.Cut(after, "\n")
				lists[list] = true
			}
		}
		if len(lists) != 1 {
			return errors.Join(fmt.Errorf("the task's processes have the CPUs %v", lists), err)
		}
		return nil
	})
	return list
}

func (k task) awaitCPUs(want string) {
	k.t.Helper()
	eventually(k.t, func() error {
		if got := k.cpus(); got != want {
			return fmt.Errorf("the task has the CPUs %s, want %s", got, want)
		}
		return nil
	})
}
