//go:build e2e

package serve_test

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/client"
	"github.com/paddock-sandbox/paddock/internal/proto/wire"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// startNomad starts a cluster, and points the NOMAD_* variables at it, with no more
// rights than the manual asks for.
func startNomad(t *testing.T) *cluster.Nomad {
	t.Helper()
	return startNomadWith(t, cluster.Options{})
}

func startNomadWith(t *testing.T, options cluster.Options) *cluster.Nomad {
	t.Helper()
	options.ACLs = true
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	c, err := options.Start(context.Background(), map[string]string{"policy.hcl": fmt.Sprintf(`profile "all" {
  namespaces = ["default"]
  isolation  = ["namespace", "qemu", "cloud-hypervisor"]
  images     = [%q]
  egress { allow = ["api.test"] }
  storage { volumes = ["data"] }
}`, image(t))})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() && options.Nodes == 0 {
			t.Logf("the end of Nomad's log:\n%s", c.Nomad.Log())
		}
		must(t, c.Close())
	})
	_, err = c.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: "serve", Rules: `
namespace "default" {
  capabilities = ["read-job", "submit-job", "alloc-exec", "read-fs"]
  variables {
    path "paddock/secrets/*" { capabilities = ["read", "write"] }
  }
}
node { policy = "read" }`}, nil)
	must(t, err)
	token, _, err := c.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{"serve"}}, nil)
	must(t, err)
	t.Setenv("NOMAD_ADDR", c.Nomad.Address())
	t.Setenv("NOMAD_TOKEN", token.SecretID)
	return c.Nomad
}

func serveOnNomad(t *testing.T, isolation plan.Isolation, flags ...string) *server {
	t.Helper()
	f, err := client.Nomad(client.Placement{})
	must(t, err)
	return newServer(t, f, append([]string{
		"--nomad", "--api-key-file", write(t, "keys", alice+" name=alice max_sandboxes=100\n"+bob),
		"--isolation", string(isolation), "--image", image(t), "--disk", "64MiB",
	}, flags...)).start()
}

// cpusToFit returns the --cpus, at most 1, with which so many sandboxes fit on the node at
// once. Nomad gives out no more cores than this machine has, and the lab has only one.
func cpusToFit(sandboxes int) string {
	tenths := min(10, 10*runtime.NumCPU()/sandboxes)
	return fmt.Sprint(float64(tenths) / 10)
}

func TestOnNomad(t *testing.T) {
	agent := startNomad(t)

	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		t.Run("lifecycle", func(t *testing.T) {
			serveOnNomad(t, isolation, "--cpus", cpusToFit(2)).run(t, python, "lifecycle.py")
		})
		t.Run("state", func(t *testing.T) {
			savesState(serveOnNomad(t, isolation, "--cpus", cpusToFit(3)), isolation != plan.Namespace)
		})
		t.Run("ports", func(t *testing.T) { reachesPorts(serveOnNomad(t, isolation, "--domain", "sandboxes.test")) })
	})
	isolation := testbed.AnyIsolation(t, local.Probe)

	t.Run("restarts", func(t *testing.T) {
		const text = "${NOMAD_ALLOC_ID} $${a} %{b} $"
		s := serveOnNomad(t, isolation, "--env", "TEXT="+text, "--", "sh", "-c", `echo "$0" >/tmp/argument; exec sleep 999`, text)
		survivesRestarts(s)

		var b sandbox
		s.as(alice, "POST /v2/sandboxes/"+s.list(alice)[0]+"/connect", "").want(http.StatusOK).into(&b)
		must(t, agent.KillPlugin(t.Context()))
		eventually(t, func() error {
			if r := s.as(alice, "GET "+b.path(), ""); r.status != http.StatusOK {
				return fmt.Errorf("status %d: %s", r.status, r.body)
			}
			return nil
		})
		s.wantOutput(b, `echo "$TEXT"; cat /tmp/argument`, text+"\n"+text)

		s.as(alice, "DELETE "+b.path(), "").want(http.StatusNoContent)
		s.as(alice, "GET "+b.path()+"/record", "").want(http.StatusOK, `"outcome": "killed"`)
		s.as(bob, "GET "+b.path()+"/record", "").want(http.StatusNotFound)
	})

	t.Run("rewards", func(t *testing.T) {
		givesRewards(serveOnNomad(t, isolation, "--cpus", cpusToFit(3), "--templates", rewardTemplate(t)))
	})

	t.Run("pool", func(t *testing.T) {
		usesItsPool(serveOnNomad(t, isolation, "--warm", "2", "--cpus", cpusToFit(4)), `{}`)
	})

	t.Run("secrets", func(t *testing.T) {
		s := serveOnNomad(t, isolation, "--allow", "api.test")
		s.as(alice, "POST /secrets", `{"name": "api", "value": "first"}`).want(http.StatusCreated)
		s.create(alice, `{"network": {"rules": {"api.test": [{"transform": {"headers": {"X-Key": "${e2b.secrets.api}"}}}]}}}`)
		s.as(alice, "POST /secrets/api", `{"value": "second"}`).want(http.StatusOK, `"currentVersion":2`)
		s.as(bob, "GET /secrets/api", "").want(http.StatusNotFound)
	})

	t.Run("refusal", func(t *testing.T) {
		s := serveOnNomad(t, isolation)
		s.as(alice, "POST /v2/sandboxes", `{"templateID": "registry.test/other:1"}`).want(http.StatusBadRequest, `not permitted by profile \"all\"`)
		wantNoLiveJob(t, agent)
	})

	t.Run("rush", func(t *testing.T) {
		s := serveOnNomad(t, isolation, "--cpus", "0.1", "--memory", "2GiB")
		if created := s.rush(http.StatusServiceUnavailable); created == 0 || created > 8 {
			t.Errorf("%d were created, on a node with memory for 8", created)
		}
		wantNoLiveJob(t, agent)
		s = serveOnNomad(t, isolation, "--memory", "100GiB")
		s.as(alice, "POST /v2/sandboxes", `{}`).want(http.StatusServiceUnavailable, "memory is exhausted")
	})
}

func TestNoWarmSandboxOutlivesItsNodesPolicy(t *testing.T) {
	agent := startNomad(t)
	s := serveOnNomad(t, testbed.AnyIsolation(t, local.Probe), "--warm", "1", "--cpus", cpusToFit(4), "--api-key-file", write(t, "keys", alice))
	s.awaitLog("pool is full")
	first := s.awaitRunning(1)[0]
	wantIDs(t, []string{s.create(alice, `{}`).ID}, first)
	s.awaitLog("(?s)pool is full.*pool is full")

	path := filepath.Join(agent.Policy, "policy.hcl")
	rules, err := os.ReadFile(path)
	must(t, err)
	must(t, os.WriteFile(path, bytes.Replace(rules, []byte("{"), []byte("{\ndefaults { pids = 77 }"), 1), 0o644))
	box, err := s.fleet.Find(t.Context(), "", s.create(alice, `{}`).ID)
	must(t, err)
	if d, err := box.Describe(t.Context()); err != nil || d.Plan.Limits.Pids != 77 {
		t.Errorf("the sandbox has the limits %+v (%v)", d.Plan.Limits, err)
	}
	s.stop(syscall.SIGTERM)
}

func TestAPausedSandboxOutlastsItsAllocation(t *testing.T) {
	agent := startNomad(t)
	job, err := agent.Jobs().ParseHCL(jobs.Records, true)
	must(t, err)
	_, _, err = agent.Jobs().Register(job, nil)
	must(t, err)
	eventually(t, func() error {
		_, err := client.AskRecordServers(t.Context(), func(client.RecordServer, *wire.Client) error { return nil })
		return err
	})
	testbed.EachIsolation(t, local.Probe, func(t *testing.T, isolation plan.Isolation) {
		outlastsItsPauseLimit(serveOnNomad(t, isolation, "--cpus", cpusToFit(2), "--max-paused", "1s"), isolation)
	})

	// These need the record servers too.
	isolation := testbed.AnyIsolation(t, local.Probe)
	t.Run("without memory", func(t *testing.T) { pausesWithoutMemory(serveOnNomad(t, isolation, "--cpus", cpusToFit(2))) })
	t.Run("volumes", func(t *testing.T) { serveOnNomad(t, isolation, "--cpus", cpusToFit(2)).run(t, python, "volumes.py") })
}

func wantNoLiveJob(t *testing.T, agent *cluster.Nomad) {
	t.Helper()
	jobs, _, err := agent.Jobs().List(&nomad.QueryOptions{Filter: `Status != "dead"`})
	must(t, err)
	for _, job := range jobs {
		t.Errorf("job %s is %s", job.ID, job.Status)
	}
}
