//go:build e2e

package batch_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

func TestWhatTheAgentCausedIsFailed(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		const tooDeep = `for i in $(seq 140); do mkdir d && cd d; done; echo x > f`
		c := here(t, isolation, taskFile(t,
			object{"id": "fixes", "command": "touch fixed"},
			object{"id": "oversized", "command": tooDeep},
			object{"id": "crashes", "command": "reboot -f; sleep 3000"},
		), "--workspace", t.TempDir(), "--verifier", "test -e fixed").expect(0, "33.3% of 3 judged (95% interval 6.1% to 79.2%); 0 in error")
		for id, r := range c.results() {
			if r.Attempts != 1 {
				t.Errorf("%s had %d attempts", id, r.Attempts)
			}
		}
		wantResult(t, c.results()["crashes/1"], "failed lost 125")
	})
}

func TestAnUnreadableSecretIsNotTheAgentsFailure(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	key := write(t, "key", "a-password-with-no-user")
	must(t, testbed.Internet.Host(t, "api.keyed.test").ServeHTTPS(443, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})))
	rules := write(t, "policy.hcl", fmt.Sprintf("credential \"api\" {\n from_file = %q\n basic = \"{secret}\"\n hosts = [\"api.keyed.test\"]\n}", key))
	ask := []string{"python3", "-c", `import urllib.request as r; r.urlopen("https://api.keyed.test/")`}
	c := here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": ask, "image": python(t)}), "--policy", rules, "--credential", "api", "--retries", "1")
	wantResult(t, c.expect(1, "1 in error", "will be tried again").results()["a/1"], "error exited 1", "Paddock failed a request")
	must(t, os.WriteFile(key, []byte("user:a-password-with-a-user"), 0o600))
	c.again("--retry-errors").expect(0, "1 passed")
}

func TestRowsThatAreNoTasks(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	const table = "id,command,Remarks\na,true,fine\n"
	here(t, plan.Namespace, write(t, "tasks.csv", table)).expect(0, "1 passed", `ignoring ["Remarks"]`)
	here(t, plan.Namespace, write(t, "tasks.csv", table+"b,,\n")).expect(2, "tasks.csv:3: the task has no command")
	here(t, plan.Namespace, write(t, "tasks.csv", table+"Total,,1\n"), "--", "true").expect(2, "tasks.csv:3:", "a spreadsheet's total")
	here(t, plan.Namespace, write(t, "tasks.csv", table+"own,[],\n")).expect(0, "2 of 2")
}

func TestATaskHasItsOwnDate(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	c := here(t, plan.Namespace, write(t, "tasks.csv", "id,as_of\nown,2024-05-06\nshared,\n"), "--as-of", "2026-03-01", "--", "true").expect(0)
	wantText(t, c.file(c.results()["own/1"], record.ResultFile), "2024-05-06")
	wantText(t, c.file(c.results()["shared/1"], record.ResultFile), "2026-03-01")
	here(t, plan.Namespace, write(t, "tasks.csv", "id,as_of\na,05/06/2024\n"), "--", "true").expect(2, "tasks.csv:2:", "as_of")
}

func TestEditsBetweenRunsAreRefused(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	source := write(t, "main.txt", "one")
	dir := filepath.Dir(source)
	must(t, os.WriteFile(filepath.Join(dir, ".gitignore"), []byte("*.log\n"), 0o644))
	tasks := filepath.Join(dir, "tasks.csv")
	must(t, os.WriteFile(tasks, []byte("id,command\na,true\n"), 0o644))
	c := here(t, plan.Namespace, tasks, "--workspace", dir, "--out", filepath.Join(dir, "out")).expect(0, "1 passed")

	// The sandbox sees none of these.
	must(t, os.WriteFile(filepath.Join(dir, "run.log"), []byte("ignored"), 0o644))
	must(t, os.WriteFile(tasks, []byte("id,command\na,true\nb,true\n"), 0o644))
	c.again().expect(0, "2 passed")

	must(t, os.WriteFile(source, []byte("two"), 0o644))
	c.again("--repeat", "2").expect(2, "has changed since this result")
}

func TestAMovedTagChangesNoTrial(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	const ref = "registry.test/agent:v1"
	must(t, testbed.Internet.Host(t, "registry.test").ServeHTTPS(443, registry.New(registry.Logger(log.New(io.Discard, "", 0)))))
	push := func(version string) {
		base, err := testimage.Busybox()
		must(t, err)
		layer, err := testimage.Layer(testimage.File{Name: "version", Body: version})
		must(t, err)
		img, err := mutate.AppendLayers(base, layer)
		must(t, err)
		must(t, remote.Write(name.MustParseReference(ref), img, remote.WithTransport(testbed.Client().Transport)))
	}
	tasks := taskFile(t, object{"id": "a", "command": "grep first /version"})
	tagOnly := write(t, "policy.hcl", fmt.Sprintf("profile \"p\" {\n namespaces = [\"*\"]\n isolation = [\"namespace\"]\n images = [%q]\n}", ref))

	mounted := []string{"--image-mount", "/kit=" + ref}
	readsMount := taskFile(t, object{"id": "a", "command": "grep first /kit/version"})

	push("first")
	m := here(t, plan.Namespace, readsMount, mounted...).expect(0, "1 passed")
	c := here(t, plan.Namespace, tasks, "--image", ref).expect(0, "1 passed")
	push("second")
	c.again("--repeat", "3").expect(0, "3 passed")
	m.again("--repeat", "2").expect(0, "2 passed")
	here(t, plan.Namespace, readsMount, mounted...).expect(0, "1 failed")
	c.again("--repeat", "4", "--policy", tagOnly).expect(2, "would not all start alike")
	here(t, plan.Namespace, tasks, "--image", ref).expect(0, "1 failed")
}

func TestReportBelievesOnlyTheSealedRecords(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	c := here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": "echo failed; false"})).expect(0, "1 failed")
	report := func() *command {
		return newCommand(t, c.out, nil, []string{"report", c.out, "--state-dir", local.Host().StateDir, "--csv", "-"})
	}
	report().expect(0, "a,1,failed")
	for file, complaint := range map[string]string{
		"results.jsonl":                   "status is not the record's",
		"trials/a/1/" + record.StdoutFile: "stdout.log is not the file that was sealed",
		"trials/a/1/" + record.AuditFile:  "tampered",
	} {
		path := filepath.Join(c.out, file)
		original := read(t, path)
		must(t, os.WriteFile(path, []byte(strings.ReplaceAll(original, "failed", "passed")), 0o600))
		report().expect(1, complaint, "a,1,tampered")
		wantText(t, read(t, filepath.Join(c.out, "report.html")), "cannot be believed", "Pass rate: 0.0%")
		must(t, os.WriteFile(path, []byte(original), 0o600))
	}
}

func TestAFullDiskUsesUpNoTrial(t *testing.T) {
	testbed.CheckLeaks(t, local.Host().StateDir)
	for name, script := range map[string]string{
		"output": "head -c 6000000 /dev/zero",
		"patch":  "head -c 6000000 /dev/urandom > big",
	} {
		t.Run(name, func(t *testing.T) {
			c := here(t, plan.Namespace, taskFile(t, object{"id": "a", "command": script}), "--workspace", t.TempDir(), "--repeat", "3", "--parallel", "1")
			unmount, err := testbed.MountDisk(c.out, 48)
			must(t, err)
			t.Cleanup(func() { must(t, unmount()) })
			ballast := filepath.Join(c.out, "ballast")
			must(t, os.WriteFile(ballast, make([]byte, 30<<20), 0o600))

			if results := c.expect(2, "need more space", "the same command resumes").results(); len(results) > 2 {
				t.Errorf("the results are %+v", results)
			}
			must(t, os.Remove(ballast))
			c.again().expect(0, "3 of 3: 3 passed")
		})
	}
}
