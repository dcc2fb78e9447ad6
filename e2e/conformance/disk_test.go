//go:build e2e

package conformance

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// scratchMount returns the device and the options of a namespace sandbox's own disk.
func scratchMount(t *testing.T, run *local.Run) (device, options string) {
	t.Helper()
	mounts, err := os.ReadFile(fmt.Sprintf("/proc/%d/mounts", run.PID("machine")))
	must(t, err)
	found := regexp.MustCompile(`/dev/(\w+) /rootfs.scratch ext4 (\S+)`).FindStringSubmatch(string(mounts))
	if found == nil {
		t.Fatalf("no scratch disk is among\n%s", mounts)
	}
	return found[1], found[2]
}

func checkDiskQueue(t *testing.T, run *local.Run, isolation plan.Isolation) {
	if isolation != plan.Namespace {
		expectOutput(t, run, `cd $(dirname $(grep -l scratch /sys/block/*/serial))/queue
			{ echo 64 >nr_requests; unshare -rmn sh -c 'mount -t sysfs s /sys && echo 64 >$PWD/nr_requests'; } 2>/dev/null
			echo $(cat nr_requests max_sectors_kb)`, "8 256")
		return
	}
	device, _ := scratchMount(t, run)
	awaitRequests(t, device, "8")
}

// awaitRequests waits until a device of the host may have so many requests in flight.
func awaitRequests(t *testing.T, device, want string) {
	t.Helper()
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		requests, err := os.ReadFile("/sys/block/" + device + "/queue/nr_requests")
		if err == nil && string(requests) != want+"\n" {
			err = fmt.Errorf("%s takes %q requests", device, requests)
		}
		return err
	}))
}

func TestFlushesReachTheHostOnlyFromADiskThatIsKept(t *testing.T) {
	needNamespace(t)
	for hasWork, flags := range map[bool][]string{false: nil, true: {"--workspace", "image:/etc"}} {
		run := sleeper(t, plan.Namespace, flags...)
		if _, options := scratchMount(t, run); strings.Contains(options, "nobarrier") == hasWork {
			t.Errorf("with the flags %q, the disk is mounted %s", flags, options)
		}
		must(t, run.Sandbox().Stop(t.Context(), syscall.SIGKILL, 0))
		run.Wait()
	}
}

// The sweep after a crash skips a device that another sandbox has taken meanwhile.
func TestGCLiftsABoundThatWasLeftOnALoopDevice(t *testing.T) {
	needNamespace(t)
	device := testenv.FreeLoop(t)
	_, err := blockqueue.Bound(device)
	must(t, err)
	if output, err := exec.Command(testbed.Paddock(t), "gc", "--state-dir", t.TempDir()).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	awaitRequests(t, device, "128") // another process's sweep may have come first, and not have finished
}
