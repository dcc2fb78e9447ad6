//go:build e2e

package build_test

import (
	"bufio"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

const countingPolicy = `
profile "tests" {
  namespaces = ["default"]
  isolation  = ["namespace"]
  images     = ["oci:/run/images/*"]
  egress {
    allow   = ["count.example.com:80"]
    private = ["10.99.0.0/16"]
  }
}`

func TestBuildsOfOneThingOnTwoNodesAreOneBuild(t *testing.T) {
	withoutVMs(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	base := busybox(t)
	var runs atomic.Int32
	var gate sync.RWMutex // while it is locked, no step ends
	counter := testbed.Local.Host(t, "count.example.com")
	must(t, counter.ServeHTTP(80, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		runs.Add(1)
		gate.RLock()
		defer gate.RUnlock()
	})))
	must(t, target.CloseNomad())
	c, err := cluster.Options{Nodes: 2, MemoryMiB: 4096}.Start(t.Context(), map[string]string{"tests.hcl": countingPolicy})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	for _, node := range c.Nodes {
		must(t, node.Resolve(t, counter))
	}
	_, _, err = c.Nomad.Operator().SchedulerSetConfiguration(&nomad.SchedulerConfiguration{SchedulerAlgorithm: nomad.SchedulerAlgorithmSpread}, nil)
	must(t, err)
	t.Setenv("NOMAD_ADDR", c.Nomad.Address())

	// start begins a build. Its first function waits until that has chosen its node, and its second for its output.
	start := func(dockerfile string) (awaitNode func(), wait func() string) {
		cmd := target.Command(t, testbed.Paddock(t), "build", "--nomad", "-t", "app", "--isolation", "namespace", "--disk", "64MiB",
			"--cpus", "0.3", // so that three fit on a node of one core
			"--base", "base="+base, "--allow", "count.example.com:80", contextOf(t, "Dockerfile", dockerfile))
		stderr, err := cmd.StderrPipe()
		must(t, err)
		must(t, cmd.Start())
		lines, output := bufio.NewScanner(stderr), ""
		read := func(until string) {
			for !strings.Contains(output, until) && lines.Scan() {
				output += lines.Text() + "\n"
			}
		}
		return func() { read("RUN wget") }, func() string {
			read("\x00")
			if err := cmd.Wait(); err != nil {
				t.Fatalf("%v: %s", err, output)
			}
			return output
		}
	}
	// overlap starts a second build while the step of a first runs, and returns the second's output.
	overlap := func(first, second string, between func()) string {
		gate.Lock()
		release := sync.OnceFunc(gate.Unlock)
		defer release()
		_, waitFirst := start(first)
		must(t, testbed.Await(t.Context(), target.Patience, func() error {
			if runs.Load() == 0 {
				return fmt.Errorf("no step has run of %q", first)
			}
			return nil
		}))
		between()
		awaitNode, waitSecond := start(second)
		awaitNode()
		release()
		waitFirst()
		return waitSecond()
	}
	wantRuns := func(want int32, output, phrase string) {
		t.Helper()
		if got := runs.Swap(0); got != want || !strings.Contains(output, phrase) {
			t.Errorf("the step ran %d times, want %d and %q:\n%s", got, want, phrase, output)
		}
	}
	file := func(name string) string { return "FROM base\nRUN wget -q -O /" + name + " http://count.example.com/\n" }

	// The control: Nomad spreads two files that have the same step.
	wantRuns(2, overlap(file("control"), file("control")+"# another file\n", func() {}), "paddock: record")
	wantRuns(1, overlap(file("late"), file("late"), func() {}), "paddock: joining the same build")

	var waits []func() string
	for range 3 {
		_, wait := start(file("together"))
		waits = append(waits, wait)
	}
	var output strings.Builder
	for _, wait := range waits {
		output.WriteString(wait())
	}
	wantRuns(1, output.String(), "paddock: cached")

	closeBusyNode := func() {
		running, _, err := c.Nomad.Allocations().List(&nomad.QueryOptions{Filter: `ClientStatus == "running"`})
		must(t, err)
		if len(running) != 1 {
			t.Fatalf("%d allocations are running", len(running))
		}
		_, err = c.Nomad.Nodes().ToggleEligibility(running[0].NodeID, false, nil)
		must(t, err)
	}
	wantRuns(2, overlap(file("closed"), file("closed"), closeBusyNode), "paddock: not joining the same build")
}
