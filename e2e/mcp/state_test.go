//go:build e2e

package mcp_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/paddock-sandbox/paddock/e2e/internal/target"
)

func TestSnapshotStartsAnotherSession(t *testing.T) {
	v := target.Local(t)
	first := start(t, v, busybox(t))
	first.sh(t, "echo saved >/mark").ok()
	_, name, _ := strings.Cut(first.call(t, "snapshot", args{}).ok().text(), " as snapshot ")
	first.sh(t, "echo later >/mark").ok()
	for range 7 {
		first.call(t, "snapshot", args{}).ok()
	}
	first.call(t, "snapshot", args{}).fails("has made its 8 snapshots")
	first.leave()

	second := connect(t, "auto", v.Argv("mcp", "--snapshot", name, "--isolation", string(v.Isolation), "--disk", "128MiB")...)
	wantText(t, second.tools(t)["run_command"], busybox(t))
	second.sh(t, "cat /mark").ok("saved\n")
}

func TestDiff(t *testing.T) {
	v := target.Local(t)
	original := writeFile(t, "notes.txt", "old\n")
	c := start(t, v, python(t), "--workspace", filepath.Dir(original))
	c.call(t, "write_file", args{"path": "notes.txt", "content": "new\n"}).ok()
	c.call(t, "get_diff", args{}).ok("+++ b/notes.txt\n", "-old\n+new\n", ": 1]")
	c.call(t, "reset", args{}).ok()
	c.call(t, "get_diff", args{}).ok(": 0]")
	equal(t, c.call(t, "read_file", args{"path": "notes.txt"}).ok().text(), "old\n")

	start(t, v, busybox(t)).call(t, "get_diff", args{}).fails("workspace")
}
