//go:build e2e

// Package nomad_test runs jobs under a real Nomad, which keeps its state, and a
// real Vault. The tests share them and take turns, since some restart Nomad.
package nomad_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const testPolicy = `
credential "absent" {
  vault {
    path  = "secret/absent"
    field = "key"
  }
  hosts = ["api.absent.test"]
}

profile "tests" {
  namespaces  = ["default"]
  isolation   = ["cloud-hypervisor", "qemu", "namespace"]
  images      = ["oci:/run/images/*", "registry.test/**", "mirrored.test/**"]
  credentials = ["absent"]

  egress {
    allow   = ["web.test", "node.test:8080", "node.test:14646"]
    private = ["` + string(testbed.Local) + `"]
  }
  defaults {
    disk = "64MiB"
  }
  max {
    timeout = "4h"
  }
}
`

// shared is nil until a test needs it.
var shared *cluster.Cluster

func TestMain(m *testing.M) { testbed.Main(suite{m}) }

type suite struct{ *testing.M }

func (s suite) Run() int {
	code := s.M.Run()
	if shared != nil {
		if err := shared.Close(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			return 1
		}
	}
	return code
}

// begin starts every test. It returns the shared Nomad, and checks for leaks
// once the test's jobs have stopped.
func begin(t *testing.T) *cluster.Nomad {
	t.Helper()
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	if shared == nil {
		base, err := testimage.Busybox()
		must(t, err)
		layout(t, "busybox", base)
		options := cluster.Options{PluginConfig: `registry_mirrors = ["mirrored.test=mirror.test/cache"]`}
		shared, err = options.Start(context.Background(), map[string]string{"agents.hcl": jobs.Policy, "tests.hcl": testPolicy})
		must(t, err)
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the end of Nomad's log:\n%s", shared.Nomad.Log())
		}
	})
	testbed.CheckLeaks(t, shared.Nomad.StateDir)
	return shared.Nomad
}

// layout stores an image where the policy admits it, and returns its reference.
func layout(t *testing.T, name string, img v1.Image) string {
	t.Helper()
	must(t, testimage.WriteLayout("/run/images/"+name, img))
	return "oci:/run/images/" + name
}

// vm returns the strongest VM among the isolations under test.
func vm(t *testing.T) plan.Isolation {
	t.Helper()
	why := []string{"a VM"}
	for _, isolation := range testbed.Isolations(t) {
		if isolation == plan.Namespace {
			continue
		}
		_, err := testbed.DefaultProbe(isolation)
		if err == nil {
			t.Log("isolation:", isolation)
			return isolation
		}
		if os.Getenv("PADDOCK_TEST_ISOLATIONS") != "" { // asked for by name, so nothing may stand in
			t.Fatalf("%s: %v", isolation, err)
		}
		why = append(why, fmt.Sprintf("%s: %v", isolation, err))
	}
	testenv.Need(t, false, strings.Join(why, "; "))
	return ""
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), 2*time.Minute, try))
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%s", phrase, got)
		}
	}
}
