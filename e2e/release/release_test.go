//go:build e2e && slow

// Package release_test builds a release from a clone of the last commit, installs it
// as the manual says, and runs the demo's job. Only the testbed sees what it installs.
package release_test

import (
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/demojob"
	"github.com/paddock-sandbox/paddock/e2e/internal/manual"
	"github.com/paddock-sandbox/paddock/e2e/internal/sysoverlay"
	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	plugin = "/usr/lib/paddock/plugins/paddock"
	// The versions that the manual installs.
	older, newer = "0.1.0", "0.1.1"
)

// manualDir holds the manual that the tests follow.
var manualDir = "../.."

func TestMain(m *testing.M) {
	if os.Getenv(insideVariable) != "" {
		os.Exit(m.Run())
	}
	testbed.Main(m)
}

func TestSlowRelease(t *testing.T) {
	for _, program := range []string{"git", "make", "go", "apt-get", "nomad", "vault"} {
		testenv.NeedProgram(t, program)
	}
	testbed.NeedIsolation(t, plan.QEMU, testbed.DefaultProbe)
	t.Setenv("PADDOCK_KERNEL", "") // each installation must find its own

	clone := newClone(t)
	downloads := clone.dist(t, older)
	upgrade := clone.dist(t, newer)
	if changed := clone.sh(t, "git status --porcelain --ignored -- . ':!.tools' ':!dist-*'"); changed != "" {
		t.Errorf("make dist changed the checkout:\n%s", changed)
	}

	t.Run("clone", func(t *testing.T) {
		clone.sh(t, "make build")
		demo(t, startCluster(t, filepath.Join(string(clone), "bin/paddock")))
	})

	t.Run("archive", func(t *testing.T) {
		newMachine(t)
		follow(t, downloads, "tar -xzf")
		binary, err := elf.Open(plugin)
		must(t, err)
		defer binary.Close()
		if binary.Section(".interp") != nil {
			t.Error("the binary is not static")
		}
		demo(t, startCluster(t, plugin))
	})

	t.Run("package", func(t *testing.T) {
		newMachine(t)
		follow(t, downloads, "sha256sum --check")
		sh(t, `test -z "$(dpkg --verify paddock)"; cd /usr/share/doc/paddock; test -s docs/production.md
			grep -q 'GNU GENERAL PUBLIC' /usr/lib/paddock/kernel/LICENSE; grep -q '^Built-Using: linux' /usr/lib/paddock/kernel/SOURCE
			paddock policy check --policy jobs/policy.hcl jobs/agent.nomad.hcl`)
		files := sh(t, "dpkg --listfiles paddock | grep paddock")

		t.Run("demo, upgrade and rollback", func(t *testing.T) {
			c := startCluster(t, plugin)
			demo(t, c)
			first := startCounter(t, c.Nomad, "default", "first")
			install(t, c.Nomad, upgrade, newer)
			second := startCounter(t, c.Nomad, "default", "second")
			install(t, c.Nomad, downloads, older)
			finishCounter(t, c.Nomad, first)
			finishCounter(t, c.Nomad, second)
		})

		sh(t, "touch /var/lib/paddock/node.key; apt-get purge -y paddock; test -e /var/lib/paddock/node.key")
		for file := range strings.FieldsSeq(files) {
			if _, err := os.Lstat(file); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("%s outlasts a purge", file)
			}
		}
	})
}

// newMachine makes the testbed a machine on which anything may be installed.
func newMachine(t *testing.T) {
	sysoverlay.System(t, "/usr", "/var/cache", "/var/log")
	t.Setenv("PATH", "/usr/bin:"+os.Getenv("PATH"))
	sh(t, "rm -f /etc/dpkg/dpkg.cfg.d/*") // where containers leave documentation out
}

// follow runs a block of the manual in a directory.
func follow(t *testing.T, dir, phrase string, edits ...string) target.Result {
	t.Helper()
	edited, err := block(t, phrase).Edit(edits...)
	must(t, err)
	cmd := target.Command(t, edited.Argv()...)
	cmd.Dir = dir
	return target.Run(t, cmd).Want(0)
}

// block returns the one block that has a phrase, among the pages that set up a node.
func block(t *testing.T, phrase string) manual.Block {
	t.Helper()
	pages, err := manual.Read(manualDir)
	must(t, err)
	setUp := manual.Page{Name: "set-up"}
	for _, name := range []string{"first-day-ops", "first-day-vault", "production"} {
		setUp.Blocks = append(setUp.Blocks, pages.Page(name).Blocks...)
	}
	found, err := manual.Manual{setUp}.Find(setUp.Name, phrase)
	must(t, err)
	return found
}

func startCluster(t *testing.T, binary string) *cluster.Cluster {
	t.Setenv("PADDOCK_BIN", binary)
	t.Setenv("PADDOCK_TEST_ISOLATIONS", "qemu,namespace") // the demo's job always gets a VM
	c, err := cluster.Start(t.Context(), map[string]string{"agents.hcl": jobs.Policy, "counters.hcl": counterPolicy})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func demo(t *testing.T, c *cluster.Cluster) {
	world, err := demojob.NewWorld(t.Context(), c.Vault)
	must(t, err)
	defer world.Close()
	run, err := world.Run(t.Context(), c.Nomad, plan.QEMU)
	must(t, err)
	for _, claim := range run.Check(t.Context()) {
		if claim.Err != nil {
			t.Errorf("%s: %v", claim.Text, claim.Err)
		}
	}
}

// install replaces the package, and restarts Nomad as systemd would.
func install(t *testing.T, nomad *cluster.Nomad, dir, version string) {
	follow(t, dir, "--allow-downgrades", newer, version, "sudo systemctl restart nomad", "")
	nomad.StopClient(syscall.SIGINT)
	must(t, nomad.StartClient(t.Context()))
	awaitVersion(t, nomad, version)
}

func awaitVersion(t *testing.T, nomad *cluster.Nomad, version string) {
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		node, err := nomad.Node()
		if err == nil && node.Attributes["driver.paddock.version"] != version {
			err = fmt.Errorf("the node has version %s, not %s", node.Attributes["driver.paddock.version"], version)
		}
		return err
	}))
}

func sh(t *testing.T, script string, args ...string) string {
	t.Helper()
	return target.Run(t, target.Command(t, append([]string{"sh", "-ec", script, "sh"}, args...)...)).Want(0).Stdout
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
