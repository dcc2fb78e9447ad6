//go:build e2e

package agent_test

import (
	"fmt"
	"net/http"
	"net/http/cgi"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func scripted(t *testing.T) string {
	text, err := os.ReadFile("testdata/scripted.hcl")
	must(t, err)
	return string(text)
}

func withCurl(t *testing.T) string {
	return target.Image(t, "curl", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		if err != nil {
			return nil, err
		}
		return testimage.WithPrograms(base, testenv.NeedProgram(t, "curl"))
	})
}

func TestSessions(t *testing.T) {
	v, repo, image, preset := target.Local(t), newRepository(t), withCurl(t), writePreset(t, scripted(t))
	must(t, testbed.Internet.Host(t, "api.anthropic.com").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("X-Api-Key") != key {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"type": "message", "model": "stand-in", "usage": {"input_tokens": 12, "output_tokens": 5}}`)
	})))
	unlisted := testbed.Internet.Host(t, "unlisted.test")
	must(t, unlisted.ServeHTTPS(443, http.NotFoundHandler()))
	t.Setenv("MODEL_KEY", key)

	// Headless, from below the top, with an uncommitted file.
	repo.sh("echo draft >notes")
	cmd := repo.agent(v, image, preset, "--branch", "first", "--verifier", "grep Hello greeting", "--", `
		cat /installed; echo $PWD $MOOD $GIT_AUTHOR_NAME $ANTHROPIC_API_KEY $MODEL_KEY $(cat ~/.agent/settings ../notes -)
		curl -fsS -o /dev/null https://api.anthropic.com/v1/messages -d '{"max_tokens": 9}'
		! curl -fs https://unlisted.test >/dev/null
		echo Hello >../greeting; exit 3`)
	cmd.Dir, cmd.Stdin = filepath.Join(repo.dir, "src"), strings.NewReader("piped")
	first := target.Run(t, cmd).Want(3, "Running the set-up", `modified "greeting"`, "unlisted.test:443, 1 time: not allowed",
		"12 tokens in and 5 out, in 1 request to stand-in", "verifier passed", "the work is on the branch first")
	mark, rest, _ := strings.Cut(first.Stdout, "\n")
	if want := "/workspace/src calm Ada paddock-placeholder-model onboarded draft piped\n"; rest != want {
		t.Errorf("the agent wrote %q, want %q", rest, want)
	}
	repo.want("git show first:greeting; cat greeting", "Hello\nHelo")

	// Into a pipe whose reader has gone.
	closed, pipe, err := os.Pipe()
	must(t, err)
	defer pipe.Close()
	must(t, closed.Close())
	cmd = repo.agent(v, image, preset, "--branch", "piped", "--", "echo Hi >greeting; yes")
	cmd.Stdout = pipe
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != 141 {
		t.Errorf("with no reader: %v", err)
	}
	repo.want("git show piped:greeting", "Hi")

	// On a terminal, at another commit, with the same installation.
	repo.sh("git add .; git commit -qm notes")
	s := target.OnScreen(t, repo.agent(v, image, preset), "vt220")
	s.Press("", "agent>")
	s.Press("cat /installed; stty size\r", mark+"\r\n31 101")
	s.Press("rm notes; exit\r", `deleted "notes"`)
	s.Press("", "[Y/n]")
	s.Press("y\r", "the work is on the branch paddock/")
	s.Want(0)
	repo.want("git diff --name-status main $(git branch --list 'paddock/*')", "D\tnotes")
}

func TestOnNomad(t *testing.T) {
	v, repo := target.Nomad(t), newRepository(t)
	// The node has no such credential, and the repository is all that this agent needs.
	preset := writePreset(t, regexp.MustCompile(`credentials = .*|timeout = .*`).ReplaceAllString(scripted(t), ""))
	run := func() target.Result {
		return target.Run(t, repo.agent(v, withCurl(t), preset, "--branch", "fix", "--", "cat ~/.agent/settings; echo Hello >greeting"))
	}
	run().Want(125, "no remote has HEAD: push it first")

	root := t.TempDir()
	must(t, testbed.Internet.Host(t, "web.test").ServeHTTPS(443, &cgi.Handler{
		Path: testenv.NeedProgram(t, "git"), Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + root, "GIT_HTTP_EXPORT_ALL=1"},
	}))
	repo.sh(fmt.Sprintf(`git init -q --bare -b main %s/app; git remote add origin %[1]s/app; git push -q origin main
		git remote set-url origin git@web.test:app; echo draft >notes`, root))
	run().Want(0, "without your uncommitted changes", "onboarded", `modified "greeting"`, "the work is on the branch fix")
	repo.want("git show fix:greeting; git log -1 --format=%s fix~", "Hello\nstart")
}

func TestRefusals(t *testing.T) {
	v, repo := target.Local(t), newRepository(t)
	refused := func(phrase, preset string, args ...string) {
		t.Helper()
		target.Run(t, repo.agent(v, "oci:/nowhere", preset, args...)).Want(125, phrase)
	}
	t.Setenv("ANTHROPIC_API_KEY", "")
	t.Setenv("SUDO_USER", "")
	refused("there is no key in ANTHROPIC_API_KEY: export it", "claude", "--", "task")
	t.Setenv("SUDO_USER", "ada")
	refused("sudo drops unless it is told not to: export it, and run `sudo --preserve-env=ANTHROPIC_API_KEY paddock agent claude`", "claude", "--", "task")
	refused("choose from claude, codex, gemini", "clod")
	refused("standard input is not a terminal", "claude")
	refused("arguments go after --", "claude", "task")
	refused("there is a branch main already", "claude", "--branch", "main", "--", "task")
	repo.dir = t.TempDir()
	refused("run this in a git repository", "claude", "--", "task")
}
