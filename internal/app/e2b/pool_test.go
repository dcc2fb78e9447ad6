package e2b

import (
	"errors"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/memnode"
)

func wantCount(t *testing.T, node *memnode.Node, want int) (names []string) {
	t.Helper()
	names = node.Running()
	if len(names) != want {
		t.Fatalf("%d sandboxes are running, want %d", len(names), want)
	}
	return names
}

func TestPoolHandsOutWarmSandboxesAndRefills(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 2)
		stop := s.run()
		warm := wantCount(t, node, 2)
		s.wantListed(alice, "")
		s.send(alice, "GET /sandboxes/"+warm[0], "").want(http.StatusNotFound, "")

		taken, restricted := s.newSandbox(alice, `{}`), s.newSandbox(alice, `{"memoryMB": 256}`)
		if !slices.Contains(warm, taken) || slices.Contains(warm, restricted) {
			t.Errorf("with the warm sandboxes %v, a plain request got %s and a restricted one %s", warm, taken, restricted)
		}
		advance(time.Second)
		wantCount(t, node, 4)
		stop()
		wantRunning(t, node, taken, restricted)
	})
}

func TestWarmSandboxesAreRenewedUntilTheyAreStale(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 1)
		s.run()
		first := wantCount(t, node, 1)[0]
		advance(2 * warmTTL)
		wantRunning(t, node, first)
		if id := s.newSandbox(alice, `{"timeout": 3500}`); id == first {
			t.Error("a caller got a warm sandbox with less time left than it asked for")
		}
		advance(memnode.Timeout / 2)
		wantCount(t, node, 2)
		if node.Sandbox(first) != nil {
			t.Error("the stale warm sandbox is left")
		}
	})
}

func TestAWarmSandboxThatHasEndedIsPassedOver(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 1)
		s.run()
		node.Sandbox(wantCount(t, node, 1)[0]).End(record.Killed, "")
		s.send(alice, "GET /sandboxes/"+s.newSandbox(alice, `{}`), "").want(http.StatusOK, "running")
	})
}

func TestTwoServersNeverHandOutTheSameSandbox(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		one := newServer(t, node, 1)
		one.run()
		pooled := wantCount(t, node, 1)[0]
		other := newServer(t, node, 1) // which finds that warm sandbox too
		if id := other.newSandbox(bob, `{}`); id != pooled {
			t.Errorf("the second server gave %s, and not the warm sandbox %s", id, pooled)
		}
		if id := one.newSandbox(alice, `{}`); id == pooled {
			t.Error("the first server gave the warm sandbox again")
		}
		advance(time.Minute)
		one.wantListed(bob, "", pooled)
	})
}

func TestPoolTriesAgainAfterAFailure(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		recovery := time.Now().Add(time.Second)
		node.BeforeStart = func(client.Spec) error {
			if time.Now().Before(recovery) {
				return errors.New("the registry is down")
			}
			return nil
		}
		newServer(t, node, 1).run()
		wantCount(t, node, 0)
		advance(renewInterval)
		wantCount(t, node, 1)
	})
}
