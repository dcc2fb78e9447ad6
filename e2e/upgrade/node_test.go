//go:build e2e

package upgrade_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const nodePolicy = `
credential "api" {
  vault { path = "secret/api" }
  hosts = ["api.test"]
}

profile "tests" {
  namespaces  = ["default"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*"]
  credentials = ["api"]

  egress { allow = ["web.test"] }
}`

// A node is a cluster whose plugin is a file of the test's own.
type node struct {
	*cluster.Cluster
	built, installed string // paths
	releases, jobs   int64  // how many so far
}

func startNode(t *testing.T) *node { return startNodeFrom(t, testbed.Paddock(t)) }

// startNodeFrom starts a node whose first release is the given program.
func startNodeFrom(t *testing.T, first string) *node {
	n := &node{built: testbed.Paddock(t)}
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	dir, err := os.MkdirTemp("/var/tmp", "paddock-upgrade-") // /tmp may be noexec
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	n.installed = filepath.Join(dir, "paddock")
	n.installFrom(t, first)

	t.Setenv("PADDOCK_BIN", n.installed)
	n.Cluster, err = cluster.Start(t.Context(), map[string]string{"tests.hcl": nodePolicy})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of Nomad's log:\n%s", n.Nomad.Log())
		}
		must(t, n.Close())
	})
	t.Setenv("NOMAD_ADDR", n.Nomad.Address())
	must(t, n.Vault.Run(t.Context(), `set -e
		"$PADDOCK" vault init --policy "$POLICY" --node 127.0.0.1 --apply
		vault kv put secret/api key="$SECRET"`, "PADDOCK="+n.built, "POLICY="+n.Nomad.Policy, "SECRET="+secret))
	return n
}

// install renames the next release over the plugin, as a package manager does. Each is
// the built program with one more byte at its end.
func (n *node) install(t *testing.T) { n.installFrom(t, n.built) }

func (n *node) installFrom(t *testing.T, program string) {
	t.Helper()
	n.releases++
	built, err := os.Open(program)
	must(t, err)
	defer built.Close()
	// A child that was forked meanwhile would hold the file open for writing, and so busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	next, err := os.OpenFile(n.installed+".new", os.O_WRONLY|os.O_CREATE, 0o755)
	must(t, err)
	size, err := io.Copy(next, built)
	must(t, errors.Join(err, next.Truncate(size+n.releases), next.Close(), os.Rename(next.Name(), n.installed)))
}

// releaseOf says which release a process is running.
func (n *node) releaseOf(t *testing.T, pid int) int64 {
	t.Helper()
	built, err := os.Stat(n.built)
	must(t, err)
	// A gateway is mounted from a directory that is named after the file that it came out of, and a supervisor runs from it.
	mounts, err := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", pid))
	must(t, err)
	program, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	must(t, err)
	programs := regexp.MustCompile(`(?m)/programs-\w+-(\w+)-\w+/\S+/(paddock-supervisor$|paddock-gateway /paddock-gateway )`)
	if origin := programs.FindStringSubmatch(program + "\n" + string(mounts)); origin != nil {
		size, err := strconv.ParseInt(origin[1], 16, 64)
		must(t, err)
		return size - built.Size()
	}
	running, err := os.Stat(fmt.Sprintf("/proc/%d/exe", pid))
	must(t, err)
	return running.Size() - built.Size()
}

func (n *node) plugin(t *testing.T) int {
	t.Helper()
	pid, err := n.Nomad.PluginPID()
	must(t, err)
	return pid
}

func (n *node) restartPlugin(t *testing.T) { must(t, n.Nomad.KillPlugin(t.Context())) }

func (n *node) restartNomad(t *testing.T) {
	n.Nomad.StopClient(syscall.SIGTERM)
	must(t, n.Nomad.StartClient(t.Context()))
}

// paddock runs a command on the cluster.
func (n *node) paddock(t *testing.T, command string, args ...string) target.Result {
	t.Helper()
	return target.Run(t, target.Command(t, append([]string{n.built, command, "--nomad"}, args...)...))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), target.Patience, try))
}

func lacking(got, phrase string) error {
	if !strings.Contains(got, phrase) {
		return fmt.Errorf("%q is missing from:\n%s", phrase, got)
	}
	return nil
}
