//go:build e2e

package snapshot_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/sandbox"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// build leaves a mark that no other run of it does.
const build = "echo building; cat /proc/sys/kernel/random/uuid > /mark"

func TestSetupRunsOnceForTasksThatStartTogether(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		namespace, records := unique(), t.TempDir()
		var runs []*command
		for _, name := range []string{"a", "b", "c"} {
			runs = append(runs, paddock(t, "run", fresh(t, isolation, "cat /mark; pidof sleep | wc -l # "+name,
				"--setup", build+"; sleep 600 &", "--namespace", namespace, "--record", filepath.Join(records, name))...))
		}
		first, builds := runs[0].want(0), 0
		for _, run := range runs {
			wantSame(t, run.want(0), first)
			builds += strings.Count(run.err.String(), "building")
		}
		if survived := strings.HasSuffix(first, "\n1\n"); survived != (isolation != plan.Namespace) {
			t.Errorf("the set-up's process survived: %t", survived)
		}
		own, err := filepath.Glob(filepath.Join(records, "*", sandbox.SetupRecordDir))
		if err != nil || builds != 1 || len(own) != 1 {
			t.Fatalf("the set-up ran %d times, and left the records %q (%v)", builds, own, err)
		}
		for _, dir := range []string{own[0], filepath.Dir(own[0])} {
			_, err := record.Verify(dir)
			must(t, err)
		}
	})
}

func TestSetupRunsAgainWhenWhatItSeesChanges(t *testing.T) {
	begin(t)
	namespace, inputs, workspace := unique(), t.TempDir(), t.TempDir()
	write := func(dir, name, text string) { must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600)) }
	seen := map[string]bool{}
	run := func(why string, again bool, flags ...string) {
		t.Helper()
		mark := paddock(t, "run", fresh(t, plan.Namespace, "cat /mark", append([]string{
			"--setup", build, "--namespace", namespace, "--input", inputs + ":/inputs", "--workspace", workspace,
		}, flags...)...)...).want(0)
		if seen[mark] == again {
			t.Errorf("%s: the set-up ran: %t", why, !again)
		}
		seen[mark] = true
	}
	write(inputs, "requirements", "1")
	write(workspace, ".gitignore", "ignored\n")
	run("at first", true)
	run("with another timeout", false, "--timeout", "5m")
	write(inputs, "requirements", "1")
	run("with an input written again", false)
	write(inputs, "requirements", "2")
	run("with an input changed", true)
	write(workspace, "ignored", "1")
	run("with a file that the workspace ignores", false)
	write(workspace, "go.mod", "1")
	run("with the workspace changed", true)
	commit := exec.Command("sh", "-ec", "git init -q; git -c user.name=a -c user.email=a@test commit -q --allow-empty -m a")
	commit.Dir = workspace
	must(t, commit.Run())
	run("with the same files at another commit", true)
	run("with another variable", true, "--env", "A=b")
	run("with another host", true, "--allow", "web.test")
	run("in another namespace", true, "--namespace", unique())
	paddock(t, "gc --max-snapshots 0").want(0)
	run("after gc", true)
}

func TestFailedSetupIsNotKept(t *testing.T) {
	begin(t)
	namespace := unique()
	out := paddock(t, "run", fresh(t, plan.Namespace, "echo task", "--setup", "echo oops; exit 7", "--namespace", namespace)...).want(125, "oops", "status 7")
	if names := listed(t, namespace); names != nil || out != "" {
		t.Errorf("it left %q, and the task wrote %q", names, out)
	}
}

func TestSetupDoesNotShowTheVerifiersFiles(t *testing.T) {
	begin(t)
	workspace, dir := t.TempDir(), filepath.Join(t.TempDir(), "record")
	for _, name := range []string{"answers", "task"} {
		must(t, os.WriteFile(filepath.Join(workspace, name), []byte(name+"\n"), 0o600))
	}
	run := func(flags ...string) string {
		must(t, os.RemoveAll(dir))
		return paddock(t, "run", fresh(t, plan.Namespace, "cat /seen; ls", append(flags,
			"--setup", "ls > /seen", "--workspace", workspace, "--record", dir)...)...).want(0)
	}
	wantSame(t, run(), "answers\ntask\nanswers\ntask\n")
	wantSame(t, run("--verifier", "cat answers", "--verifier-file", filepath.Join(workspace, "answers")), "task\ntask\n")
	verdict, err := os.ReadFile(filepath.Join(dir, record.VerifierOutput))
	must(t, err)
	wantSame(t, string(verdict), "answers\n")
}
