//go:build e2e && slow

package release_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/paddock-sandbox/paddock/e2e/internal/demojob"
	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

// insideVariable tells this test binary that it runs on the Debian machine.
const insideVariable = "PADDOCK_TEST_ON_DEBIAN"

const (
	nomadAddress = "https://nomad.corp.example:4646"
	proxyAddress = "https://nomad.corp.example:4656"
	installedDoc = "/usr/share/doc/paddock"
)

// TestOnDebian builds two releases from a clone, and boots a stock Debian 12 in the lab with
// them, Nomad, Vault and Cloud Hypervisor. There it runs again, and follows the manual.
func TestOnDebian(t *testing.T) {
	if os.Getenv(insideVariable) != "" {
		followProduction(t)
		return
	}
	vmm, err := exec.LookPath(cmp.Or(os.Getenv("PADDOCK_CLOUD_HYPERVISOR"), "cloud-hypervisor"))
	must(t, err)
	checkout, err := filepath.Abs("../..")
	must(t, err)
	self, err := os.Executable()
	must(t, err)

	clone := newClone(t)
	downloads := clone.dist(t, older)
	sh(t, `cd "$1"; cp "$2"/*.deb .; cp "$3" cloud-hypervisor; cp "$(command -v nomad)" "$(command -v vault)" .
		mkdir manual; cp -r ../README.md ../docs manual/`, downloads, clone.dist(t, newer), vmm)
	target.Image(t, "python", testimage.Python)
	target.Image(t, "busybox", testimage.Busybox)
	sh(t, `cp -r /run/images "$1"`, downloads)

	lab := exec.CommandContext(t.Context(), checkout+"/bin/lab", self, "-test.v", "-test.run=^TestOnDebian$")
	lab.Dir, lab.Stdout, lab.Stderr = downloads, t.Output(), t.Output()
	lab.Env = append(os.Environ(), insideVariable+"=1", "PADDOCK_LAB_ROOT="+checkout+"/.tools/debian", "PADDOCK_TEST_SLOWDOWN=10")
	must(t, lab.Run())
}

func followProduction(t *testing.T) {
	must(t, testbed.TakeOver())
	downloads, err := os.Getwd()
	must(t, err)
	manualDir = filepath.Join(downloads, "manual")
	t.Log(sh(t, `. /etc/os-release; echo "$PRETTY_NAME, Linux $(uname -r), $(systemctl --version | head -n 1)"`))
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(sh(t, "journalctl --no-pager --lines 80 --unit nomad --unit paddock-admit"))
		}
	})
	nomad, vault := startExistingCluster(t, downloads)
	world, err := demojob.NewHosts(vault)
	must(t, err)
	t.Setenv("MODEL_API_KEY", world.Key())

	follow(t, downloads, "sha256sum --check")
	t.Log(follow(t, downloads, "paddock node init").Stdout)
	awaitHealthy(t, nomad)
	t.Log(follow(t, downloads, "sudo paddock doctor").Stdout)
	sh(t, `cp "$1/jobs/policy.hcl" /etc/paddock/policy.d/; cp /etc/nomad.d/nomad.pem /etc/paddock/cert.pem; cp /etc/nomad.d/nomad.pem /etc/paddock/key.pem`, installedDoc)
	write(t, "/etc/systemd/system/nomad.service.d/paddock.conf", block(t, "KillMode=process").Text)
	write(t, "/etc/systemd/system/paddock-admit.service", block(t, "ExecStart=").Text)
	follow(t, downloads, "systemctl daemon-reload")
	write(t, installedDoc+"/namespace.hcl", block(t, "enabled_task_drivers").Text)
	_, token, _ := strings.Cut(follow(t, installedDoc, "nomad namespace apply").Stdout, "Secret ID")
	author := strings.Fields(token)[1]
	follow(t, downloads, "vault kv put")

	sh(t, `NOMAD_ADDR=$1 NOMAD_TOKEN=$2 nomad job run -detach -var "image=oci:$3" "$4/jobs/agent.nomad.hcl"`,
		proxyAddress, author, demojob.ImageDir, installedDoc)
	run, err := world.Await(t.Context(), nomad.Job("agents", "agent"))
	must(t, err)
	t.Log("the job ran on", run.Result.Machine)
	if !strings.HasPrefix(run.Result.Machine, "Cloud Hypervisor") {
		t.Error("that is not Cloud Hypervisor")
	}
	for _, claim := range run.Check(t.Context()) {
		if claim.Err != nil {
			t.Errorf("%s: %v\n%s", claim.Text, claim.Err, run.Stderr)
		} else {
			t.Log("ok ", claim.Text)
		}
	}

	counter := startCounter(t, nomad, "agents", "counter")
	checkPause(t, counter)
	t.Log("ok  a pause stops the task's output, and a resume lets it go on")
	for _, command := range []string{"systemctl daemon-reload", "systemctl restart nomad"} {
		sh(t, command)
		awaitProgress(t, counter)
		t.Log("ok  the task outlasts", command)
	}
	follow(t, downloads, "--allow-downgrades")
	awaitVersion(t, nomad, newer)
	awaitProgress(t, counter)
	finishCounter(t, nomad, counter)
	t.Log("ok  the task outlasts a package upgrade, ran once and lost no output")
}

// startExistingCluster starts what the manual takes for granted: a Nomad with TLS and ACLs
// under systemd, and a Vault with TLS. It leaves their administrators' variables set.
func startExistingCluster(t *testing.T, downloads string) (*cluster.Nomad, *cluster.Vault) {
	const corp testbed.Network = "10.0.0.0/24"
	nomadHost, vaultHost := corp.Host(t, "nomad.corp.example"), corp.Host(t, "vault.corp.example")
	sh(t, `ln -s "$1/nomad" "$1/vault" /usr/bin/; cp -r "$1/images" /run/; mkdir /etc/nomad.d /etc/vault.d
		cp "$2" /usr/local/share/ca-certificates/corp-ca.crt; update-ca-certificates`, downloads, testbed.CAFile)
	must(t, errors.Join(nomadHost.WriteKeyPair("/etc/nomad.d/nomad.pem"), vaultHost.WriteKeyPair("/etc/vault.d/vault.pem")))
	write(t, "/etc/nomad.d/nomad.hcl", fmt.Sprintf(nomadConfig, nomadHost.Addr))
	write(t, "/etc/systemd/system/nomad.service", nomadUnit)
	write(t, "/etc/vault.d/vault.hcl", fmt.Sprintf(vaultConfig, vaultHost.Addr))

	sh(t, "systemctl start nomad")
	vault, err := cluster.StartVault(t.Context(), t.TempDir(), "127.0.0.1", "-config=/etc/vault.d/vault.hcl")
	must(t, err)
	client, err := api.NewClient(&api.Config{Address: nomadAddress, TLSConfig: &api.TLSConfig{CACert: testbed.CAFile}})
	must(t, err)
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		token, _, err := client.ACLTokens().Bootstrap(nil)
		if err == nil {
			client.SetSecretID(token.SecretID)
			t.Setenv("NOMAD_TOKEN", token.SecretID)
		}
		return err
	}))
	t.Setenv("NOMAD_ADDR", nomadAddress)
	t.Setenv("VAULT_ADDR", "https://vault.corp.example:8200")
	t.Setenv("VAULT_TOKEN", vault.Token())
	return &cluster.Nomad{Client: client, Paths: cluster.Paths{StateDir: sandbox.DefaultStateDir}}, vault
}

// awaitHealthy waits until the plugin has run a sandbox on Cloud Hypervisor.
func awaitHealthy(t *testing.T, nomad *cluster.Nomad) {
	must(t, testbed.Await(t.Context(), time.Minute, func() error {
		node, err := nomad.Node()
		if err != nil {
			return err
		}
		if driver := node.Drivers["paddock"]; driver == nil || !driver.Healthy {
			return fmt.Errorf("the driver is not healthy: %+v", driver)
		}
		return nil
	}))
}

func checkPause(t *testing.T, counter *cluster.Task) {
	sh(t, `paddock pause --nomad --namespace agents "$1"`, counter.Alloc.ID)
	time.Sleep(5 * time.Second) // for the output that was on its way
	before := output(t, counter)
	time.Sleep(5 * time.Second)
	if after := output(t, counter); after != before {
		t.Errorf("a paused task wrote %q", strings.TrimPrefix(after, before))
	}
	sh(t, `paddock resume --nomad --namespace agents "$1"`, counter.Alloc.ID)
	awaitProgress(t, counter)
}

// awaitProgress waits until Nomad has collected more of the counter's output than it has now.
func awaitProgress(t *testing.T, counter *cluster.Task) {
	before := output(t, counter)
	must(t, testbed.Await(t.Context(), target.Patience, func() error {
		if output(t, counter) == before {
			return errors.New("the counter has stopped")
		}
		return nil
	}))
}

// output waits for a Nomad that is starting.
func output(t *testing.T, task *cluster.Task) (text string) {
	must(t, testbed.Await(t.Context(), target.Patience, func() (err error) {
		text, err = task.Output("stdout")
		return err
	}))
	return text
}

func write(t *testing.T, path, content string) {
	must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)))
}

// nomadUnit leaves KillMode at its default, so that only the manual's drop-in protects tasks.
const nomadUnit = `
[Service]
ExecStart=/usr/bin/nomad agent -config /etc/nomad.d
KillSignal=SIGINT
OOMScoreAdjust=-1000
`

const nomadConfig = `
data_dir             = "/opt/nomad/data"
bind_addr            = "%s"
disable_update_check = true

acl {
  enabled = true
}
tls {
  http      = true
  ca_file   = "/etc/ssl/certs/corp-ca.pem"
  cert_file = "/etc/nomad.d/nomad.pem"
  key_file  = "/etc/nomad.d/nomad.pem"
}
server {
  enabled          = true
  bootstrap_expect = 1
  heartbeat_grace  = "1h" # an emulated machine is not a lost node
}
client {
  enabled           = true
  network_interface = "lo"
  cpu_total_compute = 10000
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul"
  }
}
consul {
  address          = "unix:///run/no-consul.sock"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
`

const vaultConfig = `
listener "tcp" {
  address       = "%s:8200"
  tls_cert_file = "/etc/vault.d/vault.pem"
  tls_key_file  = "/etc/vault.d/vault.pem"
}
`
