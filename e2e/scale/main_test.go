//go:build e2e

// Package scale_test counts what `serve`, `ls` and the console ask of a real Nomad server, whose
// nodes are simulated.
package scale_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	alice = "e2b_a11ce00000000000000000000000000000000000"
	bob   = "e2b_b0b0000000000000000000000000000000000000" // with a quota of 1

	image    = "registry.test/agent:1"
	patience = 5 * time.Minute

	serveRights  = `namespace "default" { capabilities = ["read-job", "submit-job", "alloc-exec", "read-fs"] }` + "\n" + `node { policy = "read" }`
	viewerRights = `namespace "default" { capabilities = ["list-jobs", "read-job", "alloc-exec"] }`
)

func TestMain(m *testing.M) { testbed.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, check func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), patience, check))
}

// A world is a Nomad server with ACLs, and its simulated nodes, each with a record server.
type world struct {
	*cluster.Nomad
	t    *testing.T
	plan plan.Plan

	nodes     sync.Map // by ID
	nodeCount int
}

func newWorld(t *testing.T) *world {
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	c, err := cluster.Options{ACLs: true, NoClient: true}.Start(t.Context(), nil)
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	rules, err := policy.Parse("policy.hcl", []byte(`profile "all" {
  namespaces = ["*"]
  images     = ["registry.test/*"]
  defaults { timeout = "1h" }
}`))
	must(t, err)
	w := &world{Nomad: c.Nomad, t: t}
	w.plan, err = rules.Decide(policy.Request{Namespace: "default", Spec: policy.Spec{Image: image}})
	must(t, err)

	job, err := w.Jobs().ParseHCL(jobs.Records, true)
	must(t, err)
	_, _, err = w.Jobs().Register(job, nil)
	must(t, err)
	var running sync.WaitGroup
	running.Go(func() { w.runAllocations(t.Context()) })
	t.Cleanup(running.Wait)
	return w
}

// runAllocations has the nodes start and stop what the server wants.
func (w *world) runAllocations(ctx context.Context) {
	q := (&nomad.QueryOptions{
		Namespace: nomad.AllNamespacesNamespace, Filter: `ClientStatus == "pending" or (DesiredStatus != "run" and ClientStatus == "running")`,
	}).WithContext(ctx)
	for ctx.Err() == nil {
		allocs, meta, err := w.Allocations().List(q)
		if err != nil { // the server is restarting
			time.Sleep(100 * time.Millisecond)
			continue
		}
		var reports errgroup.Group
		for _, alloc := range allocs {
			n, _ := w.nodes.Load(alloc.NodeID)
			if alloc.DesiredStatus == nomad.AllocDesiredStatusRun {
				reports.Go(func() error { return n.(*node).start(alloc) })
			} else {
				reports.Go(func() error { return n.(*node).stop(alloc) })
			}
		}
		q.WaitIndex = meta.LastIndex
		time.Sleep(time.Duration(meta.LastIndex/100) * time.Millisecond) // each look has the server scan all that it has
		if err := reports.Wait(); err != nil {
			w.t.Log("a node cannot report:", err)
			q.WaitIndex = 0
			time.Sleep(time.Second)
		}
	}
}

// growTo adds nodes until there are so many, and waits for their record servers.
func (w *world) growTo(nodes, room int) {
	for ; w.nodeCount < nodes; w.nodeCount++ {
		n := newNode(fmt.Sprint("node", w.nodeCount), room, w.plan)
		w.nodes.Store(n.id, n)
		must(w.t, n.join())
	}
	eventually(w.t, func() error {
		running, _, err := w.Allocations().List(&nomad.QueryOptions{Filter: `JobID == "paddock-records" and ClientStatus == "running"`})
		if err == nil && len(running) < nodes {
			return fmt.Errorf("%d of %d record servers are running", len(running), nodes)
		}
		return err
	})
}

func (w *world) restartServer() {
	must(w.t, w.RestartServer(w.t.Context()))
	for _, n := range w.nodes.Range {
		eventually(w.t, n.(*node).join)
	}
}

// grant gives the ACL policy of a name its rules, and returns a new token that has it.
func (w *world) grant(name, rules string) string {
	_, err := w.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: name, Rules: rules}, nil)
	must(w.t, err)
	token, _, err := w.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{name}}, nil)
	must(w.t, err)
	return token.SecretID
}

// A meter is a proxy to the server, which counts requests and the bytes of their answers, uncompressed.
// An exec stream is one request, and all that comes from it is counted but its heartbeats.
type meter struct {
	net.Listener
	url             string
	requests, bytes atomic.Int64
}

type cost struct{ requests, bytes int64 }

func (c cost) orLess(other cost) cost {
	return cost{min(c.requests, other.requests), min(c.bytes, other.bytes)}
}

func (w *world) newMeter() *meter {
	target, err := url.Parse(w.Address())
	must(w.t, err)
	m := new(meter)
	server := httptest.NewUnstartedServer(&httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			m.requests.Add(1)
			r.SetURL(target)
			r.Out.Header.Del("Accept-Encoding")
		},
		Transport: &http.Transport{DisableCompression: true}, ErrorLog: log.New(io.Discard, "", 0),
	})
	m.Listener, server.Listener = server.Listener, m
	server.Start()
	m.url = server.URL
	w.t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return m
}

func (m *meter) Accept() (net.Conn, error) {
	conn, err := m.Listener.Accept()
	return meteredConn{conn, m}, err
}

type meteredConn struct {
	net.Conn
	meter *meter
}

func (c meteredConn) Write(p []byte) (int, error) {
	if len(p) > 4 {
		c.meter.bytes.Add(int64(len(p)))
	}
	return c.Conn.Write(p)
}

func (m *meter) measure(work func()) cost {
	requests, bytes := m.requests.Load(), m.bytes.Load()
	work()
	return cost{m.requests.Load() - requests, m.bytes.Load() - bytes}
}

// least repeats work, to leave out what a program does in the background or only the first time.
func (m *meter) least(work func()) cost {
	least := m.measure(work)
	for range 3 {
		least = least.orLess(m.measure(work))
	}
	return least
}

// command returns a paddock that reaches the server through the meter.
func (m *meter) command(t *testing.T, token string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), testbed.Paddock(t), args...)
	cmd.Env = append(os.Environ(), "NOMAD_ADDR="+m.url, "NOMAD_TOKEN="+token)
	return cmd
}

// A program is a `paddock serve` or a console, with a meter of its own.
type program struct {
	*meter
	t    *testing.T
	cmd  *exec.Cmd
	addr string
}

// start returns once the program has printed its address.
func (w *world) start(token string, args ...string) *program {
	p, output := &program{meter: w.newMeter(), t: w.t}, new(local.Buffer)
	p.cmd = p.command(w.t, token, append(args, "--nomad", "--listen", "127.0.0.1:0")...)
	p.cmd.Stdout, p.cmd.Stderr = output, output
	must(w.t, p.cmd.Start())
	w.t.Cleanup(func() {
		p.kill()
		if w.t.Failed() {
			w.t.Logf("the end of the output of %s:\n%s", args[0], output.String()[max(0, len(output.String())-2000):])
		}
	})
	eventually(w.t, func() error {
		m := regexp.MustCompile(`(?:addr=|http://)(\S+:\d+)[ /]`).FindStringSubmatch(output.String())
		if m == nil {
			return fmt.Errorf("%s has printed no address: %s", args[0], output)
		}
		p.addr = m[1]
		return nil
	})
	return p
}

func (p *program) kill() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

func (w *world) serve() *program {
	keys := filepath.Join(w.t.TempDir(), "keys")
	must(w.t, os.WriteFile(keys, []byte(alice+" name=alice max_sandboxes=100000\n"+bob+" name=bob max_sandboxes=1\n"), 0o600))
	return w.start(w.grant("serve", serveRights), "serve", "--api-key-file", keys, "--image", image)
}

// try makes a request such as "GET /path", with headers in pairs, and wants a status.
func (p *program) try(status int, request, body string, headers ...string) ([]byte, error) {
	method, path, _ := strings.Cut(request, " ")
	r, err := http.NewRequestWithContext(p.t.Context(), method, "http://"+p.addr+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	r.Header.Set("Content-Type", "application/json")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	reply, err := http.DefaultClient.Do(r)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	answer, err := io.ReadAll(reply.Body)
	if err == nil && reply.StatusCode != status {
		err = fmt.Errorf("%s: got %s, want %d: %s", request, reply.Status, status, answer)
	}
	return answer, err
}

func (p *program) as(key string, status int, request, body string) []byte {
	p.t.Helper()
	answer, err := p.try(status, request, body, "X-API-Key", key)
	must(p.t, err)
	return answer
}

type sandbox struct {
	ID    string `json:"sandboxID"`
	Token string `json:"envdAccessToken"`
	State string `json:"state"`
}

func (s sandbox) path() string { return "/sandboxes/" + s.ID }

func (p *program) create(key string) (box sandbox) {
	p.t.Helper()
	must(p.t, json.Unmarshal(p.as(key, http.StatusCreated, "POST /sandboxes", "{}"), &box))
	return box
}

// fill creates sandboxes for Alice.
func (p *program) fill(n int) {
	var creates errgroup.Group
	creates.SetLimit(32)
	for range n {
		creates.Go(func() error {
			_, err := p.try(http.StatusCreated, "POST /sandboxes", "{}", "X-API-Key", alice)
			return err
		})
	}
	must(p.t, creates.Wait())
}

func (p *program) list(key, query string) (boxes []sandbox) {
	p.t.Helper()
	must(p.t, json.Unmarshal(p.as(key, http.StatusOK, "GET /v2/sandboxes?"+query, ""), &boxes))
	return boxes
}
