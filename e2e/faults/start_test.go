//go:build e2e

// Package faults fails each step of a sandbox's start in turn, and its end. The faults
// come from outside the binary under test, which has no hooks for them.
package faults

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { local.Main(m) }

var busybox = local.Image(testimage.Busybox)

// A step is one that a fault, some flags or a variable make fail.
type step struct {
	name  string
	fault fault
	flags []string
	env   string
	// words must be in the message, besides the injected error if the step has no other cause.
	words, cause string
	// early steps come before there is a supervisor to leave a result.
	early bool
}

func TestEachStepOfAStartFailsCleanly(t *testing.T) {
	isolation := testbed.AnyIsolation(t, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
	control := echo(t, isolation) // which also fills the caches
	if control.Expect(record.Exited, 0); control.Out.String() != "ran\n" {
		t.Fatal(control)
	}
	rules := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(rules, []byte("credential \"key\" {\nfrom_file = \"/no/such/key\"\nhosts = [\"api.test\"]\n}"), 0o600))

	steps := []step{
		{name: "state", fault: failing(unix.SYS_FSYNC), words: "state", early: true},
		{name: "control socket", fault: failing(unix.SYS_LISTEN), words: "listen", early: true},
		{name: "supervisor", fault: failingIf(unix.SYS_CLONE, 0, bpf.JumpBitsSet, unix.CLONE_NEWPID), words: "supervisor", early: true},
		{name: "mount namespace", fault: failing(unix.SYS_MOUNT), words: "mount"},
		{name: "cgroups", fault: readOnly("/sys/fs/cgroup"), words: "cgroup", cause: unix.EROFS.Error()},
		{name: "user IDs", fault: failingIf(unix.SYS_FCNTL, 1, bpf.JumpEqual, unix.F_OFD_SETLK), words: "paddock.ids"},
		{name: "network", fault: failingIf(unix.SYS_UNSHARE, 0, bpf.JumpBitsSet, unix.CLONE_NEWNET), words: "network"},
		{name: "eBPF maps", fault: failingIf(unix.SYS_BPF, 0, bpf.JumpEqual, unix.BPF_MAP_CREATE), words: "map"},
		{name: "eBPF programs", fault: failingIf(unix.SYS_BPF, 0, bpf.JumpEqual, unix.BPF_PROG_LOAD), words: "program"},
		{name: "steering", fault: failingIf(unix.SYS_BPF, 0, bpf.JumpEqual, unix.BPF_LINK_CREATE), words: "network"},
		{name: "credentials", flags: []string{"--policy", rules, "--credential", "key"}, words: "credential", cause: "/no/such/key"},
		{name: "gateway's jail", fault: failing(unix.SYS_PIVOT_ROOT), words: "jail"},
		{name: "gateway's process", fault: failing(unix.SYS_CLONE3), words: "jail"},
		{name: "gateway's filter", fault: failing(unix.SYS_SECCOMP), words: "gateway"},
		{name: "disk's space", fault: failing(unix.SYS_FALLOCATE), words: "disk"},
		{name: "disk's filesystem", flags: []string{"--disk", "17MiB"}, env: standIn(t, "mkfs.ext4", "#!/bin/sh\necho out of order; exit 1"), words: "disk", cause: "out of order"},
		{name: "user", flags: []string{"--user", "nobody-here"}, words: "user", cause: "nobody-here"},
		{name: "workspace", flags: []string{"--workspace", "image:/no/such"}, words: "directory", cause: "/no/such"},
	}
	if isolation == plan.Namespace { // a VM has no such steps on the host
		steps = append(steps, []step{
			{name: "user namespace", fault: failingIf(unix.SYS_CLONE, 0, bpf.JumpBitsSet, unix.CLONE_NEWUSER), words: "user namespace"},
			{name: "loop device", fault: failingIf(unix.SYS_IOCTL, 1, bpf.JumpEqual, unix.LOOP_CONFIGURE), words: "loop device"},
			{name: "image's owners", fault: failing(unix.SYS_MOVE_MOUNT), words: "image"},
			{name: "agent", fault: failing(unix.SYS_SETHOSTNAME), words: "name"},
		}...)
	}
	failInTurn(t, isolation, steps)
}

// Only a VM has these steps.
func TestEachStepOfABootFailsCleanly(t *testing.T) {
	for _, isolation := range slices.DeleteFunc(testbed.Isolations(t), func(i plan.Isolation) bool { return i == plan.Namespace }) {
		t.Run(string(isolation), func(t *testing.T) {
			testbed.NeedIsolation(t, isolation, local.Probe)
			testbed.CheckLeaks(t, local.Host().StateDir)
			steps := []step{
				{name: "tap", fault: failingIf(unix.SYS_IOCTL, 1, bpf.JumpEqual, unix.TUNSETIFF), words: "tap"},
				{name: "VMM's jail", fault: failing(unix.SYS_MKNODAT), words: "jail"},
			}
			if isolation == plan.QEMU {
				quitter, err := os.ReadFile("/bin/true") // which has a version to give, too
				must(t, err)
				steps = append(steps, step{name: "VMM", env: standIn(t, "qemu-system-x86_64", string(quitter)), words: "qemu-system-x86_64", cause: "exit status 0"})
			}
			failInTurn(t, isolation, steps)
		})
	}
}

func echo(t *testing.T, isolation plan.Isolation, flags ...string) *local.Run {
	return local.Command(t, isolation, busybox(t), append(flags, "--", "echo", "ran")...)
}

func failInTurn(t *testing.T, isolation plan.Isolation, steps []step) {
	for _, s := range steps {
		t.Run(s.name, func(t *testing.T) {
			run := echo(t, isolation, s.flags...)
			if s.env != "" {
				run.Env = append(os.Environ(), s.env)
			}
			s.fault.start(t, run)
			if s.cause == "" {
				s.cause = injected.Error()
			}
			if status := run.Wait(); status != record.ExitFailure || run.Out.String() != "" {
				t.Fatalf("the status is %d\n%s", status, run)
			}
			if said := strings.ToLower(run.Err.String()); !strings.Contains(said, strings.ToLower(s.words)) || !strings.Contains(said, s.cause) {
				t.Errorf("want %q and %q in the message\n%s", s.words, s.cause, run)
			}
			if !s.early {
				run.Expect(record.StartFailed, record.ExitFailure)
			}
			// The next run would sweep this away, so it is looked for now. The rest is at the end.
			if left, err := os.ReadDir(filepath.Join(local.Host().StateDir, "sandboxes")); err != nil || len(left) > 0 {
				t.Errorf("%v is left: %v", left, err)
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
