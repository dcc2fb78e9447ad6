//go:build e2e

// Package workspace_test checks what enters and leaves a sandbox: workspaces, patches,
// artifacts, inputs, volumes and verdicts. Its image has no git.
package workspace_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestMain(m *testing.M) { local.Main(m) }

var busybox = local.Image(testimage.Busybox)

// begin starts a test of what does not depend on the isolation.
func begin(t *testing.T) {
	t.Helper()
	testbed.NeedIsolation(t, plan.Namespace, local.Probe)
	testbed.CheckLeaks(t, local.Host().StateDir)
}

// agent prepares a run of a script that stops at its first failure.
func agent(t *testing.T, isolation plan.Isolation, script string, flags ...string) *local.Run {
	t.Helper()
	return local.Command(t, isolation, busybox(t), append(flags, "--", "sh", "-ec", script)...)
}

// onHost runs a script in dir that must succeed, and returns its output. It can call paddock.
func onHost(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	testenv.NeedProgram(t, "git")
	cmd := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", `paddock() { "$0" "$@"; }; ` + script, testbed.Paddock(t)}, args...)...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1", "LC_ALL=C")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

const commit = "git -c user.name=t -c user.email=t@t.test commit -qm"

// repository returns one whose only commit has what the script makes.
func repository(t *testing.T, script string) string {
	t.Helper()
	dir := t.TempDir()
	onHost(t, dir, "git init -q -b main; "+script+"; git add -A; "+commit+" first")
	return dir
}

// changed lists a result's changes, a line each.
func changed(t *testing.T, r record.Result) string {
	t.Helper()
	if r.Workspace == nil || r.Workspace.Patch == nil {
		t.Fatalf("there is no patch: %s", r.Message)
	}
	var lines []string
	for _, c := range r.Workspace.Files {
		lines = append(lines, strings.TrimSpace(c.Status+" "+c.Path+" "+c.Flag))
	}
	return strings.Join(lines, "\n")
}

func read(t *testing.T, path ...string) string {
	t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(data)
}

func wantEqual(t *testing.T, got, want string) {
	t.Helper()
	if strings.TrimSpace(got) != want {
		t.Errorf("got:\n%s\nwant:\n%s", got, want)
	}
}

func wantText(t *testing.T, got string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(got, phrase) {
			t.Errorf("%q is missing from:\n%.4000s", phrase, got)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
