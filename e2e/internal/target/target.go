// Package target lets one test of the command line run both on this machine and on Nomad.
package target

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Patience is how long anything may take, before scaling, until it counts as hung.
const Patience = 3 * time.Minute

// nodePolicy lets the namespace "sealed" run tasks that nobody may enter.
const nodePolicy = `
profile "tests" {
  namespaces = ["default"]
  isolation  = ["cloud-hypervisor", "qemu", "namespace"]
  images     = ["oci:/run/images/*"]

  egress {
    allow = ["web.test"]
    deny  = ["node-says-no.test"]
  }
}

profile "sealed" {
  namespaces = ["sealed"]
  isolation  = ["cloud-hypervisor", "qemu", "namespace"]
  images     = ["oci:/run/images/*"]
  exec       = false
}
`

var (
	stateDir string
	shared   *cluster.Cluster // nil until a test needs it
)

// Main is testbed.Main for packages that use this one.
func Main(m *testing.M) { testbed.Main(suite{m}) }

type suite struct{ *testing.M }

func (s suite) Run() int {
	var err error
	stateDir, err = os.MkdirTemp("", "paddock-e2e-")
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer os.RemoveAll(stateDir)
	defer os.Remove(sandbox.Host{StateDir: stateDir}.PublicKeyFile())
	code := s.M.Run()
	if err := CloseNomad(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}

// Image returns the reference of an image, which it builds once for each name.
func Image(t *testing.T, name string, build func() (v1.Image, error)) string {
	t.Helper()
	testenv.NeedRoot(t)
	dir := "/run/images/" + name
	if _, err := os.Stat(dir); err != nil {
		image, err := build()
		if err == nil {
			err = testimage.WriteLayout(dir, image)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return "oci:" + dir
}

// A Target is where a test's sandboxes run. None may be left at the test's end.
type Target struct {
	Isolation plan.Isolation
	// Nomad is nil on this machine.
	Nomad *cluster.Nomad

	paddock string
	flags   []string
}

// Local is this machine, under [testbed.AnyIsolation].
func Local(t *testing.T) Target {
	t.Helper()
	isolation := testbed.AnyIsolation(t, testbed.DefaultProbe)
	testbed.CheckLeaks(t, stateDir)
	return Target{Isolation: isolation, paddock: testbed.Paddock(t), flags: []string{"--state-dir", stateDir}}
}

// Nomad is a cluster, under [testbed.StrongestIsolation].
func Nomad(t *testing.T) Target {
	t.Helper()
	v := Target{Isolation: testbed.StrongestIsolation(t, testbed.DefaultProbe), paddock: testbed.Paddock(t), flags: []string{"--nomad"}}
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	if shared == nil {
		var err error
		shared, err = cluster.Start(context.Background(), map[string]string{"tests.hcl": nodePolicy})
		if err != nil {
			t.Fatal(err)
		}
	}
	v.Nomad = shared.Nomad
	t.Setenv("NOMAD_ADDR", v.Nomad.Address())
	testbed.CheckLeaks(t, v.Nomad.StateDir)
	return v
}

// CloseNomad ends the cluster of [Nomad], for a test that needs its ports. A later call of that starts another.
func CloseNomad() error {
	if shared == nil {
		return nil
	}
	err := shared.Close()
	shared = nil
	return err
}

// Each runs test in each target.
func Each(t *testing.T, test func(*testing.T, Target)) {
	t.Run("local", func(t *testing.T) { test(t, Local(t)) })
	t.Run("nomad", func(t *testing.T) { test(t, Nomad(t)) })
}

// Argv returns the command line of a paddock command that acts on the target.
func (v Target) Argv(command string, args ...string) []string {
	return slices.Concat([]string{v.paddock}, strings.Fields(command), v.flags, args)
}

// Sandbox returns the flags that start a small sandbox of an image, followed by more.
func (v Target) Sandbox(image string, more ...string) []string {
	return append([]string{"--isolation", string(v.Isolation), "--image", image, "--disk", "128MiB", "--memory", "512MiB"}, more...)
}

// Command prepares a command, which is killed if it hangs or outlasts the test's cleanup.
func Command(t *testing.T, argv ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), testbed.Scale(Patience))
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, argv[0], argv[1:]...)
}

// A Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Status         int

	t *testing.T
}

// Run runs a command to its end.
func Run(t *testing.T, cmd *exec.Cmd) Result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode(), t}
}

// Do runs a paddock command on the target.
func (v Target) Do(t *testing.T, command string, args ...string) Result {
	t.Helper()
	return Run(t, Command(t, v.Argv(command, args...)...))
}

// Want ends the test unless the command had the status, and wrote each of phrases.
func (r Result) Want(status int, phrases ...string) Result {
	r.t.Helper()
	lacks := func(phrase string) bool { return !strings.Contains(r.Stdout+r.Stderr, phrase) }
	if r.Status != status || slices.ContainsFunc(phrases, lacks) {
		r.t.Fatalf("got status %d, want %d and %q\nstdout: %.4096s\nstderr: %.4096s", r.Status, status, phrases, r.Stdout, r.Stderr)
	}
	return r
}
