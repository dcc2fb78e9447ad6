//go:build e2e

package workspace_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// padding makes a workspace large enough to get a layer.
const padding = "mkdir pad; (cd pad; seq 1000 | xargs touch)"

// layersWith returns the layers in a host's cache that have some text.
func layersWith(t *testing.T, stateDir, text string) []string {
	t.Helper()
	return strings.Fields(onHost(t, stateDir, `grep -ls "$1" workspaces/*.ext4 || true`, text))
}

// The edits are those that a look at sizes and times, or at the upper directory alone, would miss.
func TestLayerGivesTheTruePatch(t *testing.T) {
	local.EachIsolation(t, func(t *testing.T, isolation plan.Isolation) {
		mark := "layered-" + string(isolation)
		repo := repository(t, padding+`; echo `+mark+` >mark; mkdir left right fresh moved gone; echo L >left/x; echo R >right/x
			echo 1 >fresh/old; echo 1 >fresh/again; echo 1 >moved/m; echo 1 >gone/g; ln -s same link
			for f in same linked mode touched forced .wh.plain; do echo 1 >$f; done; chmod 600 touched; echo forced >.gitignore; git add -f forced
			touch -d '2020-01-02 03:04:05.678901234 UTC' left/x right/x same mark`)
		onHost(t, repo, "echo uncommitted >dirty")
		const describe = `find . -name pad -prune -o -name .git -prune -o ! -type d -print | sort | xargs sha1sum; ls pad | wc -l; stat -c '%y' mark; find . ! -user 1234 -o ! -group 55`
		run := agent(t, isolation, `
			test "$(stat -c '%y %a %h' mark)" = '2020-01-02 03:04:05.678901234 +0000 644 1'; test $(stat -c %a touched) = 600; test -z "$(ls -A /.paddock; ls -d /.paddock-*)"
			echo 2 >same; touch -r mark same
			mv left swap; mv right left; mv swap right
			rm -r fresh gone forced; mkdir fresh; echo 1 >fresh/again
			mv moved /tmp/; mv /tmp/moved elsewhere
			ln linked other; echo 2 >>other; chmod +x mode; touch touched; ln -sf linked link
			`+describe,
			"--workspace", repo, "--user", "1234:55", "--verifier", "test ! -e .git; "+describe)
		wantEqual(t, changed(t, run.Expect(record.Exited, 0)), strings.Join([]string{
			"modified link symbolic link", "modified mode executable", "deleted forced", "deleted fresh/old", "deleted gone/g", "deleted moved/m",
			"added elsewhere/m", "modified left/x", "modified linked", "added other", "modified right/x", "modified same",
		}, "\n"))
		wantEqual(t, read(t, run.RecordDir, record.VerifierOutput), strings.TrimSpace(run.Out.String()))
		wantText(t, read(t, run.RecordDir, record.StartFile), "+uncommitted")
		if got := layersWith(t, local.Host().StateDir, mark); len(got) != 1 {
			t.Errorf("the workspace has the layers %q, want one", got)
		}
	})
}

func TestLayerIsReusedUntilTheWorkspaceChanges(t *testing.T) {
	begin(t)
	state := local.Host().StateDir
	repo := repository(t, padding+"; echo reused-layer >mark; echo secret-1 >file; echo 'ignored*' >.gitignore; echo 1 >ignored")
	see := func(flags ...string) (seen, layer string) {
		t.Helper()
		run := agent(t, plan.Namespace, "cat file; stat -c %a file; ls .git/refs/heads", append(flags, "--workspace", repo)...)
		wantEqual(t, changed(t, run.Expect(record.Exited, 0)), "")
		layers := layersWith(t, state, "reused-layer")
		return strings.Join(strings.Fields(run.Out.String()), " "), strings.Join(layers, " ")
	}
	_, first := see()
	onHost(t, repo, "echo 2 >ignored")
	if _, second := see(); first == "" || second != first {
		t.Fatalf("the first run left the layers %q, and the second %q", first, second)
	}
	for _, step := range []struct{ edit, want string }{
		{"touch -r file .git/time; echo secret-2 >file; touch -r .git/time file", "secret-2 644 main"},
		{"chmod 640 file", "secret-2 640 main"},
		{"git checkout -qb other", "secret-2 640 other"},
	} {
		onHost(t, repo, step.edit)
		seen, layers := see()
		wantEqual(t, seen, step.want)
		if strings.Contains(layers, " ") {
			t.Errorf("after %s the cache still has an earlier layer: %s", step.edit, layers)
		}
	}
	if _, layers := see("--namespace", "another"); len(strings.Fields(layers)) != 2 {
		t.Errorf("two namespaces have the layers %q, want one each", layers)
	}
}

// What is made of a sandbox outlives the cache.
func TestLayerOutlivesTheCache(t *testing.T) {
	begin(t)
	state := local.Host().StateDir
	repo := repository(t, padding+"; echo outliving >mark; mkdir dir; echo 1 >dir/a; echo 1 >b; echo deps >.gitignore")
	evict := func() {
		t.Helper()
		layers := layersWith(t, state, "outliving")
		if len(layers) != 1 {
			t.Fatalf("the workspace has the layers %q, want one", layers)
		}
		onHost(t, state, `rm "$1"`, layers[0])
	}

	onHost(t, repo, `paddock snapshot create layered --state-dir "$1" --isolation namespace --image "$2" --workspace . -- sh -c 'echo installed >deps; echo 2 >b'`,
		state, busybox(t))
	evict()
	trial := func(flags ...string) string {
		run := agent(t, plan.Namespace, "echo agent >>dir/a", append(flags, "--snapshot", "layered", "--verifier", "cat deps dir/a b; ls pad | wc -l")...)
		return changed(t, run.Expect(record.Exited, 0)) + "\n" + read(t, run.RecordDir, record.VerifierOutput)
	}
	wantEqual(t, trial(), "modified b\nmodified dir/a\ninstalled\n1\nagent\n2\n1000")
	wantEqual(t, trial("--workspace", repo), "modified dir/a\ninstalled\n1\nagent\n1\n1000")

	run := agent(t, plan.Namespace, "echo 3 >b; mv dir renamed; head -c 5000 /dev/zero >/tmp/large", "--workspace", repo, "--artifact", "/tmp/large", "--artifact-limit", "1KiB")
	run.Expect(record.Exited, 125, "did not come back")
	evict()
	recovered := onHost(t, repo, `paddock recover --state-dir "$1" "$2" 2>/dev/null; paddock recover --state-dir "$1" --remove "$2" >/dev/null 2>&1`, state, run.RecordDir)
	wantEqual(t, read(t, filepath.Clean(recovered), record.PatchFile), strings.TrimSpace(read(t, run.RecordDir, record.PatchFile)))
	wantText(t, read(t, recovered, record.PatchFile), "+3", "renamed/a")
}

// The host cannot read accounts through a link, so it gives the layer's files the wrong group.
func TestLayerJoinsWhatTheImageHas(t *testing.T) {
	begin(t)
	state := local.Host().StateDir
	repo := repository(t, padding+"; echo joining >mark; mkdir both; echo ours >both/a; echo ours >was-dir; touch -d '2020-01-02 UTC' both")
	onHost(t, repo, `paddock snapshot create furnished --state-dir "$1" --isolation namespace --image "$2" -- sh -ec "$3"`, state, busybox(t), `
		echo u:x:1234:77::/: >/accounts; ln -sf /accounts /etc/passwd
		mkdir -p /workspace/both /workspace/was-dir; echo theirs >/workspace/both/a; echo theirs >/workspace/both/b`)
	run := agent(t, plan.Namespace, `stat -c '%u:%g %Y' both; stat -c %u:%g pad/1; cat both/* was-dir; echo changed >both/b; rm pad/1`,
		"--snapshot", "furnished", "--workspace", repo, "--user", "1234", "--verifier", "cat both/*; ls pad | wc -l")
	wantEqual(t, changed(t, run.Expect(record.Exited, 0)), "deleted pad/1\nmodified both/b")
	wantEqual(t, run.Out.String(), "1234:77 1577923200\n1234:77\nours\ntheirs\nours")
	wantEqual(t, read(t, run.RecordDir, record.VerifierOutput), "ours\nchanged\n999")
	if got := layersWith(t, state, "joining"); len(got) != 1 {
		t.Errorf("the workspace has the layers %q, want one", got)
	}
}
