//go:build e2e

package egress_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// In groupJob only the task main has the isolation under test. No task says which ports are
// its own, except that none takes the one that a stranger has. The task plain is no sandbox.
const groupJob = `
variable "mode" {}
variable "image" {}
variable "isolation" {}
variable "busybox" {}

job "JOB" {
  type = "batch"
  group "group" {
    restart { attempts = 0 }
    reschedule { attempts = 0 }
    network {
      mode = var.mode
      port "main" {
        to           = 8080
        host_network = "lan"
      }
      port "peer" { host_network = "lan" }
      port "plain" { host_network = "lan" }
      port "taken" {
        static       = 18090
        host_network = "lan"
      }
    }
    service {
      name     = "main"
      provider = "nomad"
      port     = "main"
      check {
        name     = "tcp"
        type     = "tcp"
        interval = "1s"
        timeout  = "30s"
      }
      check {
        name     = "http"
        type     = "http"
        path     = "/cgi-bin/health"
        interval = "1s"
        timeout  = "30s"
      }
    }

    task "first" {
      driver = "paddock"
      lifecycle { hook = "prestart" }
      config {
        image     = var.image
        isolation = "namespace"
        ports     = []
        args = ["sh", "-ec", <<-EOT
          echo first has spoken; cd /alloc; mkdir bin; printf '#!/bin/sh\necho tool ran' >bin/tool; chmod +x bin/tool
          ln -s ../bin/tool data/link; rm data/old
          (umask 077; mkdir keys; echo key >keys/key); echo public >keys/public
        EOT
        ]
      }
      template {
        destination = "${NOMAD_ALLOC_DIR}/app.toml"
        data        = "from a template\n"
      }
      template {
        destination = "${NOMAD_ALLOC_DIR}/data/old"
        data        = "old"
      }
      template {
        destination = "secrets/mark"
        data        = "secret"
      }
    }
    task "main" {
      driver = "paddock"
      user   = "agent"
      config {
        image     = var.image
        isolation = var.isolation
        ports     = ["main", "peer", "plain"]
        args      = ["sh", "-c", "trap 'cat /local/signal' HUP; trap exit TERM; echo ready; until [ -e /tmp/end ]; do sleep 0.1; done; . /tmp/end"]
      }
      resources {
        cpu    = 2500
        memory = 256
      }
      dynamic "template" {
        for_each = ["signal", "noop", "script"]
        content {
          destination   = "local/${template.value}"
          data          = "${template.value} {{ range nomadVarList \"nomad/jobs/JOB\" }}{{ with nomadVar .Path }}{{ .version }}{{ end }}{{ end }}\n"
          splay         = "0s"
          change_mode   = template.value
          change_signal = template.value == "signal" ? "SIGHUP" : ""
          dynamic "change_script" {
            for_each = template.value == "script" ? [1] : []
            content {
              command = "/bin/cp"
              args    = ["/local/script", "/tmp/script-saw"]
              timeout = "5m"
            }
          }
        }
      }
    }
    task "peer" {
      driver = "paddock"
      config {
        image     = var.image
        isolation = "namespace"
        ports     = ["peer"]
        args      = ["sh", "-c", "trap exit TERM; while :; do sleep 0.1; done"]
      }
      resources { cpu = 1000 }
    }
    task "plain" {
      driver = "raw_exec"
      config {
        command = var.busybox
        args    = ["httpd", "-f", "-p", "${NOMAD_PORT_plain}", "-h", "local"]
      }
      template {
        destination = "local/index.html"
        data        = "hello from plain"
      }
    }
  }
}`

// A group is a running groupJob.
type group struct {
	nomad      *cluster.Nomad
	main, peer member
	// stranger is on the address of the group's ports.
	stranger *testbed.Host
	mode     string
}

type member struct {
	*cluster.Task
	nomad *cluster.Nomad
}

func TestGroup(t *testing.T) {
	hostSide(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	stranger := testbed.Local.Host(t, "node.test")
	for _, port := range []uint16{18090, 18091} {
		must(t, stranger.ServeHTTP(port, greeting("a stranger")))
	}
	options := cluster.Options{RawExec: true, ClientConfig: fmt.Sprintf(`host_network "lan" { cidr = "%s/32" }`, stranger.Addr)}
	c, err := options.Start(context.Background(), map[string]string{"careless.hcl": fmt.Sprintf(nodePolicy, curlImage(t))})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of Nomad's log:\n%s", c.Nomad.Log())
		}
		must(t, c.Close())
	})

	t.Run("host mode", func(t *testing.T) {
		testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
			g := startGroup(t, c.Nomad, stranger, "host", isolation)
			t.Run("ports and checks", g.testPorts)
			t.Run("redirects", g.testRedirects)
			t.Run("templates", g.testTemplates)
			t.Run("a stale template", g.testStaleTemplate)
			t.Run("alloc", g.testAllocDir)
		})
	})
	t.Run("bridge mode", func(t *testing.T) {
		enableBridge(t, c.Nomad)
		testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
			startGroup(t, c.Nomad, stranger, "bridge", isolation).testPorts(t)
		})
	})
}

func startGroup(t *testing.T, n *cluster.Nomad, stranger *testbed.Host, mode string, isolation plan.Isolation) group {
	job, err := n.Submit(strings.ReplaceAll(groupJob, "JOB", mode+"-"+string(isolation)), map[string]string{
		"mode": mode, "image": curlImage(t), "isolation": string(isolation), "busybox": testenv.NeedProgram(t, "busybox"),
	})
	must(t, err)
	placed, err := job.Tasks(t.Context(), 1)
	must(t, err)
	named := func(name string) member {
		return member{&cluster.Task{Job: job, Alloc: placed[0].Alloc, Name: name}, n}
	}
	t.Cleanup(func() {
		must(t, job.Stop())
		for _, name := range []string{"main", "peer", "plain"} {
			_, err := named(name).Await(context.Background(), cluster.State.Dead)
			must(t, err)
		}
	})
	g := group{n, named("main"), named("peer"), stranger, mode}
	for _, m := range []member{g.main, g.peer} {
		_, err := m.Await(t.Context(), cluster.State.Running)
		must(t, err)
	}
	return g
}

// try runs a script in a task, and fails unless it prints the phrase.
func (m member) try(ctx context.Context, script, phrase string) error {
	var out strings.Builder
	_, err := m.nomad.Allocations().Exec(ctx, m.Alloc, m.Name, false, []string{"sh", "-c", "exec 2>&1; " + script}, strings.NewReader(""), &out, &out, nil, nil)
	if err == nil && !strings.Contains(out.String(), phrase) {
		err = fmt.Errorf("in %s, %s printed %q, want %q", m.Name, script, out.String(), phrase)
	}
	return err
}

func (m member) now(t *testing.T, script, phrase string) {
	t.Helper()
	must(t, m.try(t.Context(), script, phrase))
}

func (m member) soon(t *testing.T, script, phrase string) {
	t.Helper()
	eventually(t, func() error { return m.try(t.Context(), script, phrase) })
}

// serve starts a web server in a task.
func (m member) serve(t *testing.T, addr string) {
	t.Helper()
	const script = "mkdir -p /tmp/www/cgi-bin; echo hello from %s >/tmp/www/index.html; setsid httpd -f -h /tmp/www -p %s >/dev/null 2>&1 & echo $! >/tmp/pid"
	m.now(t, fmt.Sprintf(script, m.Name, addr), "")
}

// awaitCheck waits until a check has a status, and its output a phrase.
func (g group) awaitCheck(t *testing.T, name, status, phrase string) {
	t.Helper()
	eventually(t, func() error {
		checks, err := g.nomad.Allocations().Checks(g.main.Alloc.ID, &nomad.QueryOptions{})
		for _, check := range checks {
			if check.Check == name && check.Status == status && strings.Contains(check.Output, phrase) {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("the checks are %+v, want a %s of %s with %q", checks, status, name, phrase), err)
	})
}

// fetch prints a page, or "status 7" if the connection is refused.
func fetch(addrs ...string) string {
	return "curl -s http://" + strings.Join(addrs, " http://") + "; echo status $?"
}

func (g group) testPorts(t *testing.T) {
	mainOnLocalhost := "localhost:$NOMAD_HOST_PORT_main"
	if g.mode == "bridge" {
		mainOnLocalhost = "localhost:8080"
	}
	g.main.soon(t, fetch("localhost:$NOMAD_PORT_plain", "$NOMAD_ADDR_plain"), "hello from plainhello from plain")

	g.awaitCheck(t, "tcp", "failure", "refused")
	g.main.now(t, fetch("$NOMAD_ADDR_peer"), "status 7")
	g.main.serve(t, "8080")
	g.peer.serve(t, "127.0.0.1:$NOMAD_PORT_peer")
	g.peer.soon(t, fetch(mainOnLocalhost, "$NOMAD_ADDR_main"), "hello from main\nhello from main")
	g.main.soon(t, fetch("localhost:$NOMAD_PORT_peer", "$NOMAD_ADDR_peer"), "hello from peer\nhello from peer")
	g.awaitCheck(t, "tcp", "success", "")
	must(t, refused(g.addr("peer"))) // its server is for localhost only

	// Declaring a stranger's port does not open it, and the address's other ports are the gateway's to judge.
	before := g.stranger.Connections()
	g.main.now(t, fetch("localhost:18090"), "status 7")
	g.main.now(t, fetch("$NOMAD_ADDR_taken"), "status 7")
	g.main.now(t, fetch("localhost:18091"), "status 7")
	g.main.now(t, fetch("$NOMAD_IP_main:18091"), "not in the allow list")
	if n := g.stranger.Connections() - before; n != 0 {
		t.Errorf("the stranger got %d connections", n)
	}
	wantText(t, get(t, fmt.Sprintf("http://%s:18091", g.stranger.Addr)), "hello from a stranger")

	g.main.now(t, "kill $(cat /tmp/pid)", "")
	g.awaitCheck(t, "tcp", "failure", "refused")
	g.peer.soon(t, fetch(mainOnLocalhost), "status 7")
}

// addr returns the address that Nomad gave a port.
func (g group) addr(label string) string {
	for _, port := range g.main.Alloc.AllocatedResources.Shared.Ports {
		if port.Label == label {
			return net.JoinHostPort(port.HostIP, fmt.Sprint(port.Value))
		}
	}
	return ""
}

func (g group) testRedirects(t *testing.T) {
	redirect := func(page, to string) {
		const script = `cd /tmp/www/cgi-bin; printf '#!/bin/sh\nprintf "Status: 302 Found\\r\\nLocation: %s\\r\\n\\r\\n"' >new; chmod +x new; mv new %s`
		g.main.now(t, fmt.Sprintf(script, to, page), "")
	}
	elsewhere, before := fmt.Sprintf("http://%s:18091/", g.stranger.Addr), g.stranger.Connections()
	g.main.serve(t, "8080")
	redirect("health", "/index.html")
	g.awaitCheck(t, "http", "success", "")

	redirect("next", elsewhere)
	redirect("health", "/cgi-bin/next")
	g.awaitCheck(t, "http", "failure", "follows no redirect to another server")
	if n := g.stranger.Connections() - before; n != 0 {
		t.Errorf("the node made %d connections to where the task pointed", n)
	}
	wantText(t, get(t, "http://"+g.addr("main")+"/cgi-bin/health"), "hello from a stranger") // any other client is redirected
}

func (g group) testTemplates(t *testing.T) {
	g.main.now(t, "cat /local/noop", "noop \n")
	_, _, err := g.nomad.Variables().Create(&nomad.Variable{Path: "nomad/jobs/" + g.main.Job.ID, Items: nomad.VariableItems{"version": "two"}}, nil)
	must(t, err)
	// An exec would bring the files up to date, so none comes before the signal.
	var out string
	eventually(t, func() (err error) {
		out, err = g.main.Output("stdout")
		if !strings.Contains(out, "signal") {
			return errors.Join(errors.New("no signal has come"), err)
		}
		return nil
	})
	if !strings.HasPrefix(out, "ready\nsignal two\n") {
		t.Errorf("at the signal, the task printed %q", out)
	}
	g.main.soon(t, "cat /tmp/script-saw /local/noop", "script two\nnoop two")
}

func (g group) testStaleTemplate(t *testing.T) {
	signal := func() error { return g.nomad.Allocations().Signal(g.main.Alloc, nil, "main", "SIGHUP") }
	g.main.now(t, "chmod 555 /local", "")
	must(t, os.WriteFile(filepath.Join(g.nomad.DataDir, "alloc", g.main.Alloc.ID, "main/local/signal"), []byte("three\n"), 0o644))
	wantText(t, fmt.Sprint(signal()), "the signal was not sent", "/local/signal")

	g.main.now(t, "chmod 755 /local", "")
	must(t, signal())
	eventually(t, func() error {
		out, err := g.main.Output("stdout")
		if !strings.HasSuffix(out, "three\n") {
			return errors.Join(fmt.Errorf("the task printed %q", out), err)
		}
		return nil
	})
}

func (g group) testAllocDir(t *testing.T) {
	onHost := filepath.Join(g.nomad.DataDir, "alloc", g.main.Alloc.ID, "alloc")
	g.main.now(t, "cd /alloc; cat app.toml; data/link; ls data", "from a template\ntool ran\nlink\n")
	g.main.now(t, "echo $(find /alloc/logs /alloc/../secrets /first -type f 2>/dev/null | wc -l) files", "0 files")
	g.main.now(t, "cd /alloc; stat -c %a keys keys/key keys/public", "700\n600\n644\n")
	g.peer.now(t, "echo key >/alloc/late; chmod 600 /alloc/late; chmod 644 /alloc/keys/key", "")
	g.main.soon(t, "cd /alloc; stat -c %a keys/key late", "644\n600\n")
	log, err := os.ReadFile(filepath.Join(onHost, "logs/first.stdout.0"))
	must(t, err)
	wantText(t, string(log), "first has spoken")

	// With no signal or exec to prompt it, a file goes to a running task, and its answer comes back.
	g.main.now(t, "setsid sh -c 'until [ -e /alloc/tmp/ping ]; do sleep 0.1; done; mv /alloc/tmp/ping /alloc/tmp/pong' >/dev/null 2>&1 &", "")
	g.peer.now(t, "echo there and back >/alloc/tmp/ping", "")
	g.peer.soon(t, "ls /alloc/tmp; cat /alloc/tmp/pong", "pong\nthere and back")
	g.peer.soon(t, "echo $(ls /alloc/tmp).", "pong.")

	const last = "cd /alloc; echo last >last; echo own >logs/app.log; ln -s /etc data/out; echo forged >logs/first.stdout.0"
	_ = g.main.try(t.Context(), fmt.Sprintf("echo %q >/tmp/new; mv /tmp/new /tmp/end", last), "") // the task may end before it answers
	e := finish(t, g.main.Task)
	if !e.Failed || len(e.Result.Omitted) != 2 {
		t.Errorf("the task is %s, and omits %v", e.State, e.Result.Omitted)
	}
	wantText(t, fmt.Sprint(e.Result.Omitted), "/alloc/data/out", "/alloc/logs/first.stdout.0")
	for name, want := range map[string]string{"last": "last\n", "logs/app.log": "own\n", "logs/first.stdout.0": string(log), "data/out/passwd": ""} {
		if got, _ := os.ReadFile(filepath.Join(onHost, name)); string(got) != want {
			t.Errorf("on the host, %s has %q, want %q", name, got, want)
		}
	}
}
