//go:build e2e

package state

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/store/snapshot"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestFreedMemoryGoesBackToTheHost(t *testing.T) {
	const (
		// The file is in memory, and so in the snapshot's. A clone that frees it must not take it from another.
		fill  = "yes | head -c 16m >/dev/shm/file; md5sum </dev/shm/file"
		check = "md5sum </dev/shm/file"
	)
	eachVM(t, func(t *testing.T, isolation plan.Isolation) {
		booted := sh(t, isolation, waitForEver, "--always-boot", "--memory", "768MiB", "--disk", "64MiB").Start().Await("ready")
		digest, name := shell(t, booted, fill), newName(t)
		do(t, booted, control.Snapshot, control.SnapshotRequest{Name: name})
		wantMemoryBack(t, booted)
		must(t, booted.Sandbox().Stop(t.Context(), 0, time.Minute))
		booted.Wait()

		saved := savedMemoryDigest(t, name)
		restored := clone(t, isolation, name, waitForEver).Start().Await("ready")
		shell(t, restored, "rm /dev/shm/file")
		wantMemoryBack(t, restored)
		// The pages that went back are the snapshot's again, and still come cleared to a process.
		shell(t, restored, "fallocate -l 64m /dev/shm/new && head -c 64m /dev/zero | cmp - /dev/shm/new")
		must(t, restored.Sandbox().Stop(t.Context(), 0, time.Minute))
		restored.Wait()

		equal(t, "the snapshot's memory", savedMemoryDigest(t, name), saved)
		other := clone(t, isolation, name, check)
		other.Expect(record.Exited, 0)
		equal(t, "another clone's file", strings.TrimSpace(other.Out.String()), digest)
	})
}

// wantMemoryBack has a guest use 300 MiB and free it, and waits until its VMM has given up four fifths of that.
func wantMemoryBack(t *testing.T, r *local.Run) {
	t.Helper()
	const used = 300 * plan.MiB
	own := func() plan.Size {
		_, _, vmm := memoryOf(t, r)
		return vmm
	}
	// The buffer is full once dd writes, and lasts until its reader has gone.
	shell(t, r, `mkfifo /go; (dd if=/dev/zero bs=300M count=1 | (head -c1 >/full; cat /go)) >/dev/null 2>&1 &
		until [ -s /full ]; do sleep 0.1; done`)
	peak := own()
	if peak < used {
		t.Fatalf("the VMM has only %s", peak)
	}
	shell(t, r, "echo >/go; rm /go /full")
	freedAt := time.Now()
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		if now := own(); peak-now < used*4/5 {
			return fmt.Errorf("the VMM had %s, and still has %s", peak, now)
		}
		return nil
	}))
	t.Logf("the VMM went from %s to %s in %s", peak, own(), time.Since(freedAt).Round(time.Second))
}

func savedMemoryDigest(t *testing.T, name string) string {
	t.Helper()
	saved, err := local.Host().Snapshots().Open(t.Context(), snapshot.Ref{Namespace: "default", Name: name})
	must(t, err)
	defer saved.Close()
	memory, err := os.Open(filepath.Join(saved.MachineDir(), "memory"))
	must(t, err)
	defer memory.Close()
	digest := sha256.New()
	_, err = io.Copy(digest, memory)
	must(t, err)
	return fmt.Sprintf("%x", digest.Sum(nil))
}
