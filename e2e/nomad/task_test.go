//go:build e2e

package nomad_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/demojob"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/supervisor/machine"
	"github.com/paddock-sandbox/paddock/internal/sys/version"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestExampleAgentUsesAKeyItNeverHolds(t *testing.T) {
	nomad := begin(t)
	isolation := vm(t)
	world, err := demojob.NewWorld(t.Context(), shared.Vault)
	must(t, err)
	defer world.Close()
	run, err := world.Run(t.Context(), nomad, isolation)
	must(t, err)
	for _, claim := range run.Check(t.Context()) {
		if claim.Err != nil {
			t.Errorf("not so that %s: %v", claim.Text, claim.Err)
		}
	}
	wantText(t, run.String(), "its record is "+run.Record, "paste.attacker.test")
	t.Logf("stdout:\n%s", run.Stdout)
}

func TestNodeAdvertisesItsIsolations(t *testing.T) {
	var host sandbox.Host
	node, err := begin(t).Node()
	must(t, err)
	if os.Getenv("PADDOCK_TEST_ISOLATIONS") == string(plan.Namespace) {
		host.Kernel = cluster.NoKernel
	}
	var ready []string
	for _, isolation := range plan.Isolations() {
		want, err := machine.Version(t.Context(), isolation, host)
		if err == nil {
			ready = append(ready, string(isolation))
		} else {
			wantText(t, node.Drivers["paddock"].HealthDescription, "No "+string(isolation), strings.ReplaceAll(err.Error(), "\n", "; "))
		}
		if got := node.Attributes["driver.paddock.isolation."+string(isolation)]; got != want || (got == "") != (err != nil) {
			t.Errorf("%s is advertised as %q, and probes as %q, %v", isolation, got, want, err)
		}
	}
	for key, want := range map[string]string{"isolations": strings.Join(ready, ","), "version": version.Version} {
		if got := node.Attributes["driver.paddock."+key]; got != want {
			t.Errorf("%s is %q, want %q", key, got, want)
		}
	}
}

func TestTaskSeesItsFilesAndNoSecrets(t *testing.T) {
	begin(t)
	var templates strings.Builder
	for _, file := range []string{"local/mark-local", "../alloc/data/mark-data", "secrets/mark-secrets", "private/mark-private"} {
		fmt.Fprintf(&templates, "template {\ndata = \"x\"\ndestination = %q\n}\n", file)
	}
	parent := job{
		job:  `parameterized { payload = "required" }`,
		task: templates.String() + `dispatch_payload { file = "payload" }`,
		script: `cat $NOMAD_TASK_DIR/payload; env | grep SECRETS
			find / -path /proc -prune -o -path /sys -prune -o \( -name 'mark-*' -o -name '*.fifo' -o -name api.sock \) -print | sort`,
	}.submit(t)
	child, err := parent.Dispatch([]byte("the payload\n"))
	must(t, err)

	e := tasksOf(t, child, 1)[0].wait()
	wantSuccess(t, e)
	if want := "the payload\n/alloc/data/mark-data\n/local/mark-local\n"; e.Stdout != want {
		t.Errorf("the task sees\n%s\nwant\n%s", e.Stdout, want)
	}
}

func TestRunningTaskAnswersTheOperator(t *testing.T) {
	nomad := begin(t)
	k := job{isolation: vm(t), script: "trap 'echo hung up' HUP; " + idle}.start(t)
	k.awaitOutput("ready")

	t.Run("exec", func(t *testing.T) {
		input := strings.Repeat("\x00\xff\r\n", 64<<10)
		stdout, stderr, code := task{k.Task, t}.exec("cat; test -t 0 || echo no terminal >&2; exit 5", input)
		if stdout != input || stderr != "no terminal\n" || code != 5 {
			t.Errorf("got %d bytes of %d back, %q and status %d", len(stdout), len(input), stderr, code)
		}
	})
	t.Run("exec with a terminal", func(t *testing.T) {
		sizes := make(chan api.TerminalSize, 1)
		sizes <- api.TerminalSize{Height: 31, Width: 97}
		keyboard, keys := io.Pipe()
		defer keys.Close()
		go func() { _, _ = io.WriteString(keys, "typed\r") }()
		var screen strings.Builder
		code, err := nomad.Allocations().Exec(t.Context(), k.Alloc, k.Name, true,
			[]string{"sh", "-c", `read line; until [ "$(stty size)" = "31 97" ]; do sleep 0.1; done; echo "got $line"; exit 6`},
			keyboard, &screen, &screen, sizes, nil)
		if err != nil || code != 6 {
			t.Errorf("status %d, %v", code, err)
		}
		wantText(t, screen.String(), "got typed\r\n")
	})
	t.Run("signal", func(t *testing.T) {
		if err := nomad.Allocations().Signal(k.Alloc, nil, k.Name, "SIGNOTHING"); err == nil {
			t.Error("an unknown signal was accepted")
		}
		must(t, nomad.Allocations().Signal(k.Alloc, nil, k.Name, "sighup"))
		task{k.Task, t}.awaitOutput("hung up")
	})
	t.Run("stats", func(t *testing.T) {
		eventually(t, func() error {
			stats, err := nomad.Allocations().Stats(k.Alloc, nil)
			if err != nil {
				return err
			}
			cpu, memory := stats.ResourceUsage.CpuStats, stats.ResourceUsage.MemoryStats
			if cpu.Percent <= 0 || cpu.TotalTicks <= 0 || memory.Usage < 16<<20 || memory.Usage > 384<<20 {
				return fmt.Errorf("implausible for a VM: %+v, %+v", cpu, memory)
			}
			return nil
		})
	})
}

func TestChangeScriptRunsInTheSandbox(t *testing.T) {
	nomad := begin(t)
	k := job{script: "until [ -e /tmp/changed ]; do echo ready; sleep 0.2; done", task: `
		template {
		  data        = "{{ range nomadVarList \"nomad/jobs\" }}{{ .Path }}{{ end }}"
		  destination = "local/variables"
		  splay       = "0s"
		  change_mode = "script"
		  change_script {
		    command = "/bin/touch"
		    args    = ["/tmp/changed"]
		    timeout = "10m"
		  }
		}`}.start(t)
	k.awaitOutput("ready")
	_, _, err := nomad.Variables().Create(&api.Variable{Path: "nomad/jobs/" + k.Job.ID, Items: api.VariableItems{"k": "v"}}, nil)
	must(t, err)
	wantSuccess(t, k.wait())
}

var hello = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") })

func TestGroupPortReachesTheTask(t *testing.T) {
	begin(t)
	k := job{
		group:  "network {\nport \"web\" {\nstatic = 18081\nto = 80\n}\n}",
		script: "echo served >/tmp/index.html; exec httpd -f -h /tmp -p $NOMAD_PORT_web",
	}.start(t)
	k.awaitOutput("")
	eventually(t, func() error {
		reply, err := testbed.Client().Get("http://127.0.0.1:18081")
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		if body, _ := io.ReadAll(reply.Body); string(body) != "served\n" {
			return fmt.Errorf("got %q", body)
		}
		return nil
	})
}

func TestEgressLeavesThroughTheGroupsNetwork(t *testing.T) {
	begin(t)
	web := testbed.Internet.Host(t, "web.test")
	must(t, web.ServeHTTP(80, hello))
	fetch := job{script: "wget -qO- http://web.test", config: `egress { allow = ["web.test"] }`}
	wantSuccess(t, fetch.run(t))

	fetch.group = fmt.Sprintf("network { mode = %q }", cluster.NoNetworkMode)
	if e := fetch.run(t); e.Exit().ExitCode != 1 || web.Connections() != 1 {
		t.Errorf("in a network with no way out, the host got %d more connections and the task is %s", web.Connections()-1, e.State)
	}
}

func TestNomadsPortIsClosedWhateverThePolicySays(t *testing.T) {
	begin(t)
	node := testbed.Local.Host(t, "node.test")
	must(t, node.ServeHTTP(8080, hello))
	must(t, node.ServeHTTP(14646, hello))
	e := job{
		script: "wget -qO- http://node.test:8080; wget -qO- http://node.test:14646",
		config: `egress { allow = ["node.test:8080", "node.test:14646"] }`,
	}.run(t)
	if e.Stdout != "hello" || node.Connections() != 1 {
		t.Errorf("the task printed %q and made %d connections", e.Stdout, node.Connections())
	}
}
