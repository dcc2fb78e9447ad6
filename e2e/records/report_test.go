//go:build e2e

package records_test

import (
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/browser"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed"
	"github.com/paddock-sandbox/paddock/e2e/internal/testbed/local"
	"github.com/paddock-sandbox/paddock/internal/proto/summary"
	"github.com/paddock-sandbox/paddock/internal/store/record"
	"github.com/paddock-sandbox/paddock/internal/testutil/testimage"
	"github.com/paddock-sandbox/paddock/policy/plan"
)

var screenshots = flag.String("screenshots", "", "write report-light.png and report-dark.png to `DIR`")

var python = local.Image(testimage.Python)

const modelPolicy = `credential "model" {
  from_env   = "MODEL_KEY"
  hosts      = ["model.test"]
  max_tokens = 1000000
}`

// agent asks a model what to do, does some work, and tries a host that it may not reach.
const agent = `
import os, subprocess, time, urllib.request
os.makedirs("/work", exist_ok=True)
memory = []
for step, command in enumerate([
    "wget -qO data.bin http://files.test/data.bin",
    "mkdir build && gzip <data.bin >build/data.gz",
    "wget -q http://paste.test/upload",
    "sha256sum build/data.gz >draft && mv draft SUMS && chmod 444 SUMS",
]):
    urllib.request.urlopen("https://model.test/v1/messages", b"{}").read()
    memory.append(b"x" * (24 << 20))
    print("step", step, subprocess.run(command, shell=True, cwd="/work").returncode, flush=True)
    time.sleep(0.5)
`

// writeReport returns the path of a record's page.
func writeReport(t *testing.T, status int, args ...string) string {
	t.Helper()
	page := filepath.Join(t.TempDir(), "report.html")
	paddock(t, append([]string{"report", "-o", page}, args...)...).want(status)
	return page
}

func TestReport(t *testing.T) {
	b := browser.Start(t)
	for name, test := range map[string]func(*testing.T, *browser.Browser){
		"a real run": reportOfRun, "hostile text": reportOfHostileText, "100,000 events": reportOfFlood,
	} {
		t.Run(name, func(t *testing.T) {
			b.ReportTo(t)
			test(t, b)
			if len(b.Complaints) > 0 || len(b.Requests) != 1 {
				t.Errorf("the page asked for %q, and the browser said %q", b.Requests, b.Complaints)
			}
		})
	}
}

func reportOfRun(t *testing.T, b *browser.Browser) {
	begin(t)
	must(t, testbed.Internet.Host(t, "files.test").ServeHTTP(80, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(make([]byte, 12<<20)) })))
	must(t, testbed.Internet.Host(t, "model.test").ServeHTTPS(443, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"model": "stand-in-1", "usage": {"input_tokens": 1200, "output_tokens": 85}}`)
	})))
	rules := filepath.Join(t.TempDir(), "policy.hcl")
	must(t, os.WriteFile(rules, []byte(modelPolicy), 0o600))
	t.Setenv("MODEL_KEY", "the key of the stand-in")
	run := local.Command(t, plan.Namespace, python(t), "--policy", rules, "--credential", "model", "--allow", "files.test",
		"--cpus", "1", "--memory", "256MiB", "--output", "1KiB", "-e", "AGENT="+agent, "--", "sh", "-c", `echo "$AGENT" >/tmp/agent.py && python3 /tmp/agent.py`)
	run.Expect(record.Exited, 0)

	b.Open("file://" + writeReport(t, 0, "--key", nodeKey(t, local.Host().StateDir), run.RecordDir))
	for selector, phrases := range map[string][]string{
		"header":       {"exited, status 0", "seal holds", "python3 /tmp/agent.py"},
		"#attention":   {"deny paste.test:80"},
		"#hosts":       {"files.test:80\tallow\t1", "12 MiB", "paste.test:80\tdeny\t1", "model.test:443\tallow\t4\t4"},
		"#credentials": {"model\tmodel.test\tstand-in-1\t4\t0\t4800\t340"},
		"#processes":   {"python3 /tmp/agent.py", "gzip"},
		"#files":       {"/work/build/data.gz", "rename from /work/draft", "chmod 0444"},
		".plots":       {"of 1.00 cores", "of 256 MiB", "of 1 KiB"},
	} {
		wantText(t, b.Text(selector), phrases...)
	}
	if got := b.Eval(`[...document.querySelectorAll("#timeline svg, .plots polyline")].map(e => e.getBBox().height > 0)`); got != "true,true,true,true,true,true,true,true" {
		t.Errorf("of the lanes and the plots, these are drawn: %s", got)
	}

	backgrounds := map[string]bool{}
	for _, scheme := range []string{"light", "dark"} {
		b.Prefer(scheme, 380, 800)
		if b.Eval("document.documentElement.scrollWidth <= innerWidth") != "true" {
			t.Error("the page is too wide for a phone")
		}
		b.Prefer(scheme, 1200, 1500)
		backgrounds[b.Eval("getComputedStyle(document.body).backgroundColor")] = true
		if *screenshots != "" {
			b.Screenshot(filepath.Join(*screenshots, "report-"+scheme+".png"))
		}
	}
	if len(backgrounds) != 2 {
		t.Errorf("light and dark look the same: %v", backgrounds)
	}

	edit(t, run.RecordDir, "paste.test", "other.test")
	b.Open("file://" + writeReport(t, 1, run.RecordDir))
	wantText(t, b.Text("header"), "tampered with", "audit.jsonl:", "Nothing below can be relied on")
}

// forge returns a sealed record of whatever a test likes.
func forge(t *testing.T, result record.Result, fill func(add func(record.Event))) string {
	dir := t.TempDir()
	log, err := record.OpenLog(dir)
	must(t, err)
	fill(log.Add)
	key, err := local.Host().Key()
	result.Version = record.Version
	must(t, errors.Join(err, log.End(&result), record.Seal(dir, result, key)))
	return dir
}

func reportOfHostileText(t *testing.T, b *browser.Browser) {
	const h = `"'><!--<script>` + hostile
	result := record.Result{ID: "</title>" + h, Outcome: h, Message: h, Machine: h, Plan: plan.Plan{Image: h, Profile: h, Command: []string{h}}}
	dir := forge(t, result, func(add func(record.Event)) {
		for _, kind := range append(record.Types(), h) {
			add(record.Event{
				Type: kind, Source: h, PID: 2, Argv: []string{h}, Path: h, Target: h, Op: record.OpRename, Result: h, Host: h, Method: h,
				Verdict: record.Deny, Credential: h, Reason: h, Signal: h, ModelUse: summary.ModelUsage{Model: h},
			})
		}
	})
	b.Open("file://" + writeReport(t, 0, dir))
	for _, selector := range []string{"h1", "#outcome", ".command", ".setup", "#attention", "#hosts", "#credentials", "#processes", "#files", "#events"} {
		wantText(t, b.Text(selector), `\x1b[2J\u009b\x7f\u202e</script><img src=x onerror=window.pwned=1>`)
	}
	if got := b.Eval(`[window.pwned, document.images.length, /[\x1b\u202e]/.test(document.body.innerText)]`); got != ",0,false" {
		t.Errorf("pwned, images and controls are %s", got)
	}

	// Had something got through, the policy would have stopped it.
	before := len(b.Complaints)
	b.Eval(`document.body.append(Object.assign(document.createElement("style"), {textContent: "body {display: none}"}))`)
	if b.Eval("getComputedStyle(document.body).display") == "none" {
		t.Error("the page has no content security policy")
	}
	eventually(t, "the browser's complaint", func() bool { b.Eval("0"); return len(b.Complaints) > before })
	b.Complaints = b.Complaints[:before]
}

func reportOfFlood(t *testing.T, b *browser.Browser) {
	const programs = 33_333
	dir := forge(t, record.Result{}, func(add func(record.Event)) {
		for i := range uint32(programs) {
			// Each is the child of the one before.
			add(record.Event{Type: record.TypeExec, PID: i + 2, PPID: i + 1, Argv: []string{"cc", fmt.Sprintf("unit-%d.c", i)}})
			add(record.Event{Type: record.TypeFile, PID: i + 2, Op: record.OpCreate, Path: fmt.Sprintf("/work/unit-%d.o", i), Result: record.OK})
			add(record.Event{Type: record.TypeNet, Host: fmt.Sprintf("host-%d.test", i), Port: 443, Verdict: record.Deny})
		}
	})
	b.Open("file://" + writeReport(t, 0, dir))
	// What keeps a page quick is that the browser lays out little of it.
	if elements, _ := strconv.Atoi(b.Eval(`document.querySelectorAll("*").length`)); elements == 0 || elements > 6000 {
		t.Errorf("the page has %d elements", elements)
	}
	wantText(t, b.Text("header"), "too large to list in full")
	wantText(t, b.Text(".tiles"), "33333")
	wantText(t, b.Text("#events .caveat"), "of its 100,000 rows", "paddock audit show")
	wantText(t, b.Text("#events output"), "1–100 of ")
	b.Click("#events [name=next]")
	wantText(t, b.Text("#events output"), "101–200 of ")
	b.TypeIn("#events input", "UNIT-33332. exec")
	wantText(t, b.Text("#events tbody"), "99997\t", "cc unit-33332.c")
	b.TypeIn("#files input", "unit-3332")
	if got := b.Text("#files output"); got != "11" {
		t.Errorf("%s files pass the filter, want 11", got)
	}
	b.Click("#timeline .programs rect:last-of-type")
	row := b.Eval(`lists.get("events").rows[document.querySelector("#timeline .programs rect:last-of-type").dataset.row].c[0]`)
	if got := b.Text("#events td"); got != row || got == "1" {
		t.Errorf("the timeline led to event %s, want %s", got, row)
	}
	t.Logf("the page loaded in %s ms", b.Eval(`Math.round(performance.getEntriesByType("navigation")[0].duration)`))
}
