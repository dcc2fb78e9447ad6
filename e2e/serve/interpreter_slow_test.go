//go:build e2e && slow

package serve_test

import (
	"archive/tar"
	"fmt"
	"os"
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

	interpreterSource = "../../templates/code-interpreter"
)

// interpreterImage has what the template's Dockerfile installs, from this machine.
var interpreterImage = local.Image(func() (v1.Image, error) {
	clients, err := filepath.Abs("../../.tools/clients")
	if err != nil {
		return nil, err
	}
	nodejs := filepath.Join(clients, string(node))
	packages, _ := filepath.Glob(clients + "/charts/lib/python3*/site-packages")
	sources, _ := filepath.Glob(interpreterSource + "/*.*")
	if len(packages) != 1 {
		return nil, fmt.Errorf("%s has no matplotlib: run `make setup`", clients)
	}
	files := []testimage.File{
		{Name: "usr/lib/python3/dist-packages", Type: tar.TypeSymlink, Link: packages[0]},
		{Name: "bin/node", Type: tar.TypeSymlink, Link: nodejs},
	}
	for _, source := range sources {
		text, err := os.ReadFile(source)
		if err != nil {
			return nil, err
		}
		files = append(files, testimage.File{Name: "opt/interpreter/" + filepath.Base(source), Body: string(text)})
	}
	layer, err := testimage.Layer(files...)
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

func interpreterTemplate(t *testing.T) string {
	testbed.Paddock(t)
	return write(t, "templates.hcl", fmt.Sprintf(`template "code-interpreter-v1" {
  memory = "1GiB"

  config {
    image   = %q
    command = "python3"
    args    = ["/opt/interpreter/server.py"]
  }
}`, interpreterImage(t)))
}

func TestSlowCodeInterpreter(t *testing.T) {
	serve(t, "--templates", interpreterTemplate(t)).run(t, interpreterSDK, "interpreter.py")
}

// The SDK reaches ports only by name, with TLS on port 443.
func TestSlowOpenAIAgents(t *testing.T) {
	pair := filepath.Join(t.TempDir(), "pair.pem")
	must(t, (&testbed.Host{Name: "*.sandboxes.test"}).WriteKeyPair(pair))
	s := serve(t, "--templates", interpreterTemplate(t), "--domain", "sandboxes.test", "--api-key-file", write(t, "keys", alice+" public_ports=true"))
	s.stop(syscall.SIGTERM)
	s.URL, s.Env, s.args = "https://127.0.0.1:443", []string{"SSL_CERT_FILE=" + testbed.CAFile}, append(s.args, "--tls-cert", pair, "--tls-key", pair)
	s.start().URL = "https://api.sandboxes.test"
	s.run(t, agentsSDK, "openai_agents.py")
}
