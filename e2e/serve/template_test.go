//go:build e2e

package serve_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	localclient "github.com/paddock-sandbox/paddock/internal/client/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
)

func TestSandboxesOutliveTheServer(t *testing.T) { survivesRestarts(serve(t)) }

func survivesRestarts(s *server) {
	b := s.create(alice, `{"metadata": {"run": "7"}, "envVars": {"WORD": "kept"}, "timeout": 1000}`)
	s.sh(b, "echo written >/tmp/note")
	before := s.as(alice, "GET "+b.path(), "").want(http.StatusOK, `"run":"7"`)
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		s.stop(signal)
		s.start()
		s.wantOutput(b, "echo $WORD $(cat /tmp/note)", "kept written")
		s.as(alice, "GET "+b.path(), "").want(http.StatusOK, string(before.body))
		wantIDs(s.t, s.list(alice), b.ID)
		wantIDs(s.t, s.list(bob))
	}
}

func TestAnUnwatchedSandboxLeavesOnlyItsRecord(t *testing.T) {
	s := serve(t)
	b := s.create(alice, `{"envVars": {"WORD": "unrecorded"}}`)
	s.as(alice, "POST "+b.path()+"/timeout", `{"timeout": 2}`).want(http.StatusNoContent)
	s.stop(syscall.SIGKILL)
	eventually(t, func() error { // with no call that could clean up
		if left, err := os.ReadDir(filepath.Join(local.Host().StateDir, "sandboxes")); err != nil || len(left) > 0 {
			return errors.Join(fmt.Errorf("%v are left", left), err)
		}
		return nil
	})

	dir := t.TempDir()
	s.start()
	for _, name := range record.Parts() {
		file := s.as(alice, "GET "+b.path()+"/record/"+name, "").want(http.StatusOK).body
		if strings.Contains(string(file), "unrecorded") {
			t.Errorf("%s holds the caller's variables", name)
		}
		must(t, os.WriteFile(filepath.Join(dir, name), file, 0o600))
	}
	_, err := record.Verify(dir)
	must(t, err)
	s.as(alice, "GET "+b.path()+"/record/..%2F..%2F..%2Fnode.key", "").want(http.StatusNotFound, "no file")
}

func TestALostSandboxIsCleanedUp(t *testing.T) {
	s := serve(t)
	b := s.create(alice, `{}`)
	box, err := s.fleet.Find(t.Context(), "", b.ID)
	must(t, err)
	all, err := testbed.Processes()
	must(t, err)
	for _, p := range all {
		if strings.HasSuffix(p.Command, " supervise "+filepath.Join(local.Host().StateDir, "sandboxes", box.ID)) {
			must(t, syscall.Kill(p.PID, syscall.SIGKILL))
		}
	}
	eventually(t, func() error {
		if left := s.list(alice); left != nil {
			return fmt.Errorf("%v is still listed", left)
		}
		return nil
	})
	s.as(alice, "GET "+b.path(), "").want(http.StatusNotFound)
	s.awaitRunning(0)
}

func TestServersShareSandboxesAndNeverAWarmOne(t *testing.T) {
	one := serve(t, "--warm", "1", "--api-key-file", write(t, "keys", alice+"\n"+bob))
	one.awaitLog("pool is full")
	pooled := one.awaitRunning(1)[0]
	other := newServer(t, localclient.New(local.Host(), ""), one.args).start()

	hers, his := one.create(alice, `{}`), other.create(bob, `{}`)
	if hers.ID != pooled || his.ID == pooled {
		t.Errorf("the warm sandbox was %s; the first caller got %s, and the second %s", pooled, hers.ID, his.ID)
	}
	other.wantOutput(hers, "echo up", "up")
	wantIDs(t, one.list(bob), his.ID)
	one.stop(syscall.SIGTERM)
}

func TestWarmPool(t *testing.T) {
	s := serve(t, "--templates", write(t, "templates.hcl", fmt.Sprintf(`template "ready" {
  warm       = 2
  namespaces = ["default"]
  user       = "agent"
  env        = { KIND = "ready" }
  config {
    image = %q
    limits { disk = "16MiB" }
  }
}`, image(t))))
	usesItsPool(s, `{"templateID": "ready", "envVars": {"WHO": "alice"}}`)
	s.wantOutput(s.create(alice, `{"templateID": "ready"}`), "echo $KIND $WHO $(id -un)", "ready agent")
	s.as(carol, "POST /v2/sandboxes", `{"templateID": "ready"}`).want(http.StatusNotFound, "(base)")

	// What a request narrows cannot come from the pool.
	warm := s.awaitRunning(2 + len(s.list(alice)))
	if b := s.create(alice, `{"templateID": "ready", "memoryMB": 256}`); slices.Contains(warm, b.ID) {
		t.Error("a smaller sandbox came from the pool")
	}
	s.stop(syscall.SIGTERM)
	if left := len(s.running()); left != len(warm)-2+1 {
		t.Errorf("%d sandboxes are left, of %v and one more", left, warm)
	}
}

// usesItsPool is for a server that has a pool of two.
func usesItsPool(s *server, create string) {
	s.awaitLog("pool is full")
	warm := s.awaitRunning(2)
	wantIDs(s.t, s.list(alice))
	s.as(alice, "GET /sandboxes/"+warm[0], "").want(http.StatusNotFound)

	s.stop(syscall.SIGKILL)
	s.start()
	first, second := s.create(alice, create), s.create(alice, create)
	wantIDs(s.t, []string{first.ID, second.ID}, warm...)
	s.awaitLog("pool is full")
	s.awaitRunning(4)
}

func TestARepeatedCreateMakesOneSandbox(t *testing.T) {
	s := serve(t)
	create := func(key, body string) reply {
		return s.do("POST /v2/sandboxes", body, "X-API-Key", key, "Idempotency-Key", "trial-1")
	}
	first := create(alice, `{}`).want(http.StatusCreated)
	create(alice, `{}`).want(http.StatusCreated, string(first.body))
	create(alice, `{"timeout": 9}`).want(http.StatusConflict)
	create(bob, `{}`).want(http.StatusCreated)
	s.awaitRunning(2)
}

func TestARequestNarrowsEgress(t *testing.T) {
	for _, name := range []string{"one.test", "two.test"} {
		must(t, testbed.Internet.Host(t, name).ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, name+" ")
		})))
	}
	s := serve(t, "--allow", "one.test,two.test")
	for body, want := range map[string]string{
		`{"allow_internet_access": true}`:                                   "one.test two.test",
		`{"allow_internet_access": false}`:                                  "",
		`{"network": {"denyOut": ["one.test"]}}`:                            "two.test",
		`{"network": {"denyOut": ["0.0.0.0/0"], "allowOut": ["one.test"]}}`: "one.test",
	} {
		s.wantOutput(s.create(alice, body), "for h in one two; do wget -qO- http://$h.test 2>/dev/null; done", want)
	}
}

func TestAnImageAsTheTemplate(t *testing.T) {
	s := serve(t, "--policy", write(t, "policy.hcl", fmt.Sprintf(`profile "all" {
  namespaces = ["*"]
  isolation  = ["cloud-hypervisor", "qemu", "namespace"]
  images     = [%q]
}`, image(t))))
	s.wantOutput(s.create(alice, fmt.Sprintf(`{"templateID": %q}`, image(t))), "echo up", "up")
	s.as(alice, "POST /v2/sandboxes", `{"templateID": "registry.test/other:1"}`).want(http.StatusBadRequest, "not permitted by profile")
}

func TestPorts(t *testing.T) { reachesPorts(serve(t, "--domain", "sandboxes.test")) }

func reachesPorts(s *server) {
	b := s.create(alice, `{}`)
	s.as(alice, "GET "+b.path(), "").want(http.StatusOK, `"domain":"sandboxes.test"`)
	byName := func(port, token string) reply {
		return s.do("GET /cgi-bin/env?q=1", "", "Host", port+"-"+b.ID+".sandboxes.test", "E2b-Traffic-Access-Token", token, "X-API-Key", alice, "X-Own", "passed")
	}
	byName("8080", b.TrafficToken).want(http.StatusBadGateway, "port is not open")

	s.sh(b, `mkdir -p /tmp/www/cgi-bin; cd /tmp/www; echo hello >index.html
printf '#!/bin/sh\nprintf "HTTP/1.0 200 OK\\r\\n\\r\\n"; env' >cgi-bin/env; chmod +x cgi-bin/env; httpd -p 127.0.0.1:8080 </dev/null >/dev/null 2>&1`)
	seen := string(byName("8080", b.TrafficToken).want(http.StatusOK, "QUERY_STRING=q=1", "X_OWN=passed").body)
	if strings.Contains(seen, alice) || strings.Contains(seen, b.TrafficToken) {
		s.t.Errorf("a secret reached the sandbox:\n%s", seen)
	}
	byName("8080", "").want(http.StatusForbidden)
	byName("99999", b.TrafficToken).want(http.StatusBadRequest)
	s.do("GET /", "", "E2b-Sandbox-Id", b.ID, "E2b-Sandbox-Port", "8080", "X-Access-Token", b.AccessToken).want(http.StatusOK, "hello")

	s.sh(b, `printf '#!/bin/sh\nwhile read -r line && [ ${#line} -gt 1 ]; do :; done
printf "HTTP/1.1 101 OK\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n"; exec cat' >/tmp/echo; chmod +x /tmp/echo
setsid nc -ll -p 9000 -e /tmp/echo </dev/null >/dev/null 2>&1 & until netstat -ltn | grep :9000; do sleep 0.1; done`)
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, s.URL, nil)
	must(s.t, err)
	req.Host = "9000-" + b.ID + ".sandboxes.test"
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "E2b-Traffic-Access-Token": {b.TrafficToken}}
	resp, err := http.DefaultTransport.RoundTrip(req)
	must(s.t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusSwitchingProtocols {
		s.t.Fatalf("an upgrade got %s", resp.Status)
	}
	_, err = io.WriteString(resp.Body.(io.Writer), "ping")
	must(s.t, err)
	if echo, err := io.ReadAll(io.LimitReader(resp.Body, 4)); string(echo) != "ping" {
		s.t.Errorf("after an upgrade, got %q back: %v", echo, err)
	}
}

// BenchmarkWarmCreate times a create from a full pool, and its sandbox's first command.
func BenchmarkWarmCreate(b *testing.B) {
	s := serve(b, "--warm", "1", "--disk", "16MiB", "--api-key-file", write(b, "keys", alice))
	var creating time.Duration
	for fills := 1; b.Loop(); fills++ {
		b.StopTimer()
		s.awaitLog(fmt.Sprintf(`(?s)(pool is full.*){%d}`, fills))
		b.StartTimer()

		began := time.Now()
		box := s.create(alice, `{}`)
		creating += time.Since(began)
		s.sh(box, "true")

		b.StopTimer()
		s.as(alice, "DELETE "+box.path(), "").want(http.StatusNoContent)
		b.StartTimer()
	}
	b.ReportMetric(creating.Seconds()*1000/float64(b.N), "ms/create")
}
