// Package browser drives a headless Chromium.
package browser

import (
	"bufio"
	"encoding/base64"
	"encoding/json"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/internal/testutil/testenv"
)

// patience is how long anything may take, before scaling, until it counts as hung.
const patience = 2 * time.Minute

type object = map[string]any

// A Browser is one tab of a headless Chromium, driven by the DevTools protocol
// over a pair of pipes.
type Browser struct {
	t        *testing.T
	to, from *os.File
	replies  *bufio.Reader
	calls    int
	session  string

	// Complaints are the exceptions and the log entries of its pages, which include
	// what a content security policy refused. Requests are all that they asked for.
	Complaints, Requests []string
	loaded               bool
}

// Start starts a browser, which ends with the test.
func Start(t *testing.T) *Browser {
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

	b := &Browser{t: t, to: to, from: from, replies: bufio.NewReader(from)}
	target := b.Call("Target.createTarget", object{"url": "about:blank"})["targetId"]
	b.session = b.Call("Target.attachToTarget", object{"targetId": target, "flatten": true})["sessionId"].(string)
	for _, domain := range []string{"Page", "Runtime", "Log", "Network"} {
		b.Call(domain+".enable", nil)
	}
	return b
}

// ReportTo makes failures those of a subtest.
func (b *Browser) ReportTo(t *testing.T) { b.t = t }

type message struct {
	ID      int    `json:"id"`
	Session string `json:"sessionId,omitempty"`
	Method  string `json:"method"`
	Params  object `json:"params,omitempty"`
	Result  object `json:"result,omitempty"`
	Error   object `json:"error,omitempty"`
}

func (b *Browser) receive() (m message) {
	b.t.Helper()
	must(b.t, b.from.SetReadDeadline(time.Now().Add(testbed.Scale(patience))))
	data, err := b.replies.ReadBytes(0)
	must(b.t, err)
	must(b.t, json.Unmarshal(data[:len(data)-1], &m))
	switch m.Method {
	case "Runtime.exceptionThrown", "Log.entryAdded":
		b.Complaints = append(b.Complaints, string(data))
	case "Network.requestWillBeSent":
		b.Requests = append(b.Requests, m.Params["request"].(object)["url"].(string))
	case "Page.loadEventFired":
		b.loaded = true
	}
	return m
}

// Call calls a method of the DevTools protocol.
func (b *Browser) Call(method string, params map[string]any) map[string]any {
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

// Open loads a page.
func (b *Browser) Open(url string) {
	b.t.Helper()
	b.loaded, b.Complaints, b.Requests = false, nil, nil
	for b.Call("Page.navigate", object{"url": url}); !b.loaded; {
		b.receive()
	}
}

// Eval returns the value of a JavaScript expression, as text.
func (b *Browser) Eval(expression string) string {
	b.t.Helper()
	reply := b.Call("Runtime.evaluate", object{"expression": "String(" + expression + ")", "returnByValue": true})
	if failure := reply["exceptionDetails"]; failure != nil {
		b.t.Fatalf("%s: %v", expression, failure)
	}
	return reply["result"].(object)["value"].(string)
}

// Text returns what a reader sees of an element.
func (b *Browser) Text(selector string) string {
	b.t.Helper()
	return b.Eval(`document.querySelector("` + selector + `").innerText`)
}

// TypeIn types into a field.
func (b *Browser) TypeIn(selector, text string) {
	b.t.Helper()
	b.Eval(`document.querySelector("` + selector + `").focus()`)
	b.Call("Input.insertText", object{"text": text})
}

// Click clicks an element.
func (b *Browser) Click(selector string) {
	b.t.Helper()
	b.Eval(`document.querySelector("` + selector + `").dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true}))`)
}

// Prefer sets the colour scheme, "light" or "dark", and the size of the window.
func (b *Browser) Prefer(scheme string, width, height int) {
	b.t.Helper()
	b.Call("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": scheme}}})
	b.Call("Emulation.setDeviceMetricsOverride", object{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false})
}

// Await waits until a reader sees each of some phrases in an element.
func (b *Browser) Await(selector string, phrases ...string) {
	b.t.Helper()
	for deadline := time.Now().Add(testbed.Scale(15 * time.Second)); len(phrases) > 0; time.Sleep(50 * time.Millisecond) {
		got := b.Eval(`document.querySelector(` + strconv.Quote(selector) + `)?.innerText ?? ""`)
		for len(phrases) > 0 && strings.Contains(got, phrases[0]) {
			phrases = phrases[1:]
		}
		if len(phrases) > 0 && time.Now().After(deadline) {
			b.t.Fatalf("%s lacks %q. The page says:\n%s\nand the browser %q", selector, phrases[0], b.Text("body"), b.Complaints)
		}
	}
}

// Press presses a key, which is named as in a KeyboardEvent and may follow "Ctrl+".
func (b *Browser) Press(key string) {
	b.t.Helper()
	key, withCtrl := strings.CutPrefix(key, "Ctrl+")
	event := object{"type": "keyDown", "key": key}
	switch {
	case withCtrl:
		event["modifiers"] = 2
	case key == "Enter":
		event["text"], event["windowsVirtualKeyCode"] = "\r", 13
	case key == "Tab":
		event["windowsVirtualKeyCode"] = 9
	}
	b.Call("Input.dispatchKeyEvent", event)
	b.Call("Input.dispatchKeyEvent", object{"type": "keyUp", "key": key})
}

// Screenshot writes what the window shows to a PNG file.
func (b *Browser) Screenshot(path string) {
	b.t.Helper()
	image, err := base64.StdEncoding.DecodeString(b.Call("Page.captureScreenshot", nil)["data"].(string))
	must(b.t, err)
	must(b.t, os.WriteFile(path, image, 0o644))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
