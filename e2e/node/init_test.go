//go:build e2e

package node_test

import (
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	vault "github.com/hashicorp/vault/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

// A machine is a directory that stands for a node's root.
type machine struct {
	t           *testing.T
	root, state string
}

func newMachine(t *testing.T) machine {
	testbed.Paddock(t)
	t.Setenv("PADDOCK_OFFLINE", "1")
	return machine{t, t.TempDir(), t.TempDir()}
}

func (m machine) path(name string) string { return filepath.Join(m.root, name) }

func (m machine) init(args ...string) target.Result {
	return target.Run(m.t, target.Command(m.t, slices.Concat([]string{
		testbed.Paddock(m.t), "node", "init", "--nomad-config", m.path("nomad.d"), "--bin-dir", m.path("bin"),
		"--policy", m.path("policy.d"), "--state-dir", m.state,
	}, args)...))
}

// initFresh is for a Nomad with no plugin directory, on a node that need not have KVM.
func (m machine) initFresh(args ...string) target.Result {
	return m.init(append(args, "--isolation", "namespace", "--plugin-dir", m.path("plugins"))...)
}

// unchangedBy fails the test if f adds, removes or rewrites a file.
func (m machine) unchangedBy(f func()) {
	m.t.Helper()
	files := func() map[string]string {
		all := map[string]string{}
		must(m.t, filepath.Walk(m.root, func(path string, info fs.FileInfo, err error) error {
			if err == nil && info.IsDir() {
				all[path] = "directory"
			} else if err == nil {
				all[path] = fmt.Sprint(info.Sys().(*syscall.Stat_t).Ctim)
			}
			return err
		}))
		return all
	}
	before := files()
	f()
	if after := files(); !maps.Equal(before, after) {
		m.t.Errorf("the files were\n%v\nand are\n%v", before, after)
	}
}

func (m machine) read(name string) string {
	text, err := os.ReadFile(m.path(name))
	must(m.t, err)
	return string(text)
}

// vmmThatSays returns a program that only gives a version. Like a download, it is not executable.
func vmmThatSays(t *testing.T, version string) string {
	return write(t, filepath.Join(t.TempDir(), "vmm"), "#!/bin/sh\necho "+version+"\n")
}

func TestNomadRunsAJobOnWhatInitWrote(t *testing.T) {
	m := newMachine(t)
	t.Setenv("SSL_CERT_FILE", testbed.CAFile)
	host := testbed.Internet.Host(t, "registry.test")
	must(t, host.ServeHTTPS(443, registry.New(registry.Logger(log.New(io.Discard, "", 0)))))
	image, err := testimage.Busybox()
	must(t, err)
	must(t, remote.Write(name.MustParseReference("registry.test/busybox"), image, remote.WithTransport(testbed.Client().Transport)))

	c := startCluster(t, cluster.Options{SetUp: func(p cluster.Paths) error {
		m.root, m.state = p.Dir, p.StateDir
		must(t, os.Remove(m.path("plugins/paddock")))
		m.initFresh("--cloud-hypervisor", vmmThatSays(t, "cloud-hypervisor v53.0"), "--vault-addr", "http://127.0.0.1:8200").
			Want(0, "ran a command", "is unsealed", "systemctl restart nomad")
		return nil
	}}, nil)
	wantText(t, m.read("nomad.d/paddock.hcl"), `address = "http://127.0.0.1:8200"`, m.path("bin/cloud-hypervisor"))
	wantOutput(t, submit(t, c.Nomad, "first", "registry.test/busybox", "echo hello"), "hello\n")
}

func TestInitKeepsWhatIsThere(t *testing.T) {
	m := newMachine(t)
	vmm := vmmThatSays(t, "cloud-hypervisor v54.1")
	m.initFresh("--cloud-hypervisor", vmm).Want(0, "wrote", "v54.1")
	m.unchangedBy(func() { m.initFresh("--cloud-hypervisor", vmm).Want(0, "kept") })

	for _, file := range []string{"nomad.d/paddock.hcl", "policy.d/starter.hcl"} {
		write(t, m.path(file), m.read(file)+"# an edit\n")
	}
	m.unchangedBy(func() {
		m.init().Want(0, "ran a command")
		wantText(t, m.init("--vault-addr", "http://127.0.0.1:1").Want(2).Stderr, "paddock.hcl configures Paddock already")
		wantText(t, m.init("--isolation", "qemu").Want(2).Stderr, "does not permit qemu")
		wantText(t, m.init("--cloud-hypervisor", vmmThatSays(t, "cloud-hypervisor v53.0")).Want(2).Stderr, "exists and differs")
	})
}

func TestInitHidesNoPlugin(t *testing.T) {
	for name, tc := range map[string]struct{ file, config, dir string }{
		"plugin_dir":              {"a.hcl", `plugin_dir = "%s/theirs"`, "theirs"},
		"plugin_dir in JSON":      {"z.json", `{"plugin_dir": "%s/theirs"}`, "theirs"},
		"plugins in the data_dir": {"a.hcl", `data_dir = "%s/data"`, "data/plugins"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			write(t, m.path("nomad.d/"+tc.file), fmt.Sprintf(tc.config, m.root))
			write(t, m.path(tc.dir+"/another-driver"), "")
			m.init("--isolation", "namespace").Want(0, "linked "+m.path(tc.dir+"/paddock"))
			if text := m.read("nomad.d/paddock.hcl"); strings.Contains(text, "plugin_dir =") {
				t.Errorf("the new file moves Nomad's plugins:\n%s", text)
			}
		})
	}
}

func TestInitChecksTheOperatorsOwnBlock(t *testing.T) {
	for file, config := range map[string]string{
		"client.hcl":  `data_dir = %q plugin "paddock" { config { policy = %q, state_dir = %q, vault { address = %q } } }`,
		"client.json": `{"data_dir": %q, "plugin": {"paddock": {"config": {"policy": %q, "state_dir": %q, "vault": {"address": %q}}}}}`,
	} {
		t.Run(file, func(t *testing.T) {
			m := newMachine(t)
			configure := func(address string) {
				write(t, m.path("nomad.d/"+file), fmt.Sprintf(config, m.path("data"), m.path("policy.d"), m.state, address))
			}
			configure("http://127.0.0.1:1")
			wantText(t, m.init("--isolation", "namespace").Want(2).Stderr, "connection refused")
			configure("")
			m.init("--isolation", "namespace").Want(0, "kept "+m.path("nomad.d/"+file), m.path("data/plugins/paddock"))
			if _, err := os.Stat(m.path("nomad.d/paddock.hcl")); err == nil {
				t.Error("there is a second block")
			}
		})
	}
}

func TestFailedInitLeavesNothing(t *testing.T) {
	withVMM := func(path string) []string { return []string{"--cloud-hypervisor", path} }
	for _, tc := range []struct {
		want, file, content string
		args                []string
	}{
		{want: "PADDOCK_OFFLINE is set, so nothing is downloaded; get https://", args: []string{"--isolation", "cloud-hypervisor"}},
		{want: "is v41.0, and Paddock supports", args: withVMM(vmmThatSays(t, "cloud-hypervisor v41.0.0"))},
		{want: "is not Cloud Hypervisor", args: withVMM(vmmThatSays(t, "QEMU emulator version 53.0"))},
		{want: "does not run on this machine", args: withVMM(write(t, filepath.Join(t.TempDir(), "page"), "<html>"))},
		{want: "no such file", args: withVMM("/absent")},
		{want: `"docker" is not one of`, args: []string{"--isolation", "docker"}},
		{want: "for a template", args: []string{"--kernel", "/${kernel}"}},
		{want: "add --vault-addr", args: []string{"--vault-ca-cert", testbed.CAFile}},
		{want: "broken.hcl", file: "nomad.d/broken.hcl", content: "client {"},
		{want: "broken.hcl:1", file: "policy.d/broken.hcl", content: "profile {"},
		{want: "rename it", file: "nomad.d/paddock.hcl", content: "# mine"},
		{want: "leave out --plugin-dir", file: "nomad.d/a.hcl", content: `plugin_dir = "/elsewhere"`},
	} {
		t.Run(tc.want, func(t *testing.T) {
			m := newMachine(t)
			if tc.file != "" {
				write(t, m.path(tc.file), tc.content)
			}
			m.unchangedBy(func() { wantText(t, m.initFresh(tc.args...).Want(2).Stderr, tc.want, "Nothing was changed") })
		})
	}
}

func TestInitSaysWhenNoSandboxRuns(t *testing.T) {
	m := newMachine(t)
	m.init("--plugin-dir", m.path("plugins"), "--cloud-hypervisor", vmmThatSays(t, "cloud-hypervisor v53.0")).
		Want(1, "FAIL  cloud-hypervisor", "no isolation that the policy permits works here")
	wantText(t, m.read("policy.d/starter.hcl"), `isolation = ["cloud-hypervisor"]`)
}

func TestInitChecksVault(t *testing.T) {
	m := newMachine(t)
	testenv.NeedProgram(t, "vault")
	certs := t.TempDir()
	server := exec.Command("vault", "server", "-dev-tls", "-dev-no-store-token", "-dev-root-token-id=root", "-dev-tls-cert-dir="+certs, "-dev-listen-address=0.0.0.0:8300")
	must(t, server.Start())
	defer func() { _, _ = server.Process.Kill(), server.Wait() }()
	const address = "https://127.0.0.1:8300"
	ca := filepath.Join(certs, "vault-ca.pem")
	var admin *vault.Client
	must(t, testbed.Await(t.Context(), time.Minute, func() (err error) {
		config := vault.DefaultConfig()
		config.Address = address
		if err := config.ConfigureTLS(&vault.TLSConfig{CACert: ca}); err != nil {
			return err
		}
		admin, err = vault.NewClient(config)
		must(t, err)
		admin.SetToken("root")
		_, err = admin.Sys().MountConfig("secret")
		return err
	}))
	other := func(status int, body string) string {
		s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}))
		t.Cleanup(s.Close)
		return s.URL
	}
	refused := func(address, ca, want string) {
		t.Helper()
		m.unchangedBy(func() { wantText(t, m.initFresh("--vault-addr", address, "--vault-ca-cert", ca).Want(2).Stderr, want) })
	}
	refused(address, testbed.CAFile, "is not signed by an authority in "+testbed.CAFile)
	refused(address, "", "is not signed by an authority in the system's roots")
	refused(address, "/absent.pem", "load the certificates")
	refused("https://127.0.0.2:8300", ca, "not for 127.0.0.2")
	refused("http://127.0.0.1:8300", ca, "write the address with https://")
	refused(strings.Replace(other(200, ""), "http", "https", 1), ca, "does not use TLS")
	refused("https://127.0.0.1:1", ca, "connection refused")
	refused("127.0.0.1:8300", ca, "as a URL")
	refused(other(200, "<html>"), "", "is not Vault")
	refused(other(200, "{}"), "", "is not Vault")
	refused(other(404, ""), "", "is not Vault")
	refused(other(502, ""), "", "answered 502")

	t.Setenv("VAULT_ADDR", address)
	t.Setenv("VAULT_CACERT", ca)
	m.initFresh().Want(0, address+" answers")
	wantText(t, m.read("nomad.d/paddock.hcl"), address, ca)
	must(t, admin.Sys().Seal())
	refused(address, ca, "is sealed")
}
