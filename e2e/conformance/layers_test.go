//go:build e2e

package conformance

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Most attempts to escape meet several layers, and so say nothing when one of them has gone.
// Each check here depends on a single layer.
func TestEachLayerOfContainment(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		// A restored QEMU has a second seccomp filter, which would hide the loss of its own.
		run := local.Command(t, isolation, awkwardImage(t), "--always-boot", "--pids", "64").Start().Await("ready")
		layers := map[string]func(*testing.T, *local.Run, plan.Isolation){
			"seccomp": checkSeccomp, "capabilities": checkCapabilities, "mounts": checkMounts,
			"workload's namespaces": checkWorkloadNamespaces, "helpers' namespaces": checkHelperNamespaces,
			"helpers' roots": checkHelperRoots, "user IDs": checkUserIDs, "disk's queue": checkDiskQueue,
		}
		if isolation == plan.Namespace {
			layers["Landlock"] = checkLandlock
		} else {
			layers["VMM"], layers["guest kernel"] = checkVMM, checkGuestKernel
		}
		for name, check := range layers {
			t.Run(name, func(t *testing.T) { check(t, run, isolation) })
		}
		must(t, run.Sandbox().Stop(t.Context(), syscall.SIGKILL, 0))
		run.Wait()
	})
}

// attempts returns a script that prints how each Python expression ends: "ok", or its error.
func attempts(expressions ...string) string {
	return `python - <<'END'
import ctypes, errno, os, socket
libc = ctypes.CDLL(None, use_errno=True)
def call(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
for attempt in [lambda: ` + strings.Join(expressions, ", lambda: ") + `]:
    try:
        attempt()
        print("ok", end=" ")
    except OSError as e:
        print(errno.errorcode[e.errno], end=" ")
END`
}

// None of these calls needs a capability that the workload lacks.
func checkSeccomp(t *testing.T, run *local.Run, isolation plan.Isolation) {
	want := "ok ok EPERM ENOENT EBADF"
	if isolation == plan.Namespace {
		want = "ok EPERM EPERM EPERM EPERM"
	}
	expectOutput(t, run, attempts(
		`socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP)`,
		`socket.socket(socket.AF_PACKET, socket.SOCK_RAW)`,
		`socket.socket(40)`, // vsock
		`call(libc.mount(None, b"/no/such/place", None, 0, None))`,
		`call(libc.setns(-1, 0))`,
	), want)
}

// The filter lets all of these calls through.
func checkCapabilities(t *testing.T, run *local.Run, isolation plan.Isolation) {
	held, cores := "00000000b244fdfb ", "unlimited"
	if isolation == plan.Namespace {
		held, cores = "00000000a04425fb ", "0"
	}
	expectOutput(t, run, attempts(`os.chown("/tmp", 0, 0)`, `socket.sethostname("other")`), "ok EPERM")
	expectOutput(t, run, `echo $(grep ^Cap /proc/self/status | cut -f2)`,
		"0000000000000000 "+strings.Repeat(held, 3)+"0000000000000000")
	expectOutput(t, run, `ulimit -Hc`, cores)
}

func checkMounts(t *testing.T, run *local.Run, isolation plan.Isolation) {
	modes := map[string]string{"/": "rw", "/proc": "rw", "/sys": "ro", "/sys/fs/cgroup": "ro", "/dev/null": "ro"}
	if isolation == plan.Namespace {
		modes["/proc/sys"], modes["/proc/irq"] = "ro", "ro"
		expectOutput(t, run, `cd /proc; for f in version interrupts kcore keys kmsg timer_list; do [ ! -f $f ] || echo $f; done`, "version")
	}
	for path, want := range modes {
		expectOutput(t, run, fmt.Sprintf(`awk '$5 == "%s" { mode = substr($6, 1, 2) } END { print mode }' /proc/self/mountinfo`, path), want)
	}
	expectOutput(t, run, `awk '$5 ~ "^/(proc|sys|dev|dev/shm)$" && $6 !~ "nosuid,nodev,noexec"' /proc/self/mountinfo`, "")
	expectOutput(t, run, `ls /sys/firmware 2>/dev/null || true`, "")
}

// checkGuestKernel is about what root can get at once it has namespaces of its own.
func checkGuestKernel(t *testing.T, run *local.Run, _ plan.Isolation) {
	expectOutput(t, run, `unshare -rmpf --mount-proc sh -c 'cd /proc/sys
		for f in vm/swappiness kernel/core_pattern kernel/modprobe kernel/poweroff_cmd fs/suid_dumpable; do
			value=$(cat $f); echo $value >$f && echo $f
		done 2>/dev/null; true'`, "vm/swappiness")
	// Nor can it leave the agent without threads or memory, however it spells the number.
	expectOutput(t, run, `cd /proc/sys
		for s in kernel/pid_max=301 kernel/pid_max=040000 kernel/threads-max=20 vm/max_map_count=1 vm/overcommit_memory=2 vm/overcommit_memory=0x2 \
			kernel/pid_max=65536 kernel/threads-max=200000 vm/max_map_count=262144 vm/overcommit_memory=1; do
			echo ${s#*=} >${s%=*} && echo ${s#*=}
		done 2>/dev/null | xargs`, "65536 200000 262144 1")
	// Only under lockdown does the kernel refuse to change a PCI device. An empty write changes nothing.
	expectOutput(t, run, `python -c 'import glob, os
for path in glob.glob("/proc/bus/pci/*/*"):
    try: print(path, os.write(os.open(path, os.O_WRONLY), b""))
    except PermissionError: pass'`, "")
	// Root lifts the limit of the cgroup that it can mount, and still has that of the one above.
	expectOutput(t, run, `unshare -rm python -c 'import ctypes, os, threading
libc = ctypes.CDLL(None)
assert libc.unshare(0x2000000) == 0 and libc.mount(b"c", b"/tmp", b"cgroup2", 0, None) == 0
limit, done = int(open("/tmp/pids.max").read()), threading.Event()
os.write(os.open("/tmp/pids.max", os.O_WRONLY), b"max")
try:
    for _ in range(limit): threading.Thread(target=done.wait).start()
except RuntimeError: print("limited")
done.set()'`, "limited")
}

func procLink(t *testing.T, pid int, name string) string {
	t.Helper()
	target, err := os.Readlink(fmt.Sprintf("/proc/%d/%s", pid, name))
	must(t, err)
	return target
}

func procFile(t *testing.T, pid int, name string) string {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	must(t, err)
	return string(text)
}

func checkWorkloadNamespaces(t *testing.T, run *local.Run, isolation plan.Isolation) {
	// The agent of a VM is in its kernel's first namespaces, whose numbers are fixed.
	agents := map[string]string{"pid": "pid:[4026531836]", "ipc": "ipc:[4026531839]", "uts": "uts:[4026531838]", "cgroup": "cgroup:[4026531835]"}
	for kind, agent := range agents {
		if isolation == plan.Namespace {
			agent = procLink(t, run.PID("machine"), "ns/"+kind)
		}
		if own, _ := run.Shell(t, "readlink /proc/self/ns/"+kind); !strings.HasPrefix(own, kind+":[") || strings.TrimSpace(own) == agent {
			t.Errorf("the workload is in %q, and the agent in %q", own, agent)
		}
	}
	expectOutput(t, run, `ls -d /etc /rootfs /rootfs.scratch 2>/dev/null; true`, "/etc")
}

func checkHelperNamespaces(t *testing.T, run *local.Run, isolation plan.Isolation) {
	supervisor := run.PID("supervisor")
	machines := []string{"pid", "mnt", "ipc", "uts", "net"}
	if isolation == plan.Namespace {
		machines = append(machines, "user")
	}
	for _, c := range []struct {
		part   string
		parent int
		own    []string
	}{
		{"supervisor", os.Getpid(), []string{"pid", "mnt"}},
		{"gateway", supervisor, []string{"pid", "mnt", "ipc", "uts"}},
		{"machine", supervisor, machines},
	} {
		for _, kind := range c.own {
			if procLink(t, run.PID(c.part), "ns/"+kind) == procLink(t, c.parent, "ns/"+kind) {
				t.Errorf("the %s has no %s namespace of its own", c.part, kind)
			}
		}
	}
}

func checkHelperRoots(t *testing.T, run *local.Run, isolation plan.Isolation) {
	writable := map[string][]string{"gateway": {"/"}}
	if isolation != plan.Namespace {
		writable["machine"] = []string{"/", "/run", "/vm/scratch"}
	}
	for part, permitted := range writable {
		pid, readOnly := run.PID(part), 0
		for line := range strings.Lines(procFile(t, pid, "mountinfo")) {
			fields := strings.Fields(line)
			path, options := fields[4], fields[5]
			if strings.HasPrefix(options, "ro,") {
				readOnly++
			} else if !slices.Contains(permitted, path) {
				t.Errorf("the %s can write to %s", part, path)
			}
			contains(t, options, "nosuid")
		}
		root, err := os.Stat(fmt.Sprintf("/proc/%d/root/", pid))
		must(t, err)
		if readOnly == 0 || root.Sys().(*syscall.Stat_t).Uid != 0 || root.Mode().Perm() != 0o755 {
			t.Errorf("the %s has %d read-only mounts, and a root of mode %s", part, readOnly, root.Mode())
		}
	}
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/root", run.PID("gateway")))
	if err != nil || len(entries) != 1 {
		t.Errorf("the gateway's root should hold its program alone, and has %v (%v)", entries, err)
	}
}

var credentials = regexp.MustCompile(`(?m)^Uid:\t(\d+).*\nGid:\t(\d+).*\n(?:.*\n)?Groups:(.*)$`)

func checkUserIDs(t *testing.T, run *local.Run, isolation plan.Isolation) {
	other := sleeper(t, isolation)
	users := []string{"0"}
	for _, pid := range []int{run.PID("gateway"), run.PID("machine"), other.PID("gateway"), other.PID("machine")} {
		ids := credentials.FindStringSubmatch(procFile(t, pid, "status"))
		if slices.Contains(users, ids[1]) || ids[2] != ids[1] || strings.TrimSpace(ids[3]) != "" {
			t.Errorf("after the users %s, process %d has\n%s", users, pid, ids[0])
		}
		users = append(users, ids[1])
	}
	if isolation == plan.Namespace {
		expectOutput(t, run, `echo $(cat /proc/self/uid_map)`, "0 "+users[2]+" 65536")
	}
	must(t, other.Sandbox().Stop(t.Context(), syscall.SIGKILL, 0))
	other.Wait()
}

// openThrough receives two directories, and tries to open the file in each.
const openThrough = `python - <<'END'
import errno, os, socket
listener = socket.socket(socket.AF_UNIX)
listener.bind("/tmp/socket")
listener.listen()
for directory in socket.recv_fds(listener.accept()[0], 1, 2)[1]:
    assert os.access("file", os.R_OK, dir_fd=directory)
    try:
        os.open("file", os.O_RDONLY, dir_fd=directory)
        print("ok", end=" ")
    except OSError as e:
        print(errno.errorcode[e.errno], end=" ")
END`

// checkLandlock plays a flaw that hands the workload a directory of the host. No namespace,
// filter or permission then stands between it and the files there.
func checkLandlock(t *testing.T, run *local.Run, _ plan.Isolation) {
	inside := fmt.Sprintf("/proc/%d/root/rootfs/tmp", run.PID("machine"))
	outside := filepath.Dir(tempFile(t, "the host's"))
	must(t, os.Chmod(outside, 0o755))
	must(t, os.Chmod(filepath.Join(outside, "file"), 0o644))
	expectOutput(t, run, "touch /tmp/file", "")

	sent := make(chan error, 1)
	go func() {
		sent <- testbed.Await(t.Context(), time.Minute, func() error { return sendDirs(inside+"/socket", inside, outside) })
	}()
	expectOutput(t, run, openThrough, "ok EACCES")
	must(t, <-sent)
}

func sendDirs(socket string, paths ...string) error {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	defer conn.Close()
	var descriptors []int
	for _, path := range paths {
		dir, err := os.Open(path)
		if err != nil {
			return err
		}
		defer dir.Close()
		descriptors = append(descriptors, int(dir.Fd()))
	}
	_, _, err = conn.WriteMsgUnix([]byte{0}, syscall.UnixRights(descriptors...), nil)
	return err
}

func checkVMM(t *testing.T, run *local.Run, _ plan.Isolation) {
	// Cloud Hypervisor filters each of its threads but the first.
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", run.PID("machine")))
	must(t, err)
	if !slices.ContainsFunc(threads, func(path string) bool {
		status, _ := os.ReadFile(path) // threads come and go
		return strings.Contains(string(status), "Seccomp:\t2")
	}) {
		t.Error("no thread of the VMM has a seccomp filter")
	}
	expectOutput(t, run, `grep -owE 'fpu|vmx|svm' /proc/cpuinfo | sort -u`, "fpu")
	expectOutput(t, run, `echo $(cat /sys/block/vd*/ro | sort -u) $(grep -l 0 /sys/block/vd*/ro | wc -l)`, "0 1 1")
}
