//go:build e2e

package audit

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// held returns what a pattern finds in the descriptions of a supervisor's descriptors.
func held(t *testing.T, run *local.Run, pattern string) (found []string) {
	t.Helper()
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", run.PID("supervisor")))
	must(t, err)
	for _, path := range paths {
		info, _ := os.ReadFile(path) // it may have been closed
		if m := regexp.MustCompile("(?s)" + pattern).FindSubmatch(info); m != nil {
			found = append(found, string(m[1]))
		}
	}
	if len(found) == 0 {
		t.Fatalf("the supervisor holds nothing like %q", pattern)
	}
	return found
}

func TestSandboxesShareProbes(t *testing.T) {
	isolation := needNamespace(t)
	first, second := sleeper(t, isolation), sleeper(t, isolation)
	const link = `link_id:\s+(\d+).*tp_name:\s+sys_exit`
	same(t, "links to sys_exit", held(t, second, link), held(t, first, link))
	first.Shell(t, "touch /first")

	// The one that attached them dies without a word, and the other goes on.
	ring, err := strconv.Atoi(held(t, first, `map_type:\s+27\n.*max_entries:\s+1048576\n.*map_id:\s+(\d+)`)[0])
	must(t, err)
	must(t, syscall.Kill(first.PID("supervisor"), syscall.SIGKILL))
	first.Wait()
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		m, err := ebpf.NewMapFromID(ebpf.MapID(ring))
		if err != nil {
			return nil
		}
		return fmt.Errorf("the dead sandbox's ring is still there (%w)", m.Close())
	}))

	second.Shell(t, "touch /second")
	must(t, second.Process.Signal(syscall.SIGTERM))
	second.Expect(record.Exited, 143)
	var files []string
	for _, e := range second.Events(record.TypeFile) {
		files = append(files, e.Path)
	}
	same(t, "the second sandbox's files", files, []string{"/second"})
}

// impersonate has a shell of the host enter the cgroup of the run's "gateway" or
// "machine", and there run a script. It returns the script's output.
func impersonate(t *testing.T, run *local.Run, part, script string) string {
	t.Helper()
	groups, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", run.PID(part)))
	must(t, err)
	_, group, _ := strings.Cut("\n"+string(groups), "\n0::")
	tree := "/sys/fs/cgroup/unified"
	if _, err := os.Stat(tree); err != nil {
		tree = "/sys/fs/cgroup"
	}
	door := filepath.Join(tree, strings.TrimSpace(group), "cgroup.procs")
	output, _ := exec.CommandContext(t.Context(), "bash", "-c", `echo $$ >"$0" && echo entered && `+script, door).CombinedOutput()
	return string(output)
}

func expectTripwire(t *testing.T, run *local.Run, reason string) {
	t.Helper()
	run.Expect(record.Killed, 137, "tripwire: "+reason)
	if events := run.Events(record.TypeTripwire); len(events) != 1 || events[0].Reason != reason || events[0].Source != record.Host {
		t.Errorf("got the tripwire events %+v, want one that says %q", events, reason)
	}
}

func TestTripwireOnProgram(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		part, who := "machine", "the VMM or agent"
		if isolation == plan.Namespace {
			part, who = "gateway", "the gateway"
		}
		run := sleeper(t, isolation, "--audit", "off")
		if output := impersonate(t, run, part, "exec /bin/echo ran"); output != "entered\n" {
			t.Errorf("the program was not killed before it ran: %q", output)
		}
		expectTripwire(t, run, who+` started the program "echo"`)
	})
}

func TestTripwireOnDial(t *testing.T) {
	isolation := needNamespace(t)
	host := testbed.Internet.Host(t, "allowed.test")
	must(t, host.ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") })))
	dial := func(port int) string { return fmt.Sprintf("exec 3<>/dev/tcp/%s/%d", host.Addr, port) }

	run := sleeper(t, isolation, "--allow", "allowed.test")
	fetch := func() {
		output, _ := run.Shell(t, "wget -q -O - http://allowed.test")
		contains(t, output, "hello")
	}
	fetch()
	// A dial that comes just after its permit has gone is refused, and forgiven.
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		if output := impersonate(t, run, "gateway", dial(80)); !strings.Contains(output, "not permitted") {
			return fmt.Errorf("the permit is still there: %s", output)
		}
		return nil
	}))
	await(t, run, record.TypeNet, "the kernel refused")
	fetch()

	impersonate(t, run, "gateway", dial(81))
	expectTripwire(t, run, "the gateway tried to use the network without a permit")
	if !slices.ContainsFunc(run.Events(record.TypeNet), func(e record.Event) bool {
		return e.Port == 81 && e.Verdict == record.Deny && e.Code == plan.DenyFirewall
	}) {
		t.Error("the log does not say where it dialled")
	}

	// The machine is forgiven nothing.
	run = sleeper(t, isolation, "--allow", "allowed.test")
	fetch()
	impersonate(t, run, "machine", dial(80))
	expectTripwire(t, run, "the VMM or agent tried to use the network without a permit")
}
