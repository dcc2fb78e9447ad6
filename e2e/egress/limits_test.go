//go:build e2e

package egress_test

import (
	"fmt"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

func TestBudgets(t *testing.T) {
	isolation := hostSide(t)
	budgeted := func(t *testing.T, setting string) (*box, *testbed.Host) {
		h := website(t, testbed.Internet, "web.test")
		b := start(t, isolation, curlImage(t), "--config", writeTemp(t, "egress {\nallow = [\"web.test\"]\n"+setting+"\n}"))
		b.ok(t, curl+"https://web.test", "hello from")
		return b, h
	}
	t.Run("connections", func(t *testing.T) {
		b, h := budgeted(t, "max_connections = 2")
		b.ok(t, curl+"https://web.test", "hello from")
		b.fails(t, curl+"https://web.test", "403", "raise max_connections ")
		if n := h.Connections(); n != 2 {
			t.Errorf("the server saw %d connections, want 2", n)
		}
	})
	t.Run("connections a second", func(t *testing.T) {
		b, h := budgeted(t, "max_connections_per_second = 1")
		b.fails(t, curl+"--fail-early -H 'Connection: close' 'http://web.test/[1-100]'", "403", "raise max_connections_per_second")
		if got, want := h.Connections(), b.count(t, "allow web.test"); got != want {
			t.Errorf("the server saw %d connections, and %d were allowed", got, want)
		}
		b.ok(t, "until "+curl+"https://web.test; do sleep 0.2; done", "hello from")
	})
	t.Run("bytes sent", func(t *testing.T) {
		b, h := budgeted(t, `max_bytes_sent = "1MiB"`)
		const upload = "head -c 700000 /dev/zero | " + curl + "--data-binary @- https://web.test"
		b.ok(t, upload, "got 700000 bytes")
		b.fails(t, upload)
		b.fails(t, curl+"https://web.test", "403", "raise max_bytes_sent")
		if n := h.Connections(); n != 3 {
			t.Errorf("the server saw %d connections, want 3", n)
		}
	})
}

func TestGatewayOutlastsALackOfDescriptors(t *testing.T) {
	isolation := hostSide(t)
	h := website(t, testbed.Internet, "web.test")
	b := start(t, isolation, curlImage(t), "--allow", "web.test")
	neighbour := start(t, isolation, curlImage(t), "--allow", "web.test")
	b.ok(t, curl+"https://web.test", "hello from")
	descriptors := fmt.Sprintf("/proc/%d/fd/*", b.gateway(t))
	const limit = 40
	limitDescriptors(t, b.gateway(t), limit)

	idlers := b.ok(t, fmt.Sprintf("for i in $(seq %d); do nc %s 443 -e sleep 1000 >/dev/null 2>&1 & echo $!; done", limit, h.Name))
	b.wantEvents(t, "new connections wait until others are closed")
	neighbour.ok(t, curl+"https://web.test", "hello from")
	b.ok(t, "kill "+strings.Join(strings.Fields(idlers), " ")+" || true") // some have been refused
	b.ok(t, "until "+curl+"https://web.test; do sleep 0.1; done", "hello from")
	eventually(t, func() error {
		if open := len(matching(descriptors)); open > limit/2 {
			return fmt.Errorf("the gateway still has %d descriptors", open)
		}
		return nil
	})
}

// limitDescriptors acts as the process's own user, which needs no capability.
func limitDescriptors(t *testing.T, pid, limit int) {
	t.Helper()
	id := statusField(t, pid, "Uid")
	cmd := exec.Command("prlimit", fmt.Sprint("--pid=", pid), fmt.Sprint("--nofile=", limit))
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(id), Gid: uint32(id)}}
	must(t, cmd.Run())
}

// The leak check is the point of this test.
func TestManyShortTasks(t *testing.T) {
	isolation := hostSide(t)
	const tasks = 200
	h, image := website(t, testbed.Internet, "web.test"), curlImage(t)
	var workers errgroup.Group
	workers.SetLimit(4)
	for range tasks {
		cmd := paddockRun(t, isolation, image, "--allow", h.Name, "--disk", "64MiB", "--", "wget", "-qO-", "http://web.test")
		workers.Go(func() error {
			if out, err := cmd.CombinedOutput(); err != nil {
				return fmt.Errorf("%w: %s", err, out)
			}
			return nil
		})
	}
	must(t, workers.Wait())
	if n := h.Connections(); n != tasks {
		t.Errorf("the server saw %d connections, want %d", n, tasks)
	}
}

// Every sandbox has the same address, and gives its first name the same one too.
func TestNothingIsInheritedFromACrashedSandbox(t *testing.T) {
	isolation := hostSide(t)
	both, flags := forges(t)
	const publish = "--publish=18080:80"
	crashed := start(t, isolation, curlImage(t), append(flags, publish)...)
	crashed.ok(t, curl+bothURLs, "hello from direct.test", "hello from brokered.test")
	_, supervisor := crashed.supervisor(t)
	must(t, syscall.Kill(supervisor, syscall.SIGKILL))
	crashed.stop()

	before := both[0].Connections()
	next := start(t, isolation, curlImage(t), "--allow", "brokered.test", publish)
	next.fails(t, curl+"https://direct.test", "403")
	next.fails(t, curl+"https://brokered.test", "wrong credential")
	if n := both[0].Connections() - before; n != 0 {
		t.Errorf("the host that only the crashed sandbox could reach saw %d connections", n)
	}
}
