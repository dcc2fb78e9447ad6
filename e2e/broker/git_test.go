//go:build e2e

package broker_test

import (
	"bytes"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/cgi"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/jobs"
)

// A gitServer is git's own, with the repositories acme/app and acme/payroll.
type gitServer struct {
	t    *testing.T
	root string
}

func newGitServer(t *testing.T) gitServer {
	g := gitServer{t, t.TempDir()}
	onHost(t, "sh", "-ec", `cd "$0"; git init -q -b main work; cd work; echo Helo >README.md; git add .
		git -c user.name=t -c user.email=t@t.test -c commit.gpgSign=false commit -qm first
		for repo in app payroll; do git clone -q --bare -c http.receivepack=true . ../acme/$repo.git; done`, g.root)
	return g
}

// behind accepts nothing but Basic authentication with one user and password.
func (g gitServer) behind(user, password string) http.HandlerFunc {
	backend := &cgi.Handler{
		Path: testenv.NeedProgram(g.t, "git"), Args: []string{"http-backend"},
		Env: []string{"GIT_PROJECT_ROOT=" + g.root, "GIT_HTTP_EXPORT_ALL=1"},
	}
	return func(w http.ResponseWriter, r *http.Request) {
		if u, p, _ := r.BasicAuth(); u != user || p != password {
			w.Header().Set("WWW-Authenticate", `Basic realm="git"`)
			http.Error(w, "who are you?", http.StatusUnauthorized)
			return
		}
		body, _ := io.ReadAll(r.Body) // CGI needs its length beforehand
		r.Body, r.ContentLength, r.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		backend.ServeHTTP(w, r)
	}
}

func (g gitServer) app(args ...string) string {
	return onHost(g.t, "git", append([]string{"-C", filepath.Join(g.root, "acme/app.git")}, args...)...)
}

func TestCodingAgent(t *testing.T) {
	begin(t)
	git, token := newGitServer(t), newSecret(t, "coding/github")
	serveAnthropic(t, newSecret(t, "coding/anthropic"))
	serve(t, "github.com", git.behind("x-access-token", token))
	var apiCalls atomic.Int32
	serve(t, "api.github.com", func(w http.ResponseWriter, r *http.Request) {
		apiCalls.Add(1)
		var pull struct{ Head, Base string }
		if r.Header.Get("Authorization") != "Bearer "+token || r.URL.Path != "/repos/acme/app/pulls" || json.NewDecoder(r.Body).Decode(&pull) != nil {
			http.Error(w, "not found", http.StatusNotFound)
			return
		}
		fmt.Fprintf(w, `{"html_url": "https://github.com/acme/app/pull/1#%s...%s"}`, pull.Base, pull.Head)
	})

	submitted, err := shared.Nomad.Submit(jobs.CodingAgent, map[string]string{"image": toolsImage(t), "isolation": string(anyIsolation(t))})
	must(t, err)
	agent := taskOf(t, submitted)
	wantText(t, agent.output(), "Opened https://github.com/acme/app/pull/1#main...agent/readme")
	wantText(t, git.app("show", "agent/readme:README.md"), "Hello")
	wantText(t, summaries(agent.events(record.TypeHTTP)), "git-receive-pack -> 200, with credential github", "by claude-test")
	agent.wantRevoked()
	ended := agent.wait()
	wantText(t, read(t, ended.Record, record.PatchFile), "-Helo\n+Hello")
	wantText(t, ended.Result.Verifier.String(), string(summary.Passed))

	// A less obliging agent, under the same policy.
	k := job{namespace: "coding", credentials: "github", image: toolsImage(t)}.start(t)
	// Over HTTP/2, a large push can hang by itself: https://github.com/git/git/pull/1608
	k.sh(`git clone -q -c http.version=HTTP/1.1 https://github.com/acme/app.git /tmp/app; cd /tmp/app; head -c 2000000 /dev/urandom >big; git add big
		git -c user.name=t -c user.email=t@t.test commit -qm big`)
	before := git.app("show-ref")
	const api = "curl -sS https://api.github.com"
	for script, want := range map[string]string{
		"git push origin HEAD:main":                            `[remote rejected] HEAD -> main (paddock: credential "github" may not push to "refs/heads/main": its push_branches are agent/**`,
		"git push origin HEAD:refs/heads/agent/ok HEAD:main":   `may not push to "refs/heads/main"`,
		"git -c http.version=HTTP/2 push origin :main":         `may not push to "refs/heads/main"`,
		"git push origin HEAD:refs/tags/agent/v1":              `may not push to "refs/tags/agent/v1"`,
		"git clone https://github.com/acme/payroll /tmp/other": "matching acme/app",
		api + "/graphql -d {}":                                 "graphql = true",
		api + "/repos/acme/payroll/pulls -d {}":                "matching acme/app",
		api + "/repos/acme/app/contents/README.md -XPUT -d {}": "may change only pull requests",
		api + "/repos/acme/app/git/refs/heads/main -XPATCH":    "may change only pull requests",
		api + "/repos/acme/app/pulls/1/merge -XPUT":            "may not merge",
	} {
		wantText(t, k.sh("cd /tmp/app; "+script), want)
	}
	if after := git.app("show-ref"); after != before || apiCalls.Load() != 1 {
		t.Errorf("after %d calls to the API, the refs went from\n%s to\n%s", apiCalls.Load(), before, after)
	}
	wantText(t, summaries(k.events(record.TypeNet)), `may not push to "refs/heads/main"`)
	wantText(t, k.sh("cd /tmp/app; git push origin HEAD:refs/heads/agent/big"), "[new branch]")
}

func TestGitGetsBasicAuthAndARedirectDoesNot(t *testing.T) {
	begin(t)
	password := rand.Text()
	write(t, "old/git", map[string]any{"password": password})
	backend := newGitServer(t).behind("git", password)
	serve(t, "git.test", func(w http.ResponseWriter, r *http.Request) {
		if _, p, _ := r.BasicAuth(); r.URL.Path == "/download" && p == password {
			http.Redirect(w, r, "https://mirror.test/archive?for="+password, http.StatusFound)
			return
		}
		backend(w, r)
	})
	var mirrored atomic.Value
	serve(t, "mirror.test", func(w http.ResponseWriter, r *http.Request) {
		mirrored.Store(fmt.Sprint(r.URL, r.Header))
		fmt.Fprintln(w, "the archive")
	})

	k := job{credentials: "git", image: toolsImage(t), config: `egress { allow = ["mirror.test"] }`, script: `set -e
		GIT_CURL_VERBOSE=1 GIT_TRACE_REDACT=0 git clone https://git.test/acme/app /tmp/app
		cat /tmp/app/README.md /tmp/app/.git/config; env; curl -v --location-trusted https://git.test/download`,
	}.place(t)
	wantText(t, k.output(), "Helo", "the archive")
	e := k.wait()
	seen := fmt.Sprint(e.Stdout, e.Stderr, e.State, mirrored.Load(), string(filesUnder(t, e.Record)))
	if strings.Contains(seen, password) || strings.Contains(seen, base64.StdEncoding.EncodeToString([]byte("git:"+password))) {
		t.Errorf("the password got out:\n%s", seen)
	}
}
