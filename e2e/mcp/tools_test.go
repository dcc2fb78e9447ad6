//go:build e2e

package mcp_test

import (
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
)

// maxResult is the documented bound on output, with room for Paddock's remarks.
const maxResult = 33 << 10

// TestTools shares one session, since a VM is slow to boot.
func TestTools(t *testing.T) {
	web := testbed.Internet.Host(t, "web.test")
	must(t, web.ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "from the web") })))

	target.Each(t, func(t *testing.T, v target.Target) {
		c := start(t, v, python(t), "--allow", "web.test", "--pids", "321")
		t.Run("descriptions", func(t *testing.T) { c.testDescriptions(t, v) })
		t.Run("command", c.testCommand)
		t.Run("denial", c.testDenial)
		t.Run("python", c.testPython)
		t.Run("files", c.testFiles)
		t.Run("wait", c.testWait)
		t.Run("reset", c.testReset)
		awaitSandboxes(t, v, "", 1)
		c.leave()
		awaitSandboxes(t, v, "", 0)
	})
}

func (c *client) testDescriptions(t *testing.T, v target.Target) {
	tools := c.tools(t)
	equal(t, fmt.Sprint(slices.Sorted(maps.Keys(tools))), "[get_diff list_files read_file reset run_command run_python snapshot wait_for write_file]")
	for _, name := range []string{"run_command", "run_python"} {
		wantText(t, tools[name], `- "web.test"`, "threads: 321", "Memory: 512MiB", string(v.Isolation)+" isolation")
	}
	if v.Nomad != nil {
		wantText(t, tools["run_command"], "Never allowed: node-says-no.test") // which only the node knows
	} else {
		awaitSandboxes(t, v, "", 0) // none is needed yet
	}
	equal(t, c.tools(t)["run_command"], tools["run_command"])
}

func (c *client) testCommand(t *testing.T) {
	equal(t, c.sh(t, "echo one; echo two >&2; echo three").ok().text(), "one\ntwo\nthree\n[exit status 0]")
	c.sh(t, "cat; exit 3").fails("[exit status 3]")
	c.call(t, "run_command", args{"command": "echo $PWD $A", "dir": "/tmp", "env": args{"A": "b"}}).ok("/tmp b\n")
	equal(t, c.sh(t, `printf '\033[31mred\033[0m \033]0;title\007 \377'`).text(), "red ?]0;title? ?\n[exit status 0]")
	c.call(t, "run_command", args{"comand": "true"}).fails("comand")

	long := c.sh(t, "echo first; head -c 3000000 /dev/zero; echo last").ok("first\n", "bytes are left out", "last\n").text()
	if len(long) > maxResult {
		t.Errorf("the result has %d bytes", len(long))
	}
	c.call(t, "run_command", args{"command": "sleep 1234", "timeout_seconds": 1}).fails("killed after 1s")
	c.sh(t, "while ps | grep -q 'slee[p] 1234'; do sleep 0.1; done").ok()
}

func (c *client) testDenial(t *testing.T) {
	equal(t, c.sh(t, "wget -qO- http://web.test").ok().text(), "from the web\n[exit status 0]")
	for range 2 { // each time, and though the program says nothing
		c.sh(t, "wget -q http://other.test >/dev/null 2>&1").fails("Paddock refused", "deny other.test:80", "allow")
	}
	equal(t, c.sh(t, "true").text(), "[exit status 0]")
}

func (c *client) testPython(t *testing.T) {
	equal(t, c.python(t, "import os\nx = 6\ndef times(n): return x * n").ok().text(), "[no output]")
	equal(t, c.python(t, "print('é'); os.system('echo child >&2')\ntimes(7)").ok().text(), "é\nchild\n42\n")
	trace := c.python(t, "x = 8\ntimes(None)").fails("return x * n", "TypeError").text()
	if strings.Contains(trace, "<string>") {
		t.Errorf("the traceback shows the interpreter's own frames:\n%s", trace)
	}
	const picture = "class Picture:\n  def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\n'\ndisplay(Picture()); print('two'); Picture()"
	if shown := c.python(t, picture).ok("two").Content; len(shown) != 3 || shown[2].MimeType != "image/png" {
		t.Errorf("two images came back as %+v", shown)
	}
	c.python(t, "import asyncio\n!echo from a shell\nawait asyncio.sleep(0, 'awaited')").ok("from a shell\n'awaited'")
	c.python(t, "def (").fails("SyntaxError")
	c.python(t, "input()").fails("EOFError")
	c.python(t, "raise SystemExit(4)").fails("SystemExit: 4")
	c.call(t, "run_python", args{"code": "while True: pass", "timeout_seconds": 0.5}).fails("variables are kept")
	if long := c.python(t, "print('y' * 3_000_000, 'end')").ok("bytes are left out", "end\n").text(); len(long) > maxResult {
		t.Errorf("the result has %d bytes", len(long))
	}
	equal(t, c.python(t, "x").ok().text(), "8\n")

	c.python(t, "print('bye'); os._exit(3)").fails("bye\n", "Python ended with exit status 3")
	c.python(t, "x").fails("new interpreter", "NameError")
}

func (c *client) testFiles(t *testing.T) {
	const path = "/tmp/new dir/$(x).txt"
	content := "\r\n" + strings.Repeat("€", 20_000)
	c.call(t, "write_file", args{"path": path, "content": content}).ok("Wrote 60002 bytes")
	first := c.call(t, "read_file", args{"path": path, "offset": 1}).ok("go on with offset 32768").Content[0].Text
	rest := c.call(t, "read_file", args{"path": path, "offset": 32768}).ok().text()
	equal(t, first+rest, content[1:])
	c.call(t, "read_file", args{"path": path, "offset": 70000}).ok("nothing to read")
	c.call(t, "list_files", args{"path": "/tmp", "depth": 2}).ok("-rw-r--r--     60002 " + path)

	binary := base64.StdEncoding.EncodeToString([]byte("\x00\xff binary"))
	c.call(t, "write_file", args{"path": "binary", "content": binary, "base64": true}).ok()
	equal(t, c.call(t, "read_file", args{"path": "binary"}).ok("that is base64").Content[0].Text, binary)
	c.call(t, "write_file", args{"path": "binary", "content": "!", "base64": true}).fails("nothing was written")

	png := base64.StdEncoding.EncodeToString([]byte("\x89PNG\r\n\x1a\n" + content))
	c.call(t, "write_file", args{"path": "plot.png", "content": png, "base64": true}).ok()
	image := c.call(t, "read_file", args{"path": "plot.png"}).ok().Content[0]
	equal(t, image.Type+" "+image.MimeType+" "+image.Data, "image image/png "+png)

	c.call(t, "read_file", args{"path": "/absent"}).fails("/absent", "no such file")
	c.call(t, "read_file", args{"path": "/dev/zero"}).fails("not a regular file")
}

func (c *client) background(t *testing.T, command string) (pid int) {
	t.Helper()
	_, err := fmt.Sscanf(c.call(t, "run_command", args{"command": command, "background": true}).ok().text(), "Started with pid %d.", &pid)
	must(t, err)
	return pid
}

func (c *client) testWait(t *testing.T) {
	pid := c.background(t, "echo booting; until [ -e /tmp/go ]; do sleep 0.1; done; sleep 1; echo ready on 8000 | tee /tmp/log; httpd -f -p 8000")
	c.call(t, "wait_for", args{"pid": pid, "pattern": "^boot", "timeout_seconds": patient}).ok("found the line: booting")
	c.call(t, "wait_for", args{"port": 8000, "timeout_seconds": 0.5}).fails("nothing listens on port 8000")
	c.call(t, "wait_for", args{"path": "/tmp/log", "pattern": "ready", "timeout_seconds": 0.5}).fails("does not exist")
	c.call(t, "wait_for", args{"pid": pid, "timeout_seconds": 2}).fails("booting\n", "still running")

	c.sh(t, "touch /tmp/go").ok()
	c.call(t, "wait_for", args{"path": "/tmp/log", "pattern": `ready on \d+`, "timeout_seconds": patient}).ok("ready on 8000")
	c.call(t, "wait_for", args{"port": 8000, "timeout_seconds": patient}).ok("accepts connections")
	c.sh(t, fmt.Sprint("kill -TERM -", pid)).ok()
	c.call(t, "wait_for", args{"pid": pid, "timeout_seconds": patient}).ok("ready on 8000\n", "ended with exit status 143")
	c.call(t, "wait_for", args{"pid": pid, "pattern": "never"}).fails("no line matched")

	c.call(t, "wait_for", args{}).fails("give port alone")
	c.call(t, "wait_for", args{"path": "/tmp/log", "pattern": "("}).fails("missing closing )")
}

func (c *client) testReset(t *testing.T) {
	c.python(t, "open('/mark', 'w').close(); kept = 1").ok()
	c.sh(t, "ls /mark").ok()
	c.call(t, "reset", args{}).ok()
	c.sh(t, "ls /mark").fails("No such file")
	c.python(t, "kept").fails("new interpreter", "NameError")
	c.sh(t, "wget -qO- http://web.test").ok("from the web")
}
