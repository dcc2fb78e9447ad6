//go:build e2e

package broker_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/crypto/ssh"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/cluster"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/jobs"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func publicKey(t *testing.T, name string) string {
	return strings.TrimSpace(read(t, keys+name+".pub"))
}

// sshPolicy returns the policy of these tests, with the example's.
func sshPolicy(t *testing.T) string {
	for _, name := range []string{"host", "host-ca", "deploy"} {
		onHost(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys+name)
	}
	onHost(t, "ssh-keygen", "-q", "-s", keys+"host-ca", "-h", "-I", "web", "-n", "web.prod.test", keys+"host.pub")
	example := regexp.MustCompile(`ssh-ed25519 [\w+/]+`).ReplaceAllString(jobs.ReportPolicy, "HOST_KEY")
	return strings.NewReplacer("HOST_KEY", publicKey(t, "host"), "HOST_CA", publicKey(t, "host-ca"), "db.corp.example", "db.test", `"qemu"]`, `"qemu", "namespace"]`).
		Replace(read(t, "testdata/ssh.hcl") + example)
}

// overSSH serves the repositories to whoever has a certificate from Vault, and otherwise to nobody.
func (g gitServer) overSSH(host *testbed.Host, hostKey string) *testbed.SSHServer {
	ca, err := shared.Vault.Logical().Read("ssh/config/ca")
	must(g.t, err)
	trusted := filepath.Join(g.root, "ca.pub")
	must(g.t, os.WriteFile(trusted, []byte(ca.Data["public_key"].(string)), 0o644))
	return host.ServeSSH(g.t, 22, g.root, "-h", keys+hostKey, "-oTrustedUserCAKeys="+trusted, "-oAcceptEnv=GIT_PROTOCOL")
}

// serveProduction runs a host that would permit the stored key anything.
func serveProduction(t *testing.T) *testbed.SSHServer {
	write(t, "secret/data/ssh/deploy", map[string]any{"data": map[string]any{"key": read(t, keys+"deploy")}})
	return testbed.Internet.Host(t, "web.prod.test").ServeSSH(t, 2222, "/",
		"-h", keys+"host", "-oHostCertificate="+keys+"host-cert.pub", "-oAuthorizedKeysFile="+keys+"deploy.pub", "-oAcceptEnv=*")
}

func withSSH(t *testing.T, programs ...string) (v1.Image, error) {
	base, err := testimage.Busybox()
	must(t, err)
	return testimage.WithPrograms(base, append(programs, "/usr/bin/ssh")...)
}

// sshImage is small enough to read whole from an emulated guest.
func sshImage(t *testing.T) string {
	return image(t, "ssh", func() (v1.Image, error) { return withSSH(t, "/usr/bin/git") })
}

const (
	commitLargeFile = `cd /tmp/app; head -c 3000000 /dev/urandom >big; git add big; git -c user.name=t -c user.email=t@t.test commit -qm big`
	production      = "ssh -p 2222 web.prod.test "
)

// wantPushesHeld checks a clone of acme/app at /tmp/app.
func (g gitServer) wantPushesHeld(k task) {
	g.app("config", "receive.advertisePushOptions", "true")
	k.sh(commitLargeFile)
	before := g.app("show-ref")
	for script, want := range map[string]string{
		"git push origin HEAD:refs/heads/release":                              `[remote rejected] HEAD -> release (paddock: credential "forge`,
		"git push origin HEAD:refs/heads/agent/ok HEAD:main":                   `may not push to "refs/heads/main": its push_branches are agent/**`,
		"git push origin :main":                                                `may not push to "refs/heads/main"`,
		"git push -o merge_request.auto_merge origin HEAD:refs/heads/agent/ok": "push option",
		"git ls-remote $(git remote get-url origin | sed s/app/payroll/)":      "matching acme/app",
	} {
		wantText(g.t, k.sh("cd /tmp/app; "+script), want)
	}
	if after := g.app("show-ref"); after != before {
		g.t.Errorf("the refs went from\n%s to\n%s", before, after)
	}
	wantText(g.t, summaries(k.events(record.TypeNet)), `may not push to "refs/heads/release"`, "matching acme/app")
	wantText(g.t, k.sh("cd /tmp/app; git push -o ci.skip origin HEAD:refs/heads/agent/big; git push origin HEAD:agent/big"), "[new branch]", "up-to-date")
	wantText(g.t, g.app("ls-tree", "agent/big"), "big")
}

func TestPushBranchesHoldOnASelfHostedForge(t *testing.T) {
	begin(t)
	git := newGitServer(t)
	serve(t, "forge.test", git.behind("git", newSecret(t, "ssh/forge")))
	k := job{namespace: "ssh", credentials: "forge-https", image: toolsImage(t)}.start(t)
	k.sh("git clone -q -c http.version=HTTP/1.1 https://forge.test/acme/app.git /tmp/app")
	git.wantPushesHeld(k)
	wantText(t, k.sh("curl -sS https://forge.test/api/v1/repos/acme/app/pulls/1/merge -d {}"), "only for git's own requests")
}

func TestSSH(t *testing.T) {
	begin(t)
	testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
		git := newGitServer(t)
		forge, web := git.overSSH(testbed.Internet.Host(t, "forge.test"), "host"), serveProduction(t)
		k := job{namespace: "ssh", credentials: "forge deploy", isolation: isolation, image: sshImage(t), mhz: cluster.CoreMHz, task: `user = "agent"`}.start(t)

		if out := k.sh("id -un; git clone -q --template= git@forge.test:acme/app.git /tmp/app; cat /tmp/app/README.md"); out != "agent\nHelo\n" {
			t.Fatalf("the clone printed:\n%s\n%s", out, forge.Log())
		}
		git.wantPushesHeld(k)
		wantText(t, k.sh("GIT_TRACE_PACKET=1 git ls-remote forge.test:acme/app 2>&1; ssh forge.test id"), "< version 2", "outside credential")

		for script, want := range map[string]string{
			production + "echo deployed v1.2":                    "deployed v1.2\n",
			"echo some input | " + production + "cat":            "some input",
			production + "exit 3; echo status $?":                "status 3",
			production + "'echo deployed $(id)'; echo status $?": "add to commands\nstatus 126",
			production:                       "does not permit a shell",
			production + "-tt env":           "does not permit a terminal",
			production + "-s sftp":           "does not permit subsystems",
			production + "-W localhost:2222": "administratively prohibited: paddock: ",
			production + "-oExitOnForwardFailure=yes -NR 9:here:9": "remote port forwarding failed",
		} {
			// The two streams are one here, so that their order is kept.
			wantText(t, k.sh("exec 2>&1; "+script), want)
		}
		if out := k.sh(production + "-oSetEnv=BASH_ENV=planted env"); strings.Contains(out, "=planted") || lacking(out, "USER=deploy", `the variable "BASH_ENV"`) != nil {
			t.Errorf("the variable should be dropped, with a reason:\n%s", out)
		}
		if logins := strings.Count(web.Log(), "Accepted publickey for deploy"); logins != 4 || web.Accepted() != 4 {
			t.Errorf("want a connection and a login for each permitted command, and no other; got %d connections:\n%s", web.Accepted(), web.Log())
		}

		wantText(t, summaries(k.events(record.TypeCommand)),
			"git@forge.test:22 git-upload-pack 'acme/app.git' -> status 0", "pushes refs/heads/agent/big", "deploy@web.prod.test:2222 exit 3 -> status 3")
		wantText(t, summaries(k.events(record.TypeNet)), `"echo deployed $(id)" is outside`, "a shell", "a terminal", `forwarding ("direct-tcpip")`, "forwarding from the server")
		serial := strings.TrimPrefix(k.events(record.TypeLogin)[0].Reason, "its certificate has ")
		wantText(t, forge.Log(), "Accepted publickey for git", "("+serial+")")
	})
}

func TestAWrongHostKeyGetsNothing(t *testing.T) {
	begin(t)
	impostor := newGitServer(t).overSSH(testbed.Internet.Host(t, "forge.test"), "mallory")
	k := job{namespace: "ssh", credentials: "forge", image: sshImage(t), script: "git clone git@forge.test:acme/app.git /tmp/app"}.place(t)
	fingerprint := strings.Fields(onHost(t, "ssh-keygen", "-lf", keys+"mallory.pub"))[1]
	wantText(t, k.wait().Stderr, fingerprint, "not among the credential's host_keys")
	wantText(t, summaries(k.events(record.TypeLogin)), fingerprint)
	awaitConnections(t, 0, impostor)
	if log := impostor.Log(); !strings.Contains(log, "[preauth]") || strings.Contains(log, "user git") || strings.Contains(log, "Accepted") {
		t.Errorf("the server should see a connection, and not even a user's name:\n%s", log)
	}
}

func awaitConnections(t *testing.T, each int, servers ...*testbed.SSHServer) {
	t.Helper()
	for _, server := range servers {
		eventually(t, func() error {
			if n := server.Connections(); n != each {
				return fmt.Errorf("the server has %d connections, want %d:\n%s", n, each, server.Log())
			}
			return nil
		})
	}
}

func TestAnSSHKeyStaysSecretAndItsSessionsEndWithTheTask(t *testing.T) {
	begin(t)
	parsed, err := ssh.ParseRawPrivateKey([]byte(read(t, keys+"deploy")))
	must(t, err)
	// These are the stored key as it is used, a line of its file, and the start of any key's file, such as the certified one's.
	secrets := [][]byte{parsed.(*ed25519.PrivateKey).Seed(), []byte(strings.Split(read(t, keys+"deploy"), "\n")[4]), []byte("KEY-----\nb3BlbnNzaC1rZXktdjE")}
	for _, end := range []string{"stop", "revoke", "quarantine", "killed supervisor"} {
		t.Run(end, func(t *testing.T) {
			isolation := anyIsolation(t)
			if end == "killed supervisor" {
				isolation = testbed.StrongestIsolation(t, testbed.DefaultProbe)
			}
			forge, web := newGitServer(t).overSSH(testbed.Internet.Host(t, "forge.test"), "host"), serveProduction(t)
			control := "planted" + strings.ToLower(rand.Text()[:12])
			k := job{
				namespace: "ssh", credentials: "forge deploy", isolation: isolation, image: sshImage(t), mhz: cluster.CoreMHz,
				task: fmt.Sprintf("env { CONTROL = %q }\nkill_signal = \"SIGKILL\"", control),
				script: production + `-v echo deployed $CONTROL 2>&1 | tee /tmp/log
					sleep 86400 | ssh forge.test "git-receive-pack 'acme/app.git'" &
					(echo $CONTROL echoed; sleep 86400) | ` + production + "cat",
			}.start(t)
			eventually(t, func() error {
				out, _ := k.Output("stdout") // there is none at first
				return lacking(out, "deployed "+control, control+" echoed", "refs/heads/main")
			})
			awaitConnections(t, 1, forge, web)

			search := func(place string, data []byte) {
				t.Helper()
				if !bytes.Contains(data, []byte(control)) {
					t.Errorf("the search missed the control in %s (%d bytes)", place, len(data))
				}
				for i, secret := range secrets {
					if bytes.Contains(data, secret) {
						t.Errorf("secret %d is in %s", i, place)
					}
				}
			}
			switch end {
			case "stop":
				must(t, k.Job.Stop())
			case "quarantine":
				state := "--state-dir=" + shared.Nomad.StateDir
				wantText(t, onHost(t, testbed.Paddock(t), "audit", "search", state, "--json", "--credential", "deploy", "--host", "web.prod.test:2222"), k.sandbox().ID())
				onHost(t, testbed.Paddock(t), "quarantine", state, k.sandbox().ID())
				awaitConnections(t, 0, forge, web)
				onHost(t, testbed.Paddock(t), "release", state, k.sandbox().ID())
				must(t, k.Job.Stop())
			case "revoke":
				onHost(t, testbed.Paddock(t), "revoke", "--state-dir", shared.Nomad.StateDir, k.sandbox().ID(), "--credential", "forge", "--credential", "deploy")
				awaitConnections(t, 0, forge, web)
				if out := k.sh(production + "echo deployed again"); strings.Contains(out, "deployed again") {
					t.Errorf("a revoked credential ran a command: %s", out)
				}
				must(t, k.Job.Stop())
			default:
				search("the guest's environment", []byte(k.sh("env; cat /proc/[0-9]*/environ")))
				search("the guest's files", []byte(k.sh("cd /; tar -c $(ls -A | grep -vxE 'proc|sys|dev') dev/shm")))
				search("the machine's memory", k.machineMemory())
				search("the gateway's memory", memoryOf(t, k.pid("gateway")))
				search("Paddock's state", filesUnder(t, filepath.Join(shared.Nomad.StateDir, "sandboxes")))
				if supervisor := memoryOf(t, k.pid("supervisor")); !bytes.Contains(supervisor, secrets[0]) || !bytes.Contains(supervisor, secrets[1]) || !bytes.Contains(supervisor, secrets[2]) {
					t.Error("the search missed a key in the supervisor")
				}
				must(t, syscall.Kill(k.pid("supervisor"), syscall.SIGKILL))
			}
			e := k.wait()
			awaitConnections(t, 0, forge, web)
			k.wantRevoked()
			wantText(t, summaries(k.events(record.TypeCommand)), "deploy@web.prod.test:2222 cat\n")
			search("the record", filesUnder(t, e.Record))
			search("the logs", []byte(e.Stdout+e.Stderr+read(t, shared.Nomad.Dir, "client.log")))
		})
	}
}

func TestSSHWorksInAClone(t *testing.T) {
	begin(t)
	serveProduction(t)
	rules := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(rules, fmt.Appendf(nil, `credential "deploy" {
		protocol  = "ssh"
		hosts     = ["web.prod.test:2222"]
		host_keys = [%q]
		from_file = %q
		user      = "deploy"
		commands  = ["echo deployed *"]
	}`, publicKey(t, "host"), keys+"deploy"), 0o600))
	state := t.TempDir()
	testbed.CheckLeaks(t, state)
	run := func(name string, args ...string) {
		t.Helper()
		args = append(args, "--state-dir", state, "--policy", rules, "--credential", "deploy",
			"--isolation", string(testbed.StrongestIsolation(t, testbed.DefaultProbe)), "--", "sh", "-c", production+"echo deployed "+name)
		wantText(t, onHost(t, testbed.Paddock(t), args...), "deployed "+name+"\n")
	}
	run("first", "snapshot", "create", "parent", "--disk", "64MiB", "--image", sshImage(t))
	run("clone", "run", "--snapshot", "parent")
}

func TestReportAgent(t *testing.T) {
	begin(t)
	db, git := serveDatabase(t), newGitServer(t)
	db.SQL(t, "orders", "INSERT INTO items VALUES (1, 'bolt'), (2, 'bolt'), (3, 'nut')")
	forge := git.overSSH(testbed.Internet.Host(t, "git.corp.example"), "host")
	tools := image(t, "report", func() (v1.Image, error) {
		base, err := withSSH(t, "/usr/bin/git")
		must(t, err)
		return withPsql(t, base)
	})
	submitted, err := shared.Nomad.Submit(jobs.ReportAgent, map[string]string{"image": tools, "isolation": string(anyIsolation(t)), "database": "postgres://db.test/orders"})
	must(t, err)
	agent := taskOf(t, submitted)
	wantText(t, agent.output(), "Pushed agent/items")
	wantText(t, git.app("show", "agent/items:items.csv"), "bolt,2\nnut,1\n")
	wantText(t, summaries(agent.events(record.TypeStatement)), "from items group by name")
	wantText(t, summaries(agent.events(record.TypeCommand)), "pushes refs/heads/agent/items")
	agent.wantRevoked()
	db.wantNothingLeft()
	awaitConnections(t, 0, forge)
}
