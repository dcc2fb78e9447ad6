//go:build e2e

// Package hosts holds the core set: a few sandboxes that between them use every kernel
// feature that Paddock depends on. `make lab-matrix` runs it on each supported kind of host.
package hosts

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { local.Main(m) }

var busybox = local.Image(testimage.Busybox)

func TestCore(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) { core(t, isolation) })
}

func TestOldestGuestKernels(t *testing.T) {
	if !slices.Contains(testbed.Isolations(t), plan.QEMU) {
		t.Skip("qemu is not among PADDOCK_TEST_ISOLATIONS")
	}
	for _, name := range []string{"6.1", "6.1-cloud"} {
		t.Run(name, func(t *testing.T) {
			kernel, err := filepath.Abs("../../.tools/kernels/" + name)
			must(t, err)
			_, err = os.Stat(kernel)
			testenv.Need(t, err == nil, "Debian's "+name+" kernel; `make setup` fetches it")
			testbed.NeedIsolation(t, plan.QEMU, local.Probe)
			testbed.CheckLeaks(t, local.Host().StateDir)
			contains(t, core(t, plan.QEMU, "--kernel", kernel).Machine, "guest Linux 6.1.")
		})
	}
}

// core returns the result of the first of its sandboxes.
func core(t *testing.T, isolation plan.Isolation, flags ...string) record.Result {
	command := func(script string, more ...string) *local.Run {
		small := []string{"--memory", "256MiB", "--disk", "64MiB", "--pids", "32"}
		return local.Command(t, isolation, busybox(t), slices.Concat(flags, small, more, []string{"--", "sh", "-c", script})...)
	}
	for _, name := range []string{"allowed.test", "denied.test"} {
		serve := func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello from "+name) }
		must(t, testbed.Internet.Host(t, name).ServeHTTP(80, http.HandlerFunc(serve)))
	}
	name := strings.ToLower(strings.NewReplacer("/", "-", ".", "-").Replace(t.Name()))

	// The command waits without forking, which would end it while checkLimits uses up the pids.
	r := command(`mkfifo /tmp/never; echo ready; until [ -e /tmp/stop ]; do read -t 1 <>/tmp/never; done; exit 3`, "--allow", "allowed.test:80", "--user", "agent").
		Linger().Start().Await("ready")
	checkConfinement(t, r)
	checkEgress(t, r)
	checkDisk(t, r)
	checkPauses(t, r)
	shell(t, r, "echo saved >/tmp/mark")
	call(t, r, control.Snapshot, control.SnapshotRequest{Name: name})
	checkLimits(t, r)
	shell(t, r, "/bin/touch /tmp/stop")
	result := r.Expect(record.Exited, 3, "memory limit", "pids limit")
	t.Log(result.Machine)
	if !slices.ContainsFunc(r.Events(record.TypeExec), func(e record.Event) bool { return slices.Equal(e.Argv, []string{"/bin/touch", "/tmp/stop"}) }) {
		t.Error("the audit missed a command")
	}

	clone := command("cat /tmp/mark", "--snapshot", name, "--image", "")
	clone.Expect(record.Exited, 0)
	contains(t, clone.Out.String(), "saved")

	// A privileged guest loads the most modules.
	more := []string{"--volume", name + ":/v:16MiB"}
	if isolation != plan.Namespace {
		more = append(more, "--privileged")
	}
	writer := command("echo kept >/v/file; sync; cat /v/file", more...)
	writer.Expect(record.Exited, 0)
	contains(t, writer.Out.String(), "kept")
	checkWrittenInPlace(t, filepath.Join(local.Host().StateDir, "volumes", "default", name, "disk"))
	return result
}

func checkConfinement(t *testing.T, r *local.Run) {
	status := shell(t, r, "cat /proc/self/status")
	contains(t, status, "CapEff:\t0000000000000000", "CapPrm:\t0000000000000000", "Seccomp:\t2")
}

func checkEgress(t *testing.T, r *local.Run) {
	contains(t, shell(t, r, "wget -qO- http://allowed.test/"), "hello from allowed.test")
	contains(t, shell(t, r, "wget -qO- http://denied.test/ || echo refused"), "403", "refused")
}

// checkDisk writes past the guest's cache, reads it back, and fills the disk.
func checkDisk(t *testing.T, r *local.Run) {
	contains(t, shell(t, r, `cd /tmp; dd if=/bin/busybox of=copy bs=64k conv=fsync && dd if=copy bs=64k iflag=direct | cmp - /bin/busybox && echo same
		dd if=/dev/zero of=fill bs=1M count=100; rm fill`), "same", "No space left")
	checkWrittenInPlace(t, filepath.Join(local.Host().StateDir, "sandboxes", r.Sandbox().ID(), "disk"))
}

// checkWrittenInPlace fails if a disk is on btrfs with copy-on-write on.
func checkWrittenInPlace(t *testing.T, path string) {
	t.Helper()
	disk, err := os.Open(path)
	must(t, err)
	defer disk.Close()
	var fs unix.Statfs_t
	must(t, unix.Fstatfs(int(disk.Fd()), &fs))
	if fs.Type != unix.BTRFS_SUPER_MAGIC {
		return
	}
	const noCopyOnWrite = 0x00800000
	if flags, err := unix.IoctlGetUint32(int(disk.Fd()), unix.FS_IOC_GETFLAGS); flags&noCopyOnWrite == 0 {
		t.Errorf("%s has the flags %#x (%v), and so is copied on write", path, flags, err)
	}
}

func checkPauses(t *testing.T, r *local.Run) {
	for _, toDisk := range []bool{false, true} {
		call(t, r, control.Pause, control.PauseRequest{ToDisk: toDisk})
		time.Sleep(3 * time.Second) // for a stopped clock to fall behind
		before := time.Now().Unix()
		now, err := strconv.ParseInt(shell(t, r, "date +%s"), 10, 64) // which resumes it
		if err != nil || now < before-1 {
			t.Errorf("after a pause (to disk: %t) the clock says %d (%v), and ours said %d", toDisk, now, err, before)
		}
	}
	contains(t, fmt.Sprint(r.Events(record.TypeState)), "paused", "resumed")
}

func checkLimits(t *testing.T, r *local.Run) {
	contains(t, shell(t, r, "dd if=/dev/zero of=/dev/null bs=300M count=1; echo status $?"), "status 137")
	contains(t, shell(t, r, `sh -c 'for i in $(seq 40); do sleep 1000 >/dev/null 2>&1 & echo $! >>/tmp/pids; done'
		while read -r pid; do kill "$pid"; done </tmp/pids`), "can't fork")
}

func call[Request, Response any](t *testing.T, r *local.Run, op wire.Op[Request, Response], req Request) {
	t.Helper()
	must(t, r.Sandbox().Connect(func(c *wire.Client) error {
		_, err := op.Call(t.Context(), c, req)
		return err
	}))
}

// shell runs a script that must succeed, and returns its output.
func shell(t *testing.T, r *local.Run, script string) string {
	t.Helper()
	output, status := r.Shell(t, script)
	if status != 0 {
		t.Fatalf("%s: status %d: %s", script, status, output)
	}
	return strings.TrimSpace(output)
}

func contains(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("want %q in:\n%s", want, text)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
