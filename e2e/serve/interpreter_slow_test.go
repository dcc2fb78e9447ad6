//go:build e2e && slow

package serve_test

import (
	"archive/tar"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

const (
	interpreterSDK sdkClient = "interpreter/bin/python"
	agentsSDK      sdkClient = "agents/bin/python" // OpenAI's
)

// pythonSlim stands in for the template's base. It has the packages already, from this machine,
// and its installers only check that.
var pythonSlim = local.Image(func() (v1.Image, error) {
	clients, err := filepath.Abs("../../.tools/clients")
	if err != nil {
		return nil, err
	}
	nodejs := filepath.Join(clients, string(node))
	packages, _ := filepath.Glob(clients + "/charts/lib/python3*/site-packages")
	if len(packages) != 1 {
		return nil, fmt.Errorf("%s has no matplotlib: run `make setup`", clients)
	}
	script := func(name, text string) testimage.File {
		return testimage.File{Name: "bin/" + name, Mode: 0o755, Body: "#!/bin/sh\n" + text}
	}
	layer, err := testimage.Layer(
		testimage.File{Name: "usr/lib/python3/dist-packages", Type: tar.TypeSymlink, Link: packages[0]},
		testimage.File{Name: "bin/node", Type: tar.TypeSymlink, Link: nodejs},
		script("apt-get", "node --version"),
		script("pip", `shift 2; for pin; do ls -d /usr/lib/python3/dist-packages/${pin%==*}-${pin#*==}.dist-info || exit; done`),
		script("useradd", "echo user:x:1234:1234::/home/user:/bin/bash >>/etc/passwd; mkdir -p /home/user; chown 1234 /home/user"),
	)
	if err != nil {
		return nil, err
	}
	base, err := testimage.Python()
	if err != nil {
		return nil, err
	}
	base, err = testimage.WithPrograms(base, "/bin/bash", nodejs, packages[0])
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(base, layer)
})

// interpreterTemplate builds the template's Dockerfile, and returns the path of a file that defines it.
func interpreterTemplate(t *testing.T) string {
	output, err := exec.CommandContext(t.Context(), testbed.Paddock(t), "build", "--state-dir", local.Host().StateDir,
		"--isolation", string(testbed.AnyIsolation(t, local.Probe)), "--base", "python:3.13-slim="+pythonSlim(t),
		"-t", "code-interpreter", "../../templates/code-interpreter").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return write(t, "templates.hcl", `template "code-interpreter-v1" {
  memory = "1GiB"

  config {
    image   = "built:code-interpreter"
    command = "python3"
    args    = ["/opt/interpreter/server.py"]
  }
}`)
}

func TestSlowCodeInterpreter(t *testing.T) {
	serveBuilds(t, "--templates", interpreterTemplate(t)).run(t, interpreterSDK, "interpreter.py")
}

// The SDK reaches ports only by name, with TLS on port 443.
func TestSlowOpenAIAgents(t *testing.T) {
	pair := filepath.Join(t.TempDir(), "pair.pem")
	must(t, (&testbed.Host{Name: "*.sandboxes.test"}).WriteKeyPair(pair))
	s := serveBuilds(t, "--templates", interpreterTemplate(t), "--domain", "sandboxes.test", "--api-key-file", write(t, "keys", alice+" public_ports=true"))
	s.stop(syscall.SIGTERM)
	s.URL, s.Env, s.args = "https://127.0.0.1:443", []string{"SSL_CERT_FILE=" + testbed.CAFile}, append(s.args, "--tls-cert", pair, "--tls-key", pair)
	s.start().URL = "https://api.sandboxes.test"
	s.run(t, agentsSDK, "openai_agents.py")
}
