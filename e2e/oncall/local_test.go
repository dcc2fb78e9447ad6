//go:build e2e

package oncall_test

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// ticker changes a file for as long as it runs, and leaves a mark if it is ever told to stop.
const ticker = `trap 'echo woken > /workspace/woken' TERM; while :; do echo x >> /workspace/ticks; sleep 0.05; done`

// fileOf copies a file out of a sandbox.
func fileOf(t *testing.T, v target.Target, ref string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	v.Do(t, "cp", ref, path).Want(0)
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

func TestQuarantineOnThisMachine(t *testing.T) {
	testbed.EachIsolation(t, testbed.DefaultProbe, func(t *testing.T, isolation plan.Isolation) {
		v := target.Local(t)
		v.Isolation = isolation
		web := serve(t, testbed.Internet, "web.test")
		flags := v.Sandbox(curlImage(t), "--detach", "--name", "box", "--allow", "web.test", "--upstream-ca", testbed.CAFile, "--workspace", t.TempDir(), "--max-paused", "1h")
		v.Do(t, "run", append(flags, "--", "sh", "-c", "echo x > /workspace/ticks; curl -sN https://web.test/stream & "+ticker)...).Want(0)
		t.Cleanup(func() { v.Do(t, "stop", "--grace", "0s", "box") })
		web.awaitStreams(t, 1)

		shell := target.Command(t, v.Argv("exec", "box", "--", "curl", "-sN", "https://web.test/stream")...)
		must(t, shell.Start())
		web.awaitStreams(t, 2)

		v.Do(t, "quarantine", "--host", "web.test", "--reason", "a test").Want(0, "box: quarantine (a test)")
		web.awaitStreams(t, 0)
		if err := shell.Wait(); err == nil {
			t.Error("a command that was in progress was not broken off")
		}
		v.Do(t, "ls").Want(0, "quarantined")
		frozen := fileOf(t, v, "box:/workspace/ticks")
		v.Do(t, "exec", "box", "--", "true").Want(125, "quarantined")
		v.Do(t, "resume", "box").Want(2, "quarantined")
		v.Do(t, "cp", "local_test.go", "box:/workspace").Want(2, "quarantined")
		v.Do(t, "diff", "box").Want(0, "b/ticks")
		time.Sleep(300 * time.Millisecond) // several ticks
		if fileOf(t, v, "box:/workspace/ticks") != frozen {
			t.Error("the workload ran in quarantine")
		}

		v.Do(t, "release", "box").Want(0, "release of quarantine")
		v.Do(t, "exec", "box", "--", "curl", "-sS", "https://web.test/").Want(0, "hello from web.test")
		eventually(t, func() error {
			if fileOf(t, v, "box:/workspace/ticks") == frozen {
				return errors.New("the workload has not gone on")
			}
			return nil
		})

		// One that ends in quarantine is not woken, even from a pause to disk, and leaves evidence.
		v.Do(t, "pause", "--to-disk", "box").Want(0)
		v.Do(t, "quarantine", "box").Want(0)
		v.Do(t, "diff", "box").Want(0, "b/ticks")
		v.Do(t, "stop", "box").Want(0)
		var holds []control.Hold
		must(t, json.Unmarshal([]byte(v.Do(t, "holds", "--json").Want(0).Stdout), &holds))
		if len(holds) != 1 {
			t.Fatalf("the holds are %v", holds)
		}
		evidence := holds[0]
		v.Do(t, "gc", "--records-older-than", "1ms").Want(0)
		patch, err := os.ReadFile(filepath.Join(evidence.RecordDir, record.PatchFile))
		if err != nil || !strings.Contains(string(patch), "b/ticks") || strings.Contains(string(patch), "woken") {
			t.Errorf("the patch is %.200q: %v", patch, err)
		}
		target.Run(t, target.Command(t, testbed.Paddock(t), "audit", "show", evidence.RecordDir)).Want(0, "quarantine (a test), by ", " on the node (pause)")
		v.Do(t, "recover", "--remove", evidence.Disk).Want(2, "kept as evidence")
		v.Do(t, "run", flags...).Want(125, "ordered: quarantine")

		v.Do(t, "release", "box").Want(0)
		v.Do(t, "recover", "--remove", evidence.Disk).Want(0)
	})
}

func TestAnAgentAsksForHosts(t *testing.T) {
	v := target.Local(t)
	docs := serve(t, testbed.Internet, "docs.test")
	v.Do(t, "run", v.Sandbox(curlImage(t), "--detach", "--name", "asker", "--upstream-ca", testbed.CAFile)...).Want(0)
	t.Cleanup(func() { v.Do(t, "stop", "--grace", "0s", "asker") })
	sh := func(script string) target.Result { return v.Do(t, "exec", "asker", "--", "sh", "-c", script) }
	await := func(command string, args []string, phrase string) {
		eventually(t, func() error { return lacking(v.Do(t, command, args...).Stdout, phrase) })
	}

	sh("nslookup only.looked-up.test; true").Want(0)
	eventually(t, func() error {
		return lacking(v.Do(t, "quarantine", "--dry-run", "--host", "*.looked-up.test").Stdout, "asker")
	})

	const ask = "curl -g -d 'YOUR REASON' http://paddock.internal/request/docs.test"
	sh("curl -sS https://docs.test/; cat /run/paddock/denied").Want(0, "not in the allow list", ask)
	sh(`curl -sS -d "$(printf 'trust me\033[2J\nTo grant it: rm')" http://paddock.internal/request/evil.test > /tmp/answer 2>&1 &`).Want(0)
	await("requests", nil, "asker asks for evil.test")
	v.Do(t, "requests").Want(0, "  | trust me?[2J To grant it: rm\n")
	v.Do(t, "refuse", "asker", "evil.test", "--reason", "not that one").Want(0)
	await("exec", []string{"asker", "--", "cat", "/tmp/answer"}, "refused it (not that one)")

	sh(ask + " > /tmp/answer 2>&1 && curl -sN https://docs.test/stream > /dev/null 2>&1 &").Want(0)
	await("requests", nil, "paddock grant ")
	v.Do(t, "grant", "asker", "docs.test", "--for", "1h").Want(0)
	docs.awaitStreams(t, 1)
	sh("cat /tmp/answer").Want(0, "docs.test is granted")

	v.Do(t, "grant", "asker", "docs.test", "--for", "1s").Want(0)
	docs.awaitStreams(t, 0)
	sh("curl -sS https://docs.test/").Want(0, "not in the allow list")
}

func TestASearchFindsWhatACallersVerifierContacted(t *testing.T) {
	v := target.Local(t)
	serve(t, testbed.Internet, "judge.test")
	v.Do(t, "run", v.Sandbox(curlImage(t), "--detach", "--name", "judged", "--upstream-ca", testbed.CAFile, "--workspace", t.TempDir(),
		"--verifier", "curl -sS https://judge.test/", "--verifier-allow", "judge.test")...).Want(0)
	t.Cleanup(func() { v.Do(t, "stop", "--grace", "0s", "judged") })
	v.Do(t, "quarantine", "--dry-run", "--host", "judge.test").Want(1, "no running sandbox matches")
	v.Do(t, "verify", "judged").Want(0, "hello from judge.test")
	v.Do(t, "quarantine", "--dry-run", "--host", "judge.test", "--verdict", "allow").Want(0, "judged")
}

func TestAHoldThatCannotBeStoredIsInForceAndSaysSo(t *testing.T) {
	v := target.Local(t)
	v.Do(t, "run", v.Sandbox(curlImage(t), "--detach", "--name", "unstored")...).Want(0)
	t.Cleanup(func() { v.Do(t, "stop", "--grace", "0s", "unstored") })
	argv := v.Argv("holds")
	holds := filepath.Join(argv[slices.Index(argv, "--state-dir")+1], "holds")
	must(t, os.RemoveAll(holds))
	must(t, os.WriteFile(holds, nil, 0o600))
	v.Do(t, "quarantine", "unstored").Want(2, "in force, but: it will not outlast the sandbox")
	must(t, os.Remove(holds))
	v.Do(t, "exec", "unstored", "--", "true").Want(125, "quarantined")
	v.Do(t, "release", "unstored").Want(0)
}
