//go:build e2e

// Package admit_test puts `paddock admit` in front of a real Nomad with ACLs on,
// and uses it with the stock nomad command.
package admit_test

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

const (
	image = "oci:/run/images/busybox"
	// The policy permits one host in the namespace agents, and none in default.
	allowed, forbidden = "web.test", "evil.test"
	refusal            = `"evil.test" is not permitted by profile "agents"`

	testPolicy = `
		profile "agents" {
		  namespaces = ["agents"]
		  isolation  = ["namespace"]
		  images     = ["oci:/run/images/*"]
		  egress { allow = ["web.test"] }
		  defaults { disk = "64MiB" }
		}
		profile "closed" {
		  namespaces = ["default"]
		  isolation  = ["namespace"]
		  images     = ["oci:/run/images/*"]
		}`

	certs     = "/run/certs/" // as the nomad command names them
	authority = certs + "nomad-agent-ca.pem"
)

var (
	// shared is nil until a test needs it.
	shared *cluster.Cluster
	// tokens has one for each role in jobs/acl.
	tokens = map[string]string{}
)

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

// begin starts every test. It returns the shared Nomad, with a management token
// and no proxy. At the end it purges the test's jobs and checks for leaks.
func begin(t *testing.T) *cluster.Nomad {
	t.Helper()
	testbed.Paddock(t)
	testenv.NeedProgram(t, "nomad")
	testenv.NeedProgram(t, "vault")
	if shared == nil {
		start(t)
	}
	n := shared.Nomad
	testbed.CheckLeaks(t, n.StateDir)
	t.Cleanup(func() {
		for _, job := range storedJobs(t) {
			_, _, err := n.Jobs().Deregister(job.ID, true, &nomad.WriteOptions{Namespace: job.Namespace})
			must(t, err)
		}
	})
	return n
}

func start(t *testing.T) {
	t.Helper()
	busybox, err := testimage.Busybox()
	must(t, err)
	must(t, testimage.WriteLayout(strings.TrimPrefix(image, "oci:"), busybox))
	must(t, os.Mkdir(certs, 0o700))
	for _, args := range []string{"tls ca create", "tls cert create -server", "tls cert create -cli"} {
		cmd := exec.CommandContext(t.Context(), "nomad", strings.Fields(args)...)
		cmd.Dir = certs
		must(t, cmd.Run())
	}

	shared, err = cluster.Options{ACLs: true}.Start(context.Background(), map[string]string{"tests.hcl": testPolicy})
	must(t, err)
	n := shared.Nomad
	_, err = n.Namespaces().Register(&nomad.Namespace{Name: "agents"}, nil)
	must(t, err)
	paths, err := filepath.Glob("../../jobs/acl/*.hcl")
	must(t, err)
	for _, path := range paths {
		rules, err := os.ReadFile(path)
		must(t, err)
		role := strings.TrimSuffix(filepath.Base(path), ".hcl")
		_, err = n.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: role, Rules: string(rules)}, nil)
		must(t, err)
		token, _, err := n.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{role}}, nil)
		must(t, err)
		tokens[role] = token.SecretID
	}
}

func storedJobs(t *testing.T) []*nomad.JobListStub {
	t.Helper()
	jobs, _, err := shared.Nomad.Jobs().List(&nomad.QueryOptions{Namespace: "*"})
	must(t, err)
	return jobs
}

// A proxy is a running `paddock admit` that serves TLS, and a caller of it.
type proxy struct {
	address, logFile, token string
}

// startProxy returns a proxy for the shared Nomad and its policy, called by an author.
func startProxy(t *testing.T, flags ...string) proxy {
	t.Helper()
	p := proxy{logFile: filepath.Join(t.TempDir(), "log"), token: tokens["author"]}
	log, err := os.Create(p.logFile)
	must(t, err)
	defer log.Close()
	cmd := exec.Command(testbed.Paddock(t), append([]string{
		"admit", "--policy", shared.Nomad.Policy, "--listen", "127.0.0.1:0",
		"--tls-cert", certs + "global-server-nomad.pem", "--tls-key", certs + "global-server-nomad-key.pem",
	}, flags...)...)
	cmd.Stderr = log
	must(t, cmd.Start())
	t.Cleanup(func() {
		must(t, errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait()))
	})
	p.address = "https://" + p.awaitLog(t, `listening addr=(\S+)`)[1]
	return p
}

func (p proxy) awaitLog(t *testing.T, pattern string) (match []string) {
	t.Helper()
	eventually(t, func() error {
		log, err := os.ReadFile(p.logFile)
		match = regexp.MustCompile(pattern).FindStringSubmatch(string(log))
		if match == nil {
			return cmp.Or(err, fmt.Errorf("no %q in:\n%s", pattern, log))
		}
		return nil
	})
	return match
}

// as returns a caller with a role's token, or with none if there is no such role.
func (p proxy) as(role string) proxy {
	p.token = tokens[role]
	return p
}

// nomad runs the nomad command, and returns all that it prints.
func (p proxy) nomad(t *testing.T, args ...string) (output string, ok bool) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "nomad", args...)
	cmd.Env = []string{"NOMAD_ADDR=" + p.address, "NOMAD_CACERT=" + authority, "NOMAD_TOKEN=" + p.token, "NOMAD_NAMESPACE=agents"}
	out, err := cmd.CombinedOutput()
	return string(out), err == nil
}

// wantNomad checks whether the nomad command succeeds, and that it prints some phrases.
func (p proxy) wantNomad(t *testing.T, success bool, command string, phrases ...string) {
	t.Helper()
	output, ok := p.nomad(t, strings.Fields(command)...)
	if ok != success {
		t.Errorf("nomad %s: success is %t:\n%s", command, ok, output)
	}
	wantText(t, strings.Join(strings.Fields(output), " "), phrases...) // it wraps lines
}

func trust(t *testing.T) *tls.Config {
	t.Helper()
	pem, err := os.ReadFile(authority)
	must(t, err)
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(pem)
	return config
}

func (p proxy) open(t *testing.T, method, path, body string) *http.Response {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), method, p.address+path, strings.NewReader(body))
	must(t, err)
	request.Header.Set("X-Nomad-Token", p.token)
	client := http.Client{Transport: &http.Transport{TLSClientConfig: trust(t), DisableKeepAlives: true}}
	response, err := client.Do(request)
	must(t, err)
	return response
}

// want makes a request, and checks the reply's status and that it has some phrases.
func (p proxy) want(t *testing.T, status int, method, path, body string, phrases ...string) string {
	t.Helper()
	response := p.open(t, method, path, body)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	if response.StatusCode != status {
		t.Errorf("%s %s: status %d, want %d: %.500s", method, path, response.StatusCode, status, text)
	}
	wantText(t, string(text), phrases...)
	return string(text)
}

// jobFile writes a job whose task may reach host. More goes in the job block.
func jobFile(t *testing.T, id, host, script, more string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "job.nomad.hcl")
	must(t, os.WriteFile(path, fmt.Appendf(nil, `
		job %q {
		  type = "batch"
		  %s
		  group "g" {
		    restart { attempts = 0 }
		    reschedule { attempts = 0 }
		    task "t" {
		      driver = "paddock"
		      config {
		        image   = %q
		        command = "sh"
		        args    = ["-c", %q]
		        egress { allow = [%q] }
		      }
		      resources {
		        cpu    = 2000
		        memory = 96
		      }
		    }
		  }
		}`, id, more, image, script, host), 0o600))
	return path
}

// nowhere keeps a job from being placed, for tests that only store it.
const nowhere = `datacenters = ["nowhere"]` + "\n"

// parse has Nomad read a job file.
func parse(t *testing.T, path string) *nomad.Job {
	t.Helper()
	source, err := os.ReadFile(path)
	must(t, err)
	job, err := shared.Nomad.Jobs().ParseHCL(string(source), false)
	must(t, err)
	return job
}

// jobJSON returns a job that is placed nowhere and names no namespace.
func jobJSON(t *testing.T, id, host, more string) string {
	t.Helper()
	data, err := json.Marshal(parse(t, jobFile(t, id, host, "true", nowhere+more)))
	must(t, err)
	return string(data)
}

// around submits a job with no proxy, into the namespace agents.
func around(t *testing.T, path string) *cluster.Job {
	t.Helper()
	source, err := os.ReadFile(path)
	must(t, err)
	job, err := shared.Nomad.Submit(strings.Replace(string(source), "{", "{\nnamespace = \"agents\"", 1), nil)
	must(t, err)
	return job
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, try func() error) {
	t.Helper()
	must(t, testbed.Await(t.Context(), time.Minute, try))
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%.2000s", phrase, got)
		}
	}
}
