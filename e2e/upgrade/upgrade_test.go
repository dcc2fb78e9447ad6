//go:build e2e

// Package upgrade_test replaces the plugin's file under the tasks of a real Nomad, and opens
// what an earlier release stored.
package upgrade_test

import (
	"fmt"
	"net/http"
	"os"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const secret = "what-only-vault-and-the-api-know"

func TestReplacingTheBinaryKeepsRunningTasks(t *testing.T) {
	strongest, quickest := testbed.StrongestIsolation(t, testbed.DefaultProbe), testbed.AnyIsolation(t, testbed.DefaultProbe)
	// Three tasks run at once, and the lab has one core for all. VMs get most of it.
	strongestMHz, quickestMHz := cluster.CoreMHz*5/8, cluster.CoreMHz/8
	if quickest != plan.Namespace {
		strongestMHz, quickestMHz = cluster.CoreMHz/5, cluster.CoreMHz*2/5
	}
	n := startNode(t)
	serveHosts(t)
	// An emulated guest is slow, so most of what is asked of it waits until the end.
	vm, agent := n.start(t, strongest, strongestMHz), n.start(t, quickest, quickestMHz)

	steps := []struct {
		name   string
		change func(*testing.T)
		plugin int64 // the release that then runs
	}{
		{"replaced", n.install, 1},
		{"replaced, and the plugin restarted", func(t *testing.T) { n.install(t); n.restartPlugin(t) }, 3},
		{"replaced, and Nomad restarted", func(t *testing.T) { n.install(t); n.restartNomad(t) }, 4},
		{"removed", func(t *testing.T) { must(t, os.Remove(n.installed)) }, 4},
	}
	// Each change builds on the last, so it is made even if -run leaves out its checks.
	checked := 0
	for _, step := range steps {
		step.change(t)
		ok := t.Run(step.name, func(t *testing.T) {
			checked++
			agent.awaitRecovery(t)
			if got := n.releaseOf(t, n.plugin(t)); got != step.plugin {
				t.Fatalf("the plugin is of release %d, want %d", got, step.plugin)
			}
			vm.wantRelease(t, 1)
			vm.wantCounting(t, 1)
			agent.wantRelease(t, 1)
			agent.wantNetwork(t)
			agent.do(t, "verify", "--", "echo", "judged").Want(0, "judged\n")
			agent.wantResumeAndReset(t, checked)

			fresh := n.start(t, quickest, quickestMHz)
			fresh.awaitRecovery(t) // Nomad may report it running before it takes commands for it
			fresh.wantRelease(t, step.plugin)
			fresh.wantNetwork(t)
			fresh.end(t, "exit 0", record.Exited, 0)
		})
		if !ok {
			return
		}
	}

	vm.awaitRecovery(t)
	vm.wantResumeAndReset(t, 1)
	vm.wantNetwork(t)
	vm.end(t, "exit 7", record.Exited, 7)

	requests := 0
	_, err := record.Read(agent.end(t, "yes", record.OutputLimit, 137), func(e record.Event) {
		if e.Type == record.TypeHTTP && e.Host == "api.test" {
			requests++
		}
	})
	if err != nil || requests != checked {
		t.Errorf("the record has %d brokered requests, want %d: %v", requests, checked, err)
	}
}

// serveHosts starts a host that is allowed, one that has a credential, and one that is neither.
func serveHosts(t *testing.T) {
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s has the key: %t\n", r.Host, r.Header.Get("Authorization") == "Bearer "+secret)
	})
	must(t, testbed.Internet.Host(t, "web.test").ServeHTTP(80, handler))
	must(t, testbed.Internet.Host(t, "api.test").ServeHTTPS(443, handler))
	other := testbed.Internet.Host(t, "other.test")
	must(t, other.ServeHTTP(80, handler))
	t.Cleanup(func() {
		if n := other.Connections(); n > 0 {
			t.Errorf("a host that is not allowed had %d connections", n)
		}
	})
}

func (k task) wantNetwork(t *testing.T) {
	t.Helper()
	k.wantReply(t, "curl -sS http://web.test https://api.test; curl -sS -o /dev/null -w '%{http_code}' http://other.test",
		"web.test has the key: false\napi.test has the key: true\n403")
}

// wantResumeAndReset has the supervisor start machines, and so begins another of the counter's runs.
func (k task) wantResumeAndReset(t *testing.T, runs int) {
	t.Helper()
	k.do(t, "pause", "--to-disk").Want(0)
	k.do(t, "resume").Want(0)
	k.wantCounting(t, runs)
	k.do(t, "reset").Want(0)
	k.wantCounting(t, runs+1)
}
