//go:build e2e

package conformance

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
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
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		requests, err := os.ReadFile("/sys/block/" + device + "/queue/nr_requests")
		if err == nil && string(requests) != "8\n" {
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
