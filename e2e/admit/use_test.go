//go:build e2e

package admit_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/gorilla/websocket"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
)

// running submits a job through the proxy, and returns its allocation's ID once it runs.
func running(t *testing.T, p proxy, script string) string {
	t.Helper()
	p.wantNomad(t, true, "job run -detach "+jobFile(t, "live", allowed, script, ""))
	var id string
	eventually(t, func() error {
		allocs, _, err := shared.Nomad.Jobs().Allocations("live", false, &nomad.QueryOptions{Namespace: "agents"})
		must(t, err)
		for _, alloc := range allocs {
			if task := alloc.TaskStates["t"]; task != nil && (cluster.State{TaskState: *task}).Running() && alloc.DesiredStatus == "run" {
				id = alloc.ID
				return nil
			}
		}
		return fmt.Errorf("none of %d allocations runs", len(allocs))
	})
	return id
}

const waiting = `trap exit TERM INT; echo first; until [ -e /tmp/go ]; do sleep 0.1; done; echo second; while :; do sleep 0.1; done`

// The nomad command goes straight to a node that it can reach, so the streams are
// also opened by hand, as the UI opens them.
func TestLogsAndExecStream(t *testing.T) {
	begin(t)
	p := startProxy(t)
	alloc := running(t, p, waiting)

	logs := p.open(t, "GET", "/v1/client/fs/logs/"+alloc+inAgents+"&task=t&type=stdout&follow=true&plain=true", "")
	defer logs.Body.Close()
	lines := bufio.NewScanner(logs.Body)
	wantLine := func(want string) {
		t.Helper()
		if !lines.Scan() || lines.Text() != want {
			t.Fatalf("the log has %q, want %q: %v", lines.Text(), want, lines.Err())
		}
	}
	wantLine("first")

	command := url.QueryEscape(`["sh", "-c", "read word; touch /tmp/$word; exit 7"]`)
	dialer := websocket.Dialer{TLSClientConfig: trust(t)}
	socket, response, err := dialer.DialContext(t.Context(),
		"wss"+strings.TrimPrefix(p.address, "https")+"/v1/client/allocation/"+alloc+"/exec"+inAgents+"&task=t&command="+command,
		http.Header{"X-Nomad-Token": {p.token}, "Origin": {p.address}})
	must(t, err)
	defer response.Body.Close()
	defer socket.Close()
	must(t, socket.WriteJSON(nomad.ExecStreamingInput{Stdin: &nomad.ExecStreamingIOOperation{Data: []byte("go\n")}}))
	var frame nomad.ExecStreamingOutput
	for !frame.Exited {
		must(t, socket.ReadJSON(&frame))
	}
	if frame.Result.ExitCode != 7 {
		t.Errorf("exec exited with %d", frame.Result.ExitCode)
	}
	wantLine("second")

	p.wantNomad(t, true, "alloc logs "+alloc, "first second")
	p.wantNomad(t, true, "alloc exec -i=false "+alloc+" ls /tmp/go", "/tmp/go")
}

func TestQueryBlocksUntilAChange(t *testing.T) {
	begin(t)
	p := startProxy(t)
	first := p.open(t, "GET", "/v1/jobs"+inAgents, "")
	must(t, first.Body.Close())
	path := jobFile(t, "awaited", allowed, "true", nowhere)

	// The command takes far longer to start than the query to arrive.
	done := make(chan struct{})
	defer func() { <-done }()
	go func() {
		defer close(done)
		p.wantNomad(t, true, "job run -detach "+path)
	}()
	eventually(t, func() error {
		reply := p.open(t, "GET", "/v1/jobs"+inAgents+"&wait=5m&index="+first.Header.Get("X-Nomad-Index"), "")
		defer reply.Body.Close()
		if reply.Header.Get("X-Nomad-Index") == first.Header.Get("X-Nomad-Index") {
			t.Fatal("the query returned with no change")
		}
		var jobs []nomad.JobListStub
		if must(t, json.NewDecoder(reply.Body).Decode(&jobs)); len(jobs) != 1 {
			return fmt.Errorf("%d jobs", len(jobs))
		}
		return nil
	})
}

func TestUIIsServed(t *testing.T) {
	n := begin(t)
	p, direct := startProxy(t).as("nobody"), proxy{address: n.Address()}
	page := p.want(t, 200, "GET", "/", "")
	assets := regexp.MustCompile(`/ui/assets/[^"]+\.(js|css)`).FindAllString(page, -1)
	t.Logf("%d assets", len(assets))
	for _, path := range append(assets, "/ui/", "/ui/jobs/run") {
		if p.want(t, 200, "GET", path, "") != direct.want(t, 200, "GET", path, "") {
			t.Errorf("%s differs from Nomad's", path)
		}
	}

	// The UI's editor has Nomad parse the text, and submits the result.
	source, err := os.ReadFile(jobFile(t, "edited", forbidden, "true", named))
	must(t, err)
	request, err := json.Marshal(nomad.JobsParseRequest{JobHCL: string(source), Canonicalize: true})
	must(t, err)
	job := p.as("author").want(t, 200, "POST", "/v1/jobs/parse"+inAgents, string(request))
	p.as("author").want(t, 400, "POST", "/v1/jobs", `{"Job": `+job+`}`, refusal)
}

func TestWarnOnlyLetsAJobThrough(t *testing.T) {
	begin(t)
	p := startProxy(t, "--warn-only")
	bad := jobFile(t, "bad", forbidden, "true", nowhere+named)
	p.wantNomad(t, true, "job validate "+bad, "Job Warnings", refusal)
	p.wantNomad(t, true, "job run -detach "+bad, "Job Warnings", refusal, "registration successful")
	p.awaitLog(t, `would be refused.*job=bad`)
	if output, _ := p.as("auditor").nomad(t, "job", "run", "-detach", bad); strings.Contains(output, "profile") {
		t.Errorf("an auditor was told: %s", output)
	}
}

func TestPolicyChangesWithNoRestart(t *testing.T) {
	begin(t)
	file := filepath.Join(t.TempDir(), "policy.hcl")
	edit := func(text string) { must(t, os.WriteFile(file, []byte(text), 0o600)) }
	edit(testPolicy)
	p := startProxy(t, "--policy", file)
	run := "job run -detach " + jobFile(t, "job", forbidden, "true", nowhere)
	p.wantNomad(t, false, run, refusal)

	edit(strings.ReplaceAll(testPolicy, allowed, forbidden))
	p.wantNomad(t, true, run)

	edit("profile {")
	p.awaitLog(t, `last good one stays.*policy.hcl:1`)
	p.wantNomad(t, true, run, "latest edit cannot be used")
	p.wantNomad(t, false, "job run -detach "+jobFile(t, "job", allowed, "true", nowhere), "not permitted")
	p.awaitLog(t, `no job is admitted.*policy.hcl:1`)
	p.wantNomad(t, false, run, "the policy cannot be used")

	edit(testPolicy)
	p.wantNomad(t, false, run, refusal)
}

func TestMutualTLSOnBothSides(t *testing.T) {
	begin(t)
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/server.hcl", fmt.Appendf(nil, `
		data_dir             = "%s/data"
		bind_addr            = "127.0.0.1"
		disable_update_check = true
		ports { http = 24646, rpc = 24647, serf = 24648 }
		advertise { http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }
		server { enabled = true, bootstrap_expect = 1 }
		consul { address = "unix:///run/no-consul.sock", auto_advertise = false, server_auto_join = false }
		plugin "docker" { config { endpoint = "unix:///run/no-docker.sock" } }
		tls {
		  http                = true
		  verify_https_client = true
		  ca_file             = %q
		  cert_file           = "%[3]sglobal-server-nomad.pem"
		  key_file            = "%[3]sglobal-server-nomad-key.pem"
		}`, dir, authority, certs), 0o600))
	server := exec.Command("nomad", "agent", "-config", dir+"/server.hcl")
	must(t, server.Start())
	defer func() { _, _ = server.Process.Signal(syscall.SIGKILL), server.Wait() }() // it has no tasks

	cert, key := certs+"global-cli-nomad.pem", certs+"global-cli-nomad-key.pem"
	upstream := []string{"--nomad-addr", "https://127.0.0.1:24646", "--nomad-server-name", "server.global.nomad", "--nomad-cert", cert, "--nomad-key", key}
	p := startProxy(t, append(upstream, "--nomad-ca", authority, "--tls-client-ca", authority)...).as("nobody")
	flags := " -namespace default -client-cert " + cert + " -client-key " + key + " "
	eventually(t, func() error {
		if output, ok := p.nomad(t, strings.Fields("job status"+flags)...); !ok {
			return fmt.Errorf("no status: %s", output)
		}
		return nil
	})
	p.wantNomad(t, false, "job run"+flags+jobFile(t, "job", forbidden, "true", ""), `profile "closed"`)
	p.wantNomad(t, false, "job status")
	p.awaitLog(t, "didn't provide a certificate")

	distrustful := startProxy(t, upstream...)
	distrustful.want(t, 502, "GET", "/v1/jobs", "")
	distrustful.awaitLog(t, "unknown authority")
}

func TestEachRoleCanDoItsWorkAndNoMore(t *testing.T) {
	n := begin(t)
	p := startProxy(t)
	alloc := running(t, p, waiting)
	node, err := n.Node()
	must(t, err)
	p.wantNomad(t, true, "job run -detach "+jobFile(t, "form", allowed, "true", nowhere+"parameterized {}"))

	job := `{"Job": ` + jobJSON(t, "new", allowed, "") + `}`
	for _, c := range []struct{ method, path, body, roles string }{
		{"GET", "/v1/job/live" + inAgents, "", "author batch dispatcher auditor operator drainer"},
		{"GET", "/v1/client/fs/logs/" + alloc + inAgents + "&task=t&type=stdout", "", "author dispatcher auditor operator"},
		{"GET", "/v1/client/fs/ls/" + alloc + inAgents, "", ""},
		{"GET", "/v1/jobs?namespace=default", "", "auditor operator drainer"},
		{"PUT", "/v1/jobs" + inAgents, job, "author batch drainer"},
		{"PUT", "/v1/job/form/dispatch" + inAgents, "{}", "author dispatcher"},
		{"PUT", "/v1/client/allocation/" + alloc + "/signal" + inAgents, `{"Task": "t", "Signal": "SIGCONT"}`, "author operator drainer"},
		{"GET", "/v1/node/" + node.ID, "", "auditor batch operator"},
		{"PUT", "/v1/node/" + node.ID + "/eligibility", `{"NodeID": "` + node.ID + `", "Eligibility": "eligible"}`, "operator"},
		{"PUT", "/v1/namespace/agents", `{"Name": "agents"}`, ""},
	} {
		for role := range tokens {
			t.Run(role, func(t *testing.T) {
				switch {
				case strings.Contains(c.roles, role):
					p.as(role).want(t, 200, c.method, c.path, c.body)
				case (role == "batch" || role == "drainer") && strings.Contains(c.path, "/fs/logs/"):
					// It may see the allocation, so the client is asked, and that refuses with a 500.
					p.as(role).want(t, 500, c.method, c.path, c.body, "Permission denied")
				default:
					p.as(role).want(t, 403, c.method, c.path, c.body)
				}
			})
		}
	}
	for role := range tokens {
		p.as(role).wantNomad(t, role == "author" || role == "batch", "alloc exec -i=false "+alloc+" true")
	}
	p.as("dispatcher").wantNomad(t, true, "job dispatch -detach form")
}
