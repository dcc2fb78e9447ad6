//go:build e2e

package serve_test

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestTheManualsTableIsTrue(t *testing.T) {
	manual, err := os.ReadFile("../../docs/serve.md")
	must(t, err)
	var claimed []string
	for _, row := range regexp.MustCompile(`(?m)^\| (.+?) \| (yes|no) \|`).FindAllStringSubmatch(string(manual), -1) {
		for call := range strings.SplitSeq(row[1], ", ") {
			claimed = append(claimed, row[2]+" "+strings.Trim(call, "`")+"\n")
		}
	}
	found := serveBuilds(t, "--domain", "sandboxes.test", "--allow", "api.example.test").run(t, python, "calls.py")
	if diff := cmp.Diff(slices.Sorted(slices.Values(claimed)), slices.Sorted(strings.Lines(found))); diff != "" {
		t.Errorf("the manual (-) and the server (+) differ:\n%s", diff)
	}
}

// briefly asks for a timeout that is n times as long as a command takes in a sandbox that has just woken.
func briefly(n time.Duration) string {
	return fmt.Sprintf(`{"timeout": %.0f}`, testbed.Scale(n*2*time.Second).Seconds())
}

func TestPauseOnExpiry(t *testing.T) {
	s := serve(t)
	b := s.create(alice, `{"autoPause": true}`)
	s.sh(b, "echo kept >/tmp/note")
	s.as(alice, "POST "+b.path()+"/timeout", briefly(1)).want(http.StatusNoContent)
	for range 2 { // it gets its timeout afresh when it wakes
		eventually(t, func() error {
			if r := s.as(alice, "GET /v2/sandboxes?state=paused", "").want(http.StatusOK); !strings.Contains(string(r.body), b.ID) {
				return fmt.Errorf("it is not among %s", r.body)
			}
			return nil
		})
		s.wantOutput(b, "cat /tmp/note", "kept")
	}
}

func TestSnapshotsAndForks(t *testing.T) {
	savesState(serve(t), testbed.AnyIsolation(t, local.Probe) != plan.Namespace)
}

// savesState shows that a pause keeps processes, and that copies do if they have memory.
func savesState(s *server, withMemory bool) {
	const look = "cat /tmp/note; echo $WORD; pidof yes-i-am >/dev/null && echo running"
	parent := s.create(alice, `{"envVars": {"WORD": "inherited"}, "allow_internet_access": false, "timeout": 1500}`)
	s.sh(parent, `echo saved >/tmp/note; printf '#!/bin/sh\nsleep 9999; :' >/tmp/yes-i-am; chmod +x /tmp/yes-i-am
setsid /tmp/yes-i-am </dev/null >/dev/null 2>&1 & until pidof yes-i-am; do sleep 0.1; done`)
	s.as(alice, "POST "+parent.path()+"/pause", "").want(http.StatusNoContent)
	s.as(alice, "GET "+parent.path(), "").want(http.StatusOK, `"state":"paused"`)
	s.wantOutput(parent, look, "saved\ninherited\nrunning")
	process := map[bool]string{true: "\nrunning"}[withMemory]

	for _, fork := range s.fork(parent, 2) {
		s.wantOutput(fork, look+"; echo changed >/tmp/note", "saved\ninherited"+process)
		s.as(alice, "GET "+fork.path(), "").want(http.StatusOK, `"allowInternetAccess":false`)
		s.as(alice, "DELETE "+fork.path(), "").want(http.StatusNoContent)
	}
	s.as(alice, "POST "+parent.path()+"/fork", `{"count": 100}`).want(http.StatusTooManyRequests)

	var snapshot struct{ SnapshotID string }
	s.as(alice, "POST "+parent.path()+"/snapshots", `{"name": "one"}`).want(http.StatusCreated).into(&snapshot)
	list, remove := "GET /snapshots?sandboxID="+parent.ID, "DELETE /templates/"+snapshot.SnapshotID
	create := fmt.Sprintf(`{"templateID": %q, "envVars": {"WORD": "own"}}`, snapshot.SnapshotID)
	s.as(alice, list, "").want(http.StatusOK, snapshot.SnapshotID)
	if r := s.as(bob, list, ""); strings.Contains(string(r.body), snapshot.SnapshotID) {
		s.t.Errorf("another key sees %s", r.body)
	}
	s.as(bob, "POST /v2/sandboxes", create).want(http.StatusNotFound)
	s.as(bob, remove, "").want(http.StatusNotFound)
	s.as(alice, "DELETE "+parent.path(), "").want(http.StatusNoContent)

	child := s.create(alice, create)
	s.wantOutput(child, look, "saved\nown"+process)
	s.as(alice, "DELETE "+child.path(), "").want(http.StatusNoContent)
	s.as(alice, remove, "").want(http.StatusNoContent)
	s.as(alice, remove, "").want(http.StatusNotFound)
	wantIDs(s.t, s.running())
}

func (s *server) fork(parent sandbox, count int) (forks []sandbox) {
	s.t.Helper()
	var results []struct{ Sandbox sandbox }
	r := s.as(alice, "POST "+parent.path()+"/fork", fmt.Sprintf(`{"count": %d}`, count)).want(http.StatusCreated)
	r.into(&results)
	for _, result := range results {
		if result.Sandbox.ID != "" {
			forks = append(forks, result.Sandbox)
		}
	}
	if len(forks) != count {
		s.t.Fatalf("got %s, want %d forks", r.body, count)
	}
	return forks
}

func TestRewards(t *testing.T) { givesRewards(serve(t, "--templates", rewardTemplate(t))) }

func rewardTemplate(t *testing.T) string {
	return write(t, "templates.hcl", fmt.Sprintf(`template "task" {
  config {
    image     = %q
    artifacts = ["answer"]
    workspace { path = "/home" }
    limits { disk = "64MiB" }
    verifier { command = "grep 42 answer && echo 0.5 >$PADDOCK_SCORE" }
  }
}`, image(t)))
}

func givesRewards(s *server) {
	b := s.create(alice, `{"templateID": "task"}`)
	verify, patch := "POST "+b.path()+"/verify", "GET "+b.path()+"/patch"
	s.as(alice, verify, "").want(http.StatusOK, `"status":"failed"`)
	s.sh(b, "echo 42 >answer")
	s.as(alice, verify, "").want(http.StatusOK, `"status":"passed"`, `"score":0.5`, `"output":"42\n"`)
	s.as(alice, verify, `{"command": "cmp answer /expected", "files": {"/expected": "41\n"}}`).want(http.StatusOK, `"status":"failed"`, "differ")
	s.as(alice, patch, "").want(http.StatusOK, "b/answer", "+42")
	s.as(alice, "GET "+b.path()+"/record", "").want(http.StatusConflict)
	s.as(alice, "GET "+b.path()+"/record/audit.jsonl", "").want(http.StatusOK, `"type":"start"`)

	fork := s.fork(b, 1)[0]
	s.as(alice, "GET "+fork.path()+"/patch", "").want(http.StatusOK, "+42")
	s.as(alice, "POST "+fork.path()+"/verify", "").want(http.StatusOK, `"score":0.5`)

	s.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)
	s.as(alice, patch, "").want(http.StatusOK, "+42")
	s.as(alice, "GET "+b.path()+"/record/artifacts/answer", "").want(http.StatusOK, "42")
	s.as(bob, patch, "").want(http.StatusNotFound)
}

func TestAPausedSandboxOutlivesItsTimeout(t *testing.T) {
	s := serve(t)
	paused, witness := s.create(alice, `{}`), s.create(alice, `{}`)
	s.as(alice, "POST "+paused.path()+"/pause", "").want(http.StatusNoContent)
	s.as(alice, "POST "+paused.path()+"/timeout", briefly(1)).want(http.StatusNoContent)
	s.as(alice, "POST "+witness.path()+"/timeout", briefly(2)).want(http.StatusNoContent)
	wantIDs(t, s.awaitRunning(1), paused.ID)
	s.wantOutput(paused, "echo awake", "awake")
	s.awaitRunning(0)
}
