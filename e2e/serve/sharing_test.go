//go:build e2e

package serve_test

import (
	"net/http"
	"sync"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
)

func TestAPoolSparesTheRecordOfWhatItOnceHeld(t *testing.T) {
	one := serve(t, "--warm", "1", "--api-key-file", write(t, "keys", alice))
	one.awaitLog("pool is full")
	pooled := one.awaitRunning(1)[0]
	other := newServer(t, localclient.New(local.Host(), ""), one.args).start()

	b := one.create(alice, `{}`)
	wantIDs(t, []string{b.ID}, pooled)
	one.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)
	other.stop(syscall.SIGTERM)
	one.as(alice, "GET "+b.path()+"/record", "").want(http.StatusOK, `"outcome": "killed"`)
	one.stop(syscall.SIGTERM)
}

func TestAServerThatStopsLeavesNoSandboxUnowned(t *testing.T) {
	s := serve(t, "--disk", "16MiB")
	var creates sync.WaitGroup
	for range 16 {
		creates.Go(func() { s.as(alice, "POST /v2/sandboxes", `{}`) })
	}
	s.awaitLog("msg=created")
	s.stop(syscall.SIGTERM)
	creates.Wait()
	wantIDs(t, s.start().list(alice), s.running()...)
}

func TestSnapshotQuota(t *testing.T) {
	s := serve(t, "--api-key-file", write(t, "keys", alice+" max_snapshots=2\n"+bob+" max_snapshots=1"))
	save := func(key string, b sandbox) reply { return s.as(key, "POST "+b.path()+"/snapshots", "") }
	hers, replies := s.create(alice, `{}`), make([]reply, 6)
	save(alice, hers).want(http.StatusCreated)
	var saves sync.WaitGroup
	for i := range replies {
		saves.Go(func() { replies[i] = save(alice, hers) })
	}
	saves.Wait()
	for _, r := range replies {
		if r.status != http.StatusCreated {
			r.want(http.StatusTooManyRequests, "max_snapshots")
		}
	}
	save(bob, s.create(bob, `{}`)).want(http.StatusCreated)

	for key, want := range map[string]int{alice: 2, bob: 1} {
		var saved []struct{ SnapshotID string }
		if s.as(key, "GET /snapshots", "").want(http.StatusOK).into(&saved); len(saved) != want {
			t.Errorf("got the snapshots %v, want %d", saved, want)
		}
		for _, one := range saved {
			s.as(key, "DELETE /templates/"+one.SnapshotID, "").want(http.StatusNoContent)
		}
	}
}
