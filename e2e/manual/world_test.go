//go:build e2e

package manual_test

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/sysoverlay"
	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// world makes what the examples take for granted, and returns the variables that lead to it.
// Every name below is the testbed's own: nothing reaches the real host of that name.
func world(t *testing.T) []string {
	testbed.NeedIsolation(t, plan.Namespace, testbed.DefaultProbe)
	sysoverlay.System(t)
	t.Setenv("SSL_CERT_FILE", testbed.CAFile)
	serveImages(t)
	servePackages(t)
	serve(t, "api.github.com", requireToken("the-github-token"))
	serve(t, "api.model.test", requireToken("the-model-key"))
	must(t, testbed.Local.Host(t, "admit.corp.example").WriteKeyPair("/etc/paddock/admit.pem"))

	c, err := cluster.Options{ACLs: true}.Start(t.Context(), map[string]string{"node.hcl": read(t, "testdata/node.hcl")})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	must(t, os.Symlink(c.Nomad.Policy, "/etc/paddock/policy.d"))
	front(t, "nomad.corp.example", 4646, c.Nomad.Address())
	front(t, "vault.corp.example", 8200, c.Vault.Address())
	self, _, err := c.Nomad.ACLTokens().Self(nil)
	must(t, err)
	_, err = c.Nomad.Namespaces().Register(&api.Namespace{Name: "agents"}, nil) // the first days' jobs name it
	must(t, err)
	t.Setenv("NOMAD_ADDR", c.Nomad.Address())
	t.Setenv("NOMAD_TOKEN", self.SecretID)

	// No script may leave a sandbox on this machine, but one that fails does.
	t.Cleanup(func() {
		left, err := sandbox.Host{StateDir: sandbox.DefaultStateDir}.List()
		must(t, err)
		for _, box := range left {
			must(t, box.Destroy(context.Background()))
		}
	})
	testbed.CheckLeaks(t, sandbox.DefaultStateDir)
	return []string{
		"SSL_CERT_FILE=" + testbed.CAFile, "PADDOCK_ISOLATION=namespace", "PYTHONDONTWRITEBYTECODE=1",
		"PADDOCK_KERNEL=/nowhere", // so that doctor boots no VM
		fmt.Sprintf("PATIENCE=%.0f", testbed.Scale(target.Patience).Seconds()),
		"NOMAD_ADDR=" + c.Nomad.Address(), "NOMAD_TOKEN=" + self.SecretID,
		"VAULT_ADDR=" + c.Vault.Address(), "VAULT_TOKEN=" + c.Vault.Token(),
	}
}

func serve(t *testing.T, host string, handler http.Handler) {
	must(t, testbed.Internet.Host(t, host).ServeHTTPS(443, handler))
}

// requireToken stands in for an API that takes one bearer token.
func requireToken(token string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+token {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}
}

// front gives a server a name and a certificate.
func front(t *testing.T, host string, port uint16, address string) {
	server, err := url.Parse(address)
	must(t, err)
	proxy := httputil.NewSingleHostReverseProxy(server)
	proxy.ErrorLog = log.New(io.Discard, "", 0)
	must(t, testbed.Local.Host(t, host).ServeHTTPS(port, proxy))
}

func serveImages(t *testing.T) {
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	for _, host := range []string{"index.docker.io", "registry.example", "registry.corp.example"} {
		serve(t, host, images)
	}
	python := pythonImage(t)
	for ref, image := range map[string]v1.Image{
		"python:3.13-slim":                  python,
		"python:3.13":                       python,
		"registry.corp.example/tasks/app:1": with(t, python, testimage.File{Name: "app/answer", Body: "41\n"}, script("bin/pytest", "grep 42 answer")),
		"node:22":                           with(t, python, script("bin/npm", "true"), script("bin/claude", "echo Hello >greeting; ! pip download -q --retries 0 -i https://example.com requests")),
		"mcp/fetch":                         configured(t, python, func(c *v1.Config) { c.Cmd = []string{"cat"} }),
	} {
		tag, err := name.NewTag(ref)
		must(t, err)
		must(t, remote.Write(tag, image, remote.WithTransport(testbed.Client().Transport)))
	}
}

// pythonImage has the distribution's Python, pip and bash.
func pythonImage(t *testing.T) v1.Image {
	image, err := testimage.Python()
	must(t, err)
	image, err = testimage.WithPrograms(image, testenv.NeedProgram(t, "/usr/bin/pip"), "/usr/lib/python3/dist-packages/pip", "/bin/bash")
	must(t, err)
	image = with(t, image, testimage.File{Name: "usr/bin/env", Type: tar.TypeSymlink, Link: "/bin/busybox"})
	return configured(t, image, func(c *v1.Config) {
		c.Env = append(c.Env, "PIP_BREAK_SYSTEM_PACKAGES=1", "PIP_DISABLE_PIP_VERSION_CHECK=1")
	})
}

func script(path, text string) testimage.File {
	return testimage.File{Name: path, Body: "#!/bin/sh\n" + text + "\n", Mode: 0o755}
}

func with(t *testing.T, image v1.Image, files ...testimage.File) v1.Image {
	layer, err := testimage.Layer(files...)
	must(t, err)
	image, err = mutate.AppendLayers(image, layer)
	must(t, err)
	return image
}

func configured(t *testing.T, image v1.Image, change func(*v1.Config)) v1.Image {
	file, err := image.ConfigFile()
	must(t, err)
	config := file.Config.DeepCopy()
	change(config)
	image, err = mutate.Config(image, *config)
	must(t, err)
	return image
}

// servePackages stands in for PyPI. Each package is a program that says its name.
func servePackages(t *testing.T) {
	files := fstest.MapFS{}
	for _, project := range []string{"requests", "pytest"} {
		wheel, info := project+"-1.0-py3-none-any.whl", project+"-1.0.dist-info"
		var content bytes.Buffer
		archive := zip.NewWriter(&content)
		must(t, archive.AddFS(fstest.MapFS{
			project + ".py":            {Data: fmt.Appendf(nil, "def main(): print('%s 1.0')\n", project)},
			info + "/entry_points.txt": {Data: fmt.Appendf(nil, "[console_scripts]\n%s = %[1]s:main\n", project)},
			info + "/METADATA":         {Data: fmt.Appendf(nil, "Metadata-Version: 2.1\nName: %s\nVersion: 1.0\n", project)},
			info + "/WHEEL":            {Data: []byte("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")},
			info + "/RECORD":           {},
		}))
		must(t, archive.Close())
		files[wheel] = &fstest.MapFile{Data: content.Bytes()}
		files[filepath.Join("simple", project, "index.html")] = &fstest.MapFile{
			Data: fmt.Appendf(nil, `<!DOCTYPE html><a href="https://files.pythonhosted.org/%s">%[1]s</a>`, wheel),
		}
	}
	serve(t, "pypi.org", http.FileServerFS(files))
	serve(t, "files.pythonhosted.org", http.FileServerFS(files))
}
