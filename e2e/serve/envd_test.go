//go:build e2e

package serve_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
)

func TestCommandsTerminalsAndFiles(t *testing.T) {
	eachSDK(t, "inside", func(t *testing.T) *server { return serve(t) })
}

// LangChain's tools are Python programs and GNU grep.
var deepAgentsImage = local.Image(func() (v1.Image, error) {
	base, err := testimage.Python()
	if err != nil {
		return nil, err
	}
	return testimage.WithPrograms(base, "/bin/bash", "/bin/grep")
})

func TestLangChain(t *testing.T) {
	testbed.Paddock(t)
	serve(t, "--image", deepAgentsImage(t)).run(t, python, "deep_agents.py")
}

// A daemon is a sandbox's envd, for requests that the SDKs do not make or show.
type daemon struct {
	*server
	box sandbox
}

func newDaemon(s *server) daemon { return daemon{s, s.create(alice, `{"timeout": 3600}`)} }

func (d daemon) send(request, body string, headers ...string) reply {
	d.t.Helper()
	return d.do(request, body, append(headers, "E2b-Sandbox-Id", d.box.ID, "X-Access-Token", d.box.AccessToken)...)
}

func (d daemon) call(procedure, message string) reply {
	d.t.Helper()
	return d.send("POST /"+procedure, message, "Content-Type", "application/json")
}

// stream returns a function that returns the next message of a stream, without spaces.
func (d daemon) stream(procedure, message string) (next func() string) {
	d.t.Helper()
	envelope := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	req, err := http.NewRequestWithContext(d.t.Context(), http.MethodPost, d.URL+"/"+procedure, bytes.NewReader(envelope))
	must(d.t, err)
	req.Header = http.Header{
		"Content-Type": {"application/connect+json"}, "Keepalive-Ping-Interval": {"1"},
		"E2b-Sandbox-Id": {d.box.ID}, "X-Access-Token": {d.box.AccessToken},
	}
	resp, err := d.http.Do(req)
	must(d.t, err)
	d.t.Cleanup(func() { _ = resp.Body.Close() })
	return func() string {
		d.t.Helper()
		var header struct {
			Flags byte
			Size  uint32
		}
		must(d.t, binary.Read(resp.Body, binary.BigEndian, &header))
		text, err := io.ReadAll(io.LimitReader(resp.Body, int64(header.Size)))
		must(d.t, err)
		var compact bytes.Buffer
		must(d.t, json.Compact(&compact, text))
		return compact.String()
	}
}

// expectMessages skips keepalives that are not wanted.
func expectMessages(t *testing.T, next func() string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		got := next()
		for strings.Contains(got, "keepalive") && want != "keepalive" {
			got = next()
		}
		if !strings.Contains(got, want) {
			t.Fatalf("got %s, want %s", got, want)
		}
	}
}

func TestCommandsAndWatchersOutliveTheServer(t *testing.T) {
	d := newDaemon(serve(t))
	var watcher struct{ WatcherID string }
	d.call("filesystem.Filesystem/CreateWatcher", `{"path": "/tmp"}`).want(http.StatusOK).into(&watcher)
	expectMessages(t, d.stream("filesystem.Filesystem/WatchDir", `{"path": "/etc"}`), "start", "keepalive")
	const command = `{"tag": "t", "process": {"cmd": "sh", "args": ["-c", "echo hi; read name; mkdir /tmp/$name; sleep 1d"]}}`
	const hi = `"stdout":"aGkK"`
	expectMessages(t, d.stream("process.Process/Start", command), "start", hi, "keepalive")

	d.stop(syscall.SIGKILL)
	d.start()
	again := d.stream("process.Process/Connect", `{"process": {"tag": "t"}}`)
	expectMessages(t, again, "start", hi)
	d.call("process.Process/SendInput", `{"process": {"tag": "t"}, "input": {"stdin": "aGkK"}}`).want(http.StatusOK)
	eventually(t, func() error {
		r := d.call("filesystem.Filesystem/GetWatcherEvents", fmt.Sprintf(`{"watcherId": %q}`, watcher.WatcherID)).want(http.StatusOK)
		if !bytes.Contains(r.body, []byte(`"hi"`)) {
			return fmt.Errorf("the watcher has seen %s", r.body)
		}
		return nil
	})
	d.call("process.Process/SendSignal", `{"process": {"tag": "t"}, "signal": "SIGNAL_SIGTERM"}`).want(http.StatusOK)
	expectMessages(t, again, `"exitCode":143,"status":"signal: terminated"`)
}

func TestEnvdRefusals(t *testing.T) {
	d := newDaemon(serve(t))
	d.send("GET /health", "").want(http.StatusNoContent)
	d.send("POST /init", "").want(http.StatusNotImplemented, "does not support POST /init")
	d.call("process.Process/Teleport", `{}`).want(http.StatusNotImplemented, `"unimplemented"`)
	d.call("filesystem.Filesystem/Stat", `{"path": "/"}`).want(http.StatusOK, "FILE_TYPE_DIRECTORY")
	d.call("filesystem.Filesystem/Stat", `{"path": "/", "follow": true}`).want(http.StatusBadRequest, "does not support", "follow")
	d.call("filesystem.Filesystem/Stat", `{"path": "`+strings.Repeat("x", 2<<20)+`"}`).want(http.StatusBadRequest, "longer than")
	d.call("filesystem.Filesystem/Stat", `{"path": "`+strings.Repeat("x", 17<<20)+`"}`).want(http.StatusTooManyRequests, "larger than")
	d.call("process.Process/SendSignal", `{"process": {"pid": 2}}`).want(http.StatusBadRequest, "no signal 0")
	d.call("process.Process/Update", `{"process": {"pid": 2}, "pty": {"size": {"rows": 65536}}}`).want(http.StatusBadRequest, "at most 65535")
	expectMessages(t, d.stream("process.Process/Start", `{}`), "no command was given")

	const octets, form = "application/octet-stream", "multipart/form-data; boundary=b"
	part := func(field string) string {
		return "--b\r\nContent-Disposition: form-data; name=\"" + field + "\"; filename=\"/tmp/f\"\r\n\r\n<p>text\r\n"
	}
	for _, c := range []struct{ query, kind, encoding, body, words string }{
		{"", octets, "", "x", "names no path"},
		{"path=f", "text/plain", "", "x", "content type"},
		{"path=f", octets, "br", "x", "content encoding"},
		{"path=f", octets, "gzip", "not compressed", "gzip"},
		{"", form, "", part("other") + "--b--", "must be named file"},
		{"", form, "", part("file"), "unexpected EOF"},
		{"path=f", form, "", part("file") + part("file") + "--b--", "only the first"},
	} {
		d.send("POST /files?"+c.query, c.body, "Content-Type", c.kind, "Content-Encoding", c.encoding).want(http.StatusBadRequest, c.words)
	}
	d.send("POST /files?path=big", strings.Repeat("x", 70<<20), "Content-Type", octets).want(http.StatusInsufficientStorage, "disk limit")
	d.call("filesystem.Filesystem/Remove", `{"path": "big"}`).want(http.StatusOK)

	d.send("POST /files", part("file")+"--b--", "Content-Type", form).want(http.StatusOK, `"path":"/tmp/f"`)
	page := d.send("GET /files?path=/tmp/f", "").want(http.StatusOK, "<p>text")
	if page.header.Get("Content-Type") != octets || page.header.Get("Content-Disposition") != "attachment; filename=f" {
		t.Errorf("a browser would show the file: %v", page.header)
	}
	if r := d.send("GET /files?path=/tmp/f", "", "Range", "bytes=3-5").want(http.StatusPartialContent); string(r.body) != "tex" {
		t.Errorf("the range is %q", r.body)
	}
}

func TestImageWithoutBash(t *testing.T) {
	testbed.Paddock(t)
	d := newDaemon(serve(t, "--image", local.Image(testimage.Busybox)(t)))
	expectMessages(t, d.stream("process.Process/Start", `{"process": {"cmd": "/bin/bash"}}`), "use an image that has it")
}
