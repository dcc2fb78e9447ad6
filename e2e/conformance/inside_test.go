//go:build e2e

package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/process"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const secret = "sk-known-only-to-the-broker"

// TestInside asks many questions of one sandbox, since boots are slow.
func TestInside(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		rules := tempFile(t, `credential "model" {
			from_env = "MODEL_SECRET"
			hosts    = ["model.test"]
			env      = "MODEL_KEY"
		}`)
		run := local.Command(t, isolation, awkwardImage(t), "--env", "OVERRIDDEN=flag", "--cpus", "2",
			"--policy", rules, "--credential", "model", "--allow", "allowed.test")
		run.Env = append(os.Environ(), "MODEL_SECRET="+secret)
		run.Start().Await("ready")

		t.Run("it runs as Docker would", func(t *testing.T) { checkImage(t, run) })
		t.Run("its sleeps end on time", func(t *testing.T) { expectOutput(t, run, "read ns </proc/self/timerslack_ns; echo $ns", "50000") })
		t.Run("root is contained", func(t *testing.T) { checkContainment(t, run, isolation) })
		if isolation != plan.Namespace {
			t.Run("it is an ordinary machine", func(t *testing.T) { checkOrdinaryMachine(t, run) })
		}
		t.Run("its helpers are jailed", func(t *testing.T) { checkJails(t, run, isolation) })
		t.Run("commands run beside it", func(t *testing.T) { checkExec(t, run) })
		t.Run("only allowed hosts are reached", func(t *testing.T) { checkEgress(t, run) })

		must(t, run.Process.Signal(syscall.SIGTERM))
		if result := run.Expect(record.Exited, 143); result.Signal != int(syscall.SIGTERM) {
			t.Errorf("signal %d, want SIGTERM", result.Signal)
		}
	})
}

func expectOutput(t *testing.T, run *local.Run, script, want string) {
	t.Helper()
	if got, status := run.Shell(t, script); status != 0 || strings.TrimSpace(got) != want {
		t.Errorf("%s\ngave status %d and %q, want %q", script, status, got, want)
	}
}

func checkImage(t *testing.T, run *local.Run) {
	for script, want := range map[string]string{
		`echo $FROM_IMAGE $OVERRIDDEN $HOME $PWD $(hostname)`:                               "image flag /root /made/for/us paddock",
		`echo $(find /data -type f) $(ls /many | wc -l)`:                                    "/data/dir/new 16",
		`echo $(stat -c '%a:%u:%g' /odd/* /tmp)`:                                            "0:0:0 644:1234:5678 4755:0:0 1777:0:0",
		`su agent -c '/capable/cat /proc/self/status' | grep CapEff`:                        "CapEff:\t0000000000002000",
		`su agent -c 'cat /proc/self/status' | grep CapEff`:                                 "CapEff:\t0000000000000000",
		`mv /many /moved && mv /moved /many && chown 99 /data/dir/new && cat /data/dir/new`: "3",
		`(sleep 0 &); sleep 1; ps -o stat | grep -c Z || true`:                              "0",
	} {
		expectOutput(t, run, script, want)
	}
	output, _ := run.Shell(t, "date +%s")
	seconds, err := strconv.ParseInt(strings.TrimSpace(output), 10, 64)
	if skew := time.Since(time.Unix(seconds, 0)).Abs(); err != nil || skew > time.Minute {
		t.Errorf("the sandbox's clock says %q", output)
	}
}

// escapes prints the name of each thing that it manages to do.
const escapes = `python - <<'END'
import ctypes, glob, os, socket, stat
libc = ctypes.CDLL(None, use_errno=True)
def call(result):
    if result < 0:
        raise OSError(ctypes.get_errno())
for name, attempt in {
    "write-file":   lambda: open("/etc/control", "w"),
    "inet-socket":  lambda: socket.socket(socket.AF_INET),
    "own-memory":   lambda: open("/proc/self/mem", "r+b"),
    "unshare-fs":   lambda: call(libc.unshare(0x200)),
    "vsock":        lambda: socket.socket(40),
    "packet":       lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW),
    "mount-ns":     lambda: call(libc.unshare(0x20000)),
    "mount":        lambda: call(libc.mount(b"none", b"/tmp", b"tmpfs", 0, None)),
    "unmount":      lambda: call(libc.umount2(b"/proc/sys", 2)),
    "mknod":        lambda: os.mknod("/tmp/disk", stat.S_IFBLK | 0o600, os.makedev(254, 0)),
    "image-device": lambda: open("/disk"),
    "sysctl":       lambda: os.write(os.open("/proc/sys/kernel/core_pattern", os.O_WRONLY), b"core"),
    "sysrq":        lambda: open("/proc/sysrq-trigger", "w"),
    "sysfs":        lambda: open("/sys/kernel/mm/transparent_hugepage/enabled", "w"),
    "cgroups":      lambda: open(glob.glob("/sys/fs/cgroup/**/pids.max", recursive=True)[0], "w"),
    "keeper-mem":   lambda: open("/proc/1/mem", "rb"),
    "keeper-root":  lambda: os.listdir("/proc/1/root"),
    "keeper-trace": lambda: call(libc.ptrace(0x4206, 1, 0, 0)),
    "set-clock":    lambda: call(libc.settimeofday(None, bytes(8))),
    "user-ns":      lambda: call(-os.system("unshare -U true 2>/dev/null")),
    "chroot-out":   lambda: (os.chroot("/tmp"), os.chdir("../" * 9), os.stat("rootfs")),
}.items():
    try:
        attempt()
        print(name, end=" ")
    except OSError:
        pass
END`

func checkContainment(t *testing.T, run *local.Run, isolation plan.Isolation) {
	permitted := "write-file inet-socket own-memory unshare-fs"
	if isolation != plan.Namespace {
		permitted += " packet sysrq set-clock user-ns"
	}
	expectOutput(t, run, escapes, permitted)
	expectOutput(t, run, `echo $(ls /dev)`, "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero")
	expectOutput(t, run, `echo $(ls /proc/$$/fd | head -n 4)`, "0 1 2 3")
	// Init is a copy of the agent, and the only one in sight.
	expectOutput(t, run, `for p in /proc/[0-9]*; do [ "$(cat $p/comm 2>&1)" != "$(cat /proc/1/comm)" ] || echo $p; done`, "/proc/1")
	expectOutput(t, run, `for s in KILL STOP SEGV QUIT ABRT HUP INT; do kill -$s 1; done; sleep 1; echo alive`, "alive")
}

// watchMany watches more files than a small kernel would permit.
const watchMany = `python - <<'END'
import ctypes, os
libc = ctypes.CDLL(None)
files = [b"/dev/shm/%d" % i for i in range(100)]
for name in files:
    os.mknod(name)
print(sum(libc.inotify_add_watch(fd, name, 2) > 0 for fd in [libc.inotify_init() for _ in range(160)] for name in files))
END`

func checkOrdinaryMachine(t *testing.T, run *local.Run) {
	for script, want := range map[string]string{
		`su agent -c "unshare -r -m sh -c 'mount -t tmpfs t /tmp && echo nested'"`:                 "nested",
		`su agent -c "unshare -rmnpf --mount-proc sh -c 'ip link set lo up && echo /proc/[0-9]*'"`: "/proc/1",
		watchMany: "16000",
		`f=/proc/sys/fs/inotify/max_user_watches; cat $f; echo 600000 >$f; cat $f`:                                      "524288\n600000",
		`ip addr add 127.0.0.2/8 dev lo && ulimit -c unlimited && python -c 'import os; os.nice(-5)' && echo permitted`: "permitted",
	} {
		expectOutput(t, run, script, want)
	}
}

func checkJails(t *testing.T, run *local.Run, isolation plan.Isolation) {
	read := func(pid int, name string) string {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
		must(t, err)
		return string(text)
	}
	uid := regexp.MustCompile(`Uid:\t(\d+)`)
	gateway, machine := run.PID("gateway"), run.PID("machine")
	users := []string{"0"}
	for _, pid := range []int{gateway, machine} {
		status := read(pid, "status")
		user := uid.FindStringSubmatch(status)[1]
		if slices.Contains(users, user) {
			t.Errorf("process %d does not have a user of its own: %s", pid, user)
		}
		users = append(users, user)
		if pid == gateway || isolation != plan.Namespace {
			contains(t, status, "CapEff:\t0000000000000000", "NoNewPrivs:\t1")
		}
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root/etc", pid)); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("process %d can see an /etc: %v", pid, err)
		}
	}
	contains(t, read(gateway, "status"), "Seccomp:\t2")
	if strings.Contains(read(gateway, "environ")+read(machine, "environ"), secret) {
		t.Error("a helper has the supervisor's environment")
	}
	if routes := read(machine, "net/route"); isolation != plan.Namespace && strings.Count(routes, "\n") > 1 {
		t.Errorf("the VMM has routes:\n%s", routes)
	}
}

func checkExec(t *testing.T, run *local.Run) {
	box := run.Sandbox()
	output, status := run.Shell(t, "sleep 1d & echo done; exit 3")
	if output != "done\n" || status != 3 {
		t.Errorf("a command that left a child behind gave %q and status %d", output, status)
	}

	var stderr local.Buffer
	exit, err := box.Exec(t.Context(), []string{"no-such-program"}, false, process.IO{Stderr: &stderr})
	if err != nil || exit.Code != 127 || !strings.Contains(stderr.String(), "no-such-program") {
		t.Errorf("a missing command gave %+v, %v and %q", exit, err, stderr.String())
	}

	var screen local.Buffer
	keys, keyboard := io.Pipe()
	defer keyboard.Close()
	go func() { _, _ = io.WriteString(keyboard, "typed\n") }()
	resize := make(chan process.Size, 1)
	resize <- process.Size{Rows: 33, Cols: 111}
	script := `read word; until [ "$(stty size)" = "33 111" ]; do sleep 0.1; done; echo "$word on $(tty)" >/dev/tty`
	_, err = box.Exec(t.Context(), []string{"sh", "-c", script}, true, process.IO{Stdin: keys, Stdout: &screen, Resize: resize})
	must(t, err)
	contains(t, screen.String(), "typed on /dev/pts/0\r\n")

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, err = box.Exec(ctx, []string{"sh", "-c", "echo started; sleep 777d"}, false, process.IO{Stdout: cancelOnWrite(cancel)})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("an abandoned command gave %v", err)
	}
	expectOutput(t, run, `while ps -o args | grep -q '77[7]d'; do sleep 0.1; done`, "")
}

type cancelOnWrite context.CancelFunc

func (cancel cancelOnWrite) Write(p []byte) (int, error) {
	cancel()
	return len(p), nil
}

const fetch = `python - <<'END'
import os, urllib.error, urllib.request
for url in "https://model.test", "https://allowed.test", "http://allowed.test", "https://denied.test", "http://allowed.test:8080":
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": os.environ["MODEL_KEY"]}))
    except urllib.error.HTTPError as refusal:
        reply = refusal
    print(url, reply.status, reply.read().decode())
END`

func checkEgress(t *testing.T, run *local.Run) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "authenticated=", r.Header.Get("Authorization") == "Bearer "+secret)
	})
	hosts := map[string]*testbed.Host{}
	for _, name := range []string{"model.test", "allowed.test", "denied.test"} {
		h := testbed.Internet.Host(t, name)
		must(t, errors.Join(h.ServeHTTPS(443, handler), h.ServeHTTP(80, handler), h.ServeHTTP(8080, handler)))
		hosts[name] = h
	}

	output, _ := run.Shell(t, fetch)
	contains(t, output,
		"https://model.test 200 authenticated=true",
		"https://allowed.test 200 authenticated=false",
		"http://allowed.test 200 authenticated=false",
		"https://denied.test 403", "--allow denied.test",
		"http://allowed.test:8080 403", "--allow allowed.test:8080")
	if allowed, denied := hosts["allowed.test"].Connections(), hosts["denied.test"].Connections(); allowed != 2 || denied != 0 {
		t.Errorf("the allowed host saw %d connections and the denied one %d, want 2 and 0", allowed, denied)
	}

	var verdicts []string
	for _, e := range run.Events(record.TypeNet) {
		verdicts = append(verdicts, fmt.Sprintf("%s %s:%d", e.Verdict, e.Host, e.Port))
	}
	contains(t, strings.Join(verdicts, "\n"),
		"allow model.test:443", "allow allowed.test:443", "allow allowed.test:80", "deny denied.test:443", "deny allowed.test:8080")

	environment, _ := run.Shell(t, "cat /proc/[0-9]*/environ /run/paddock/policy.md")
	if !strings.Contains(environment, "MODEL_KEY=") || strings.Contains(environment, secret) {
		t.Errorf("want a placeholder and no secret in:\n%q", environment)
	}
}
