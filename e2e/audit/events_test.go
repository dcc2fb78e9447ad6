//go:build e2e

package audit

import (
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	unprivileged = ": only a privileged task may make this call"
	listed       = ": the job lists it in syscalls.deny"
)

// TestEvents holds every isolation to the same events, in one boot.
func TestEvents(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, `probe tamper; echo; probe calls; probe files; probe deep; probe sockets; probe foreign; probe threads; probe nested
			cd /etc; su agent -c 'exec ../bin/probe "two words" ""'; probe long $(seq 5000); exec probe sibling`,
			// The command is started with prctl and capset, which must not matter.
			"--deny-syscall", "getpgid,prctl", "--deny-syscall", "capset")
		run.Expect(record.Exited, 0)
		events := allEvents(t, run)

		t.Run("files", func(t *testing.T) { checkFiles(t, events) })
		t.Run("processes", func(t *testing.T) { checkProcesses(t, isolation, events) })
		t.Run("launch", func(t *testing.T) { checkLaunch(t, events) })
		t.Run("sockets", func(t *testing.T) {
			same(t, "events", deeds(t, events, "probe", "sockets"), []string{
				"~connect 127.0.0.1:7001 -> ECONNREFUSED", "bind 127.0.0.1:7001", "listen 127.0.0.1:7001", "connect 127.0.0.1:7001",
				"bind [::1]:7002", "bind /tmp/socket", "listen /tmp/socket", "~connect /tmp/socket", "status 0",
			})
		})
		t.Run("denials", func(t *testing.T) {
			contains(t, run.Out.String(), "\ngetppid chdir setuid ")
			same(t, "events", deeds(t, events, "probe", "calls"), []string{
				"deny getpgid -> EPERM" + listed,
				"deny io_uring_setup -> ENOSYS: no sandbox has this call, which the audit could not follow",
				"setfsgid [1000]", "setuid [1000]", "status 0",
			})
		})
		t.Run("what only a VM permits", func(t *testing.T) { checkOwnKernel(t, isolation, events) })
		t.Run("root cannot tamper", func(t *testing.T) { checkTampering(t, isolation, run, events) })
	})
}

// checkLaunch is about the calls that prepare a command, which are left out. Those of a process
// that the workload has made to look the same are not.
func checkLaunch(t *testing.T, events []record.Event) {
	if i := slices.IndexFunc(events, func(e record.Event) bool { return e.PID != 0 }); i < 0 || events[i].Type != record.TypeExec {
		t.Errorf("the first event of a process, number %d, is not the command's start", i)
	}
	if !slices.ContainsFunc(events, func(e record.Event) bool { return e.Path == "/tmp/sibling" && e.PPID == 0 }) {
		t.Error("what the command's sibling did is not recorded")
	}
}

func checkOwnKernel(t *testing.T, isolation plan.Isolation, events []record.Event) {
	nested := []string{"unshare [268566528]", "~mount /tmp /etc [4096]", "write /etc/hostname", "status 0"}
	foreign := []string{
		"~mkdir /tmp/32",
		"deny getpgid -> EPERM" + listed,
		"deny socket [40 1 0] -> EPERM" + unprivileged,
		"~deny socket [2 1 0] -> EPERM: only a privileged task may make a socket with the 32-bit socketcall",
		"~connect 127.0.0.1:7032 -> ECONNREFUSED",
		"status 32",
	}
	if isolation == plan.Namespace {
		nested = []string{"deny unshare [268566528] -> EPERM" + unprivileged, "status 0"}
		foreign = []string{"deny getpid: a 32-bit system call kills its process; use a 64-bit program, or a VM", "SIGSYS"}
	}
	same(t, "nested namespaces", deeds(t, events, "probe", "nested"), nested)
	if runtime.GOARCH == "amd64" {
		same(t, "32-bit calls", deeds(t, events, "probe", "foreign"), foreign)
	}
}

func checkFiles(t *testing.T, events []record.Event) {
	same(t, "events", deeds(t, events, "probe", "files"), []string{
		"~mkdir /tmp/d",
		"create /tmp/d/a",
		"chmod /tmp/d/a 4711",
		"~setxattr /tmp/d/a user.note",
		"~setxattr /tmp/d/missing user.note -> ENOENT",
		"chown /tmp/d/a [12 -1]",
		"~symlink /tmp/d/soft ../d/a",
		"write /tmp/d/a", // through the link
		"read /tmp/d/a",  // with openat2
		"~link /tmp/d/hard /tmp/d/a",
		"~rename /tmp/d/hard /tmp/moved",
		"~write /tmp/d/a",
		"~remove /tmp/d/a",
		"~write /tmp/d/missing/b -> ENOENT",
		`create /tmp/d/\xff\x1b[2J\n`,
		"create /dev/shm/mounted",
		"~chroot /tmp/d",
		"~mkdir /tmp/d/jailed",
		"status 0",
	})
	i := slices.IndexFunc(events, func(e record.Event) bool { return strings.HasSuffix(e.Path, "dd/leaf") })
	if i < 0 || !events[i].Truncated || !strings.HasPrefix(events[i].Path, "/.../dd") {
		t.Errorf("a file below 6,000 bytes of directories is not recorded as cut short (event %d)", i)
	}
}

func checkProcesses(t *testing.T, isolation plan.Isolation, events []record.Event) {
	same(t, "a process with threads", deeds(t, events, "probe", "threads"), []string{"status 7"})

	started := func(arg string) record.Event {
		i := slices.IndexFunc(events, func(e record.Event) bool { return len(e.Argv) > 1 && e.Argv[1] == arg })
		if i < 0 {
			t.Fatalf("nothing was started with %q", arg)
		}
		return events[i]
	}
	source := record.Guest
	if isolation == plan.Namespace {
		source = record.Host
	}
	shell, e := started("-c"), started("two words")
	if e.Path != "../bin/probe" || e.Target != "/bin/probe" || e.Dir != "/etc" || len(e.Argv) != 3 || e.Truncated ||
		*e.UID != 1000 || e.PPID != shell.PID || e.Source != source || e.Untrusted {
		t.Errorf("got %+v, from the shell %d", e, shell.PID)
	}
	if *shell.UID != 0 || shell.PPID != 0 {
		t.Errorf("the command itself has user %d and parent %d", *shell.UID, shell.PPID)
	}
	if long := started("long"); !long.Truncated || len(long.Argv) < 3000 {
		t.Errorf("of 5,000 arguments %d are recorded, and truncated is %t", len(long.Argv), long.Truncated)
	}
}

// checkTampering relies on the other checks, whose events came later, to show that
// the audit survived.
func checkTampering(t *testing.T, isolation plan.Isolation, run *local.Run, events []record.Event) {
	if succeeded, _, _ := strings.Cut(run.Out.String(), "\n"); succeeded != "control " {
		t.Errorf("these succeeded: %s", succeeded)
	}
	// In a VM it is the kernel that refuses these, for lack of a capability.
	mount, unshare := "~mount /tmp none [0] -> EPERM", "unshare [33554432] -> EPERM"
	if isolation == plan.Namespace {
		mount, unshare = "~deny "+mount[1:]+unprivileged, "deny "+unshare+unprivileged
	}
	// The workload sees its cgroup read-only. Version 1 has this file in each controller's directory.
	const leave = "~write /sys/fs/cgroup/cgroup.procs -> "
	tampering := deeds(t, events, "probe", "tamper")
	if i := slices.Index(tampering, leave+"ENOENT"); i >= 0 {
		tampering[i] = leave + "EROFS"
	}
	same(t, "events", tampering, []string{
		"create /tmp/control",
		"kill [1 9]", "kill [1 19]", "rt_sigqueueinfo [1 9]",
		"ptrace [16 1] -> EPERM",
		"~write /proc/1/mem -> EACCES",
		"deny bpf [31] -> EPERM" + unprivileged,
		"deny init_module -> EPERM" + unprivileged,
		leave + "EROFS",
		mount, unshare,
		"deny bpf [14] -> EPERM" + unprivileged,
		"deny socket [40 1 0] -> EPERM" + unprivileged,
		"~create /tmp/port -> EPERM",
		"~write /proc/1/fd/1 -> EACCES",
		"status 0",
	})
	if slices.ContainsFunc(events, func(e record.Event) bool { return slices.Contains(e.Argv, "forged") }) {
		t.Error("an event was forged")
	}
}

func TestLevelFull(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, "probe count 1234; probe files; true", "--audit", "full")
		run.Expect(record.Exited, 0)
		contains(t, strings.Join(deeds(t, allEvents(t, run), "probe", "files"), "\n"), "~write /tmp/d/a\nread /tmp/d/a\n")
		counts := run.Events(record.TypeCounts)
		if len(counts) != 1 || counts[0].Calls["getsid"] != 1234 || counts[0].Calls["execve"] != uint64(len(run.Events(record.TypeExec))) {
			t.Errorf("want 1234 calls of getsid and one of execve for each program, in one event: %+v", counts)
		}
	})
}

func TestLevelOff(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		run := sh(t, isolation, "probe calls; wget -q http://denied.test; true", "--audit", "off", "--deny-syscall", "getpgid")
		run.Expect(record.Exited, 0)
		contains(t, run.Out.String(), "getppid chdir setuid ")
		for _, e := range allEvents(t, run) {
			if e.PID != 0 || e.Type == record.TypeLost {
				t.Errorf("recorded %s %s", e.Type, e.Summary())
			}
		}
		await(t, run, record.TypeNet, "deny denied.test:80")
	})
}
