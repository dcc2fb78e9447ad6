//go:build e2e

package records_test

import (
	"bufio"
	"encoding/json"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

type object = map[string]any

// A browser is one tab of a headless Chromium, driven by the DevTools protocol
// over a pair of pipes.
type browser struct {
	t        *testing.T
	to, from *os.File
	replies  *bufio.Reader
	calls    int
	session  string

	// complaints are the exceptions and the log entries of its pages, which include
	// what a content security policy refused. Requests are all that they asked for.
	complaints, requests []string
	loaded               bool
}

func openBrowser(t *testing.T) *browser {
	t.Helper()
	testenv.NeedRoot(t) // for the testbed, which keeps Chromium from calling home
	cmd := exec.Command(testenv.NeedProgram(t, "chromium"),
		"--headless", "--remote-debugging-pipe", "--user-data-dir="+t.TempDir(), "--no-sandbox", "--disable-gpu", "--disable-quic",
		"--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync", "--hide-scrollbars")
	theirIn, to, err := os.Pipe()
	must(t, err)
	from, theirOut, err := os.Pipe()
	must(t, err)
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{theirIn, theirOut}, &syscall.SysProcAttr{Setpgid: true}
	must(t, cmd.Start())
	theirIn.Close()
	theirOut.Close()
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_ = cmd.Wait()
		to.Close()
		from.Close()
	})

	b := &browser{t: t, to: to, from: from, replies: bufio.NewReader(from)}
	target := b.call("Target.createTarget", object{"url": "about:blank"})["targetId"]
	b.session = b.call("Target.attachToTarget", object{"targetId": target, "flatten": true})["sessionId"].(string)
	for _, domain := range []string{"Page", "Runtime", "Log", "Network"} {
		b.call(domain+".enable", nil)
	}
	return b
}

type message struct {
	ID      int    `json:"id"`
	Session string `json:"sessionId,omitempty"`
	Method  string `json:"method"`
	Params  object `json:"params,omitempty"`
	Result  object `json:"result,omitempty"`
	Error   object `json:"error,omitempty"`
}

func (b *browser) receive() (m message) {
	b.t.Helper()
	must(b.t, b.from.SetReadDeadline(time.Now().Add(testbed.Scale(patience))))
	data, err := b.replies.ReadBytes(0)
	must(b.t, err)
	must(b.t, json.Unmarshal(data[:len(data)-1], &m))
	switch m.Method {
	case "Runtime.exceptionThrown", "Log.entryAdded":
		b.complaints = append(b.complaints, string(data))
	case "Network.requestWillBeSent":
		b.requests = append(b.requests, m.Params["request"].(object)["url"].(string))
	case "Page.loadEventFired":
		b.loaded = true
	}
	return m
}

func (b *browser) call(method string, params object) object {
	b.t.Helper()
	b.calls++
	data, err := json.Marshal(message{ID: b.calls, Session: b.session, Method: method, Params: params})
	must(b.t, err)
	_, err = b.to.Write(append(data, 0))
	must(b.t, err)
	for {
		if m := b.receive(); m.Error != nil {
			b.t.Fatalf("%s: %v", method, m.Error)
		} else if m.ID == b.calls {
			return m.Result
		}
	}
}

// open loads a file.
func (b *browser) open(path string) {
	b.t.Helper()
	b.loaded, b.complaints, b.requests = false, nil, nil
	for b.call("Page.navigate", object{"url": "file://" + path}); !b.loaded; {
		b.receive()
	}
}

// eval returns the value of a JavaScript expression, as text.
func (b *browser) eval(expression string) string {
	b.t.Helper()
	reply := b.call("Runtime.evaluate", object{"expression": "String(" + expression + ")", "returnByValue": true})
	if failure := reply["exceptionDetails"]; failure != nil {
		b.t.Fatalf("%s: %v", expression, failure)
	}
	return reply["result"].(object)["value"].(string)
}

// text returns what a reader sees of an element.
func (b *browser) text(selector string) string {
	b.t.Helper()
	return b.eval(`document.querySelector("` + selector + `").innerText`)
}

// typeIn types into a field.
func (b *browser) typeIn(selector, text string) {
	b.t.Helper()
	b.eval(`document.querySelector("` + selector + `").focus()`)
	b.call("Input.insertText", object{"text": text})
}

func (b *browser) click(selector string) {
	b.t.Helper()
	b.eval(`document.querySelector("` + selector + `").dispatchEvent(new MouseEvent("click"))`)
}

// prefer sets the colour scheme, "light" or "dark", and the size of the window.
func (b *browser) prefer(scheme string, width, height int) {
	b.t.Helper()
	b.call("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": scheme}}})
	b.call("Emulation.setDeviceMetricsOverride", object{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false})
}
