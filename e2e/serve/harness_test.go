//go:build e2e && slow

package serve_test

import (
	"archive/tar"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

const (
	harbor        sdkClient = "harnesses/bin/harbor"
	harnessPython sdkClient = "harnesses/bin/python"
)

// ubuntu stands in for that image, with the programs for which the harnesses need more than busybox's.
var ubuntu = local.Image(func() (v1.Image, error) {
	adduser := testimage.File{Name: "usr/bin/adduser", Mode: 0o755, Body: "#!/bin/bash\nexec useradd \"${@: -1}\"\n"}
	return busyboxWith([]string{"/bin/bash", "/bin/tar", "/usr/bin/env", "/usr/bin/install", "/usr/sbin/useradd", "/usr/sbin/userdel"}, adduser)
})

func busyboxWith(programs []string, files ...testimage.File) (v1.Image, error) {
	img, err := testimage.Busybox()
	if err == nil {
		img, err = testimage.WithPrograms(img, programs...)
	}
	if err != nil {
		return nil, err
	}
	layer, err := testimage.Layer(files...)
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(img, layer)
}

// serveHarness starts a server that has no template, since the harnesses build their own.
func serveHarness(t *testing.T, ubuntu string, flags ...string) *server {
	s := serveBuilds(t, append(flags, "--image=", hubWith(t, ubuntu, "library/ubuntu:24.04"))...)
	s.Env = []string{"HOME=" + t.TempDir(), "HARBOR_TELEMETRY=off", "DO_NOT_TRACK=1", "LITELLM_LOCAL_MODEL_COST_MAP=true"}
	return s
}

// The key may have one sandbox, so one of each run's two trials has to wait.
func TestSlowHarborRunsUnmodified(t *testing.T) {
	must(t, testbed.Internet.Host(t, "packages.test").ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.URL.Path) })))
	s := serveHarness(t, ubuntu(t), "--allow", "packages.test:80", "--api-key-file", write(t, "keys", alice+" max_sandboxes=1"))
	for agent, want := range map[string]float64{"oracle": 1, "nop": 0} {
		jobs := t.TempDir()
		output := s.runClient(t, harbor, "", "run", "--path", "testdata/harbor", "--agent", agent, "--env", "e2b", "--jobs-dir", jobs, "--yes")
		trials, err := filepath.Glob(jobs + "/*/*/result.json")
		must(t, err)
		if len(trials) != 2 {
			t.Fatalf("there are %d trials:\n%s", len(trials), output)
		}
		for _, trial := range trials {
			var result struct {
				Verifier  struct{ Rewards map[string]float64 } `json:"verifier_result"`
				Exception any                                  `json:"exception_info"`
			}
			text, err := os.ReadFile(trial)
			must(t, err)
			must(t, json.Unmarshal(text, &result))
			if got, scored := result.Verifier.Rewards["reward"]; !scored || got != want || result.Exception != nil {
				t.Errorf("%s by %s: got %+v, want a reward of %v", filepath.Base(filepath.Dir(trial)), agent, result, want)
			}
		}
	}
}

// providersFaults are the self-checks that Inspect's E2B provider fails against any server.
var providersFaults = map[string]string{
	"test_exec_as_nonexistent_user":              "it lets the SDK's exception through",
	"test_exec_large_command":                    "it joins the arguments into one, which Linux limits to 128 KiB",
	"test_exec_permission_error":                 "it takes the shell's status of 126 for a result",
	"test_read_file_as_user":                     "its read_file takes no user",
	"test_write_file_as_user":                    "its write_file takes no user",
	"test_read_file_not_allowed":                 "it reads as root",
	"test_write_text_file_without_permissions":   "it writes as root",
	"test_write_binary_file_without_permissions": "it writes as root",
}

func TestSlowInspectRunsUnmodified(t *testing.T) {
	output := serveHarness(t, ubuntu(t), "--disk", "512MiB").run(t, harnessPython, "inspect/checks.py")
	var failed []string
	for _, m := range regexp.MustCompile(`(?m)^failed (\w+)$`).FindAllStringSubmatch(output, -1) {
		failed = append(failed, m[1])
	}
	isOurs := func(check string) bool { return providersFaults[check] == "" }
	if slices.ContainsFunc(failed, isOurs) || !strings.Contains(output, "checks 50\n") {
		t.Errorf("not only the provider's own faults failed:\n%s", output)
	}
}

// Under a VM the start command is not run again: it is still running from the build.
func TestSlowATemplateKeepsItsProcesses(t *testing.T) {
	isolation := testbed.StrongestIsolation(t, local.Probe)
	s := serveBuilds(t, "--isolation", string(isolation))
	b := s.register(alice, `{"name": "t", "tags": ["a", "b"], "cpuCount": 1, "memoryMB": 512}`)
	s.startBuild(alice, b, `{"fromTemplate": "base", "startCmd": "head -c 16 /dev/urandom | md5sum >id; echo $$ >pid; exec sleep 9999", "readyCmd": "test -s pid"}`)
	s.awaitBuild(alice, b).want(http.StatusOK, `"status":"ready"`)
	started := func(body string) string { return s.sh(s.create(alice, body), "kill -0 $(cat pid) && cat id") }
	first, second, smaller := started(`{"templateID": "t:a"}`), started(`{"templateID": "t:b"}`), started(`{"templateID": "t:a", "memoryMB": 384}`)
	if isShared := isolation != plan.Namespace; len(first) != 35 || len(smaller) != 35 || (first == second) != isShared || first == smaller {
		t.Errorf("the start commands wrote %q, %q and %q", first, second, smaller)
	}
}

// ubuntuWithDocker has Docker's programs already. Its apt-get stands in for the installation that
// Inspect asks for, which enables the service, and its sudo is setpriv with the set-user-ID bit.
func ubuntuWithDocker(t *testing.T) string {
	tools := filepath.Join(filepath.Dir(testbed.Paddock(t)), "../.tools")
	script := func(name, text string) testimage.File {
		return testimage.File{Name: "usr/local/bin/" + name, Mode: 0o755, Body: "#!/bin/sh\n" + text}
	}
	link := func(name, to string) testimage.File {
		return testimage.File{Name: name, Link: to, Type: tar.TypeSymlink}
	}
	setpriv, err := os.ReadFile(testenv.NeedProgram(t, "setpriv"))
	must(t, err)
	programs := []string{"/bin/bash", "/usr/bin/install", "setpriv", "/usr/sbin/iptables", "/usr/lib/x86_64-linux-gnu/xtables", tools + "/docker-compose/bin/docker-compose"}
	files := []testimage.File{
		script("apt-get", `case "$*" in *docker-ce=*) d=/etc/systemd/system/multi-user.target.wants; mkdir -p $d; ln -s /lib/systemd/system/docker.service $d; esac`),
		script("curl", ""), script("gpg", `cat >"$3"`), script("dpkg", "echo amd64"),
		script("sudo", `exec /usr/local/bin/as-root --reuid 0 --regid 0 --clear-groups "$@"`), {Name: "usr/local/bin/as-root", Mode: 0o4755, Body: string(setpriv)},
		{Name: "etc/apt/sources.list.d", Type: tar.TypeDir}, link("var/run", "/run"), link("usr/local/lib/docker/cli-plugins/docker-compose", programs[5]),
	}
	for _, program := range []string{"sbin/dockerd", "sbin/docker-proxy", "bin/docker", "bin/containerd", "bin/containerd-shim-runc-v2", "sbin/runc"} {
		programs = append(programs, tools+"/docker/usr/"+program)
		files = append(files, link("usr/"+program, tools+"/docker/usr/"+program))
	}
	for _, program := range programs[5:] {
		_, err := os.Stat(program)
		testenv.Need(t, err == nil, program+", which `make test-slow` installs")
	}
	return local.Image(func() (v1.Image, error) { return busyboxWith(programs, files...) })(t)
}

func TestSlowInspectRunsSeveralServices(t *testing.T) {
	isolation := testbed.StrongestIsolation(t, local.Probe)
	if isolation == plan.Namespace {
		t.Skip("Docker needs a privileged VM")
	}
	must(t, testbed.Internet.Host(t, "registry.test").ServeHTTPS(443, newRegistry()))
	busybox, err := testimage.Busybox()
	must(t, err)
	tag, err := name.NewTag("registry.test/busybox:1")
	must(t, err)
	must(t, remote.Write(tag, busybox, remote.WithTransport(testbed.Client().Transport)))
	s := serveHarness(t, ubuntuWithDocker(t), "--isolation", string(isolation), "--privileged", "--allow", "registry.test", "--disk", "512MiB")
	s.run(t, harnessPython, "inspect/services.py")
}
