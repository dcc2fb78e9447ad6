package e2b

import (
	"context"
	"errors"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/memnode"
)

func TestCreateUseAndKill(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		box := parse[access](s.send(alice, "POST /sandboxes", `{"metadata": {"job": "7"}, "mcp": null}`).want(http.StatusCreated, `"templateID":"base"`))
		id := box.SandboxID
		wantRunning(t, node, id)
		s.send(alice, "GET /sandboxes/"+id, "").want(http.StatusOK, `"metadata":{"job":"7"}`)

		envd := []string{headerID, id, headerAccessToken, box.EnvdAccessToken, "Content-Type", "application/octet-stream"}
		s.send("", "POST /files?path=/a", "content", envd...).want(http.StatusOK, `"/a"`)
		s.send("", "GET /files?path=/a", "", envd...).want(http.StatusOK, "content")
		s.send("", "GET /files?path=/b", "", envd...).want(http.StatusNotFound, "/b")
		s.send("", "GET /files?path=/a", "", headerID, id, headerAccessToken, box.TrafficAccessToken).want(http.StatusUnauthorized, "access token")

		s.send(alice, "DELETE /sandboxes/"+id, "").want(http.StatusNoContent, "")
		wantRunning(t, node)
		s.send(alice, "DELETE /sandboxes/"+id, "").want(http.StatusNotFound, "not found")
	})
}

func TestWrongRequestsLeaveNothingRunning(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		for body, phrase := range map[string]string{
			`[]`:                       "JSON object",
			`{"colour": "red"}`:        "colour",
			`{"timeout": "soon"}`:      "timeout",
			`{"timeout": -1}`:          "negative",
			`{"timeout": 3601}`:        "at most 3600",
			`{"cpuCount": 64}`:         "only lower",
			`{"envVars": {"A=B": ""}}`: "",
		} {
			s.send(bob, "POST /sandboxes", body).want(http.StatusBadRequest, phrase)
		}
		s.send(bob, "POST /sandboxes", `{"templateID": "missing"}`).want(http.StatusNotFound, "no template")
		s.send(carol, "POST /sandboxes", `{}`).want(http.StatusNotFound, "no template")
		s.send("e2b_0000000000000000", "POST /sandboxes", `{}`).want(http.StatusUnauthorized, "X-API-Key")
		wantRunning(t, node)
	})
}

func TestADenialIsTheCallersMistake(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		s.send(bob, "POST /sandboxes", `{"templateID": "registry.test/other:1"}`).want(http.StatusBadRequest, "not permitted")
		wantRunning(t, node, s.newSandbox(bob, `{"templateID": "`+memnode.Image+`"}`))
	})
}

func TestStatusFollowsTheCodeAndNotTheText(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		id := s.newSandbox(bob, `{}`)
		for err, status := range map[error]int{
			errors.New("the disk is on fire"):                 http.StatusInternalServerError,
			errors.New("[invalid] mount: not permitted"):      http.StatusInternalServerError,
			errors.New("a layer does not exist on this node"): http.StatusInternalServerError,
			wire.Denied.Errorf("no"):                          http.StatusBadRequest,
			wire.Limit.Errorf("too many"):                     http.StatusTooManyRequests,
			wire.NoRoom.Errorf("full"):                        http.StatusServiceUnavailable,
		} {
			node.BeforeStart = func(client.Spec) error { return err }
			node.BeforeCall(func(string) error { return err })
			s.send(bob, "POST /sandboxes", `{}`).want(status, err.Error()) // none uses up the quota
			s.send(bob, "POST /sandboxes/"+id+"/pause", "").want(status, err.Error())
		}
	})
}

func TestASandboxThatCannotBeAssignedIsRemoved(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		node.BeforeCall(func(op string) error {
			if op == string(control.Amend) {
				return wire.Ended.Errorf("the sandbox is ending")
			}
			return nil
		})
		s.send(alice, "POST /sandboxes", `{}`).want(http.StatusInternalServerError, "ended as soon as it started")
		wantRunning(t, node)
	})
}

func TestList(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		first := s.newSandbox(alice, `{"metadata": {"job": "1"}}`)
		advance(time.Second)
		second := s.newSandbox(alice, `{"metadata": {"job": "2"}}`)
		s.send(alice, "POST /sandboxes/"+second+"/pause", "").want(http.StatusNoContent, "")

		s.wantListed(alice, "", second, first)
		s.wantListed(alice, "?order=asc", first, second)
		s.wantListed(alice, "?metadata=job%3D1", first)
		s.wantListed(alice, "?state=paused", second)
		token := s.wantListed(alice, "?limit=1", second).Header().Get("X-Next-Token")
		s.wantListed(alice, "?limit=1&nextToken="+token, first)

		node.BeforeCall(func(string) error { return errors.New("stuck") })
		s.send(alice, "GET /v2/sandboxes", "").want(http.StatusServiceUnavailable, "does not answer")
	})
}

func TestOnlyItsOwnerReachesASandbox(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		early := newServer(t, node, 0)
		creator := newServer(t, node, 0)
		id := creator.newSandbox(alice, `{}`)
		path := " /sandboxes/" + id
		for _, s := range []testServer{creator, early, newServer(t, node, 0)} {
			for _, stranger := range []string{bob, carol} {
				for _, route := range []string{
					"GET" + path, "DELETE" + path, "POST" + path + "/connect", "POST" + path + "/pause", "POST" + path + "/fork",
					"POST" + path + "/snapshots", "GET" + path + "/patch", "GET" + path + "/record",
				} {
					s.send(stranger, route, "").want(http.StatusNotFound, errNotFound.Message)
				}
				s.wantListed(stranger, "")
				key, _ := s.Keys.Find(stranger)
				s.send("", "GET /health", "", headerID, id, headerAccessToken, accessToken(key, id)).want(http.StatusBadGateway, "not found")
			}
			s.send(alice, "GET"+path, "").want(http.StatusOK, `"state":"running"`)
			s.wantListed(alice, "", id)
		}
	})
}

func TestQuotaCountsOnlyLiveSandboxes(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		s.newSandbox(bob, `{"timeout": 10}`)
		s.newSandbox(bob, `{}`)
		s.send(bob, "POST /sandboxes", `{}`).want(http.StatusTooManyRequests, "max_sandboxes")
		s.newSandbox(alice, `{}`)
		advance(10 * time.Second)
		s.newSandbox(bob, `{}`)
	})
}

func TestIdempotencyKey(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		id := s.newSandbox(alice, `{}`, "Idempotency-Key", "k")
		s.send(alice, "POST /sandboxes", `{}`, "Idempotency-Key", "k").want(http.StatusCreated, id)
		s.send(alice, "POST /sandboxes", `{"timeout": 9}`, "Idempotency-Key", "k").want(http.StatusConflict, "another request")
		wantRunning(t, node, id, s.newSandbox(bob, `{}`, "Idempotency-Key", "k"))
	})
}

func TestTimeouts(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		byDefault, shortened, extended := s.newSandbox(alice, `{"timeout": null}`), s.newSandbox(alice, `{}`), s.newSandbox(alice, `{"timeout": 5}`)
		s.send(alice, "POST /sandboxes/"+shortened+"/timeout", `{"timeout": 10}`).want(http.StatusNoContent, "")
		s.send(alice, "POST /sandboxes/"+extended+"/connect", `{"timeout": 400}`).want(http.StatusOK, "")
		s.send(alice, "POST /sandboxes/"+byDefault+"/connect", `{"timeout": 1}`).want(http.StatusOK, "") // which never shortens
		s.send(alice, "POST /sandboxes/"+byDefault+"/timeout", `{"timeout": 3601}`).want(http.StatusBadRequest, "limits.timeout")
		s.send(alice, "POST /sandboxes/"+byDefault+"/timeout", `{}`).want(http.StatusBadRequest, "required")

		advance(9 * time.Second)
		wantRunning(t, node, byDefault, shortened, extended)
		advance(290 * time.Second)
		wantRunning(t, node, byDefault, extended)
		advance(time.Second)
		wantRunning(t, node, extended)
		advance(100 * time.Second)
		wantRunning(t, node)
	})
}

func TestPauseAndResume(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		path := " /sandboxes/" + s.newSandbox(alice, `{"autoPause": true}`)
		s.send(alice, "POST"+path+"/pause", "").want(http.StatusNoContent, "")
		s.send(alice, "GET"+path, "").want(http.StatusOK, `"state":"paused"`)
		s.send(alice, "POST"+path+"/pause", "").want(http.StatusConflict, "paused already")
		s.send(alice, "POST"+path+"/connect", "").want(http.StatusCreated, "envdAccessToken")
		s.send(alice, "GET"+path, "").want(http.StatusOK, `"state":"running"`)

		advance(defaultTimeout.duration())
		s.send(alice, "GET"+path, "").want(http.StatusOK, `"state":"paused"`)
	})
}

func TestARefusedPauseLeavesTheExpiryAlone(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		route := "POST /sandboxes/" + s.newSandbox(alice, `{}`) + "/pause"
		s.send(alice, route, "").want(http.StatusNoContent, "")
		node.BeforeCall(func(op string) error {
			if op == string(control.Amend) {
				t.Error("the sandbox was amended")
			}
			return nil
		})
		s.send(alice, route, "").want(http.StatusConflict, "paused already")
	})
}

func TestAnEndedSandboxHasOnlyItsRecord(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		box := parse[access](s.send(alice, "POST /sandboxes", `{}`))
		path := " /sandboxes/" + box.SandboxID
		s.send(alice, "GET"+path+"/record", "").want(http.StatusConflict, "until the sandbox ends")
		node.Sandbox(box.SandboxID).End(record.Timeout, "its time was up")
		synctest.Wait()

		for _, route := range []string{"GET" + path, "DELETE" + path, "POST" + path + "/connect", "POST" + path + "/pause"} {
			s.send(alice, route, "").want(http.StatusNotFound, errNotFound.Message)
		}
		s.send("", "GET /health", "", headerID, box.SandboxID, headerAccessToken, box.EnvdAccessToken).want(http.StatusBadGateway, "not found")
		s.wantListed(alice, "")
		s.send(alice, "GET"+path+"/record", "").want(http.StatusOK, "its time was up")
		s.send(bob, "GET"+path+"/record", "").want(http.StatusNotFound, errNotFound.Message)
	})
}

func TestSnapshotsBelongToTheirKey(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		save := "POST /sandboxes/" + s.newSandbox(bob, `{}`) + "/snapshots"
		id := parse[snapshotInfo](s.send(bob, save, `{"name": "deps"}`).want(http.StatusCreated, "deps")).SnapshotID
		s.send(bob, save, "").want(http.StatusTooManyRequests, "max_snapshots")
		from := `{"templateID": "` + id + `"}`

		s.send(alice, "GET /snapshots", "").want(http.StatusOK, "[]")
		s.send(alice, "POST /sandboxes", from).want(http.StatusNotFound, errNoSnapshot.Message)
		s.send(alice, "DELETE /templates/"+id, "").want(http.StatusNotFound, errNoSnapshot.Message)

		s.send(bob, "GET /snapshots", "").want(http.StatusOK, id)
		s.send(bob, "DELETE /sandboxes/"+s.newSandbox(bob, from), "").want(http.StatusNoContent, "")
		s.send(bob, "DELETE /templates/"+id, "").want(http.StatusNoContent, "")
		s.send(bob, "DELETE /templates/"+id, "").want(http.StatusNotFound, errNoSnapshot.Message)
		s.send(bob, "POST /sandboxes", from).want(http.StatusNotFound, errNoSnapshot.Message)
	})
}

func TestFork(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s := newServer(t, node, 0)
		fork := "POST /sandboxes/" + s.newSandbox(bob, `{"metadata": {"job": "7"}}`) + "/fork"
		s.send(bob, fork, `{"count": 2}`).want(http.StatusTooManyRequests, "max_sandboxes")
		node.BeforeCall(func(string) error { return errors.New("cannot save") })
		s.send(bob, fork, "").want(http.StatusInternalServerError, "cannot save")
		node.BeforeCall(func(string) error { return nil })

		results := parse[[]forkResult](s.send(bob, fork, "").want(http.StatusCreated, "sandboxID"))
		s.send(bob, "GET /sandboxes/"+results[0].Sandbox.SandboxID, "").want(http.StatusOK, `"job":"7"`)
		if left, _ := node.Snapshots("team"); len(left) > 0 {
			t.Errorf("the fork point is left: %v", left)
		}
	})
}

// Sandboxes outlive their server, so the next release reads what this one wrote.
func TestLabelsOfAnEarlierRelease(t *testing.T) {
	const stored = `{"template":"base","narrowing":{"cpuCount":1},"metadata":{"a":"b"},"env":{"C":"d"},"auto_pause":true,` +
		`"since":"2026-01-02T03:04:05Z","repeat":"k","request":"0f"}`
	box := fromLabels(nil, map[string]string{"serve.key": "alice", ".serve.terms": stored})
	if box == nil || box.owner != "alice" || box.encode() != stored {
		t.Errorf("got %+v", box)
	}
}

// blockStarts makes each start in the namespace "team" wait until release is closed.
func blockStarts(node *memnode.Node) (release chan struct{}) {
	release = make(chan struct{})
	node.BeforeStart = func(spec client.Spec) error {
		if spec.Namespace == "team" {
			<-release
		}
		return nil
	}
	return release
}

func TestAKeysSlowStartsHoldUpNoOtherKey(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s, release := newServer(t, node, 0), blockStarts(node)
		var creates sync.WaitGroup
		for range cap(s.accounts["alice"].starts) {
			creates.Go(func() { s.newSandbox(alice, `{}`) })
		}
		synctest.Wait()
		s.newSandbox(carol, `{"templateID": "`+memnode.Image+`"}`)
		close(release)
		creates.Wait()
	})
}

func TestRunOutlastsEveryStart(t *testing.T) {
	memnode.Test(t, func(t *testing.T, node *memnode.Node) {
		s, release := newServer(t, node, 0), blockStarts(node)
		var group sync.WaitGroup
		group.Go(func() { s.newSandbox(alice, `{}`) })
		synctest.Wait()

		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		group.Go(func() {
			s.Run(ctx)
			select {
			case <-release:
			default:
				t.Error("Run returned while a sandbox was starting")
			}
		})
		for s.shutdown.TryRLock() { // synctest cannot wait for a lock
			s.shutdown.RUnlock()
			runtime.Gosched()
		}
		s.send(bob, "POST /sandboxes", `{}`).want(http.StatusServiceUnavailable, "shutting down")
		close(release)
		group.Wait()
	})
}
