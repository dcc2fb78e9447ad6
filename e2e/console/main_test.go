//go:build e2e

// Package console_test drives `paddock console` with a headless Chromium.
package console_test

import (
	"bufio"
	"flag"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/browser"
	"github.com/paddock-sandbox/paddock/e2e/internal/target"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

var screenshots = flag.String("screenshots", "", "write pictures of each view to `DIR`")

func TestMain(m *testing.M) { target.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// image has a shell and curl.
func image(t *testing.T) string {
	return target.Image(t, "agent", func() (v1.Image, error) {
		base, err := testimage.Busybox()
		must(t, err)
		return testimage.WithPrograms(base, "/usr/bin/curl")
	})
}

// background starts a command that ends with the test, and returns the first line that it prints.
func background(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.StdoutPipe()
	must(t, err)
	cmd.Stderr = t.Output()
	must(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	line, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)
	return strings.TrimSpace(line)
}

// keyInAgent returns the file and the text of a public key, whose private half only an SSH agent has.
func keyInAgent(t *testing.T) (file, text string) {
	testenv.NeedProgram(t, "ssh-agent")
	dir := t.TempDir()
	key, socket := filepath.Join(dir, "key"), filepath.Join(dir, "agent")
	target.Run(t, target.Command(t, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key)).Want(0)
	background(t, exec.Command("ssh-agent", "-D", "-a", socket))
	t.Setenv("SSH_AUTH_SOCK", socket)
	target.Run(t, target.Command(t, "ssh-add", key)).Want(0)
	must(t, os.Remove(key))
	public, err := os.ReadFile(key + ".pub")
	must(t, err)
	return key + ".pub", strings.TrimSpace(string(public))
}

// startConsole returns the link that the console prints.
func startConsole(t *testing.T, v target.Target, args ...string) string {
	argv := v.Argv("console", append(args, "--listen", "127.0.0.1:0")...)
	return background(t, exec.Command(argv[0], argv[1:]...))
}

// statusWith returns the status of a request for the list of sandboxes.
func statusWith(t *testing.T, link, secret string) int {
	t.Helper()
	base, _, _ := strings.Cut(link, "#")
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, base+"views/sandboxes", nil)
	must(t, err)
	request.Header.Set("Authorization", "Bearer "+secret)
	reply, err := http.DefaultClient.Do(request)
	must(t, err)
	defer reply.Body.Close()
	_, _ = io.Copy(io.Discard, reply.Body)
	return reply.StatusCode
}

// A tab shows the console.
type tab struct {
	*browser.Browser
	t *testing.T
}

func openTab(t *testing.T, link string) tab {
	b := tab{browser.Start(t), t}
	b.Prefer("light", 1200, 860)
	b.Open(link)
	return b
}

// follow clicks the link that has a text, once that is within an element, and waits for its view.
func (b tab) follow(within, text string) {
	b.t.Helper()
	b.Await(within, text)
	b.Eval(`(document.querySelector("main").id = "left",
		[...document.querySelectorAll("` + within + ` a")].find(a => a.innerText.startsWith("` + text + `")).click())`)
	must(b.t, testbed.Await(b.t.Context(), 30*time.Second, func() error {
		if b.Eval(`document.querySelector("#left")`) != "null" {
			return os.ErrDeadlineExceeded
		}
		return nil
	}))
}

// control opens one of a sandbox's controls, types into its first field, and submits it, all by keyboard.
func (b tab) control(name, text string) {
	b.t.Helper()
	b.Eval(`document.querySelector("#` + name + ` summary").focus()`)
	b.Press("Enter")
	b.Press("Tab")
	if text != "" {
		b.Call("Input.insertText", map[string]any{"text": text})
	}
	b.Press("Enter")
}

func (b tab) run(command string) {
	b.t.Helper()
	b.TypeIn(".terminal textarea", command)
	b.Press("Enter")
}

func (b tab) want(expression, value string) {
	b.t.Helper()
	if got := b.Eval(expression); got != value {
		b.t.Errorf("%s is %q, want %q", expression, got, value)
	}
}

// look checks that a view fits a phone, and takes its pictures if they are wanted.
func (b tab) look(name string) {
	b.t.Helper()
	b.Eval(`document.querySelector("#notice").style.opacity = Number(Boolean(document.querySelector("#notice pre")))`)
	b.Prefer("dark", 390, 844)
	b.want(`document.documentElement.scrollWidth <= innerWidth || "`+name+` is too wide"`, "true")
	if *screenshots != "" {
		b.Screenshot(filepath.Join(*screenshots, name+"-phone.png"))
	}
	b.Prefer("light", 1200, 860)
	if *screenshots != "" {
		b.Screenshot(filepath.Join(*screenshots, name+".png"))
	}
}

// wantQuiet checks that the page asked nothing of other hosts, and broke no rule of its policy.
func (b tab) wantQuiet() {
	b.t.Helper()
	origin := b.Eval("location.origin")
	for _, url := range b.Requests {
		if !strings.HasPrefix(url, origin+"/") && !strings.HasPrefix(url, "data:") {
			b.t.Errorf("the page asked for %s", url)
		}
	}
	for _, complaint := range b.Complaints {
		if !strings.Contains(complaint, "the server responded with a status of 4") {
			b.t.Errorf("the browser said %s", complaint)
		}
	}
}
