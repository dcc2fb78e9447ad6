package testbed

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/node"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// Main runs a package's tests in a testbed and exits. Without root there is no
// testbed, and every function here that takes a test ends it as testenv.Need does.
func Main(m interface{ Run() int }) {
	if os.Geteuid() == 0 {
		if err := Enter(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	}
	os.Exit(m.Run())
}

// Paddock returns the path of the binary under test.
func Paddock(t testing.TB) string {
	t.Helper()
	testenv.NeedRoot(t)
	path, err := Binary()
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// Host adds a host to the network for the length of a test.
func (n Network) Host(t testing.TB, name string) *Host {
	t.Helper()
	testenv.NeedRoot(t)
	h, err := n.AddHost(name)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(h.Close)
	return h
}

// CheckLeaks fails the test if, at its end, anything is left of a sandbox made
// under stateDir from now on. Call it first, so that other cleanups run before it.
func CheckLeaks(t testing.TB, stateDir string) {
	t.Helper()
	testenv.NeedRoot(t)
	w, err := NewWatch(stateDir)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		defer w.Close()
		if err := w.Check(context.Background()); err != nil {
			t.Error(err)
		}
	})
}

// A Probe returns an isolation's version, or why it cannot run on this machine.
type Probe func(plan.Isolation) (version string, err error)

// DefaultProbe is the Probe of a host with default settings.
func DefaultProbe(isolation plan.Isolation) (string, error) {
	return node.IsolationVersion(sandbox.Host{}, isolation)
}

// Isolations returns the isolations under test: those in the comma-separated
// PADDOCK_TEST_ISOLATIONS, or else all.
func Isolations(t testing.TB) []plan.Isolation {
	t.Helper()
	var named []plan.Isolation
	for name := range strings.FieldsSeq(strings.ReplaceAll(os.Getenv("PADDOCK_TEST_ISOLATIONS"), ",", " ")) {
		if !slices.Contains(plan.Isolations(), plan.Isolation(name)) {
			t.Fatalf("PADDOCK_TEST_ISOLATIONS names %q, which is not one of %v", name, plan.Isolations())
		}
		named = append(named, plan.Isolation(name))
	}
	if named == nil {
		return plan.Isolations()
	}
	return named
}

// NeedIsolation ends the test unless the isolation can run here. One that was
// asked for by name must. Otherwise Cloud Hypervisor, which needs hardware that
// many machines lack, may always be skipped.
func NeedIsolation(t testing.TB, isolation plan.Isolation, probe Probe) {
	t.Helper()
	testenv.NeedRoot(t)
	_, err := probe(isolation)
	switch {
	case err == nil:
	case strings.Contains(os.Getenv("PADDOCK_TEST_ISOLATIONS"), string(isolation)):
		t.Fatalf("PADDOCK_TEST_ISOLATIONS names %s, which cannot run here: %v", isolation, err)
	case isolation == plan.CloudHypervisor:
		t.Skipf("%s cannot run here: %v", isolation, err)
	default:
		testenv.Need(t, false, fmt.Sprintf("%s: %v", isolation, err))
	}
}

// AnyIsolation returns the isolation for a test that any will do for. That is namespace,
// the quickest, if it is under test, and otherwise the first of those that are.
func AnyIsolation(t testing.TB, probe Probe) plan.Isolation {
	t.Helper()
	isolations := Isolations(t)
	isolation := isolations[0]
	if slices.Contains(isolations, plan.Namespace) {
		isolation = plan.Namespace
	}
	NeedIsolation(t, isolation, probe)
	return isolation
}

// StrongestIsolation returns the strongest of the isolations under test. QEMU takes the
// place of a Cloud Hypervisor that cannot run here, unless that was asked for by name.
func StrongestIsolation(t testing.TB, probe Probe) plan.Isolation {
	t.Helper()
	isolation := slices.MinFunc(Isolations(t), func(a, b plan.Isolation) int {
		return slices.Index(plan.Isolations(), a) - slices.Index(plan.Isolations(), b)
	})
	if _, err := probe(isolation); err != nil && os.Getenv("PADDOCK_TEST_ISOLATIONS") == "" {
		isolation = plan.QEMU
	}
	NeedIsolation(t, isolation, probe)
	t.Log("isolation:", isolation)
	return isolation
}

// EachIsolation runs test as a subtest for each isolation under test.
func EachIsolation(t *testing.T, probe Probe, test func(*testing.T, plan.Isolation)) {
	t.Helper()
	for _, isolation := range Isolations(t) {
		t.Run(string(isolation), func(t *testing.T) {
			NeedIsolation(t, isolation, probe)
			test(t, isolation)
		})
	}
}
