//go:build e2e

package egress_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"github.com/vishvananda/netlink"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// The profile is as careless as one can be: every port of every private range in use.
const nodePolicy = `
profile "careless" {
  namespaces = ["default"]
  isolation  = ["cloud-hypervisor", "qemu", "namespace"]
  images     = [%q]
  egress {
    allow   = ["*.test:*"]
    private = ["127.0.0.0/8", "10.0.0.0/8"]
  }
  defaults {
    disk = "64MiB"
  }
}`

const nomadJob = `
job %q {
  type = "batch"
  group "group" {
    restart { attempts = 0 }
    reschedule { attempts = 0 }
    %s
    task "task" {
      driver = "paddock"
      config {
        image     = %q
        isolation = %q
        command   = "sh"
        args      = ["-c", %q]
        egress { allow = ["*.allowed.test:*"] }
      }
      resources {
        cpu    = 5000
        memory = 256
      }
    }
  }
}`

const checkedService = `
network {
  mode = %q
  port "web" { to = 8080 }
}
service {
  name     = "web"
  provider = "nomad"
  port     = "web"
  check {
    type     = "http"
    path     = "/"
    interval = "1s"
    timeout  = "5s"
  }
}`

func TestUnderNomad(t *testing.T) {
	hostSide(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	c, err := cluster.Start(context.Background(), map[string]string{"careless.hcl": fmt.Sprintf(nodePolicy, curlImage(t))})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of Nomad's log:\n%s", c.Nomad.Log())
		}
		must(t, c.Close())
	})
	website(t, testbed.Internet, "web.allowed.test")

	t.Run("denials are task events", func(t *testing.T) {
		first, second := website(t, testbed.Internet, "first.test"), website(t, testbed.Internet, "second.test")
		e := finish(t, submit(t, c.Nomad, "", "for url in http://first.test https://first.test https://second.test https://web.allowed.test; do curl -s $url; done"))
		wantText(t, e.Stdout, "hello from web.allowed.test", `add egress { allow = ["first.test"] } to the job`)
		for host, want := range map[string]int{"first.test": 1, "second.test": 1, "web.allowed.test": 0} {
			if got := strings.Count(e.String(), "Egress: deny "+host); got != want {
				t.Errorf("%d events about %s, want %d: %s", got, host, want, e.State)
			}
		}
		wantUntouched(t, first)
		wantUntouched(t, second)
	})
	t.Run("Vault and Nomad are closed", func(t *testing.T) { testControlPlane(t, c) })
	t.Run("host mode", func(t *testing.T) { testService(t, c.Nomad, "host") })
	t.Run("bridge mode", func(t *testing.T) {
		enableBridge(t, c.Nomad)
		testService(t, c.Nomad, "bridge")
	})
}

func submit(t *testing.T, n *cluster.Nomad, group, script string) *cluster.Task {
	t.Helper()
	name := strings.ReplaceAll(t.Name(), "/", "-")
	isolation := testbed.AnyIsolation(t, testbed.DefaultProbe)
	job, err := n.Submit(fmt.Sprintf(nomadJob, name, group, curlImage(t), isolation, script), nil)
	must(t, err)
	tasks, err := job.Tasks(t.Context(), 1)
	must(t, err)
	return tasks[0]
}

func finish(t *testing.T, task *cluster.Task) cluster.Ending {
	t.Helper()
	e, err := task.Wait(t.Context())
	must(t, err)
	return e
}

func testControlPlane(t *testing.T, c *cluster.Cluster) {
	resolve(t, "loopback.allowed.test", netip.MustParseAddr("127.0.0.1"))
	// Stand-ins count connections: on another of this node's addresses, and on another node.
	node, peer := testbed.Local.Host(t, "node.allowed.test"), privatePeer(t, "peer.allowed.test")
	vault := netip.MustParseAddrPort(strings.TrimPrefix(c.Vault.Address(), "http://")).Port()
	agent := netip.MustParseAddrPort(strings.TrimPrefix(c.Nomad.Address(), "http://")).Port()

	var script strings.Builder
	var closed []string
	for _, port := range []uint16{vault, agent, 4646, 4647} {
		must(t, node.ServeHTTP(port, greeting(node.Name)))
		closed = append(closed, fmt.Sprint("loopback.allowed.test:", port), fmt.Sprint(node.Name, ":", port))
		if port != vault {
			must(t, peer.ServeHTTP(port, greeting(peer.Name)))
			closed = append(closed, fmt.Sprint(peer.Name, ":", port))
		}
	}
	for _, h := range []*testbed.Host{node, peer} {
		must(t, h.ServeHTTP(80, greeting(h.Name)))
	}
	for _, endpoint := range append(closed, node.Name, peer.Name) {
		fmt.Fprintf(&script, "curl -s http://%s/v1/status/leader; ", endpoint)
	}

	e := finish(t, submit(t, c.Nomad, "", script.String()))
	if got := strings.Count(e.Stdout, "belongs to Vault or Nomad"); got != len(closed) {
		t.Errorf("%d of %v were refused:\n%s", got, closed, e.Stdout)
	}
	for _, h := range []*testbed.Host{node, peer} {
		wantText(t, e.Stdout, "hello from "+h.Name)
		if n := h.Connections(); n != 1 {
			t.Errorf("%s saw %d connections, want the one to port 80", h.Name, n)
		}
	}
}

// privatePeer returns a host with a private address that is not this machine's.
func privatePeer(t *testing.T, name string) *testbed.Host {
	t.Helper()
	h := testbed.Internet.Host(t, name)
	h.Addr = addToVeth(t, h, "10.98.0.1/24", "10.98.0.2/24")
	resolve(t, name, h.Addr)
	return h
}

// testService runs a server that is unhealthy until a host it may reach tells it to start.
func testService(t *testing.T, n *cluster.Nomad, mode string) {
	signal := testbed.Internet.Host(t, "signal.allowed.test")
	task := submit(t, n, fmt.Sprintf(checkedService, mode),
		"until curl -fso /tmp/index.html https://signal.allowed.test; do sleep 0.2; done; exec httpd -f -h /tmp -p $NOMAD_PORT_web")
	t.Cleanup(func() {
		must(t, task.Job.Stop())
		_, err := task.Wait(context.Background())
		must(t, err)
	})
	_, err := task.Await(t.Context(), cluster.State.Running)
	must(t, err)

	awaitCheck(t, n, task, "failure")
	must(t, signal.ServeHTTPS(443, greeting(signal.Name)))
	awaitCheck(t, n, task, "success")
	eventually(t, func() error {
		services, _, err := n.Allocations().Services(task.Alloc.ID, nil)
		if err != nil || len(services) != 1 {
			return errors.Join(fmt.Errorf("%d services are registered", len(services)), err)
		}
		wantText(t, get(t, fmt.Sprintf("http://%s:%d", services[0].Address, services[0].Port)), "hello from "+signal.Name)
		return nil
	})
}

func awaitCheck(t *testing.T, n *cluster.Nomad, task *cluster.Task, want string) {
	t.Helper()
	eventually(t, func() error {
		checks, err := n.Allocations().Checks(task.Alloc.ID, &nomad.QueryOptions{})
		for _, check := range checks {
			if check.Status == want {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("the checks are %+v, want a %s", checks, want), err)
	})
}

// enableBridge gives the client the distribution's CNI plugins. Debian's builds do
// not know their version, which Nomad asks for, so a script answers that for them.
func enableBridge(t *testing.T, n *cluster.Nomad) {
	t.Helper()
	installed(t, "/usr/sbin/iptables")
	const wrapper = "#!/bin/sh\n[ \"$1\" != --version ] || exec echo CNI plugin v%s\nexec %s\n"
	version := strings.FieldsFunc(onHost(t, "", "dpkg-query", "-Wf", "${Version}", "containernetworking-plugins"),
		func(r rune) bool { return strings.ContainsRune("+-~", r) })[0]
	for _, plugin := range allInstalled(t, "/usr/lib/cni/", "bridge", "firewall", "host-local", "loopback", "portmap") {
		must(t, os.WriteFile(filepath.Join(n.Dir, "cni", filepath.Base(plugin)), fmt.Appendf(nil, wrapper, version, plugin), 0o755))
	}
	n.StopClient(syscall.SIGTERM)
	must(t, n.StartClient(t.Context()))

	const cache = "/var/lib/cni"
	_, missing := os.Stat(cache)
	t.Cleanup(func() {
		if errors.Is(missing, fs.ErrNotExist) {
			defer os.RemoveAll(cache)
		}
		bridge, err := netlink.LinkByName("nomad")
		must(t, err)
		// Nomad unplugs the allocation a moment after its task has ended.
		eventually(t, func() error {
			links, err := netlink.LinkList()
			for _, link := range links {
				if link.Attrs().MasterIndex == bridge.Attrs().Index {
					return fmt.Errorf("%s is still on the bridge", link.Attrs().Name)
				}
			}
			return err
		})
		must(t, netlink.LinkDel(bridge))
	})
}
