//go:build e2e

package conformance

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/sys/cgroup"
)

func TestRefusalsNameTheirCause(t *testing.T) {
	used := t.TempDir()
	must(t, os.WriteFile(filepath.Join(used, record.ResultFile), []byte("precious"), 0o600))

	for cause, flags := range map[string][]string{
		"--no-such-flag":         {"--no-such-flag"},
		"firecracker":            {"--isolation", "firecracker"},
		"/no/such/layout":        {"--image", "oci:/no/such/layout"},
		"lots":                   {"--memory", "lots"},
		"64MiB":                  {"--memory", "1MiB"},
		"--cpus":                 {"--cpus", "0"},
		"soon":                   {"--timeout", "soon"},
		"no space for a disk":    {"--disk", "8TiB"},
		"exa mple":               {"--allow", "exa mple.test"},
		"unheard-of":             {"--credential", "unheard-of"},
		"UNSET_IN_THIS_TEST":     {"--env", "UNSET_IN_THIS_TEST"},
		"PORT:GUEST_PORT":        {"--publish", "80"},
		"no PEM certificate":     {"--upstream-ca", tempFile(t, "not a certificate")},
		"already holds a record": {"--record", used},
		`Did you mean "limits"`:  {"--config", tempFile(t, "limts {}")},
	} {
		t.Run(cause, func(t *testing.T) {
			run := sh(t, needNamespace(t), "echo ran", flags...)
			if status := run.Wait(); status != 125 || run.Out.String() != "" || strings.Count(run.Err.String(), "paddock: ") != 1 {
				t.Errorf("want status 125 and one error, got %d\n%s", status, run)
			}
			contains(t, run.Err.String(), cause)
		})
	}
	if kept, _ := os.ReadFile(filepath.Join(used, record.ResultFile)); string(kept) != "precious" {
		t.Errorf("the old record now says %q", kept)
	}
}

func TestFlagsOverrideTheConfigFile(t *testing.T) {
	config := tempFile(t, `
		command  = "pwd"
		work_dir = "/etc"
		limits {
			pids    = 7
			timeout = "9m"
		}`)
	run := local.Command(t, needNamespace(t), busybox(t), "--config", config, "--pids", "8")
	limits := run.Expect(record.Exited, 0).Plan.Limits
	if run.Out.String() != "/etc\n" || limits.Pids != 8 || limits.Timeout.Minutes() != 9 {
		t.Errorf("limits %+v\n%s", limits, run)
	}
}

func TestLimitsHoldWithoutAMountedUnifiedTree(t *testing.T) {
	isolation := needNamespace(t)
	if version, _ := cgroup.Version(); version == "v2" {
		t.Skip("needs cgroups v1 controllers, and this kernel has given them to v2")
	}
	run := sh(t, isolation, "dd if=/dev/zero of=/dev/null bs=200M count=1", "--memory", "64MiB")
	const hide = `umount /sys/fs/cgroup/unified 2>/dev/null; ! test -e /sys/fs/cgroup/unified/cgroup.procs && exec "$@"`
	unshare, err := exec.LookPath("unshare")
	must(t, err)
	run.Path, run.Args = unshare, append([]string{"unshare", "--mount", "sh", "-c", hide, "sh"}, run.Args...)
	run.Expect(record.OOM, 137)
	if len(run.Events(record.TypeExec)) == 0 {
		t.Error("nothing was audited")
	}
}

func TestAuditCommands(t *testing.T) {
	run := sh(t, needNamespace(t), `/bin/true "$(printf '\033[2J')"`)
	run.Expect(record.Exited, 0)
	audit := func(verb string) (string, int) {
		cmd := exec.Command(testbed.Paddock(t), "audit", verb, run.RecordDir)
		output, _ := cmd.CombinedOutput()
		return string(output), cmd.ProcessState.ExitCode()
	}

	shown, _ := audit("show")
	contains(t, shown, `/bin/true "\x1b[2J"`, "exited, status 0")
	if output, status := audit("verify"); status != 0 {
		t.Errorf("an untouched record gave status %d: %s", status, output)
	}

	path := filepath.Join(run.RecordDir, record.AuditFile)
	log, err := os.ReadFile(path)
	must(t, errors.Join(err, os.WriteFile(path, []byte(strings.ReplaceAll(string(log), "/bin/true", "/bin/echo")), 0o600)))
	if output, status := audit("verify"); status != 1 {
		t.Errorf("an edited record gave status %d: %s", status, output)
	}
}

func TestDoctorBootsWhatItCanAndExplainsTheRest(t *testing.T) {
	needNamespace(t)
	output, err := exec.Command(testbed.Paddock(t), "doctor", "--state-dir", local.Host().StateDir, "--kernel", "/no/such/kernel").CombinedOutput()
	must(t, err)
	contains(t, string(output), "FAIL  qemu", "/no/such/kernel", "ok    namespace", "ran a command in", "works here is namespace", "may have 2MiB in flight")
}
