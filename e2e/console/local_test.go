//go:build e2e

package console_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/proto/control"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

// The policy takes the approver's key.
const localPolicy = `
credential "model" {
  from_env   = "MODEL_KEY"
  hosts      = ["model.test"]
  max_tokens = 1000000
}

credential "releases" {
  from_env = "MODEL_KEY"
  hosts    = ["forge.test"]
  approval {
    methods   = ["POST"]
    approvers = { alice = %q }
  }
}`

const hostile = `<img src=x onerror=window.pwned=1>`

const agent = `
mkdir /tmp/site
echo '<h1>The new login page</h1>' > /tmp/site/index.html
httpd -p 3000 -h /tmp/site
for step in 1 2 3 4 5 6; do curl -s -d {} https://model.test/v1/messages >> /tmp/replies; sleep 0.3; done
echo '` + hostile + `' > /workspace/login.html
curl -s https://paste.test/
curl -s -d 'I need the API reference.' http://paddock.internal/request/docs.test > /tmp/granted &
curl -s -d '{"notes": "` + hostile + `"}' https://forge.test/releases > /tmp/approved &
exec sleep 1000`

func TestConsoleOnThisMachine(t *testing.T) {
	v := target.Local(t)
	for _, name := range []string{"model.test", "forge.test", "docs.test"} {
		must(t, testbed.Internet.Host(t, name).ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"from": %q, "model": "stand-in-1", "usage": {"input_tokens": 1200, "output_tokens": 85}}`, name)
		})))
	}
	keyFile, key := keyInAgent(t)
	dir := t.TempDir()
	rules, tasks, results := filepath.Join(dir, "policy.hcl"), filepath.Join(dir, "tasks.jsonl"), filepath.Join(dir, "nightly")
	must(t, os.WriteFile(rules, fmt.Appendf(nil, localPolicy, key), 0o600))
	must(t, os.WriteFile(tasks, []byte(`{"id": "easy", "command": "true"}`+"\n"+`{"id": "hard", "command": "exit 3"}`), 0o600))
	t.Setenv("XDG_CACHE_HOME", dir) // where batches are remembered
	t.Setenv("MODEL_KEY", "the key of the stand-in")
	v.Do(t, "run", v.Sandbox(image(t), "--detach", "--name", "fix-login", "--policy", rules, "--credential", "model", "--credential", "releases",
		"--upstream-ca", testbed.CAFile, "--workspace", t.TempDir(), "--", "sh", "-c", agent)...).Want(0)
	t.Cleanup(func() { v.Do(t, "stop", "--grace", "0s", "fix-login") })
	small := v
	small.Isolation = plan.Namespace
	small.Do(t, "batch", small.Sandbox(image(t), "--tasks", tasks, "--out", results)...).Want(0)

	link := startConsole(t, v, "--key", keyFile)
	b := openTab(t, link)
	b.Await("#list", "fix-login", "running", "7,710", "2 waiting")
	b.want("location.hash", "#sandboxes")
	b.look("sandboxes")
	b.Press("/")
	b.Call("Input.insertText", map[string]any{"text": "no-such-name"})
	b.Await("#list", "No sandbox passes")

	b.follow("#nav", "Inbox")
	b.Await("#list", "asks for docs.test", "I need the API reference", "POST https://forge.test/releases", hostile)
	b.look("inbox")
	b.Click("[value=approve]")
	b.Await("#notice", "approve https://forge.test/releases")
	b.follow("#list", "fix-login")
	b.Await("#list", "paste.test")
	b.look("sandbox")
	b.Click("#standing [value=grant]")
	b.Await("#standing", "Granted docs.test")
	b.follow("main .tabs", "Processes")
	b.Await("#list", "└ httpd -p 3000")
	b.follow("main .tabs", "Diff")
	b.Await("#diff", "b/login.html", "+"+hostile)
	b.want("[window.pwned, document.images.length]", ",0")
	b.look("diff")

	b.follow("main .tabs", "Terminal")
	b.Click("#connect")
	b.Await(".terminal pre", "#")
	b.run(`cat /tmp/granted /tmp/approved /workspace/login.html; printf '\n\033[31m%s\033[0m\n' $((6 * 7)); sleep 100`)
	b.Await(".terminal pre", "docs.test is granted", `"from": "forge.test"`, hostile, "\n42")
	b.want(`document.querySelector(".terminal [style*=ansi1]").innerText`, "42")
	b.Press("Ctrl+c")
	b.Await(".terminal pre", "^C")
	b.run("echo woke$?")
	b.Await(".terminal pre", "woke130")
	b.look("terminal")
	b.run("exit 4")
	b.Await("#terminal output", "status 4")

	b.Click("#connect")
	b.Await(".terminal pre", "#")
	b.run("vi /workspace/login.html")
	b.Await(".terminal pre", hostile, "~")
	b.TypeIn(".terminal textarea", "Oa new line")
	b.Await(".terminal pre", "a new line")
	b.Press("Escape")
	b.Await(".terminal pre", "- /workspace/login.html")
	b.run(":wq")
	b.Await(".terminal pre", "# vi /workspace")

	b.follow("main .tabs", "Preview")
	b.TypeIn("#preview [name=port]", "3000")
	b.Press("Enter")
	b.Await("#notice", "is ready")
	b.wantQuiet()
	here, preview := b.Eval("location.href"), b.Eval(`document.querySelector("#notice a").href`)
	b.Open(preview)
	b.Await("h1", "The new login page")
	b.want("[sessionStorage.length, document.cookie, location.hostname.endsWith('.localhost')]", "0,,true")
	b.Eval(`Promise.allSettled([fetch("/"), fetch("` + here + `", {mode: "no-cors"})]).then(all => document.body.append(all.map(r => r.status)))`)
	b.Await("body", "fulfilled,rejected")
	b.Open(here)

	b.Await("#pause", "Pause")
	b.Click("#pause")
	b.Await("#state", "paused")
	b.follow("main .tabs", "Diff")
	b.Await("#diff", "would wake it")
	b.follow("main .tabs", "Terminal")
	b.Click("#connect")
	b.Await("#terminal output", "would wake it")
	b.follow("main .tabs", "Timeline")
	b.Await("#list", "paused")
	b.Open(preview)
	b.Await("body", "would wake it")
	v.Do(t, "ls").Want(0, "paused")
	b.Open(here)
	b.Await("#pause", "Resume")
	b.Click("#pause")
	b.Await("#state", "running")

	b.control("revoke", "model.test")
	b.Await("#standing", "revoke model.test")
	b.Click("#standing [name=hold]")
	b.Await("#notice", "Release of revoke")
	b.control("grant", "not/a/host")
	b.Await("#notice .failed", "not/a/host")
	b.Press("Escape")
	b.control("quarantine", "INC-42")
	b.Await("#state", "quarantined")
	b.follow("main .tabs", "Diff")
	b.Await("#diff", "+a new line")
	v.Do(t, "ls").Want(0, "quarantined")
	b.control("stop", "")
	b.Await("#ended", "seal holds")
	b.look("ended")
	b.follow("#nav", "Holds")
	b.Await("#list", "quarantine (INC-42)")
	var holds []control.Hold
	must(t, json.Unmarshal([]byte(v.Do(t, "holds", "--json").Want(0).Stdout), &holds))
	b.Click("[name=hold]")
	b.Await("#list", "No quarantine")

	b.follow("#nav", "Search")
	b.TypeIn("[name=host]", "model.test")
	b.Press("Enter")
	b.Await("main", "1 found", "7,200")
	b.look("search")
	b.follow("#matches", "fix-login")
	b.follow("main .tabs", "Diff")
	b.Await("#diff", "b/login.html")

	b.follow("#nav", "Batches")
	b.follow("#list", "nightly")
	b.Await("#list", "2 of 2 done", "passed", "failed")
	b.look("batch")
	b.follow("#list", "hard")
	b.Await("#ended", "status 3")
	b.wantQuiet()

	b.Click("#sign-out")
	b.TypeIn("[name=secret]", "a guess")
	b.Press("Enter")
	b.Await("#refusal", "sign in with the link")
	if strings.Contains(b.Text("body"), "hard") {
		t.Error("the page shows a record after signing out")
	}
	v.Do(t, "recover", "--remove", holds[0].Disk).Want(0)
}
