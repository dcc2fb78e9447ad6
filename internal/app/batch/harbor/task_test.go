package harbor

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/policy"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// taskDir writes a task with a task.toml, and more files given as names and contents.
func taskDir(t *testing.T, settings string, files ...string) string {
	t.Helper()
	dir := t.TempDir()
	usual := []string{configFile, settings, "instruction.md", "Do it.", "environment/Dockerfile", "FROM a", "tests/test.sh", "true"}
	for file := range slices.Chunk(append(usual, files...), 2) {
		must(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, file[0])), 0o755))
		must(t, os.WriteFile(filepath.Join(dir, file[0]), []byte(file[1]), 0o644))
	}
	return dir
}

func options() *Options {
	return &Options{HasPublic: true, Agent: Agent{Command: []string{"agent"}}, Request: policy.Request{
		Env:  map[string]string{"KEY": "secret", "OTHER": "plain"},
		Spec: policy.Spec{Isolation: "namespace", Egress: &policy.EgressSpec{Allow: []string{"*.example.com", "db.test:5432"}}},
	}}
}

func TestWhatCannotBeHonouredIsRefusedByName(t *testing.T) {
	t.Setenv("OF_THE_HOST", "secret")
	for _, c := range [][]string{
		{"environment.gpus:", "environment.gpus = 1"},
		{"environment.gpu_types:", "environment.gpu_types = ['H100']"},
		{"environment.tpu:", "environment.tpu = {type = 'v4', topology = '2x2'}"},
		{"environment.os:", "environment.os = 'windows'"},
		{"environment.mcp_servers:", "[[environment.mcp_servers]]\nname = 'a'"},
		{"environment.skills_dir:", "environment.skills_dir = '/skills'"},
		{"verifier.environment.gpus:", "verifier.environment.gpus = 1"},
		{`line 2: "agent.timeout"`, "[agent]\ntimeout = 5"},
		{`line 1, "agent.timeout_sec = '5'": the value is of the wrong type`, "agent.timeout_sec = '5'"},
		{"agent.timeout_sec:", "agent.timeout_sec = nan"},
		{"environment.memory:", "environment.memory = '2GB'"},
		{"environment.memory: it disagrees", "environment = {memory = '2G', memory_mb = 1}"},
		{"agent.allowed_hosts: it needs", "agent.allowed_hosts = ['a.example.com']"},
		{`add --allow "other.test"`, "agent = {network_mode = 'allowlist', allowed_hosts = ['other.test']}"},
		{`add --env "OF_THE_HOST"`, "environment.env.A = '${OF_THE_HOST}'"},
		{"verifier.environment_mode:", "verifier.environment_mode = 'both'"},
		{"steps[0].name:", "[[steps]]\nname = '../tests'"},
		{"steps/a/instruction.md:", "[[steps]]\nname = 'a'"},
		{"artifacts:", "artifacts = ['/a/../b']"},
		{"artifacts.destination:", "artifacts = [{source = '/a', destination = '../b'}]"},
		{"artifacts.service:", "artifacts = [{source = '/a', service = 'db'}]"},
		{"needs a privileged VM", "", "environment/" + composeFile, ""},
		{"tests/test.sh: it is missing", "", "tests/.harborignore", "*.sh"},
		{"tests/test.sh: its lines end", "", "tests/test.sh", "#!/bin/sh\r\n"},
		{"instruction.md: it is not valid UTF-8", "", "instruction.md", "caf\xe9"},
		{"instruction.md: it is empty", "", "instruction.md", "# canary\n"},
		{"at most 1", strings.Repeat("\n", int(maxText)+1)},
		{"line 1", "metadata.a = " + strings.Repeat("[", 500_000)},
	} {
		if _, err := options().load(taskDir(t, c[1], c[2:]...)); err == nil || !strings.Contains(err.Error(), c[0]) {
			t.Errorf("%.60q: got %v, want %q", c[1], err, c[0])
		}
	}
	unsaid := options()
	unsaid.HasPublic = false
	if _, err := unsaid.load(taskDir(t, "")); err == nil || !strings.Contains(err.Error(), "--observe") {
		t.Errorf("a public network that reaches nothing: got %v", err)
	}
}

func TestNoLinkLeadsOutOfATask(t *testing.T) {
	outside := taskDir(t, "")
	for name, target := range map[string]string{"instruction.md": outside + "/instruction.md", "environment": "tests", "tests/link": outside} {
		dir := taskDir(t, "", "tests/Dockerfile", "FROM a")
		must(t, os.RemoveAll(filepath.Join(dir, name)))
		must(t, os.Symlink(target, filepath.Join(dir, name)))
		if _, err := options().load(dir); err == nil || !strings.Contains(err.Error(), filepath.Base(name)) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestStepsInherit(t *testing.T) {
	got, err := options().load(taskDir(t, "\uFEFF"+strings.ReplaceAll(`
		environment = {memory = "1.5G", allow_internet = false}
		agent = {user = 1000, timeout_sec = 60, network_mode = "allowlist", allowed_hosts = ["a.example.com", "db.test"]}
		verifier = {env = {A = "${KEY}", B = "${UNSET:-b}"}}
		[[steps]]
		name = "a"
		[[steps]]
		name = "b"
		agent = {timeout_sec = 1.5}
		verifier = {environment = {cpus = 2}}`, "\n", "\r\n"),
		"steps/a/instruction.md", "# the CANARY\r\n\r\n# Title\r\n", "steps/b/instruction.md", "b", "steps/b/tests/Dockerfile", "FROM b"))
	must(t, err)
	a, b := got.steps[0], got.steps[1]
	for _, c := range [][2]any{
		{got.environment.memory, 1536 * plan.MiB}, {got.otherEnv, "map[OTHER:plain]"}, {a.verifierEnv, "map[A:secret B:b]"},
		{a.instruction, "# Title\n"}, {a.agent.network.hosts, "[a.example.com db.test:5432]"}, {a.verifier.network.restricted, true},
		{a.tests, "[tests]"}, {a.separate == nil, true}, {a.agent.timeout, time.Minute}, {a.verifier.timeout, harborTimeout},
		{b.agent.user, "1000"}, {b.agent.timeout, "1.5s"}, {b.separate.dir, "steps/b/tests"}, {b.separate.cpus, 2}, {b.tests, "[]"},
		{b.verifier.network.restricted, false},
	} {
		if fmt.Sprint(c[0]) != fmt.Sprint(c[1]) {
			t.Errorf("got %v, want %v", c[0], c[1])
		}
	}
}

func TestRewards(t *testing.T) {
	for _, c := range [][3]string{
		{"reward.txt", " 0.5\n", "map[reward:0.5]"}, {"reward.txt", "", "not a number"}, {"reward.txt", "nan", "not a number"},
		{"reward.json", `{"a": true, "b": 2}`, "map[a:1 b:2]"}, {"reward.json", `{"a": "1"}`, "not a number"}, {"reward.json", "1", "not an object"},
		{"other", "1", "no reward"},
	} {
		if got := fmt.Sprint(readRewards(taskDir(t, "", c[0], c[1]))); !strings.Contains(got, c[2]) {
			t.Errorf("%s with %q: got %s, want %s", c[0], c[1], got, c[2])
		}
	}
	if got := fmt.Sprint(meanOf([]rewards{{"a": 1, "b": 1}, {"a": 0.5}})); got != "map[a:0.75 b:0.5]" {
		t.Errorf("the mean is %s", got)
	}
}

func TestExtractLeavesOutWhatIsUnsafeOrExcluded(t *testing.T) {
	var data bytes.Buffer
	archive := tar.NewWriter(&data)
	for _, h := range []tar.Header{
		{Name: "top/kept"}, {Name: "top/a.tmp"}, {Name: "top/cache/a"}, {Name: "top/pipe", Typeflag: tar.TypeFifo},
		{Name: "top/in", Typeflag: tar.TypeSymlink, Linkname: "kept"}, {Name: "top/out", Typeflag: tar.TypeSymlink, Linkname: "../tests"},
	} {
		must(t, archive.WriteHeader(&h))
	}
	must(t, archive.Close())
	root, err := os.OpenRoot(t.TempDir())
	must(t, err)
	defer root.Close()
	must(t, extract(&data, root, "to", []string{"*.tmp", "cache"}))
	if got, _ := fs.Glob(root.FS(), "to/*"); fmt.Sprint(got) != "[to/in to/kept]" {
		t.Errorf("got %v", got)
	}
}

func TestBuildKitsBasesAreRead(t *testing.T) {
	digest := "sha256:" + strings.Repeat("a", 64)
	log := "#5 [main 1/2] FROM registry.test/bash:1@" + digest + "\n#5 resolve registry.test/bash:1@" + digest + " done\n" +
		"#6 [main 2/2] RUN echo FROM x@" + digest + "\n#7 [db] FROM docker.io/library/db:2@" + digest + "\n"
	want := fmt.Sprintf("[{docker.io/library/db:2, in Docker %[1]s} {registry.test/bash:1, in Docker %[1]s} {web:3, in Docker %[1]s}]", digest)
	if got := fmt.Sprint(dockersImages(log + log + "pulled web:3@" + digest + "\npulled task-main:latest@<none>\n")); got != want {
		t.Errorf("got %s", got)
	}
}
