//go:build e2e

package serve_test

import (
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	beginWork = `echo kept >/tmp/note; printf '#!/bin/sh\nsleep 9999; :' >/tmp/worker; chmod +x /tmp/worker; /tmp/worker >/dev/null 2>&1 &`
	showWork  = "cat /tmp/note; echo $WORD; pidof worker >/dev/null && echo running; true"
	withWork  = `{"envVars": {"WORD": "mine"}, "metadata": {"job": "7"}}`
)

func workOf(isolation plan.Isolation) string {
	if isolation == plan.Namespace {
		return "kept\nmine"
	}
	return "kept\nmine\nrunning"
}

func (s *server) awaitEnd(b sandbox) {
	s.t.Helper()
	eventually(s.t, func() error {
		if slices.Contains(s.running(), b.ID) {
			return fmt.Errorf("%s has not ended", b.ID)
		}
		return nil
	})
}

func (s *server) wantNoneSaved() {
	s.t.Helper()
	saved, err := s.fleet.Saved(s.t.Context(), "default")
	if err != nil || len(saved) > 0 {
		s.t.Errorf("the saved sandboxes are %+v (%v)", saved, err)
	}
}

func TestAPausedSandboxOutlastsItsLimits(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		outlastsItsPauseLimit(serve(t, "--isolation", string(isolation), "--max-paused", "1s"), isolation)
	})
}

// outlastsItsPauseLimit needs a server whose sandboxes may be paused only briefly.
func outlastsItsPauseLimit(s *server, isolation plan.Isolation) {
	b := s.create(alice, withWork)
	s.sh(b, beginWork)

	s.pauseUntilSaved(b)
	s.do("GET /health", "", "E2b-Sandbox-Id", b.ID, "X-Access-Token", b.AccessToken).want(http.StatusBadGateway, "paused")
	s.as(alice, "GET "+b.path(), "").want(http.StatusOK, `"state":"paused"`, `"job":"7"`)
	s.as(alice, "POST "+b.path()+"/pause", "").want(http.StatusConflict)
	wantIDs(s.t, s.list(alice), b.ID)
	wantIDs(s.t, s.list(bob))
	s.as(bob, "POST "+b.path()+"/connect", "").want(http.StatusNotFound)
	s.as(bob, "DELETE "+b.path(), "").want(http.StatusNotFound)
	s.as(alice, "POST "+b.path()+"/timeout", `{"timeout": 1}`).want(http.StatusConflict, "when you connect")
	s.as(alice, "POST "+b.path()+"/connect", `{"timeout": 99999999}`).want(http.StatusBadRequest, "limits.timeout")
	s.as(alice, "POST "+b.path()+"/connect", "").want(http.StatusCreated, b.ID, b.AccessToken)
	s.wantOutput(b, showWork, workOf(isolation))
	s.wantNoneSaved()

	s.pauseUntilSaved(b)
	s.wantOutput(b, showWork, workOf(isolation)) // a command wakes it too
	s.pauseUntilSaved(b)
	s.as(alice, "POST "+b.path()+"/connect", `{"memory": false}`).want(http.StatusCreated)
	s.wantOutput(b, showWork, workOf(plan.Namespace))

	s.pauseUntilSaved(b)
	s.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)
	s.as(alice, "POST "+b.path()+"/connect", "").want(http.StatusNotFound)
	s.wantNoneSaved()
}

func TestAPausedSandboxOutlastsItsTemplatesTimeoutAndAReboot(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		s := serve(t, "--isolation", string(isolation), "--timeout", testbed.Scale(5*time.Second).String())
		paused := s.create(bob, withWork)
		s.sh(paused, beginWork)
		s.as(bob, "POST "+paused.path()+"/pause", "").want(http.StatusNoContent)
		s.awaitEnd(s.create(alice, `{}`)) // which was not paused
		wantIDs(t, s.running(), paused.ID)

		running := s.create(alice, `{}`)
		s.stop(syscall.SIGKILL)
		boxes, err := local.Host().List()
		must(t, err)
		for _, box := range boxes {
			pid, err := testbed.FindPart(local.Host().StateDir, box.ID(), "supervisor")
			must(t, err)
			must(t, syscall.Kill(pid, syscall.SIGKILL))
		}
		s.awaitEnd(paused)
		s.awaitEnd(running)
		s.start()

		s.as(alice, "POST "+running.path()+"/connect", "").want(http.StatusNotFound)
		s.create(bob, `{}`)
		s.as(bob, "POST /v2/sandboxes", `{}`).want(http.StatusTooManyRequests, "paused ones included")
		s.as(bob, "POST "+paused.path()+"/connect", "").want(http.StatusCreated)
		s.wantOutput(paused, showWork, workOf(isolation))
		s.awaitEnd(paused) // its clock runs again
		s.wantNoneSaved()
	})
}

// twoServers share sandboxes that may be paused only briefly, of which they return one with work in it.
func twoServers(t *testing.T) (one, other *server, b sandbox) {
	one = serve(t, "--max-paused", "1s")
	other = newServer(t, localclient.New(local.Host(), ""), one.args).start()
	b = one.create(alice, withWork)
	other.sh(b, beginWork)
	return one, other, b
}

func (s *server) pauseUntilSaved(b sandbox) {
	s.t.Helper()
	s.as(alice, "POST "+b.path()+"/pause", "").want(http.StatusNoContent)
	s.awaitEnd(b)
}

func TestRequestsThatComeTogetherResumeOneSandbox(t *testing.T) {
	one, other, b := twoServers(t)
	for range 3 {
		one.pauseUntilSaved(b)
		var requests sync.WaitGroup
		for _, s := range []*server{one, other, one, other} {
			requests.Go(func() { s.wantOutput(b, "cat /tmp/note", "kept") })
		}
		requests.Go(func() {
			if r := one.as(alice, "POST "+b.path()+"/connect", `{"timeout": 5000}`); r.status >= http.StatusMultipleChoices {
				t.Errorf("got status %d: %s", r.status, r.body)
			}
		})
		requests.Wait()

		var got struct{ EndAt time.Time }
		other.as(alice, "GET "+b.path(), "").want(http.StatusOK, `"state":"running"`).into(&got)
		if left := time.Until(got.EndAt); left < time.Hour {
			t.Errorf("the sandbox has %s left, though it was given 5000 seconds", left)
		}
		wantIDs(t, one.running(), b.ID)
		one.wantNoneSaved()
	}
}

func TestAKillWinsOverAResume(t *testing.T) {
	one, other, b := twoServers(t)
	for _, delay := range []time.Duration{0, 30 * time.Millisecond, 100 * time.Millisecond} {
		one.pauseUntilSaved(b)
		var connecting sync.WaitGroup
		connecting.Go(func() { one.as(alice, "POST "+b.path()+"/connect", "") })
		time.Sleep(delay) // any order is right
		other.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)
		connecting.Wait()
		one.as(alice, "POST "+b.path()+"/connect", "").want(http.StatusNotFound)
		wantIDs(t, one.running())
		one.wantNoneSaved()
		b = one.create(alice, `{}`)
	}
}

func TestAPauseKeepsAnEarlierSandboxOfItsName(t *testing.T) {
	s := serve(t, "--max-paused", "1s")
	b := s.create(alice, withWork)
	s.sh(b, beginWork)
	s.pauseUntilSaved(b)

	output, err := exec.CommandContext(t.Context(), testbed.Paddock(t), "run", "--detach", "--name", b.ID, "--state-dir", local.Host().StateDir,
		"--upstream-ca", testbed.CAFile, "--isolation", string(testbed.AnyIsolation(t, local.Probe)), "--image", image(t), "--disk", "64MiB").CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	namesake, err := s.fleet.Find(t.Context(), "", b.ID)
	must(t, err)
	if err := namesake.Pause(t.Context(), true); !errors.Is(err, wire.Exists) {
		t.Errorf("the pause gave %v, want it refused", err)
	}
	must(t, namesake.Stop(t.Context(), 0))
	s.wantOutput(b, "cat /tmp/note", "kept")
}

func TestAPauseWithoutMemoryKeepsOnlyFiles(t *testing.T) { pausesWithoutMemory(serve(t)) }

func pausesWithoutMemory(s *server) {
	const bootID = "cat /proc/sys/kernel/random/boot_id"
	b := s.create(alice, `{"envVars": {"WORD": "mine"}, "autoPause": true, "autoPauseMemory": false}`)
	for how, pause := range map[string]func(){
		"on request": func() { s.as(alice, "POST "+b.path()+"/pause", `{"memory": false}`).want(http.StatusNoContent) },
		"on expiry": func() {
			s.as(alice, "POST "+b.path()+"/timeout", `{"timeout": 0}`).want(http.StatusNoContent)
			s.awaitEnd(b)
		},
		"on connecting": func() {
			s.as(alice, "POST "+b.path()+"/pause", "").want(http.StatusNoContent)
			s.do("GET /health", "", "E2b-Sandbox-Id", b.ID, "X-Access-Token", b.AccessToken).want(http.StatusBadGateway, "paused")
		},
	} {
		s.sh(b, beginWork)
		before := s.sh(b, bootID)
		pause()
		s.as(alice, "GET "+b.path(), "").want(http.StatusOK, `"state":"paused"`)
		s.as(alice, "POST "+b.path()+"/connect", fmt.Sprintf(`{"memory": %t}`, how != "on connecting")).want(http.StatusCreated)
		s.wantOutput(b, showWork, workOf(plan.Namespace))
		if s.sh(b, bootID) == before {
			s.t.Errorf("with its memory dropped %s, the boot ID is still %s", how, before)
		}
	}
	s.wantNoneSaved()
}
