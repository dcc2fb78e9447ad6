//go:build e2e

package state

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// describeTrustStores prints all that sandboxes of one image have in common there.
const describeTrustStores = `find /etc /usr/l* /run/paddock /root | sort | xargs stat -c '%n %A'; own=$(wc -c </run/paddock/ca.pem)
	for f in /etc/ssl/cert.pem /run/paddock/ca-bundle.pem; do
		tail -c $own $f | cmp - /run/paddock/ca.pem && echo $f ends with the authority; head -c -$own $f | md5sum
	done`

func TestAShapeBootsOnce(t *testing.T) {
	eachVM(t, func(t *testing.T, isolation plan.Isolation) {
		seen, firstStores := map[string]bool{}, ""
		// Its disk limit makes the shape one that no other test has booted.
		start := func(wantRestored bool, flags ...string) *local.Run {
			t.Helper()
			const script = `head -c16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id; md5sum </run/paddock/ca.pem
				{ ` + describeTrustStores + `; } >&2; [ ! -e /left ] && touch /left`
			r := sh(t, isolation, script, append(flags, "--disk", "77MiB")...)
			result := r.Expect(record.Exited, 0)
			equal(t, "restored", strings.Contains(result.Machine, "template"), wantRestored)
			for line := range strings.Lines(r.Out.String()) {
				equal(t, "another sandbox drew "+line, seen[line], false)
				seen[line] = true
			}
			firstStores = cmp.Or(firstStores, r.Err.String())
			contains(t, r.Err.String(), "/etc/ssl/cert.pem ends with the authority")
			equal(t, "the trust stores", r.Err.String(), firstStores)
			t.Logf("%s: started in %s", result.Machine, result.StartedAt.Sub(result.CreatedAt).Round(time.Millisecond))
			return r
		}
		start(false)
		start(true)
		start(false, "--always-boot")

		cachedGuests := func() []string {
			dirs, err := filepath.Glob(filepath.Join(local.Host().StateDir, "snapshots/data/*"))
			must(t, err)
			return slices.DeleteFunc(dirs, func(dir string) bool {
				shape, _ := os.ReadFile(filepath.Join(dir, "machine/shape.json"))
				return !strings.Contains(string(shape), "77MiB")
			})
		}
		for _, dir := range cachedGuests() {
			must(t, os.Truncate(filepath.Join(dir, "machine/machine"), 999))
		}
		contains(t, history(start(false)), "the node's template could not be restored")
		start(true)

		// A power cut can leave a cached guest's manifest empty.
		for _, dir := range cachedGuests() {
			must(t, os.Truncate(filepath.Join(dir, "manifest.json"), 0))
		}
		start(false)
		start(true)
	})
}

func TestEachBootHasItsOwnKernelAddress(t *testing.T) {
	eachVM(t, func(t *testing.T, isolation plan.Isolation) {
		// Its disk limit makes the shape one that no other test has booted.
		kernelAddress := func(wantRestored bool, flags ...string) string {
			t.Helper()
			r := sh(t, isolation, `grep -m1 ' _text$' /proc/kallsyms`, append(flags, "--privileged", "--disk", "78MiB")...)
			result := r.Expect(record.Exited, 0)
			equal(t, "restored", strings.Contains(result.Machine, "template"), wantRestored)
			t.Logf("started in %s: %s", result.StartedAt.Sub(result.CreatedAt).Round(time.Millisecond), r.Out.String())
			return r.Out.String()
		}
		first := kernelAddress(false, "--namespace", "red")
		equal(t, "the address in the same namespace", kernelAddress(true, "--namespace", "red"), first)
		// There are about 480 addresses, so two boots may well agree, but not three.
		other, again := kernelAddress(false, "--namespace", "blue"), kernelAddress(false, "--namespace", "red", "--always-boot")
		if first == other && other == again {
			t.Errorf("three boots have the kernel at %s", first)
		}

		// The kernel unpacks itself in the guest's memory.
		sh(t, isolation, "true", "--memory", isolation.MinMemory().String()).Expect(record.Exited, 0)
	})
}

// A VMM that could write the memory that it maps would reach every other clone.
func TestAVMMCannotWriteTheMemoryThatItShares(t *testing.T) {
	eachVM(t, func(t *testing.T, isolation plan.Isolation) {
		sh(t, isolation, "true").Expect(record.Exited, 0)
		r := sh(t, isolation, waitForEver).Start().Await("ready")
		proc, opened := fmt.Sprintf("/proc/%d/", r.PID("machine")), 0
		descriptors, err := os.ReadDir(proc + "fd")
		must(t, err)
		for _, fd := range descriptors {
			if target, _ := os.Readlink(proc + "fd/" + fd.Name()); strings.HasSuffix(target, "/memory") {
				link, err := os.Lstat(proc + "fd/" + fd.Name()) // whose mode is the descriptor's
				must(t, err)
				equal(t, "the descriptor can write", link.Mode()&0o200 != 0, false)
				opened++
			}
		}
		equal(t, "the VMM has the memory open", opened > 0, true)
		if f, err := os.OpenFile(proc+"root/vm/memory", os.O_WRONLY, 0); err == nil {
			t.Error("the memory can be written in the VMM's jail", f.Close())
		}
		must(t, r.Sandbox().Stop(t.Context(), 0, time.Minute))
		r.Wait()
	})
}
