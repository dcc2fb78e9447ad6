package machine

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/sys/blockqueue"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func queueOf(t *testing.T, device string) (settings string) {
	t.Helper()
	for _, name := range []string{"nr_requests", "max_sectors_kb"} {
		text, err := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), "queue", name))
		if err != nil {
			t.Fatal(err)
		}
		settings += string(text)
	}
	return settings
}

func TestALoopDeviceGoesBackToTheHostWithoutItsBound(t *testing.T) {
	testenv.NeedRoot(t)
	const bound = "8\n256\n"
	path := filepath.Join(t.TempDir(), "disk")
	if err := reserve(path, plan.MiB); err != nil {
		t.Fatal(err)
	}
	share, exited := newDiskShare(), make(chan struct{})
	err := share.withLoop(path, func(device string) error {
		go share.enforce(exited)
		share.timer.Reset(0)
		for deadline := time.Now().Add(time.Minute); queueOf(t, device) != bound && time.Now().Before(deadline); {
			time.Sleep(time.Millisecond)
		}
		if err := blockqueue.Sweep(); err != nil || queueOf(t, device) != bound {
			t.Errorf("in use, and after a sweep (%v), the queue is %q", err, queueOf(t, device))
		}
		close(exited)
		<-share.released
		if got := queueOf(t, device); got != "128\n1280\n" {
			t.Errorf("afterwards the queue is %q", got)
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
